from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.flawed_scans import LONG, Solid, flawed_scan, measure_error

import dpt
from dpt.corrections import correct_hardening, extend_detector
from dpt.geometry import circular_views

SIZE = {"columns": 96, "rows": 4, "views": 90}
PIPE = [
    Solid((0.8, -0.5, 0), (7.8, 7.8, LONG), "metal"),
    Solid((0.8, -0.5, 0), (6, 6, LONG), "air", "metal"),
    Solid((2, 1, 0), (2, 3, LONG), "polymer"),
]
ANGLES = 2.0 * np.arange(90)
PARALLEL = circular_views(ANGLES, shape=(1, 96), spacing_mm=(0.2, 0.2), parallel=True)


@cache
def scan(phantom, *flaws, **options):
    return flawed_scan(PIPE if phantom == "pipe" else phantom, flaws, **SIZE | options)


def reconstruct(given, grid):
    return dpt.reconstruct(given.depths, given.views, grid).values


def project_ellipse(half_axes, power):
    """Parallel chords through an ellipse whose density is (1 - r^2) to the power 0 or 1."""
    turns, across = np.radians(ANGLES)[:, None, None], 0.2 * (np.arange(96) - 47.5)
    reach = np.hypot(half_axes[0] * np.cos(turns), half_axes[1] * np.sin(turns))
    left = np.maximum(1 - (across / reach) ** 2, 0)
    return (2, 4 / 3)[power] * np.prod(half_axes) / reach * left ** (power + 0.5)


def harden(depths):
    return -np.log(0.5 * np.exp(-1.6 * depths) + 0.5 * np.exp(-0.4 * depths))


def assert_proportional(found, wanted):
    """No scan shows the scale, so the object keeps the mass that it had when hardened."""
    scale = np.vdot(found, wanted) / np.vdot(wanted, wanted)
    assert scale == pytest.approx(harden(wanted).sum() / wanted.sum(), rel=0.02)
    np.testing.assert_allclose(found, scale * wanted, atol=0.01 * wanted.max())


@pytest.mark.parametrize(("phantom", "arc_deg"), [("core", 210), ("pipe", 360)])
def test_hardened_depths_become_those_of_one_energy(phantom, arc_deg):
    # With many photons, the two scans differ by the hardening and not by their noise.
    clean, hardened = (scan(phantom, *flaws, arc_deg=arc_deg, photons=1e6) for flaws in ((), ["hardening"]))
    corrected = correct_hardening(hardened.depths, hardened.views)
    wanted = reconstruct(clean, clean.grid)
    before, after = (measure_error(reconstruct(given, clean.grid), wanted) for given in (hardened, corrected))
    assert after < 0.7 * before
    raised = np.quantile(clean.depths, 0.995) / np.quantile(hardened.depths, 0.995) - 1
    assert corrected.findings[0].size == pytest.approx(raised, rel=0.3)
    assert str(correct_hardening(clean.depths, clean.views)) == "hardening: none found"


def test_a_dense_skin_is_told_from_hardening_by_the_sums_over_the_views():
    depths = 0.1 * project_ellipse((8, 5), 0) - 0.012 * project_ellipse((8, 5), 1)
    assert str(correct_hardening(depths, PARALLEL)) == "hardening: none found"
    assert_proportional(correct_hardening(harden(depths), PARALLEL).depths[:], depths)


def test_on_a_round_object_the_doubt_is_stated_and_an_impossible_spectrum_is_refused():
    disc = 0.1 * project_ellipse((7, 7), 0)
    corrected = correct_hardening(harden(disc), PARALLEL)
    assert_proportional(corrected.depths[:], disc)
    assert "a density that rises outwards would look the same" in str(corrected)
    (finding,) = correct_hardening(disc - 0.05 * project_ellipse((7, 7), 1), PARALLEL).findings
    assert finding.size is None
    assert "more than any spectrum explains" in finding.text


@pytest.mark.parametrize("phantom", ["core", "pipe"])
def test_a_wide_object_comes_out_as_with_a_wide_detector(phantom):
    whole, cut = scan(phantom, "wide", margin=24), scan(phantom, "wide")
    corrected = extend_detector(cut.depths, cut.views)
    # FDK would continue the rows by itself, unless they end in zeros.
    ended = replace(cut, depths=np.pad(cut.depths, corrected.padding), views=corrected.views)
    best, before, after = (
        measure_error(reconstruct(one, cut.grid), cut.truth) for one in (whole, ended, corrected)
    )
    assert after < 1.05 * best < before
    (first, last), depths = corrected.padding[2], corrected.depths[:]
    np.testing.assert_array_equal(depths[..., first:-last], cut.depths)
    np.testing.assert_allclose(corrected.views[7].pixel_centre(0, first), cut.views[7].origin_mm, atol=1e-9)
    assert corrected.measured_views == tuple(cut.views)
    assert corrected.choose_grid() == dpt.grid_for(cut.views)
    assert str(extend_detector(whole.depths, whole.views)) == "truncation: none found"


def test_the_short_side_of_an_offset_detector_is_not_cut_off():
    whole = scan("core")
    views = [replace(view, shape=(4, 64)) for view in whole.views]
    assert str(extend_detector(whole.depths[..., :64], views)) == "truncation: none found"


@pytest.mark.parametrize("correct", [correct_hardening, extend_detector])
def test_a_short_arc_is_left_alone_with_the_reason(correct):
    flawed = scan("core", "wide")
    corrected = correct(flawed.depths[:20], flawed.views[:20])
    assert "not determined; that takes" in str(corrected)
    np.testing.assert_array_equal(corrected.depths, flawed.depths[:20])
