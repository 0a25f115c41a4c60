"""The rendering job, on inputs that trip other renderers."""

import numpy as np
import pytest
from scipy.ndimage import center_of_mass

import dpt
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, carm_view, se3_exp
from dpt.volumes import GridSpec

GRID = GridSpec((21, 31, 41), (1.0, 1.5, 2.0), (-20, -22.5, -20))


def block(value=0.02, units="per_mm", grid=GRID):
    return dpt.Volume(np.full(grid.shape, value), grid, units)


def bead(ix, iy, iz):
    values = np.zeros(GRID.shape)
    values[iz, iy, ix] = 1
    return dpt.Volume(values, GRID, "per_mm"), (GRID.affine @ (ix, iy, iz, 1))[:3]


@pytest.mark.parametrize("integration", ["joseph", "cell_gauss", "midpoint"])
def test_one_bright_voxel_lands_on_its_analytic_projection(integration):
    volume, position = bead(30, 7, 14)
    pose = se3_exp((1, -2, 3, 0.1, 0.2, -0.3))
    view = carm_view(30, 10, shape=(260, 300), spacing_mm=(0.25, 0.3))
    image = dpt.render(volume, view, pose, integration=integration)
    assert center_of_mass(image) == pytest.approx(view.project((pose @ (*position, 1))[:3]), abs=0.02)


@pytest.mark.parametrize(
    ("view", "position", "side"),
    [
        (carm_view(0), (35, 15, 10), +1),
        (carm_view(180, mirror=True), (35, 15, 10), +1),
        (carm_view(90), (20, 28, 10), +1),
        (carm_view(-90), (20, 28, 10), -1),
    ],
    ids=[
        "left is on the right in PA",
        "and in AP",
        "the back is on the right in LAO",
        "and on the left in RAO",
    ],
)
def test_beads_are_where_a_radiologist_expects(view, position, side):
    column = center_of_mass(dpt.render(bead(*position)[0], view))[1]
    assert side * (column - 255.5) > 10


def test_shapes_follow_the_views_and_poses():
    views = [carm_view(angle, shape=(5, 8), spacing_mm=(7, 9)) for angle in (0, 50)]
    poses = np.array([np.eye(4), se3_exp((3, 0, 0, 0, 0.4, 0))])
    stack = dpt.render(block(), views, poses)
    assert (stack.shape, stack.dtype, dpt.render(block(), views[:1]).shape) == (
        (2, 5, 8),
        np.float32,
        (1, 5, 8),
    )
    np.testing.assert_array_equal(stack[1], dpt.render(block(), views[1], poses[1]))


def test_hu_map_to_physical_depths_whatever_else_the_volume_holds():
    ray = carm_view(shape=(1, 1))
    depths = [dpt.render(block(hu, "hu"), ray).item() for hu in (-3024, -1000, -900, -800, 0)]
    assert depths == pytest.approx(np.array([0, 0, 0.1, 0.2, 1]) * 0.01929 * 46.5, rel=1e-5)
    metal = block(0, "hu")
    metal.values[0, 0, 0] = 30_000
    assert dpt.render(metal, ray).item() == depths[-1]


def test_thick_slices_on_fine_pixels_leave_no_stripes():
    grid = GridSpec((24, 100, 100), (0.7, 0.7, 2.5), (-34.65, -34.65, -28.75))
    ramp = np.broadcast_to(np.linspace(0.01, 0.03, 24)[:, None, None], grid.shape)
    image = dpt.render(
        dpt.Volume(ramp, grid, "per_mm"), carm_view(10, 5, shape=(200, 8), spacing_mm=(0.2, 0.2))
    )
    steps = np.diff(image[:, 4])
    assert np.abs(np.diff(steps)).max() < 0.01 * np.abs(steps).mean()


def _facing(source_y, detector_y, x=0.0, pitch=1.0):
    return DetectorGeometry(
        (x, source_y, 0), (x, detector_y, 0), (1, 0, 0), (0, 0, 1), (pitch, pitch), (8, 8)
    )


@pytest.mark.parametrize(
    ("grid", "view", "reason"),
    [
        (GRID, _facing(100, 1100), "behind the source"),
        (GRID, _facing(-1000, -100), "beyond the detector"),
        (GRID, _facing(-800, 200, x=300), "off to one side"),
        (
            GridSpec((9, 9, 9), (9, 9, 9), (50, 50, 50)),
            _facing(-0.8, 0.2, pitch=1e-3),
            "view is likely in metres",
        ),
        (GridSpec((9, 9, 9), (1e-3,) * 3, (-0.1, 0, 0)), _facing(-800, 200), "volume is likely in metres"),
    ],
)
def test_a_view_that_misses_says_why(grid, view, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not dpt.render(block(grid=grid), view).any()


@pytest.mark.filterwarnings("error")
def test_air_is_not_mistaken_for_a_miss():
    assert not dpt.render(block(0), carm_view(shape=(8, 8))).any()


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"volume": np.ones((3, 3, 3))}, "Volume is needed"),
        ({"volume": block(np.nan)}, "is nan"),
        ({"volume": block(5, "unknown")}, "units"),
        ({"pose": 2 * np.eye(4)}, "pose"),
        ({"pose": se3_exp((1, 2, 3, 0, 0, 0)).T}, "transposed"),
        ({"pose": np.array([np.eye(4)] * 3)}, "pose has shape"),
        ({"views": "ap"}, "DetectorGeometry"),
    ],
)
def test_bad_input_is_named(arguments, match):
    with pytest.raises(ContractError, match=match):
        dpt.render(**{"volume": block(), "views": carm_view(shape=(4, 4))} | arguments)
