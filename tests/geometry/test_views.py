import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.views import random_view, seeds

from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, carm_view, circular_views, helical_views
from dpt.geometry._views import as_views

DETECTOR = {"shape": (5, 8), "spacing_mm": (0.5, 2.0)}
CONE = {**DETECTOR, "source_to_isocentre_mm": 100, "source_to_detector_mm": 150}


def test_columns_follow_u_and_the_first_pitch():
    view = DetectorGeometry((0, 0, -9), (1, 2, 3), (1, 0, 0), (0, 1, 0), (0.5, 2), (5, 8))
    assert view.pixel_centre(4, 7).tolist() == [4.5, 10, 3]
    assert view.pixels == 40


@given(seeds, st.booleans(), st.booleans())
def test_pixel_to_ray_to_pixel_returns(seed, parallel, skew):
    view = random_view(seed, parallel=parallel, skew=skew)
    pixels = np.indices(view.shape)
    centres = view.pixel_centre(*pixels)
    along = np.multiply(view.direction, 300) if parallel else centres - view.source_mm
    np.testing.assert_allclose(view.project(centres - 0.37 * along), np.moveaxis(pixels, 0, -1), atol=1e-9)


def test_a_point_behind_the_source_has_no_image():
    view = carm_view()
    assert np.isnan(view.project(np.multiply(view.source_mm, 2))).all()


@given(seeds, st.booleans(), st.integers(1, 4))
def test_a_binned_pixel_is_centred_on_its_block(seed, parallel, factor):
    view = random_view(seed, parallel=parallel, shape=(9, 14))
    binned = view.bin(factor)
    rows, columns = binned.shape
    blocks = view.pixel_centre(*np.indices((rows * factor, columns * factor)))
    means = blocks.reshape(rows, factor, columns, factor, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(binned.pixel_centre(*np.indices(binned.shape)), means, atol=1e-10)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"u": (2, 0, 0)}, "unit vector"),
        ({"v": (1, 0, 0)}, "not parallel"),
        ({"spacing_mm": (1, 0)}, "positive"),
        ({"shape": (0, 3)}, "rows"),
        ({"source_mm": (0, np.nan, 0)}, "finite"),
    ],
)
def test_an_impossible_view_is_refused(change, words):
    good = {"source_mm": (0, 0, -9), "origin_mm": (0, 0, 0), "u": (1, 0, 0), "v": (0, 1, 0), **DETECTOR}
    with pytest.raises(ContractError, match=words):
        DetectorGeometry(**good | change)


def test_views_of_two_shapes_are_refused():
    with pytest.raises(ContractError, match="one shape"):
        as_views("views", [carm_view(), carm_view(shape=(4, 4))])


@given(st.floats(-180, 180), st.floats(-89, 89))
def test_c_arm_angles_place_the_detector_as_dicom_does(primary, secondary):
    view = carm_view(primary, secondary, isocentre_mm=(3, -4, 5), **DETECTOR)
    a, b = np.radians([primary, secondary])
    towards = np.array([np.sin(a) * np.cos(b), -np.cos(a) * np.cos(b), np.sin(b)])
    np.testing.assert_allclose(view.pixel_centre(2, 3.5), (3, -4, 5) + 170 * towards, atol=1e-9)
    np.testing.assert_allclose(view.source_mm, (3, -4, 5) - 850 * towards, atol=1e-9)


@pytest.mark.parametrize(
    ("view", "bead", "side"),
    [
        (carm_view(0), (40, 0, 30), 1),
        (carm_view(180, mirror=True), (40, 0, 30), 1),
        # Seen from the patient's left, the spine is on the right; seen from the right, on the left.
        (carm_view(90), (40, 40, 30), 1),
        (carm_view(-90), (40, 40, 30), -1),
    ],
    ids=["PA", "AP", "LAO 90", "RAO 90"],
)
def test_a_bead_in_the_upper_left_lands_where_a_radiologist_expects(view, bead, side):
    row, column = view.project(bead) - 255.5
    assert row < 0 < side * column


def test_a_left_bead_is_magnified_less_in_lao_than_in_rao():
    heights = [255.5 - carm_view(angle).project((40, 0, 30))[0] for angle in (90, -90)]
    assert 0 < heights[0] < heights[1]


@given(st.floats(-720, 720))
def test_a_circle_follows_the_fan_convention(angle):
    (view,) = circular_views([angle], **CONE)
    sine, cosine = np.sin(np.radians(angle)), np.cos(np.radians(angle))
    np.testing.assert_allclose(view.source_mm, (100 * sine, -100 * cosine, 0), atol=1e-12)
    np.testing.assert_allclose(view.project((cosine, sine, 2)), (2 - 1.5, 3.5 + 3), atol=1e-9)


@pytest.mark.parametrize("beam", [CONE, {**DETECTOR, "parallel": True}])
def test_an_offset_detector_sees_the_isocentre_on_the_other_side(beam):
    for view in circular_views([0, -50, -100], offset_mm=(1, 2), isocentre_mm=(7, 8, 9), **beam):
        np.testing.assert_allclose(view.project((7, 8, 9)), (2 - 1, 3.5 - 2), atol=1e-9)


def test_a_helix_rises_evenly_about_its_isocentre():
    views = helical_views([0, 180, 360, 720], rise_per_turn_mm=10, isocentre_mm=(0, 0, 5), **CONE)
    assert [view.source_mm[2] for view in views] == pytest.approx([-5, 0, 5, 15])
    assert [view.pixel_centre(2, 0)[2] for view in views] == pytest.approx([-5, 0, 5, 15])


@pytest.mark.parametrize(
    ("angles", "options", "words"),
    [
        (360, CONE, "one angle per view"),
        ([0], DETECTOR, "parallel=True"),
        ([0], {**CONE, "parallel": True}, "no source"),
        ([0], {**CONE, "source_to_detector_mm": 50}, "at least"),
    ],
)
def test_an_unclear_trajectory_is_refused(angles, options, words):
    with pytest.raises(ContractError, match=words):
        circular_views(angles, **options)
