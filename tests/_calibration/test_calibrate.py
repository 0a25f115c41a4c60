"""The scans are exact chords through solids, with faults that the calibration's model did not make."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.flawed_scans import AXIS_OF_WIDTH, ROLL_DEG, flawed_scan
from support.scans import ball_depths, moved_views

import dpt
from dpt.contracts import ContractError
from dpt.geometry import circular_views

SIZE = {"columns": 47, "rows": 20, "views": 40}
POINTS = np.random.default_rng(0).uniform(-1, 1, (30, 3)) * (5, 5, 3)
BALLS = [((0.5, -1, 0), 6.5), *((point * 0.8, 1.2) for point in POINTS[:9])]
CONE = {"spacing_mm": (1.2, 1.2), "source_to_isocentre_mm": 40, "source_to_detector_mm": 120}
BEAMS = {
    "cone": CONE,
    "cylinder": CONE | {"detector_radius_mm": 120},
    "parallel": {"spacing_mm": (0.4, 0.4), "parallel": True},
}


@cache
def scan(*flaws, phantom="core", **options):
    return flawed_scan(phantom, flaws, **SIZE | options)


def orbit(beam="cone", arc_deg=360, rows=20, count=40):
    return circular_views(np.arange(count) * arc_deg / count, shape=(rows, 47), **BEAMS[beam])


def scan_balls(views):
    return sum(ball_depths(views, centre, radius) for centre, radius in BALLS)


def measure_miss(views, true_views, points=POINTS):
    misses = [one.project(points) - true.project(points) for one, true in zip(views, true_views, strict=True)]
    return np.linalg.norm(misses, axis=-1).mean()


def test_the_axis_and_the_roll_are_found_through_other_flaws():
    flawed = scan("axis", "roll", "rings", "drift", "hardening")
    found = dpt.calibrate(flawed.depths, flawed.views)
    assert found.trusted
    assert found.axis_shift_pixels == pytest.approx(-AXIS_OF_WIDTH * SIZE["columns"], abs=0.1)
    assert found.roll_deg == pytest.approx(ROLL_DEG, abs=0.2)
    assert measure_miss(found.views, flawed.true_views) < 0.1
    assert found.motion is None
    assert "Axis shift: +" in str(found)
    assert "Left alone: the distances" in str(found)


def test_a_sound_scan_keeps_its_views():
    sound = scan()
    found = dpt.calibrate(sound.depths, sound.views, motion=True)
    assert found.trusted
    assert found.views == tuple(sound.views)
    assert (found.axis_shift_pixels, found.motion_pixels) == (0, 0)


@pytest.mark.parametrize(
    ("beam", "arc_deg", "rows"), [("cone", 220, 1), ("cylinder", 360, 3), ("parallel", 180, 2)]
)
def test_the_axis_is_found_in_other_beams_and_few_rows_leave_the_roll_alone(beam, arc_deg, rows):
    true = orbit(beam, arc_deg, rows, count=60)
    given = [view._resample(0, 3.4, view.shape) for view in true]
    found = dpt.calibrate(scan_balls(true), given)
    assert measure_miss(found.views, true, POINTS * (1, 1, 0)) < 0.2
    assert found.roll_deg is None
    assert "fewer than 8 rows" in str(found)


def test_a_scan_that_turned_the_other_way_is_found_on_a_detector_on_its_side():
    true, given = (
        [replace(view, u=view.v, v=view.u, shape=view.shape[::-1]) for view in orbit(arc_deg=arc_deg)]
        for arc_deg in (-360, 360)
    )
    found = dpt.calibrate(scan_balls(true), given)
    assert found.reversed
    assert measure_miss(found.views, true) < 0.1


def test_an_axis_far_from_the_middle_is_found_though_the_object_is_cut_off():
    whole = scan(columns=64, rows=4)
    true = [replace(view, shape=(4, 46)) for view in whole.views]
    found = dpt.calibrate(whole.depths[..., :46], [view._resample(0, 9, view.shape) for view in true])
    assert found.axis_shift_pixels == pytest.approx(9, abs=0.1)


def roll_detector(views, roll_deg):
    rolled = []
    for view in views:
        turn = Rotation.from_rotvec(roll_deg * np.cross(view.u, view.v), degrees=True)
        u, v = turn.apply([view.u, view.v])
        rolled.append(replace(view, u=u, v=v, origin_mm=view.centre_mm - 0.4 * (23 * u + 9.5 * v)))
    return rolled


@pytest.mark.parametrize(("arc_deg", "roll_deg", "noise"), [(180, 4, 0), (-180, -1.5, 0.01), (220, 2, 0.01)])
def test_a_roll_is_found_without_a_full_turn_of_a_parallel_beam(arc_deg, roll_deg, noise):
    given = orbit("parallel", arc_deg)
    true = roll_detector(given, roll_deg)
    depths = scan_balls(true)
    depths += noise * depths.max() * np.random.default_rng(0).standard_normal(depths.shape)
    found = dpt.calibrate(depths, given)
    assert found.roll_deg == pytest.approx(roll_deg, abs=0.2)
    assert found.tilt_deg is None


def test_the_doubt_in_a_roll_is_told_where_opposite_views_differ():
    given = orbit("parallel", 180)
    depths = scan_balls(given)
    depths[-2:] *= 0.6
    found = dpt.calibrate(depths, given)
    assert any("the roll to better than" in clause for clause in found.undetermined)


def test_an_object_that_jitters_along_the_axis_is_followed():
    given, heights = orbit("parallel", 180), np.random.default_rng(0).normal(0, 0.5, 40)
    true = [moved_views([view], np.eye(3), (0, 0, -z))[0] for view, z in zip(given, heights, strict=True)]
    found = dpt.calibrate(scan_balls(true), given, motion=True)
    np.testing.assert_allclose(found.motion[:, 2, 3], heights - heights.mean(), atol=0.1)


def test_an_axis_that_leans_towards_the_source_is_found():
    given = orbit()
    leans = Rotation.from_rotvec(2.5 * np.array([view.u for view in given]), degrees=True).as_matrix()
    true = [moved_views([view], lean)[0] for view, lean in zip(given, leans, strict=True)]
    found = dpt.calibrate(scan_balls(true), given)
    assert abs(found.tilt_deg) == pytest.approx(2.5, abs=0.3)
    assert measure_miss(found.views, true) < 0.2 * measure_miss(given, true)


def test_motion_is_found_and_the_volume_stays_in_place():
    given, times = orbit(), 2 * np.pi * np.arange(40)[:, None] / 40
    shifts = 0.4 * np.sin(times * (3, 2, 2) + (0, 1, 2))
    turns = Rotation.from_rotvec(0.02 * np.cos(times * (2, 3, 1))).as_matrix()
    true = [moved_views([view], *move)[0] for view, *move in zip(given, turns, shifts, strict=True)]
    found = dpt.calibrate(scan_balls(true), given, motion=True)
    assert measure_miss(found.views, true) < 0.25 < measure_miss(given, true) / 3
    # Seeing the moved object in a given view is seeing the still one in the found view.
    moved = POINTS @ found.motion[7, :3, :3].T + found.motion[7, :3, 3]
    np.testing.assert_allclose(given[7].project(moved), found.views[7].project(POINTS), atol=0.2)


def test_a_hardened_object_that_only_slides_is_given_no_rotation():
    given, shifts = orbit(), np.linspace(-0.6, 0.6, 40)[:, None] * (1, -0.5, 0.7)
    true = [moved_views([view], np.eye(3), shift)[0] for view, shift in zip(given, shifts, strict=True)]
    found = dpt.calibrate(np.log1p(4 * scan_balls(true)), given, motion=True)
    assert Rotation.from_matrix(found.motion[:, :3, :3]).magnitude().max() < 1e-4
    assert measure_miss(found.views, true) < 0.15
    columns = [view.project(np.zeros(3))[1] for view in true]
    assert found.axis_shift_pixels == pytest.approx(np.mean(columns) - 23, abs=0.1)


def test_a_tube_on_the_axis_shows_the_shift_and_not_the_direction():
    tube = scan("axis", phantom="tube", rows=8)
    found = dpt.calibrate(tube.depths, tube.views)
    assert measure_miss(found.views, tube.true_views) < 0.1
    assert (found.reversed, found.tilt_deg) == (None, None)


@pytest.mark.parametrize("motion", [False, True])
@pytest.mark.parametrize(
    ("name", "reason"),
    [("zeros", "blank"), ("air", "noise"), ("noise", "noise"), ("arc", "half a turn"), ("few", "angles")],
)
def test_a_scan_that_shows_nothing_is_not_trusted(name, reason, motion):
    depths, views = scan().depths, scan().views
    depths, views = {
        "zeros": (0 * depths, views),
        "air": (scan(phantom="nothing").depths, views),
        "noise": (np.random.default_rng(0).standard_normal(depths.shape), views),
        "arc": (depths[:12], views[:12]),
        "few": (depths[::4], views[::4]),
    }[name]
    found = dpt.calibrate(depths, views, motion=motion)
    assert not found.trusted
    assert reason in found.reason
    assert found.views == tuple(views)


def test_images_in_the_wrong_order_are_not_trusted():
    depths = np.random.default_rng(0).permutation(scan(phantom="part", rows=4).depths)
    found = dpt.calibrate(depths, scan(phantom="part", rows=4).views)
    assert not found.trusted
    assert "Not trusted, so the views are unchanged" in str(found)


def test_bad_arguments_are_refused():
    depths, views = scan().depths.copy(), scan().views
    with pytest.raises(ContractError, match="39 images"):
        dpt.calibrate(depths[1:], views)
    with pytest.raises(ContractError, match="motion"):
        dpt.calibrate(depths, views, motion="yes")
    depths[3, 4, 5] = np.inf
    with pytest.raises(ContractError, match="view 3"):
        dpt.calibrate(depths, views)
