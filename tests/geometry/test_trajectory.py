"""A trajectory's arrays against the views that it stands for."""

import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.geometry import circular_views, helical_views, pack_views, se3_exp
from dpt.geometry._trajectory import Trajectory

CONE = {"source_to_isocentre_mm": 200, "source_to_detector_mm": 350}
BEAMS = {"cone": CONE, "parallel": {"parallel": True}, "cylinder": {**CONE, "detector_radius_mm": 300}}
DETECTOR = {"shape": (12, 30), "spacing_mm": (2, 3), "offset_mm": (5, 1), "isocentre_mm": (3, -4, 5)}
POINTS = np.random.default_rng(0).normal(0, 10, (5, 3))


@pytest.fixture(params=BEAMS)
def views(request):
    return circular_views(np.arange(0, 200, 10), **DETECTOR, **BEAMS[request.param])


def test_pixels_and_images_are_those_of_the_views(views):
    trajectory = Trajectory.of(views)
    assert tuple(trajectory) == views
    np.testing.assert_allclose(
        trajectory.points(2.5, 21), [v.pixel_centre(2.5, 21) for v in views], atol=1e-9
    )
    np.testing.assert_allclose(trajectory.project(POINTS), [v.project(POINTS) for v in views], atol=1e-9)
    np.testing.assert_allclose(
        pack_views(trajectory.bin(3, 3)), pack_views([v.bin(3) for v in views]), atol=1e-9
    )


def test_a_selection_keeps_its_views(views):
    chosen = Trajectory.of(views)[np.array([7, 2])]
    assert tuple(chosen) == (views[7], views[2])


@pytest.mark.parametrize(
    ("steps", "words"), [([np.nan] * 3, "column step has length nan"), ([0, 0, 1], "not parallel")]
)
def test_a_faulty_view_among_many_is_refused(steps, words):
    path = Trajectory.of(circular_views(np.arange(9), **DETECTOR, **CONE))
    vectors = path.vectors.copy()
    vectors[5, 2] = steps
    with pytest.raises(ContractError, match=words):
        tuple(path.with_vectors(vectors))


def test_moved_views_see_a_still_object_as_the_views_see_a_moved_one(views):
    pose = se3_exp([1, 2, 3, 0.1, -0.2, 0.3])
    moved = Trajectory.of(views).move(pose)
    expected = [view.project(POINTS @ pose[:3, :3].T + pose[:3, 3]) for view in views]
    np.testing.assert_allclose([view.project(POINTS) for view in moved], expected, atol=1e-9)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_axis_is_found_in_any_frame(views, transposed):
    pose = se3_exp([1, 2, 3, 0.4, -0.9, 0.3])
    placed = Trajectory.of(views).flatten().transform(pose[:3, :3], pose[:3, 3])
    placed = placed.transpose() if transposed else placed
    axis = placed.axis
    assert axis.irregularity is None
    assert axis.transposed == transposed
    assert abs(axis.direction @ pose[:3, 2]) == pytest.approx(1)
    np.testing.assert_allclose((np.linalg.inv(pose) @ [*axis.centre, 1])[:2], (3, -4), atol=1e-8)
    assert np.degrees(placed.arc.length) == pytest.approx(200, abs=1e-3)
    np.testing.assert_allclose(placed.from_upright(placed.upright()).vectors, placed.vectors, atol=1e-9)


def test_a_helix_has_an_axis_but_is_no_circle():
    helix = Trajectory.of(helical_views(np.arange(0, 720, 10), rise_per_turn_mm=40, **DETECTOR, **CONE))
    assert abs(helix.axis.direction[2]) == pytest.approx(1)
    assert "leaves the plane" in helix.axis.irregularity and helix.split_circles() is None
