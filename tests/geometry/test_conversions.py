import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.views import assert_same_rays, random_view, seeds

from dpt import geometry
from dpt.contracts import ContractError

POINTS = np.random.default_rng(0).uniform(-50, 50, (7, 3))
RAS = np.array([-1, -1, 1])


def through(matrix, points):
    scaled = points @ matrix[:, :3].T + matrix[:, 3]
    return scaled[:, 1::-1] / scaled[:, 2:]


@given(seeds, st.booleans(), st.booleans(), st.sampled_from([1, -1, 1e-6, -3e9, 1e-200]))
def test_a_matrix_of_any_scale_and_sign_gives_the_same_view(seed, parallel, skew, scale):
    view = random_view(seed, parallel=parallel, skew=skew)
    matrix = geometry.view_to_matrix(view)
    np.testing.assert_allclose(through(matrix, POINTS), view.project(POINTS), atol=1e-8)
    facts = {"shape": view.shape, "in_front_mm": (0, 0, 0), "spacing_mm": view.spacing_mm}
    assert_same_rays([geometry.view_from_matrix(scale * matrix, **facts)], [view])


def test_the_distance_serves_in_place_of_the_pitch():
    view = geometry.carm_view(25, -15, shape=(5, 8), spacing_mm=(0.3, 0.7))
    facts = {"shape": (5, 8), "in_front_mm": (0, 0, 0), "source_to_detector_mm": 1020}
    assert_same_rays([geometry.view_from_matrix(geometry.view_to_matrix(view), **facts)], [view])


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"spacing_mm": (0.8, 0.8)}, "in_front_mm"),
        ({"in_front_mm": (0, 0, 0)}, "spacing_mm or source_to_detector_mm"),
        ({"in_front_mm": (9, 850, 9), "spacing_mm": (0.8, 0.8)}, "level with the source"),
        ({"in_front_mm": (0, 0, 0), "spacing_mm": (0.8, 0.4)}, "a pitch that agrees"),
        ({"in_front_mm": (0, 0, 0), "spacing_mm": (0.8, 0.8), "source_to_detector_mm": 900}, "agrees"),
    ],
)
def test_what_a_matrix_lacks_is_asked_for(facts, words):
    with pytest.raises(ContractError, match=words):
        geometry.view_from_matrix(geometry.view_to_matrix(geometry.carm_view()), shape=(5, 8), **facts)


@pytest.mark.parametrize("matrix", [np.ones((3, 4)), [[1, 0, 0, 0], [2, 0, 0, 1], [0, 0, 0, 1]]])
def test_a_singular_matrix_is_refused(matrix):
    with pytest.raises(ContractError, match="singular"):
        geometry.view_from_matrix(matrix, shape=(5, 8), in_front_mm=(1, 2, 3), spacing_mm=(1, 1))


@given(seeds, st.booleans())
def test_a_camera_projects_as_its_view_and_comes_back(seed, skew):
    view = random_view(seed, skew=skew)
    intrinsics, rotation, shift = geometry.view_to_camera(view)
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert ((POINTS @ rotation.T + shift)[:, 2] > 0).all()
    matrix = intrinsics @ np.column_stack([rotation, shift])
    np.testing.assert_allclose(through(matrix, POINTS), view.project(POINTS), atol=1e-8)
    back = geometry.view_from_camera(intrinsics, rotation, shift, shape=(5, 8), spacing_mm=view.spacing_mm)
    assert_same_rays([back], [view])


@given(seeds, st.booleans())
def test_astra_vectors_place_pixels_about_the_middle_and_come_back(seed, parallel):
    views = [random_view(seed + index, parallel=parallel, skew=True) for index in range(2)]
    vectors = geometry.views_to_astra(views)
    _, middle, across, down = vectors[1].reshape(4, 3)
    np.testing.assert_allclose(views[1].pixel_centre(1, 6), middle + 2.5 * across - down)
    assert_same_rays(geometry.views_from_astra(vectors, shape=(5, 8), parallel=parallel), views)


def camera_in_ras():
    pose = np.eye(4)
    pose[:3] = np.column_stack([Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix(), (20, -700, 35)])
    return pose


def test_nanodrr_pixels_are_centred_on_halves_in_ras():
    intrinsics = np.array([[900 / 0.5, 0, 8 / 2 + 3 / 0.5], [0, 900 / 2, 5 / 2 - 4 / 2], [0, 0, 1]])
    pose = camera_in_ras()
    (view,) = geometry.views_from_nanodrr(np.linalg.inv(intrinsics), pose, 900, 5, 8)
    in_camera = ((6.5 - 4) * 0.5 - 3, (1.5 - 2.5) * 2 + 4, 900, 1)
    np.testing.assert_allclose(view.pixel_centre(1, 6), RAS * (pose @ in_camera)[:3])
    np.testing.assert_allclose(view.source_mm, RAS * pose[:3, 3])


@given(seeds, st.booleans())
def test_nanodrr_cameras_come_back(seed, skew):
    views = [random_view(seed + index, skew=skew) for index in range(2)]
    assert_same_rays(geometry.views_from_nanodrr(**geometry.views_to_nanodrr(views)), views)


@pytest.mark.parametrize("reverse", [True, False])
def test_diffdrr_rows_run_down_its_y_axis_about_the_volumes_centre(reverse):
    pose, detector = camera_in_ras(), {"sdd": 900, "height": 5, "width": 8, "delx": 0.5, "dely": 2}
    (view,) = geometry.views_from_diffdrr(
        pose, centre_mm=(1, 2, 3), x0=3, y0=-4, reverse_x_axis=reverse, **detector
    )
    x, y = 3 + (-1 if reverse else 1) * (6 - 3.5) * 0.5, -4 - (1 - 2) * 2
    np.testing.assert_allclose(view.pixel_centre(1, 6) - (1, 2, 3), RAS * (pose @ (x, -900, y, 1))[:3])


@given(seeds, st.sampled_from(["AP", "PA", None]))
def test_diffdrr_cameras_come_back_with_proper_rotations(seed, orientation):
    view, frame = random_view(seed), {"centre_mm": (-100, -190, -400), "orientation": orientation}
    camera = geometry.views_to_diffdrr(view, **frame)
    assert np.linalg.det(camera["pose"]) == pytest.approx(1)
    assert_same_rays(geometry.views_from_diffdrr(**camera, **frame), [view])


@pytest.mark.parametrize(
    ("convert", "views", "words"),
    [
        (geometry.views_to_astra, [random_view(0), random_view(1, parallel=True)], "mixes"),
        (geometry.views_to_nanodrr, random_view(0, parallel=True), "cone beam"),
        (geometry.view_to_camera, random_view(0, parallel=True), "cone beam"),
        (lambda v: geometry.views_to_diffdrr(v, centre_mm=(0, 0, 0)), random_view(0, skew=True), "skewed"),
        (
            lambda v: geometry.views_to_diffdrr(v, centre_mm=(0, 0, 0)),
            map(random_view, (0, 1)),
            "one at a time",
        ),
    ],
)
def test_a_view_that_the_other_tool_cannot_hold_is_refused(convert, views, words):
    with pytest.raises(ContractError, match=words):
        convert(views)
