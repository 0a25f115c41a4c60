"""Derivatives against central differences, stored cases, the reference and the adjoint identity."""

from functools import cache

import numpy as np
import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import targets
from support.scenes import CASES, KINDS, RULES, assert_close, case_scene, cube_scene, one_ray, random_scene

from dpt.backends import Formula, coverage
from dpt.contracts import NumericalError
from dpt.geometry import ParallelGeometry, carm_view, pack_pose, se3_exp
from dpt.projection import projection_vjp

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION_POSE_VJP))
on_kernels = pytest.mark.parametrize(
    ("backend", "device"), targets(Formula.PROJECTION_POSE_VJP, reference=False)
)
each_rule = pytest.mark.parametrize("rule", RULES)
each_numerics = pytest.mark.parametrize("numerics", ["exact", "fast"])


def seeds_for(scene):
    return np.random.default_rng(9).normal(size=sum(view.pixels for view in scene.views))


@cache
def central_differences(rule, kind, step=1e-7):
    """The scene, and the reference's differences for each ray: six local ones, and twelve for R and t."""
    scene = random_scene(11, shape=(4, 5, 3), pixels=(4, 5), kinds=[kind])
    matrix = np.vstack([np.column_stack([scene.pose[:9].reshape(3, 3), scene.pose[9:]]), (0, 0, 0, 1)])

    def slope(move):
        ahead, behind = (
            scene.with_(pose=move(h)).on("reference", integration=rule).depths() for h in (step, -step)
        )
        return (ahead - behind) / (2 * step)

    local = [slope(lambda h, axis=axis: pack_pose(matrix @ se3_exp(h * axis))) for axis in np.eye(6)]
    twelve = [slope(lambda h, axis=axis: scene.pose + h * axis) for axis in np.eye(12)]
    return scene, np.transpose(local), np.transpose(twelve)


@everywhere
@each_rule
@pytest.mark.parametrize("kind", KINDS)
def test_pose_derivatives_match_central_differences(backend, device, rule, kind):
    scene, local, twelve = central_differences(rule, kind)
    projector, seeds = scene.on(backend, device, integration=rule), seeds_for(scene)
    assert_close(projector.sensitivities(seeds), seeds[:, None] * local, 1e-6)
    assert_close(projector.vjp(seeds), seeds @ local, 1e-6)
    assert_close(projector.vjp(seeds, "out_pose_matrix"), seeds @ twelve, 1e-6)


@everywhere
def test_stored_gradients_are_reproduced(backend, device):
    for case in (case for case in CASES if "pose_gradient_of_sum_cell_gauss" in case):
        gradient = case_scene(case).on(backend, device, integration="cell_gauss").vjp(np.ones(35))
        assert_close(gradient, case["pose_gradient_of_sum_cell_gauss"], 1e-6)


@on_kernels
@each_rule
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), large=st.booleans(), pose_per_view=st.booleans())
def test_random_scenes_match_the_reference(backend, device, rule, seed, large, pose_per_view):
    scene = random_scene(
        seed, shape=(19, 35, 23) if large else None, pixels=(3, 5), kinds=KINDS, pose_per_view=pose_per_view
    )
    seeds = seeds_for(scene)
    calls = {
        Formula.PROJECTION_POSE_VJP: lambda projector: projector.vjp(seeds),
        Formula.PROJECTION_VOLUME_VJP: lambda projector: projector.vjp(seeds, "out_mu"),
        Formula.PROJECTION_SENSITIVITIES: lambda projector: projector.sensitivities(seeds),
    }
    for formula, call in calls.items():
        expected = call(scene.on("reference", integration=rule))
        for numerics, tolerance in coverage(backend, formula).tolerance.items():
            assert_close(
                call(scene.on(backend, device, integration=rule, numerics=numerics)), expected, tolerance
            )


@everywhere
@each_rule
@each_numerics
def test_the_volume_gradient_is_the_transpose(backend, device, rule, numerics):
    scene = random_scene(2, shape=(18, 21, 34), pixels=(9, 10), kinds=KINDS)
    projector = scene.on(backend, device, integration=rule, numerics=numerics, precision="float32")
    seeds = np.abs(seeds_for(scene))
    assert projector.depths() @ seeds == pytest.approx(
        np.float64(scene.mu) @ projector.vjp(seeds, "out_mu"), rel=1e-5
    )


@on_kernels
@each_rule
@pytest.mark.parametrize("pose_per_view", [False, True])
def test_sensitivities_sum_to_the_vjp_through_every_level_of_the_tree(backend, device, rule, pose_per_view):
    scene = random_scene(4, pixels=(270, 257), kinds=["outside", "parallel"], pose_per_view=pose_per_view)
    projector, seeds = scene.on(backend, device, 3, integration=rule), seeds_for(scene)
    sums = projector.sensitivities(seeds).reshape(scene.pose.size // 12, -1, 6).sum(axis=1)
    assert_close(projector.vjp(seeds), sums.ravel(), 1e-11)


@pytest.mark.parametrize("rule", RULES)
def test_tile_reductions_hold_with_cooperating_lanes(cooperating_lanes, rule):
    scene = random_scene(4, pixels=(13, 23), kinds=KINDS[:3])
    seeds = seeds_for(scene)
    assert_close(
        scene.on("portable", integration=rule).vjp(seeds),
        scene.on("simd", integration=rule).vjp(seeds),
        1e-11,
    )


def test_upper_levels_of_the_tree_hold_with_cooperating_lanes(cooperating_lanes):
    scene = random_scene(4, pixels=(1, 2), kinds=["outside"] * 150)
    projector, seeds = scene.on("simd"), seeds_for(scene)
    assert_close(projector.vjp(seeds), projector.sensitivities(seeds).sum(axis=0), 1e-11)


@everywhere
@each_rule
@each_numerics
def test_axis_aligned_and_grazing_rays_give_finite_derivatives(backend, device, rule, numerics):
    views = [
        one_ray((0.5, 0.5, -50), (0.5, 0.5, 50)),
        one_ray((8, -50, 0), (8, 50, 0)),
        one_ray((8, -50, 8), (8, 50, 8)),
        one_ray((8 - 1e-9, -50, 0), (8 + 1e-9, 50, 0)),
        one_ray((0, 16, 0), (16, 0, 0)),
        one_ray((0, 16 - 1e-12, 0), (16, 0, 0)),
        one_ray((-50, -50, -50), (50, 50, 50)),
        one_ray((1, 2, 3), (1, 2, 3)),
        one_ray((0, 0, 8), (0, 0, 50)),
        one_ray((-50, 0, 0), (50, 1e-300, 0)),
        ParallelGeometry((np.cos(np.pi / 2), 1, 0), (-8, 0, 0), (1, 0, 0), (0, 0, 1), (1, 1), (1, 1)),
    ]
    projector = cube_scene(views, np.random.default_rng(0).random((16, 16, 16))).on(
        backend, device, integration=rule, numerics=numerics
    )
    seeds = np.ones(len(views))
    for result in (projector.sensitivities(seeds), projector.vjp(seeds), projector.vjp(seeds, "out_mu")):
        assert np.isfinite(result).all() and result.any()


@everywhere
@each_rule
def test_missed_rays_and_zero_seeds_give_zero(backend, device, rule):
    projector = cube_scene([carm_view(20, 10, shape=(6, 6), spacing_mm=(6, 6))]).on(
        backend, device, integration=rule
    )
    seeds, hit = np.arange(36) % 2, projector.depths() > 0
    assert not hit.all()
    np.testing.assert_array_equal(projector.sensitivities(seeds).any(axis=1), hit & (seeds != 0))


@everywhere
def test_accumulate_adds_to_both_outputs(backend, device):
    scene = random_scene(7)
    projector, seeds = scene.on(backend, device), seeds_for(scene)
    out_pose, out_mu = projector.array(np.ones(6)), projector.array(np.ones(scene.mu.size), wp.float32)
    projection_vjp(
        projector.mu,
        projector.pose,
        adj_L=projector.array(seeds),
        workspace=projector.workspace,
        out_pose=out_pose,
        out_mu=out_mu,
        accumulate=True,
    )
    assert_close(out_pose.numpy(), 1 + projector.vjp(seeds), 1e-14)
    assert_close(out_mu.numpy(), 1 + projector.vjp(seeds, "out_mu"), 1e-5)


@everywhere
@each_numerics
def test_overflow_while_summing_the_volume_gradient_is_caught(backend, device, numerics):
    """Each ray's share fits FP32, but not their sum."""
    projector = cube_scene([one_ray((0, 0, -5), (0, 0, 5))] * 4, side=1).on(
        backend, device, numerics=numerics
    )
    with pytest.raises(NumericalError, match="volume gradient"):
        projector.vjp(np.full(4, 2e38), "out_mu")
    projector.vjp(np.full(4, 2e38), "out_mu", validate=False)
    with pytest.raises(NumericalError, match="volume gradient"):
        projector.workspace.check_status()
