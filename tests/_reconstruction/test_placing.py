"""The axis and the stacks' offsets, which are moved when they are wrong and only then."""

from dataclasses import replace

import numpy as np
import pytest
from support.scans import MU, rod_depths
from support.travelling_scans import BALLS, BEAMS, GRID, balls, errors, helix, rms, stacks

import dpt
from dpt._reconstruction.axis import slide_detectors
from dpt._reconstruction.placing import place_views
from dpt._runtime.devices import resolve_device
from dpt._scan import as_scan
from dpt.contracts import InputNotice, ResultNotice
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.io import load_scan


def circle(count, arc, beam, **options):
    return circular_views(np.arange(count) * arc / count, **{"shape": (4, 96), **BEAMS[beam], **options})


SCANS = {
    "15 views of half a turn": lambda: circle(15, 180, "parallel"),
    "15 views of a turn": lambda: circle(15, 360, "flat"),
    "short": lambda: circle(40, 220, "curved"),
    "helix": lambda: helix(1, step=8),
    "stacks": lambda: stacks("flat", angles=range(0, 360, 12)),
    "laminography": lambda: circle(40, 360, "parallel", tilt_deg=30, shape=(20, 96)),
}


def placed(depths, views, **changes):
    noisy = depths + np.random.default_rng(0).normal(0, 0.01, depths.shape)
    return place_views(replace(as_scan(noisy, views), **changes), resolve_device("cpu"))


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.filterwarnings("error")
def test_an_axis_that_the_file_leaves_open_is_moved_only_if_it_is_wrong(name):
    views = Trajectory.of(SCANS[name]())
    assert placed(balls(views), views, places_axis=False).views == tuple(views)
    true = slide_detectors(views, 4.4)
    with pytest.warns(InputNotice) as notices:
        found = placed(balls(true), views, places_axis=False)
    assert "does not place the rotation axis; it was found at column 5" in str(notices[0].message)
    np.testing.assert_allclose(found.trajectory.origins, true.origins, atol=0.2)


@pytest.mark.parametrize(("count", "arc"), [(90, 180), (60, 200), (40, 360)])
@pytest.mark.parametrize("shift", [0, 4.4])
@pytest.mark.filterwarnings("ignore:the file does not place")
def test_a_flawed_column_does_not_pass_for_the_axis(count, arc, shift):
    views = Trajectory.of(circle(count, arc, "parallel"))
    depths = balls(true := slide_detectors(views, shift))
    depths[..., 30] += 3 * depths.max()
    found = placed(depths, views, places_axis=False)
    np.testing.assert_allclose(found.trajectory.origins, true.origins, atol=0.2)


def test_an_axis_that_was_placed_stays_and_one_that_cannot_be_found_is_named():
    views = Trajectory.of(circle(40, 360, "flat"))
    assert placed(balls(slide_detectors(views, 4)), views).views == tuple(views)
    with pytest.warns(ResultNotice, match=r"stays at column 47\.5"):
        assert placed(np.zeros((40, 4, 96)), views, places_axis=False).views == tuple(views)


def test_the_tooth_s_axis_is_found_by_default(data):
    with pytest.warns(InputNotice, match=r"found at column 29[56]\."):
        dpt.reconstruct(
            scan := load_scan(data / "scans" / "tooth.h5", spacing_mm=1),
            dpt.grid_for(scan.views, sizes=(8, 8, 1)),
        )


@pytest.mark.parametrize("beam", ["flat", "parallel"])
def test_stacks_whose_offsets_are_two_pixels_wrong_leave_no_seam(beam):
    true = stacks(beam, [(1.2, 0, 1.6), (0, 0, 0), (0, -1.2, -1.6)])
    depths = balls(true)
    with pytest.warns(InputNotice, match="stacks were moved"):
        found = dpt.reconstruct(depths, stacks(beam), GRID)
    assert rms(errors(found)) < 1.2 * rms(errors(known := dpt.reconstruct(depths, true, GRID)))
    assert rms(found.values - known.values) < 0.01 * MU


@pytest.mark.parametrize("listed", [BALLS, [((0, 0, 0), 1, 0)]], ids=["balls", "air"])
@pytest.mark.filterwarnings("error")
def test_stacks_that_are_right_stay(listed):
    views = stacks("flat", angles=range(0, 360, 6))
    assert placed(balls(views, listed), views).views == tuple(views)


@pytest.mark.parametrize("step", [3.2, 5, 9])
@pytest.mark.filterwarnings("error")
def test_stacks_of_an_upright_rod_stay_however_thin_their_overlap(step):
    views = [
        v for z in (0, step) for v in circle(30, 180, "parallel", shape=(12, 48), isocentre_mm=(0, 0, z))
    ]
    scan = as_scan(rod_depths(views, (2, 1), 9), views)
    assert place_views(scan, resolve_device("cpu")) is scan
