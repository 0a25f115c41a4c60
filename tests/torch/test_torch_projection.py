"""The torch projector: values, gradients, batches, sharing and compilation."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.devices import DEVICES
from support.scenes import RULES, assert_close, random_scene

import dpt.torch._projection as bridge
from dpt.contracts import ContractError
from dpt.geometry import pack_pose, se3_exp
from dpt.torch import Projector, project

SCENE = random_scene(2, shape=(4, 5, 3), pixels=(3, 4), kinds=["outside", "source_inside", "parallel"])
each_device = pytest.mark.parametrize("device", DEVICES)


def volume(device="cpu"):
    return torch.tensor(SCENE.mu.reshape(SCENE.grid.shape), device=device, requires_grad=True)


def poses(*batch, dtype=torch.float64, device="cpu"):
    twists = np.random.default_rng(0).uniform(-0.3, 0.3, (*batch, 6))
    return torch.tensor(
        np.apply_along_axis(se3_exp, -1, twists), dtype=dtype, device=device, requires_grad=True
    )


@each_device
def test_values_and_gradients_match_the_reference(device):
    mu, pose = volume(device), poses(3, device=device)
    depths = project(mu, pose, SCENE.grid, SCENE.views)
    seeds = np.random.default_rng(1).normal(size=36)
    depths.backward(torch.tensor(seeds, device=device).view(3, 3, 4))
    reference = SCENE.with_(pose=pack_pose(pose.detach().cpu())).on("reference", integration="joseph")
    assert_close(depths.detach().cpu().ravel(), reference.depths(), 1e-11)
    assert_close(mu.grad.cpu().ravel(), reference.vjp(seeds, "out_mu"), 1e-5)
    partials = torch.cat([pose.grad[:, :3, :3].flatten(1), pose.grad[:, :3, 3]], dim=1)
    assert_close(partials.cpu().ravel(), reference.vjp(seeds, "out_pose_matrix"), 1e-9)


@each_device
@pytest.mark.parametrize("rule", RULES)
def test_gradcheck_passes_for_the_pose(device, rule):
    projector = Projector(SCENE.grid, SCENE.views, integration=rule, samples_per_ray=9)
    mu = volume(device).detach()
    assert torch.autograd.gradcheck(lambda pose: projector(mu, pose), poses(device=device), eps=1e-7)


@pytest.mark.parametrize(
    ("views", "batch", "leading"),
    [
        (0, (), ()),
        (0, (5,), (5,)),
        (0, (2, 5), (2, 5)),
        (slice(1), (), (1,)),
        (slice(3), (), (3,)),
        (slice(3), (2, 1), (2, 3)),
        (slice(3), (2, 3), (2, 3)),
    ],
)
def test_poses_broadcast_against_views(views, batch, leading):
    mu, pose = volume(), poses(*batch, dtype=torch.float32)
    depths = Projector(SCENE.grid, SCENE.views[views])(mu, pose)
    assert (depths.shape, depths.dtype) == ((*leading, 3, 4), torch.float32)
    last_view = SCENE.views[0] if views == 0 else SCENE.views[views][-1]
    assert torch.equal(depths.view(-1, 3, 4)[-1], project(mu, pose.view(-1, 4, 4)[-1], SCENE.grid, last_view))


def test_several_forwards_may_precede_one_backward():
    projector, mu, pose = Projector(SCENE.grid, SCENE.views[0]), volume(), poses(4)
    separately = torch.autograd.grad(sum(projector(mu, one).square().sum() for one in pose), (mu, pose))
    together = torch.autograd.grad(projector(mu, pose).square().sum(), (mu, pose))
    torch.testing.assert_close(separately, together)


def test_changing_mu_before_the_backward_is_caught():
    mu = volume().detach()
    depths = project(mu, poses(), SCENE.grid, SCENE.views)
    mu += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        depths.sum().backward()


def test_buffers_are_shared_not_copied(monkeypatch):
    seen = {}
    original = bridge.project_optical_depth

    def spy(mu, pose, **options):
        seen.update(mu=mu.ptr, depths=options["out_L"].ptr)
        original(mu, pose, **options)

    monkeypatch.setattr(bridge, "project_optical_depth", spy)
    mu = volume()
    depths = project(mu, None, SCENE.grid, SCENE.views)
    assert seen == {"mu": mu.data_ptr(), "depths": depths.data_ptr()}


@pytest.mark.parametrize(
    "convert", [torch.Tensor.double, torch.Tensor.half, lambda mu: mu.mT.contiguous().mT]
)
def test_other_types_and_strides_get_gradients_of_their_own_kind(convert):
    plain, other = volume(), convert(volume().detach()).requires_grad_()
    for mu in (plain, other):
        project(mu, None, SCENE.grid, SCENE.views).sum().backward()
    torch.testing.assert_close(other.grad, plain.grad.to(other.dtype), rtol=1e-3, atol=1e-3)


def test_compiled_code_gives_the_same_values_and_gradients():
    projector, mu, pose = Projector(SCENE.grid, SCENE.views), volume(), poses(2, 1)

    def results(function):
        loss = function(mu, pose).square().sum()
        return loss, *torch.autograd.grad(loss, (mu, pose))

    whole = torch.compile(projector, fullgraph=True, backend="aot_eager")
    functional = torch.compile(
        lambda mu, pose: project(mu, pose, SCENE.grid, SCENE.views), backend="aot_eager"
    )
    torch.testing.assert_close(results(whole), results(projector))
    torch.testing.assert_close(results(functional), results(projector))


def test_the_module_survives_copying_and_pickling():
    projector = Projector(SCENE.grid, SCENE.views)
    for twin in (copy.deepcopy(projector), pickle.loads(pickle.dumps(projector))):
        assert torch.equal(twin(volume()), projector(volume()))


@pytest.mark.parametrize(
    ("mu", "pose", "match"),
    [
        (SCENE.mu, None, "Tensor is needed"),
        (volume().long(), None, "floating-point"),
        (volume().mT, None, "the grid needs"),
        (volume() * torch.nan, None, "is nan"),
        (volume(), poses(2), "pose has shape"),
        (volume(), torch.zeros(6), "pose has shape"),
        (volume(), torch.diag(torch.tensor([2.0, 1, 1, 1])), "not rigid"),
        (volume(), poses().mT, "transposed"),
    ],
)
def test_bad_input_is_named(mu, pose, match):
    with pytest.raises(ContractError, match=match):
        project(mu, pose, SCENE.grid, SCENE.views)


def test_importing_dpt_never_imports_torch():
    code = "import sys; from dpt import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
