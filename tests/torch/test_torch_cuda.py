"""Streams, graphs and torch's modes, with CPU tensors lent to the emulated card."""

import gc
import threading

import numpy as np
import pytest
import torch
import warp as wp
from support.processes import run_python
from support.scenes import assert_close, random_scene
from support.torch_card import LentCard

from dpt.contracts import ContractError
from dpt.geometry import pack_views
from dpt.spectral import SpectralSpec
from dpt.torch import (
    Projector,
    expected_signal,
    grid_h0_persistence,
    h0_persistence,
    project_rays,
    se3_exp,
)

pytestmark = pytest.mark.cuda
SCENE = random_scene(2, shape=(4, 5, 3), pixels=(3, 4), kinds=["outside", "source_inside", "parallel"])
MU = torch.tensor(SCENE.mu.reshape(SCENE.grid.shape))
POSE, SEEDS = se3_exp(torch.full((6,), 0.1)), torch.linspace(-1, 2, 36).view(3, 3, 4)


@pytest.fixture
def card(driver):
    return LentCard(driver)


@pytest.fixture
def projector(request):
    """A module whose scene no other test has, so that it starts without a workspace."""
    return Projector(SCENE.grid, SCENE.views, samples_per_ray=sum(request.node.name.encode()))


def step(projector, mu, pose):
    depths = projector(mu.requires_grad_(), pose.requires_grad_())
    return depths.detach(), *torch.autograd.grad(depths, (mu, pose), SEEDS)


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one.detach(), other.detach().numpy(), 1e-4)


def test_cameras_rays_and_their_derivatives_match_the_cpu(card, projector):
    def results():
        mu, pose = MU.clone().requires_grad_(), POSE.clone().requires_grad_()
        cameras = torch.tensor(pack_views(SCENE.views)).float().requires_grad_()
        rays = torch.randn(2, 7, 3, generator=torch.manual_seed(0)).mul(3).requires_grad_()
        depths, along_rays = projector(mu, pose, views=cameras), project_rays(mu, SCENE.grid, *rays)
        loss = depths.square().sum() + along_rays.square().sum()
        change = torch.func.jvp(lambda p, c: projector(MU, p, views=c), (pose, cameras), (pose, cameras))[1]
        gradients = torch.autograd.grad(loss, (mu, pose, cameras, rays))
        return depths, along_rays, change, projector.adjoint(SEEDS, pose), *gradients

    expected = results()
    with card.installed():
        assert_all_close(results(), expected)


def test_a_checked_step_waits_once_and_an_unchecked_one_never(card, driver):
    for validate in (True, False):
        projector = Projector(SCENE.grid, SCENE.views, validate=validate)
        with card.installed():
            step(projector, MU.clone(), POSE.clone())
            with driver.counting() as counts:
                step(projector, MU.clone(), POSE.clone())
        assert (counts["waits"], counts["allocations"], counts["bytes_uploaded"]) == (validate, 0, 0)


def test_the_checks_find_faults_on_the_card(card, projector):
    with card.installed():
        with pytest.raises(ContractError, match="is nan"):
            projector(MU * torch.nan)
        with pytest.raises(ContractError, match="not rigid"):
            projector(MU, torch.diag(torch.tensor([2.0, 1, 1, 1])))


@pytest.mark.parametrize("one_stream", [False, True], ids=["torch.cuda.graph", "reduce-overhead"])
def test_a_graph_replays_new_values_long_after_other_scenes_have_come(card, projector, one_stream):
    # Cudagraph trees warm up on the stream that they capture; users of torch.cuda.graph take another.
    mu, pose = MU.clone(), POSE.clone()
    moved = se3_exp(torch.full((6,), -0.2))
    expected = step(projector, 3 * MU, moved)
    with card.installed():
        with card.on_stream() as stream:
            step(projector, mu, pose)
        with card.graph(stream if one_stream else None) as replay:
            results = step(projector, mu, pose)
        for samples in range(1, 19):
            Projector(SCENE.grid, SCENE.views, samples_per_ray=samples)(MU)
        gc.collect()
        with torch.no_grad():
            mu *= 3
            pose.copy_(moved)
        replay()
        assert_all_close(results, expected)
        assert_all_close(step(projector, mu, pose), expected)


def test_a_capture_without_a_warm_up_says_what_to_do(card, projector):
    with card.installed(), card.graph(), pytest.raises(ContractError, match="once before the capture"):
        projector(MU)


def test_the_other_functions_can_be_captured_or_say_why_not(card):
    spec = SpectralSpec([40, 80], [[0.03, 0.02]])
    paths, photons = torch.ones(1, 5, requires_grad=True), torch.ones(2)
    distances = torch.cdist(*[torch.rand(1, 6, 2, generator=torch.manual_seed(0))] * 2)
    expected = expected_signal(2 * paths, photons, spec)
    with card.installed():
        expected_signal(paths, photons, spec)
        edges = h0_persistence(distances)[0]
        grid_h0_persistence(MU)
        with card.graph() as replay:
            signal = expected_signal(paths, photons, spec)
            with pytest.raises(ContractError, match="cannot be captured"):
                grid_h0_persistence(MU)
        paths.data *= 2
        replay()
    assert_all_close([signal], [expected])
    assert torch.equal(edges, h0_persistence(distances)[0])


def test_a_side_stream_stays_registered_when_workspaces_are_dropped(card, driver):
    expected = Projector(SCENE.grid, SCENE.views)(MU)
    with card.installed(), card.on_stream() as stream:
        modules = [
            Projector(SCENE.grid, SCENE.views, samples_per_ray=n, validate=False) for n in range(1, 20)
        ]
        images = [module(MU) for module in modules]
        gc.collect()
        card.synchronize()
    assert stream in driver._registered
    assert_all_close(images, [expected] * len(images))


def test_a_thread_that_ends_waits_before_its_workspaces_are_freed(card):
    projector, images = Projector(SCENE.grid, SCENE.views, validate=False), []
    with card.installed(), card.on_stream():
        thread = threading.Thread(target=lambda: images.append(projector(MU)))
        thread.start()
        thread.join()
        gc.collect()
        card.synchronize()
    assert_all_close(images, [projector(MU)])


def test_deterministic_mode_refuses_or_warns_of_atomics(card, projector, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    expected = step(projector, MU.clone(), POSE.clone())
    with card.installed():
        pose = POSE.clone().requires_grad_()
        assert_all_close(torch.autograd.grad(projector(MU, pose), pose, SEEDS), expected[2:])
        with pytest.raises(RuntimeError, match="volume gradient does not have a deterministic"):
            step(projector, MU.clone(), POSE.clone())
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="deterministic"):
            assert_all_close(step(projector, MU.clone(), POSE.clone()), expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_fp64_pose_warns_of_exact_numerics_unless_they_were_chosen(card, projector):
    pose = torch.tensor(np.eye(4))
    with card.installed():
        assert Projector(SCENE.grid, SCENE.views, numerics="fast")(MU, pose).dtype == torch.float64
        with pytest.raises(UserWarning, match=r"FP64 tensor.*exact numerics"):
            projector(MU, pose)


def test_tensors_on_an_old_card_name_the_need(card, projector, monkeypatch):
    monkeypatch.setattr(wp.get_device("cuda:0"), "arch", 70)
    with card.installed(), pytest.raises(ContractError, match=r"compute capability 7\.0"):
        projector(MU)


def test_tensors_under_an_old_driver_name_the_need(driver):
    finished = run_python("""
        import torch
        from support import emulator, torch_card
        from dpt.torch import h0_persistence
        with torch_card.LentCard(emulator.install(version=12040)).installed():
            h0_persistence(torch.zeros(1, 2, 2))
    """)
    assert "install driver R580" in finished.stderr
