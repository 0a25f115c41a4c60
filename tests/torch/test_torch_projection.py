"""The torch projector: values, gradients, batches, sharing and compilation."""

import copy
import os
import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support.devices import DEVICES
from support.scenes import RULES, assert_close, one_ray, random_scene

import dpt.torch._tracers as bridge
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import pack_pose, se3_exp
from dpt.projection._engines import KernelEngine, SimdEngine
from dpt.torch import Projector, project, project_rays

SCENE = random_scene(2, shape=(4, 5, 3), pixels=(3, 4), kinds=["outside", "source_inside", "parallel"])
# Emulated cards are not torch's, and have tests of their own.
each_device = pytest.mark.parametrize("device", DEVICES if torch.cuda.is_available() else ["cpu"])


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
    original = SimdEngine.forward

    def spy(engine, inputs, out):
        seen.update(mu=inputs[0].ptr, depths=out.values.ptr)
        original(engine, inputs, out)

    monkeypatch.setattr(SimdEngine, "forward", spy)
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


def test_a_module_pickled_by_the_first_release_still_runs():
    projector = pickle.loads((Path(__file__).parent / "version_1/projector.pickle").read_bytes())
    assert torch.equal(projector(volume()), Projector(SCENE.grid, SCENE.views)(volume()))


def test_an_exported_module_keeps_its_gradients():
    projector, mu, pose = Projector(SCENE.grid, SCENE.views), volume(), poses()
    exported = torch.export.export(projector, (mu, pose)).module()
    expected, actual = (torch.autograd.grad(f(mu, pose).sum(), (mu, pose)) for f in (projector, exported))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("views", "volumes", "batch", "leading"),
    [
        (0, (2,), (), (2,)),
        (0, (2,), (2,), (2,)),
        (0, (2, 1), (4,), (2, 4)),
        (slice(3), (2,), (), (2, 3)),
        (slice(3), (1, 1), (), (1, 1, 3)),
        (slice(3), (2,), (3,), (2, 3)),
        (slice(3), (2,), (2, 1), (2, 3)),
        (slice(3), (2,), (4, 1, 3), (4, 2, 3)),
        (slice(3), (2, 1), (4, 1), (2, 4, 3)),
    ],
)
def test_a_batch_of_volumes_gives_what_each_gives_alone(views, volumes, batch, leading):
    mu = torch.rand(*volumes, *SCENE.grid.shape, generator=torch.manual_seed(0), requires_grad=True)
    pose = poses(*batch)
    depths = Projector(SCENE.grid, SCENE.views[views])(mu, pose)
    assert depths.shape == (*leading, 3, 4)
    each_mu = (mu if views == 0 else mu.unsqueeze(-4)).expand(*leading, *SCENE.grid.shape)
    each_pose = pose.expand(*leading, 4, 4)
    alone = [
        project(each_mu[index], each_pose[index], SCENE.grid, SCENE.views[0 if views == 0 else index[-1]])
        for index in np.ndindex(leading)
    ]
    expected = torch.stack(alone).view(depths.shape)
    assert torch.equal(depths, expected)
    gradients = [torch.autograd.grad(result.square().sum(), (mu, pose)) for result in (depths, expected)]
    torch.testing.assert_close(*gradients)


@each_device
@pytest.mark.parametrize(("views", "batch", "poses_batch"), [(0, (2,), (2,)), (slice(3), (2,), (2, 1))])
def test_the_adjoint_is_the_transpose_and_runs_no_forward_pass(
    device, views, batch, poses_batch, monkeypatch
):
    projector, pose = Projector(SCENE.grid, SCENE.views[views]), poses(*poses_batch, device=device).detach()
    mu = torch.randn(*batch, *SCENE.grid.shape, generator=torch.manual_seed(0)).to(device)
    depths = projector(mu, pose)
    monkeypatch.delattr(KernelEngine, "forward")
    back = projector.adjoint(depths, pose)
    assert (back.shape, back.dtype) == (mu.shape, torch.float64)
    torch.testing.assert_close(
        (back * mu).flatten(1).sum(1), depths.square().flatten(1).sum(1), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (
            lambda p: p(volume().expand(2, -1, -1, -1), poses(4, 1)),
            r"pose has shape \(4, 1, 4, 4\).*broadcast",
        ),
        (lambda p: p(volume(), views=torch.zeros(2, 12)), r"views has shape \(2, 12\).*broadcast"),
        (lambda p: p(volume(), views=torch.zeros(3, 9)), "views has shape"),
        (lambda p: p(volume(), views=SCENE.views), "views is a list.*pack_views"),
        (lambda p: p(volume()[None][:0]), "empty"),
        (lambda p: p.adjoint(torch.zeros(2, 3, 4)), r"the projector needs \(3, 3, 4\)"),
        (lambda p: p.adjoint(torch.full((3, 3, 4), torch.inf)), r"depths\[0, 0, 0\] is inf"),
        (lambda p: p.adjoint(torch.zeros(3, 3, 4), poses().mT), "transposed"),
        (lambda p: p(volume(), poses() * torch.nan), "pose holds nan"),
        (lambda p: p(volume(), torch.diag(torch.tensor([-1.0, 1, 1, 1]))), "reflection"),
    ],
)
def test_bad_batches_cameras_and_depths_are_named(call, match):
    with pytest.raises(ContractError, match=match):
        call(Projector(SCENE.grid, SCENE.views))


def test_overflow_is_reported():
    with pytest.raises(NumericalError, match="mu is too large"):
        project(torch.full(SCENE.grid.shape, 3e38), None, SCENE.grid, SCENE.views)


def test_gradients_that_are_not_finite_flow_on_and_spoil_no_later_call():
    projector, mu = Projector(SCENE.grid, SCENE.views), volume()
    first = projector(mu)
    (first * torch.inf).sum().backward()
    assert not mu.grad.isfinite().all()
    assert torch.equal(projector(mu), first)


def test_a_pose_of_low_precision_is_told_its_cause():
    first, second = poses(2, dtype=torch.float32)
    with torch.autocast("cpu"):
        rounded = first @ second
        remedy = (first.double() @ second.double()).float()
    # TF32 keeps ten bits of each factor, as float16 does.
    for pose in (rounded, first.half().float() @ second.half().float()):
        with pytest.raises(ContractError, match=r"not rigid.*autocast and TF32"):
            project(volume(), pose, SCENE.grid, SCENE.views)
    with torch.autocast("cpu"):
        assert project(volume(), remedy, SCENE.grid, SCENE.views).dtype == torch.float32


def test_an_unchanged_volume_is_scanned_once(monkeypatch):
    scans, scan = [], bridge.Tracer.scan
    monkeypatch.setattr(bridge.Tracer, "scan", lambda *arguments: scans.append(scan(*arguments)))
    projector, mu = Projector(SCENE.grid, SCENE.views), volume().detach()
    for _ in range(3):
        projector(mu)
    assert len(scans) == 1
    projector(mu.mul_(2))
    assert len(scans) == 2


@pytest.mark.parametrize("alias", [lambda mu: mu, lambda mu: mu[:], lambda mu: mu.data, torch.Tensor.numpy])
@pytest.mark.parametrize("inference", [False, True])
def test_no_kind_of_write_leaves_a_stale_volume(alias, inference):
    projector = Projector(SCENE.grid, SCENE.views)
    with torch.inference_mode(inference):
        mu = volume().detach().clone()
        before = projector(mu)
        alias(mu)[...] *= 2
        assert torch.equal(projector(mu), 2 * before)
        alias(mu)[2, 2, 1] = torch.nan
        for _ in range(2):
            with pytest.raises(ContractError, match=r"mu\[2, 2, 1\] is nan"):
                projector(mu)


def test_a_new_volume_at_an_old_address_is_scanned():
    # The one ray misses the volume, so only a scan can find the NaN.
    projector, memory = (
        Projector(SCENE.grid, one_ray((99, 0, 0), (99, 0, 9))),
        np.ones(SCENE.grid.shape, "f4"),
    )
    projector(torch.from_numpy(memory))
    memory[0, 0, 0] = np.nan
    with pytest.raises(ContractError, match="is nan"):
        projector(torch.from_numpy(memory))


def test_too_many_rays_are_refused_before_memory_is_taken():
    with pytest.raises(ContractError, match="10,000,000,000 rays"):
        project_rays(volume(), SCENE.grid, torch.zeros(100_000, 1, 3), torch.ones(1, 100_000, 3))
    with pytest.raises(ContractError, match="the limit is"):
        project(volume(), torch.eye(4).expand(10**10, 4, 4), SCENE.grid, SCENE.views[0])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_keeps_the_workspaces_of_other_threads():
    """To drop them it would wait for their CUDA streams, which a forked child cannot."""
    cached, done, dropped = threading.Event(), threading.Event(), []

    def use_projector():
        project(volume(), None, SCENE.grid, SCENE.views)
        weakref.finalize(bridge._tracers._entries, dropped.append, True)
        cached.set()
        done.wait()

    thread = threading.Thread(target=use_projector)
    thread.start()
    cached.wait()
    if not (child := os.fork()):
        os._exit(len(dropped))
    done.set()
    thread.join()
    assert (os.waitpid(child, 0)[1], dropped) == (0, [True])


@each_device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_label_images_and_their_derivatives_are_those_of_masks(device, dtype):
    projector, ids = Projector(SCENE.grid, SCENE.views), [3, 1]
    labels = torch.randint(4, SCENE.grid.shape, generator=torch.manual_seed(0)).to(device, dtype)
    mu, pose = volume(device=device), poses(2, 1, device=device)

    def through_masks(mu, pose):
        return projector(mu, pose), torch.stack([projector((labels == one).float(), pose) for one in ids], -3)

    results = []
    for function in (lambda mu, pose: projector.with_labels(mu, labels, ids, pose), through_masks):
        depths, lengths = function(mu, pose)
        gradients = torch.autograd.grad(depths.square().sum() + lengths.sin().sum(), (mu, pose))
        tangents = torch.func.jvp(function, (mu, pose), (mu.flip(0), pose.flip(0)))[1]
        results.append((depths, lengths.double(), *gradients, *(each.double() for each in tangents)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    with pytest.raises(ContractError, match="an integer tensor is needed"):
        projector.with_labels(mu, labels.float(), ids)
