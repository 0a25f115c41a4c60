"""Bad input gets an error or an untrusted result, and never a NaN."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support.registration import chest, moved, two_views, xray

import dpt
from dpt.contracts import ContractError
from dpt.geometry import ParallelGeometry, carm_view
from dpt.volumes import GridSpec, Volume

VIEWS = two_views(chest(), 64)
# For input that no pose explains, a wide search only takes longer.
NEAR = {"search_deg": 3, "search_mm": 10}


@pytest.fixture(scope="module")
def images():
    return np.array([xray(chest(), view) for view in VIEWS])


def distrusted(*arguments, **options):
    result = dpt.register(*arguments, **options)
    assert not result.trusted
    assert np.isfinite(
        [*result.pose.flat, *result.covariance.flat, *result.similarity, result.uncertainty_mm]
    ).all()
    return result.reason


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda images: images[::-1], id="swapped"),
        pytest.param(lambda images: -images, id="bone dark"),
        pytest.param(lambda images: [images[0], images[1, ::-1]], id="one upside down"),
        pytest.param(lambda images: [images[0], np.roll(images[1], 6, axis=0)], id="one miscalibrated"),
        pytest.param(lambda images: np.random.default_rng(0).random(images.shape), id="noise"),
        pytest.param(lambda images: np.indices(images.shape)[2], id="a ramp"),
        pytest.param(lambda images: images == images.max(axis=(1, 2), keepdims=True), id="one bright pixel"),
    ],
)
def test_images_that_do_not_match_their_views_are_not_trusted(images, spoil):
    assert distrusted(chest(), spoil(images), VIEWS, **NEAR)


def test_a_mirrored_image_of_nearly_symmetric_anatomy_is_named():
    air, flipped = -1000, chest().values[:, :, ::-1]
    volume = Volume(np.maximum(0.62 * chest().values + 0.38 * flipped, air), chest().grid, "hu")
    view = carm_view(isocentre_mm=volume.grid.centre_mm, shape=(96, 96), spacing_mm=(4.4, 4.4))
    assert "mirrored" in distrusted(volume, xray(volume, view)[:, ::-1], view)


def test_one_of_two_identical_parts_is_ambiguous():
    part = np.pad(np.maximum(gaussian_filter(np.random.default_rng(0).normal(size=(14, 14, 14)), 1.2), 0), 1)
    volume = Volume(part, GridSpec(part.shape, (2, 2, 2), (-15, -15, -15)), "per_mm")
    views = two_views(volume, 96, 130)
    images = sum(dpt.render(volume, views, moved(volume, (0, 0, 0), (0, 0, z))) for z in (-18, 18))
    assert "another pose, 36 mm away" in distrusted(volume, images, views)


def test_one_parallel_view_leaves_the_depth_open():
    corner = chest().grid.centre_mm + np.array([-190, 0, 190])
    view = ParallelGeometry((0, 1, 0), corner, (1, 0, 0), (0, 0, -1), (6, 6), (64, 64))
    assert "add a view" in distrusted(chest(), dpt.render(chest(), view), view)


def test_a_far_start_without_a_search_is_not_trusted(images):
    assert "poorly" in distrusted(
        chest(), images, VIEWS, initial=moved(chest(), (40, 0, 60), 70), search_deg=0, search_mm=0
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 9)])
def test_a_featureless_volume_is_not_trusted(images, shape):
    assert distrusted(
        Volume(np.ones(shape), GridSpec(shape, (9, 9, 9), chest().grid.centre_mm), "per_mm"),
        images,
        VIEWS,
        **NEAR,
    )


def test_a_source_inside_the_volume_gives_a_finite_result(images):
    view = carm_view(
        isocentre_mm=chest().grid.centre_mm, source_to_isocentre_mm=20, shape=(64, 64), spacing_mm=(9, 9)
    )
    assert distrusted(chest(), images[0], view, **NEAR)


def filled(value):
    return Volume(np.full(chest().grid.shape, value), chest().grid, "hu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": np.ones((2, 64, 64))}, r"images\[0\] is 1 throughout"),
        ({"images": np.full((2, 64, 64), np.nan)}, "NaN"),
        ({"images": np.ones((64, 64))}, "1 images but there are 2 views"),
        ({"images": np.ones((2, 64, 63))}, r"its view needs \(64, 64\)"),
        ({"images": np.ones((2, 64, 64), complex)}, "real numbers"),
        ({"images": None}, "one 2D array per view"),
        ({"images": np.eye(8), "views": carm_view(shape=(8, 8))}, "at least 12 pixels"),
        ({"views": []}, "views is empty"),
        ({"masks": np.zeros((2, 64, 64), bool)}, "leaves no pixel"),
        ({"masks": np.full((2, 64, 64), 0.5)}, "other values than 0 and 1"),
        ({"initial": moved(chest(), (0, 0, 0), (0, 0, 900))}, "view 0 misses the volume .* off to one side"),
        ({"initial": moved(chest(), (0, 0, 0), (0, 3000, 0))}, "behind the source"),
        ({"initial": 2 * np.eye(4)}, "initial"),
        ({"search_deg": 200}, "from 0 to 180"),
        ({"search_mm": -1}, "not negative"),
        ({"callback": 3}, "a function"),
        ({"volume": filled(-1000)}, "nothing but air"),
        ({"volume": filled(np.nan)}, "volume holds NaN"),
        ({"volume": np.ones((3, 3, 3))}, "a dpt.Volume"),
        ({"backend": "quick"}, "backend"),
    ],
)
def test_bad_input_is_refused_by_name(images, change, message):
    with pytest.raises(ContractError, match=message):
        dpt.register(**{"volume": chest(), "images": images, "views": VIEWS, **change})
