from functools import cache

import numpy as np
import pytest
from scipy import io, ndimage
from support.flawed_scans import LONG, Solid, flawed_scan

import dpt
from dpt.corrections import correct_drift, remove_rings
from dpt.geometry import circular_views

SHAPE = (72, 16, 128)
RNG = np.random.default_rng(0)
GAINS = 0.015 * RNG.standard_normal(SHAPE[1:]).astype(np.float32)
TIMES = np.linspace(0, 1, SHAPE[0])
SHELLS = [
    solid
    for radius in np.arange(8, 1, -1.0)
    for solid in (
        Solid((0, 0, 0), (radius, radius, LONG), "mineral"),
        Solid((0, 0, 0), (radius - 0.4, radius - 0.4, LONG), "air", "mineral"),
    )
]


@cache
def scan(phantom, *flaws):
    return flawed_scan(SHELLS if phantom == "shells" else phantom, flaws, views=72, rows=16, columns=128)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def sizes(corrected):
    return {finding.name: finding.size for finding in corrected.findings if finding.applied}


@pytest.mark.parametrize("phantom", ["part", "tube"])
def test_errors_in_each_pixels_gain_are_measured_and_removed(phantom):
    clean = scan(phantom)
    corrected = remove_rings(clean.depths + GAINS, clean.views)
    assert sizes(corrected) == pytest.approx({"rings": 0.015}, rel=0.15)
    left = (corrected.depths[:] - clean.depths).mean(axis=0)
    assert rms(np.diff(left)) < 0.3 * rms(np.diff(GAINS))


@pytest.mark.parametrize("phantom", ["part", "fruit"])
def test_errors_that_span_several_pixels_are_removed_from_a_fine_detector(phantom):
    clean = flawed_scan(phantom, ["axis"], views=48, rows=51, columns=403)
    assert sizes(remove_rings(clean.depths, clean.views)) == {}
    errors = ndimage.gaussian_filter(np.random.default_rng(2).standard_normal((51, 403), np.float32), 2)
    errors *= 0.01 / errors.std()
    left = (remove_rings(clean.depths + errors, clean.views).depths[:] - clean.depths).mean(axis=0)
    assert rms(np.diff(left)) < 0.4 * rms(np.diff(errors))


@pytest.mark.filterwarnings("ignore:the depths do not fall")
def test_broad_rings_are_weakened_in_uniform_material():
    clean = flawed_scan("core", (), views=120, rows=2, columns=128)
    errors = np.float32(0.03 * np.sin(np.arange(128) / 3.7 + 1))
    corrected = remove_rings(clean.depths + errors, clean.views)
    before, after = (
        dpt.reconstruct(depths - clean.depths, clean.views, clean.grid).values[:, 40:88, 40:88].std()
        for depths in (clean.depths + errors, corrected.depths[:])
    )
    assert after < 0.6 * before


@pytest.mark.filterwarnings("ignore:the depths do not fall")
def test_the_real_melt_loses_its_broad_rings(data):
    file = io.loadmat(data / "scans/rings/dendrites.mat")
    depths, angles = file["sinoRD"].T[:, None], np.degrees(file["anglesRad"].ravel())
    views = circular_views(angles, shape=(1, 1260), spacing_mm=(1, 1), parallel=True)
    grid, contrasts = dpt.grid_for(views, voxel_mm=8, sizes=(81, 81, 1)), []
    radii = np.hypot(*np.ogrid[-40:41, -40:41]).round().astype(int)
    for given in (depths, remove_rings(depths, views).depths):
        # The melt is uniform, and dendrites fill less than half of any of these circles.
        levels = ndimage.median(dpt.reconstruct(given, views, grid).values[0], radii, range(10, 40))
        contrasts.append(np.std(levels - ndimage.gaussian_filter1d(levels, 6)))
    assert contrasts[1] < 0.5 * contrasts[0], contrasts


def test_a_few_faint_columns_are_levelled():
    clean, errors = scan("part"), np.zeros(SHAPE[2], np.float32)
    errors[[7, 60, 97, 103, 104]] = 0.008, 0.01, 0.03, -0.012, -0.012
    # A faint pair beside a corner of the object cannot be told from it, and must not be made worse.
    hidden = np.isin(np.arange(SHAPE[2]), (45, 46))
    errors[hidden] = -0.012
    left = (remove_rings(clean.depths + errors, clean.views).depths[:] - clean.depths).mean(axis=(0, 1))
    assert rms(left[~hidden]) < 0.25 * rms(errors[~hidden])
    assert np.abs(left[hidden]).max() < 0.0125


def test_dead_hot_and_flickering_pixels_are_filled():
    clean = scan("part")
    depths = clean.depths.copy()
    depths[:, 3, 50], depths[:, 9, 70:72], depths[:, 12, 0], depths[:, :, 90] = 9, -0.5, 9, 0.2
    depths[::2, 5, 8] += 0.4
    corrected = remove_rings(depths, clean.views)
    assert sizes(corrected) == {"bad pixels": 5 + SHAPE[1]}
    assert np.abs((corrected.depths[:] - clean.depths).mean(axis=0)).max() < 0.01
    is_good = (depths == clean.depths).all(axis=0)
    np.testing.assert_array_equal(corrected.depths[:][:, is_good], depths[:, is_good])


@pytest.mark.parametrize(
    "made", [("part",), ("tube",), ("tube", "axis", "roll"), ("shells",), ("shells", "axis"), ("nothing",)]
)
def test_a_sound_detector_is_left_alone_even_if_the_object_is_on_the_axis(made):
    clean = scan(*made)
    corrected = remove_rings(clean.depths, clean.views)
    assert sizes(corrected) == {}
    np.testing.assert_array_equal(corrected.depths, clean.depths)


@pytest.mark.parametrize(
    ("axis", "run_out", "arc_deg"), [(0.2, 0, 360), (25, 0, 360), (0.3, 0.5, 180), (2.2, 1.5, 180)]
)
def test_a_capillary_is_no_stripe_on_an_offset_detector_or_in_half_a_turn(axis, run_out, arc_deg):
    angles = np.arange(60) * arc_deg / 60
    across = np.arange(128) - 63.5 - axis - run_out * np.cos(np.radians(angles) + 1)[:, None, None]
    outer, inner = (2 * np.sqrt(np.maximum(radius**2 - across**2, 0)) for radius in (45.3, 42.8))
    depths = 0.03 * (outer - inner) + 0.003 * np.random.default_rng(1).standard_normal((60, 4, 128))
    views = circular_views(angles, shape=(4, 128), spacing_mm=(1, 1), parallel=True)
    assert sizes(remove_rings(depths, views)) == {}


def test_views_that_hardly_turn_say_nothing_of_rings():
    clean = scan("part")
    corrected = remove_rings(clean.depths[:10] + GAINS, clean.views[:10])
    assert [finding.size for finding in corrected.findings] == [None, None]
    assert "rings: not determined" in str(corrected)


def test_the_real_cylinder_loses_its_rings(data):
    with pytest.warns(UserWarning, match="counts|open beam"):
        real = dpt.io.load_scan(
            data / "scans/lab_cylinder/full",
            axis="horizontal",
            scan_angles_deg=(0, -2),
            spacing_mm=127 / 343,
            source_to_isocentre_mm=308.7,
            source_to_detector_mm=457.7,
            axis_offset_pixels=2.4,
            axis_roll_deg=-1,
        )
    # This slice is solid plastic, so whatever is the same all round the axis is a ring.
    grid, strengths = dpt.grid_for(real.views, sizes=(161, 161, 1)), []
    radii = np.hypot(*np.ogrid[-80:81, -80:81]).round().astype(int)
    # Two opposite quarters share their rings, and not their noise.
    quarters = np.s_[:80, :80], np.s_[81:, 81:]
    for depths in (real.depths, remove_rings(real.depths, real.views).depths):
        values = dpt.reconstruct(depths, real.views, grid).values[0]
        first, second = (np.diff(ndimage.mean(values[part], radii[part], range(5, 80))) for part in quarters)
        strengths.append(abs(np.mean(first * second)) ** 0.5)
    assert strengths[1] < strengths[0] / 3


DRIFTS = {
    "fading": 0.08 * TIMES,
    "a step": 0.05 * (TIMES > 0.6),
    "flicker": 0.02 * RNG.standard_normal(len(TIMES)),
    "one dark view": 0.3 * (np.arange(len(TIMES)) == 20),
    "a dim flat field": np.full(len(TIMES), -0.1),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_the_flux_is_levelled_from_the_air_beside_the_object(name):
    clean = scan("part")
    corrected = correct_drift(clean.depths + DRIFTS[name][:, None, None], clean.views)
    assert sizes(corrected) == pytest.approx({"drift": 1 - np.exp(-np.ptp(DRIFTS[name]))}, abs=0.004)
    np.testing.assert_allclose(corrected.depths, clean.depths, atol=0.003)


def test_without_air_the_flux_is_levelled_from_opposite_rays():
    rod = [Solid((1, 0.5, 0), (15, 14, LONG), "mineral"), Solid((3, 2, 0), (2, 2, LONG), "air", "mineral")]
    clean = flawed_scan(rod, (), views=72, rows=4, columns=64)
    assert sizes(correct_drift(clean.depths, clean.views)) == {}
    drifting = clean.depths + DRIFTS["fading"][:, None, None]
    corrected = correct_drift(drifting, clean.views)
    assert "opposite rays" in str(corrected)
    np.testing.assert_allclose(corrected.depths, clean.depths, atol=0.01)
    assert correct_drift(drifting[:45], clean.views[:45]).findings[0].size is None


def test_thin_matter_is_not_taken_for_dim_air():
    plate = flawed_scan([Solid((0, 0, 0), (13, 1.5, LONG), "polymer", is_box=True)], (), rows=4, columns=64)
    for clean in (plate, scan("tube", "wide")):
        np.testing.assert_allclose(correct_drift(clean.depths, clean.views).depths, clean.depths, atol=0.005)
