"""Optical depths against stored cases, the reference and closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.devices import targets
from support.scenes import (
    CASES,
    IDENTITY,
    KINDS,
    RULES,
    Scene,
    assert_close,
    case_scene,
    cube_scene,
    one_ray,
    random_scene,
)

from dpt.backends import Formula, coverage
from dpt.geometry import DetectorGeometry, ParallelGeometry, carm_view
from dpt.volumes import GridSpec

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION))
on_kernels = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION, reference=False))
each_rule = pytest.mark.parametrize("rule", RULES)
each_numerics = pytest.mark.parametrize("numerics", ["exact", "fast"])


@everywhere
@each_rule
@each_numerics
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_stored_cases_are_reproduced(backend, device, rule, numerics, precision):
    tolerance = max(coverage(backend, Formula.PROJECTION).tolerance[numerics], np.finfo(precision).eps)
    for case in CASES:
        depths = (
            case_scene(case)
            .on(backend, device, integration=rule, numerics=numerics, precision=precision)
            .depths()
        )
        assert depths.dtype == precision
        assert_close(depths, case["depth"]["midpoint_16" if rule == "midpoint" else rule], tolerance)


@on_kernels
@each_rule
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32), kind=st.sampled_from(KINDS), samples=st.integers(1, 70), large=st.booleans()
)
def test_random_scenes_match_the_reference(backend, device, rule, seed, kind, samples, large):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 50, 3).tolist()) if large else None
    scene = random_scene(seed, shape=shape, pixels=tuple(rng.integers(1, 12, 2).tolist()), kinds=[kind])
    expected = scene.on("reference", samples=samples, integration=rule).depths()
    for numerics, tolerance in coverage(backend, Formula.PROJECTION).tolerance.items():
        assert_close(
            scene.on(backend, device, samples, integration=rule, numerics=numerics).depths(),
            expected,
            tolerance,
        )


@everywhere
@each_rule
@pytest.mark.parametrize("side", [1, 16])
def test_a_uniform_block_gives_mu_times_the_chord(backend, device, rule, side):
    chords = {
        one_ray((0, 0, -50), (0, 0, 50)): side,
        one_ray((0, 0, 0), (0, 0, 50)): side / 2,
        one_ray((0, 50, 0), (0, 0, 0)): side / 2,
        one_ray((-50, -50, -50), (50, 50, 50)): side * 3**0.5,
        one_ray((0.1, 0, 0), (0.3, 0, 0)): 0.2,
        one_ray((0, 0, 0), (0, 0, 0)): 0,
        one_ray((0, 0, 20), (0, 0, 50)): 0,
        one_ray((side / 2, -50, 0), (side / 2, 50, 0)): side,
        ParallelGeometry((0.8, 0.6, 0), (0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1), (1, 1)): side / 0.8,
    }
    depths = cube_scene(list(chords), 0.25, side).on(backend, device, integration=rule).depths()
    assert_close(depths, 0.25 * np.array(list(chords.values())), 1e-12)


@everywhere
@each_rule
def test_a_linear_field_gives_its_value_at_the_middle_times_the_length(backend, device, rule):
    z, y, x = np.indices((16, 16, 16)) - 7.5
    ends = np.random.default_rng(0).uniform(-7.5, 7.5, (20, 2, 3))
    scene = cube_scene([one_ray(*pair) for pair in ends], 8 + x / 2 - y / 4 + z / 8)
    expected = (8 + ends.mean(axis=1) @ (1 / 2, -1 / 4, 1 / 8)) * np.linalg.norm(
        ends[:, 1] - ends[:, 0], axis=1
    )
    assert_close(scene.on(backend, device, integration=rule).depths(), expected, 1e-12)


@on_kernels
@each_rule
def test_balls_give_their_closed_forms(backend, device, rule):
    radius = np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0)
    view = carm_view(25, 15, shape=(20, 20), spacing_mm=(2, 2))
    rays = view.pixel_centre(*np.indices(view.shape)).reshape(-1, 3) - view.source_mm
    distance = np.linalg.norm(np.cross(view.source_mm, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    half_chord = np.sqrt(1 - (distance / 28) ** 2)

    def depths(mu):
        return cube_scene([view], mu, 64).on(backend, device, 300, integration=rule).depths()

    smooth = np.maximum(1 - (radius / 28) ** 2, 0) ** 2
    assert_close(depths(smooth), 28 * 16 / 15 * half_chord**5, 3e-3)
    # The grid can place a hard surface only to a fraction of a voxel.
    np.testing.assert_allclose(depths(np.clip(28.5 - radius, 0, 1)), 56 * half_chord, rtol=0, atol=1 / 3)


@on_kernels
def test_midpoint_converges_to_cell_gauss_at_second_order(backend, device):
    scene = random_scene(3, shape=(5, 6, 4), pixels=(30, 30))
    exact = scene.on(backend, device, integration="cell_gauss").depths()
    counts = [32, 64, 128, 256, 512]
    errors = [np.linalg.norm(scene.on(backend, device, count).depths() - exact) for count in counts]
    assert np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(-2, abs=0.1)


@on_kernels
@each_rule
@pytest.mark.parametrize("pose_per_view", [False, True])
def test_many_views_equal_one_at_a_time(backend, device, rule, pose_per_view):
    scene = random_scene(5, kinds=KINDS, pose_per_view=pose_per_view)
    poses = np.broadcast_to(scene.pose.reshape(-1, 12), (4, 12))
    singly = [
        scene.with_(views=view, pose=pose).on(backend, device, integration=rule).depths()
        for view, pose in zip(scene.views, poses, strict=True)
    ]
    np.testing.assert_array_equal(scene.on(backend, device, integration=rule).depths(), np.ravel(singly))


@on_kernels
def test_turning_grid_and_view_together_changes_nothing(backend, device):
    scene = random_scene(6)
    turn, grid, view = Rotation.from_euler("z", 30, degrees=True).as_matrix(), scene.grid, scene.views[0]
    turned = Scene(
        GridSpec(
            grid.shape, grid.spacing_mm, turn @ grid.origin_mm, turn @ np.reshape(grid.orientation, (3, 3))
        ),
        [
            DetectorGeometry(
                *(turn @ x for x in (view.source_mm, view.origin_mm, view.u, view.v)),
                view.spacing_mm,
                view.shape,
            )
        ],
        IDENTITY,
        scene.mu,
    )
    assert_close(
        turned.on(backend, device).depths(), scene.with_(pose=IDENTITY).on(backend, device).depths(), 1e-12
    )


@everywhere
def test_joseph_takes_the_lowest_axis_at_45_degrees(backend, device):
    """Off the diagonal's rounding, the depth is that of a ray leaning a little towards x."""
    mu = np.random.default_rng(1).random((16, 16, 16))
    leans = [1e-7, 0, -1e-14, -1e-7]
    views = [one_ray((-40.3, -40, 0.2), (39.7 + 80 * lean, 40, 0.2)) for lean in leans]
    towards_x, tie, rounded, towards_y = (
        cube_scene(views, mu).on(backend, device, integration="joseph").depths()
    )
    assert [tie, rounded] == pytest.approx([towards_x] * 2, abs=1e-4)
    assert abs(towards_y - towards_x) > 1e-2


@on_kernels
@pytest.mark.parametrize(("shape", "samples"), [((1, 2, 40_000), 100), ((3, 3, 3), 300_000)])
def test_fast_numerics_keep_their_tolerance_beyond_the_reach_of_fp32(backend, device, shape, samples):
    grid = GridSpec(shape, (1, 1, 1))
    far = shape[2] - 1.3
    scene = Scene(grid, [one_ray((far, -9, 0), (far + 0.1, 9, 0))], IDENTITY, np.arange(grid.voxels) % 2)
    assert_close(
        scene.on(backend, device, samples, numerics="fast").depths(),
        scene.on("reference", samples=samples).depths(),
        1e-4,
    )
