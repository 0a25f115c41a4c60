"""Error bars that allow for the views' calibration, and views that are fitted with the pose."""

from dataclasses import replace

import numpy as np
import pytest
from support.registration import chest, error_mm, two_views, xray

import dpt
from dpt.contracts import ContractError

VIEWS, CENTRE = two_views(chest()), chest().grid.centre_mm
LOCAL = {"search_deg": 0, "search_mm": 0}


@pytest.fixture(scope="module")
def images():
    return [xray(chest(), view) for view in VIEWS]


def farther(view, share):
    """The view as stated with too long a distance to the detector."""
    return replace(view, origin_mm=view.origin_mm + share * (view.centre_mm - view.source_mm))


def test_one_view_is_trusted_across_the_beam_and_says_how_far_its_depth_may_be_off(images):
    source_mm = np.linalg.norm(CENTRE - VIEWS[0].source_mm)
    beam = (CENTRE - VIEWS[0].source_mm) / source_mm
    errors = dpt.ViewErrors(distances=0.02)
    result = dpt.register(chest(), images[0], farther(VIEWS[0], 0.02), view_errors=errors, **LOCAL)
    miss = (result.pose - np.eye(4))[:3] @ [*CENTRE, 1]
    assert result.trusted and f"{result.depth_mm:.2g} mm in depth" in result.reason
    # Magnification is the ratio of two distances, and each has its own error.
    assert result.depth_mm == pytest.approx(np.sqrt(2) * 0.02 * source_mm, rel=0.15)
    assert miss @ beam == pytest.approx(0.02 * source_mm, rel=0.25)
    assert np.linalg.norm(np.cross(miss, beam)) < 2.5 * result.across_mm < 5
    assert result.uncertainty_mm == pytest.approx(np.hypot(result.across_mm, result.depth_mm))


def test_a_view_that_may_be_out_of_place_widens_the_bar_across_the_beam(images):
    results = [
        dpt.register(chest(), images[0], VIEWS[0], view_errors=dpt.ViewErrors(shift_mm=mm), **LOCAL)
        for mm in (1, 4)
    ]
    # The shift has two axes.
    assert results[1].across_mm ** 2 - results[0].across_mm ** 2 == pytest.approx(2 * (16 - 1), rel=0.05)
    assert results[0].trusted and "calibrate" in results[1].reason


@pytest.mark.parametrize("asked", [False, True])
def test_two_views_correct_each_others_magnification(images, asked, tmp_path):
    stated = [farther(VIEWS[0], 0.04), farther(VIEWS[1], -0.03)]
    result = dpt.register(chest(), images, stated, search_deg=3, search_mm=10, refine_views=asked)
    assert result.trusted and "magnification -" in result.reason
    assert error_mm(chest(), result.pose, np.eye(4)) < 1.5
    corners = (chest().grid.corners_mm + CENTRE) / 2
    placed = corners @ result.pose[:3, :3].T + result.pose[:3, 3]
    for view, refined in zip(VIEWS, result.refined_views, strict=True):
        assert np.abs(refined.project(placed) - view.project(corners)).max() < 0.25

    result.save(tmp_path / "pose.json")
    loaded = dpt.Registration.load(tmp_path / "pose.json")
    for name in ("across_mm", "depth_mm", "matched", "refined_views"):
        assert getattr(loaded, name) == getattr(result, name)


def test_bad_statements_of_calibration_are_refused_by_name(images):
    with pytest.raises(ContractError, match="two or more views"):
        dpt.register(chest(), images[0], VIEWS[0], refine_views=True)
    with pytest.raises(ContractError, match=r"0\.02 for 2%"):
        dpt.ViewErrors(distances=2)
    with pytest.raises(ContractError, match="not negative"):
        dpt.ViewErrors(shift_mm=-1)
