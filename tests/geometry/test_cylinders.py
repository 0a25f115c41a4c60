"""Cylindrical views against closed forms, and what serves or refuses them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.views import assert_same_rays, random_cylinder, random_view, seeds

import dpt
from dpt import geometry
from dpt.contracts import ContractError
from dpt.geometry import CylindricalGeometry, MissWarning, circular_views
from dpt.geometry._placement import project_box, why_all_rays_miss
from dpt.volumes import GridSpec

SCANNER = {
    "source_to_isocentre_mm": 100,
    "source_to_detector_mm": 180,
    "shape": (9, 41),
    "spacing_mm": (4, 5),
}
CUBE = GridSpec((8, 8, 8), (5, 5, 5), (-17.5, -17.5, -17.5))
few = settings(max_examples=25)


def scanner_view(radius=180, **changes):
    return circular_views([0], detector_radius_mm=radius, **SCANNER | changes)[0]


def any_view(seed, kind):
    return random_cylinder(seed) if kind == "cylinder" else random_view(seed, parallel=kind == "parallel")


any_kind = st.sampled_from(["flat", "parallel", "cylinder"])


def test_a_detector_centred_on_the_source_has_equal_fan_angles_and_an_offset_along_its_arc():
    view = scanner_view(offset_mm=(10, -3))
    rows, columns = np.indices(view.shape)
    fan = (4 * (columns - 20) + 10) / 180
    expected = np.stack([180 * np.sin(fan), 180 * np.cos(fan) - 100, 3 - 5 * (rows - 4)], axis=-1)
    np.testing.assert_allclose(view.pixel_centre(rows, columns), expected, atol=1e-11)
    assert (view.curvature, view.parallel) == (1 / 180, False)


def test_a_detector_centred_on_the_isocentre_keeps_its_distance_from_the_axis_along_a_helix():
    views = geometry.helical_views([0, 50, 400], rise_per_turn_mm=30, detector_radius_mm=80, **SCANNER)
    flat = geometry.helical_views([0, 50, 400], rise_per_turn_mm=30, **SCANNER)
    for view, tangent in zip(views, flat, strict=True):
        np.testing.assert_allclose(np.hypot(*view.pixel_centre(*np.indices(view.shape)).T[:2]), 80)
        np.testing.assert_allclose(
            view.pixel_centre([0, 8], 20), tangent.pixel_centre([0, 8], 20), atol=1e-11
        )


def test_a_huge_radius_gives_the_flat_detector():
    pixels, (flat,) = np.indices(SCANNER["shape"]), circular_views([0], **SCANNER)
    np.testing.assert_allclose(
        scanner_view(1e10).pixel_centre(*pixels), flat.pixel_centre(*pixels), atol=1e-6
    )


@few
@given(seed=seeds, kind=any_kind)
def test_points_along_a_ray_project_to_its_pixel_at_their_depth(seed, kind):
    view, rng = any_view(seed, kind), np.random.default_rng(seed)
    pixels, shares = rng.uniform(-0.5, np.subtract(view.shape, 0.5), (6, 2)), rng.uniform(0.1, 2, 6)
    starts, directions = view.rays(*pixels.T)
    points = starts + shares[:, None] * directions
    np.testing.assert_allclose(view.project(points), pixels, atol=1e-8)
    np.testing.assert_allclose(view._depth(points), 1 if view.parallel else shares)
    if not view.parallel:
        np.testing.assert_allclose(starts + directions, view.pixel_centre(*pixels.T), atol=1e-10)
        assert np.isnan(view.project(starts - directions)).all()


def test_a_skewed_cylinder_and_one_of_three_quarters_of_a_turn_project_their_own_pixels():
    skewed = replace(scanner_view(), v=np.array([0.1, 0.2, -1]) / np.sqrt(1.05))
    for view in (skewed, scanner_view(spacing_mm=(21, 5))):
        pixels = np.indices(view.shape)
        np.testing.assert_allclose(
            view.project(view.pixel_centre(*pixels)).T, pixels.swapaxes(1, 2), atol=1e-9
        )
    with pytest.raises(ContractError, match="skewed cylindrical"):
        skewed.bin(2)


def test_rays_that_miss_the_cylinder_fall_off_the_detector_on_their_own_side():
    view, fan = scanner_view(60, spacing_mm=(2, 5)), np.radians(np.arange(-85, 86))
    columns = view.project(view.source_mm + 50 * np.stack([np.sin(fan), np.cos(fan), 0 * fan], axis=1))[:, 1]
    assert (np.diff(columns) > 0).all() and columns[0] < 0 and columns[-1] > 40


@few
@given(seed=seeds, kind=any_kind)
def test_binned_magnified_unpacked_and_pickled_views_keep_their_rays(seed, kind):
    view = any_view(seed, kind)
    blocks = np.indices((2, 4))
    np.testing.assert_allclose(
        view.bin(2).pixel_centre(*blocks), view.pixel_centre(*2 * blocks + 0.5), atol=1e-9
    )
    scale = 1 if view.parallel else 1.5
    np.testing.assert_allclose(view._magnify(1.5).rays(*blocks)[1], scale * view.rays(*blocks)[1], atol=1e-9)
    assert_same_rays(geometry.unpack_views(geometry.pack_views(view), view), [view])
    assert pickle.loads(pickle.dumps(view)) == view


def test_packed_numbers_are_the_beam_the_first_pixel_and_the_steps():
    cylinder = CylindricalGeometry((1, -90, 3), (4, 50, 6), (1, 0, 0), (0, 0, -1), (2, 3), (4, 5), 140)
    parallel = geometry.ParallelGeometry((0, 1, 0), (4, 50, 6), (1, 0, 0), (0, 0, -1), (2, 3), (4, 5))
    rest = [4, 50, 6, 2, 0, 0, 0, 0, -3]
    assert geometry.pack_views([cylinder, parallel]).tolist() == [[1, -90, 3, *rest], [0, 1, 0, *rest]]


@pytest.mark.parametrize(
    ("columns", "values", "words"),
    [
        (slice(6, 9), 0, "column step is zero"),
        (slice(6, 9), (0, 0, 2), "are parallel"),
        (slice(6, 9), (400, 0, 0), "over a full turn"),
        (slice(0, 1), np.nan, "holds nan"),
    ],
)
def test_numbers_that_describe_no_camera_are_refused(columns, values, words):
    numbers = geometry.pack_views(scanner_view())
    numbers[0, columns] = values
    with pytest.raises(ContractError, match=words):
        geometry.unpack_views(numbers, scanner_view())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"radius": 0}, "detector_radius_mm is 0"),
        ({"radius": 0.18}, "radius"),
        ({"radius": 30}, "turn their backs"),
        ({"radius": 50, "offset_mm": (40, 0)}, "turn their backs"),
        ({"radius": 50, "offset_mm": (-40, 0)}, "turn their backs"),
        ({"parallel": True, "source_to_isocentre_mm": None, "source_to_detector_mm": None}, "cone or fan"),
    ],
)
def test_a_cylinder_that_cannot_be_lit_is_refused(changes, words):
    with pytest.raises(ContractError, match=words):
        scanner_view(**changes)


@pytest.mark.parametrize(
    "convert",
    [
        geometry.view_to_matrix,
        geometry.view_to_camera,
        geometry.views_to_astra,
        geometry.views_to_nanodrr,
        lambda view: geometry.views_to_diffdrr(view, centre_mm=(0, 0, 0)),
    ],
)
def test_conventions_for_flat_detectors_refuse_a_cylinder_by_name(convert):
    with pytest.raises(ContractError, match="cannot describe a cylindrical detector"):
        convert(scanner_view())


@pytest.mark.parametrize("radius", [180, 80, 400])
def test_the_image_of_a_gaussian_blob_is_its_closed_form(radius):
    grid, centre, sigma = GridSpec((56, 56, 56), (1, 1, 1), (-7.5, -27.5, -27.5)), np.array([20, 1, -2]), 6
    places = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) + grid.origin_mm
    values = np.exp(-np.sum((places - centre) ** 2, axis=-1) / (2 * sigma**2))
    rows, columns = np.indices(SCANNER["shape"])
    turn = 4 * (columns - 20) / radius
    rays = np.stack([radius * np.sin(turn), 180 - radius * (1 - np.cos(turn)), 5.0 * (4 - rows)], axis=-1)
    misses = np.sum(np.cross(centre - (0, -100, 0), rays) ** 2, axis=-1) / np.sum(rays**2, axis=-1)
    # Trilinear interpolation adds a sixth of a square voxel to the variance.
    variance = sigma**2 + 1 / 6
    expected = np.sqrt(2 * np.pi) * sigma**3 / variance * np.exp(-misses / (2 * variance))
    image = dpt.render(dpt.Volume(np.float32(values), grid, "per_mm"), scanner_view(radius))
    assert np.abs(image - expected).max() < 0.003 * expected.max()


def test_a_box_casts_its_tallest_shadow_from_the_middle_of_an_edge():
    shadow = project_box(scanner_view(), CUBE.corners_mm)
    np.testing.assert_allclose(shadow[:, 0].max(), 4 + 20 * 180 / 80 / 5)
    assert scanner_view().project(CUBE.corners_mm)[:, 0].max() < shadow[:, 0].max() - 0.2


@pytest.mark.parametrize(
    ("shift", "words"),
    [
        ((0, -200, 0), "behind the source"),
        ((0, 200, 0), "beyond the detector"),
        # This is short of the plane that touches the detector's middle.
        ((150, 59, 0), "beyond the detector"),
        ((90, -20, 0), "off to one side"),
    ],
)
def test_a_miss_is_explained_by_the_curved_surface(shift, words):
    pose = np.eye(4)
    pose[:3, 3] = shift
    assert words in why_all_rays_miss(CUBE, scanner_view(), pose)
    with pytest.warns(MissWarning, match=words):
        dpt.render(dpt.Volume(np.ones(CUBE.shape, np.float32), CUBE, "per_mm"), scanner_view(), pose)


@pytest.mark.filterwarnings("error")
def test_a_cylinder_through_the_object_gets_the_whole_of_each_ray():
    view, cube = (
        scanner_view(100, source_to_detector_mm=100),
        dpt.Volume(np.ones(CUBE.shape, np.float32), CUBE, "per_mm"),
    )
    np.testing.assert_allclose(dpt.render(cube, view), dpt.render(cube, view._magnify(3)), atol=1e-2)
