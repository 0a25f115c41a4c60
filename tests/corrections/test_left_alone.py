"""Scans on which one flaw once passed for another, and the recipes of runs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import breathing
from support.random_scans import LONG, random_scan, solid, trace

import dpt
from dpt._flaws import FLAWS
from dpt._solvers.evidence import weigh_evidence
from dpt.contracts import ContractError
from dpt.corrections import Recipe, correct_scan
from dpt.geometry import circular_views, pack_views
from dpt.io import Scan

SMALL = {"rows": 2, "columns": 96, "views": 90}
CONE = {"source_to_isocentre_mm": 300, "source_to_detector_mm": 450, "spacing_mm": (1.5, 1.5)}


def applied(corrected):
    return {finding.name for finding in corrected.findings if finding.applied}


def measure(scan, corrected):
    return scan.compare(dpt.reconstruct(corrected.depths, corrected.views, scan.grid).values)


def chords(solids, views, noise=0.005):
    depths = trace(solids, pack_views(views).reshape(-1, 4, 3), views[0].shape, views[0].parallel)
    return depths.sum(axis=-1).mean(axis=-1) + np.random.default_rng(0).normal(0, noise, depths.shape[:3])


def test_the_test_finds_an_effect_and_seldom_one_that_is_absent():
    rng, shown = np.random.default_rng(0), np.zeros(2)
    for _ in range(200):
        # Each part has noise of its own size, which a test for white noise would not allow for.
        slopes, noise = rng.normal(size=(16, 20, 3)), rng.normal(size=(16, 20, 1)) * rng.random((16, 1, 1))
        normals = slopes.swapaxes(1, 2) @ slopes
        for size in (0, 1):
            residuals = noise + size * slopes @ np.full((3, 1), 0.2)
            shown[size] += weigh_evidence(normals, (slopes * residuals).sum(axis=1)).is_shown
    assert shown[0] <= 2 and shown[1] >= 198


def test_zingers_are_filled_alike_however_the_scan_is_read_and_are_masked():
    scan = random_scan(1, orbit="cone", flaws=["zingers", "bad pixels"], **SMALL)
    corrected = correct_scan(scan.depths, scan.views)
    assert applied(corrected) == {"zingers", "bad pixels"}
    assert corrected.findings[0].size == pytest.approx(0.002, abs=3 * corrected.findings[0].standard_error)
    assert measure(scan, corrected)[0] < 1.1 * scan.compare(scan.flawless)[0]
    np.testing.assert_array_equal(corrected.depths[::-7, 1, 5:], corrected.depths[:][::-7, 1, 5:])
    np.testing.assert_array_equal(corrected.mask[:], corrected.depths[:] == scan.depths)


@pytest.mark.parametrize(
    ("kind", "orbit"), [("gradient", "cone short"), ("foils", "cone offset"), ("wires", "cone")]
)
def test_nothing_is_found_in_a_sound_scan(kind, orbit):
    scan = random_scan(2, kind=kind, orbit=orbit, flaws=(), **SMALL)
    assert applied(correct_scan(scan.depths, scan.views)) == set()


def test_foils_that_pass_for_noise_are_left_alone():
    scan = random_scan(40026)
    assert applied(correct_scan(scan.depths, scan.views, skip=set(FLAWS) - {"hardening"})) == set()


def test_two_materials_are_linearised_and_the_object_keeps_its_mean():
    scan = random_scan(3, kind="inclusions", orbit="parallel", flaws=["hardening"], **SMALL)
    corrected = correct_scan(scan.depths, scan.views, motion=False)
    (error, level), (_, plain_level) = measure(scan, corrected), measure(scan, scan)
    assert applied(corrected) == {"hardening"}
    assert error < 1.3 * scan.compare(scan.flawless)[0]
    assert level == pytest.approx(plain_level, rel=0.02)
    np.testing.assert_array_equal(corrected.depths[3:60:9, 1], corrected.depths[:][3:60:9, 1])


def test_a_cut_off_object_is_not_taken_for_a_hardened_one():
    scan = random_scan(4, kind="thorax", orbit="parallel", flaws=["truncation"], **SMALL)
    corrected = correct_scan(scan.depths, scan.views, motion=False)
    assert applied(corrected) == {"truncation"}
    assert measure(scan, corrected)[1] == pytest.approx(scan.compare(scan.flawless)[1], rel=0.05)


def test_a_flat_field_of_twice_the_exposure_is_levelled():
    scan = random_scan(5, kind="foam", orbit="cone", flaws=(), **SMALL)
    corrected = correct_scan(scan.depths + np.log(2), scan.views, motion=False)
    assert applied(corrected) == {"drift"}
    np.testing.assert_allclose(corrected.depths, scan.depths, atol=0.01)


def test_fifteen_views_give_the_axis():
    scan = random_scan(6, kind="thorax", orbit="cone", flaws=["axis"], **SMALL | {"views": 15})
    assert dpt.calibrate(scan.depths, scan.views).axis_shift_pixels == pytest.approx(
        scan.sizes["axis"], abs=0.3
    )


def test_a_roll_that_moves_only_the_outline_is_found():
    scan = random_scan(
        8, kind="fibres", orbit="parallel", flaws=["roll"], **SMALL | {"rows": 16, "views": 60}
    )
    found = dpt.calibrate(scan.depths, scan.views)
    assert found.roll_deg == pytest.approx(scan.sizes["roll"], abs=0.15)


def test_breathing_is_named_and_not_taken_for_a_rigid_motion():
    depths = breathing.make_depths(breathing.make_signal(9))
    corrected = correct_scan(depths, breathing.VIEWS, skip=set(FLAWS) - {"motion"})
    assert "about 9 breaths" in str(corrected)
    assert corrected.views == tuple(breathing.VIEWS)


def test_the_tilt_of_laminography_is_found_from_three_degrees_off():
    places = np.random.default_rng(0).uniform(-1, 1, (16, 3)) * (14, 14, 2)
    board = [solid((0, 0, 0), (21, 21, 4), 0.02), *(solid(place, 2, 0.05) for place in places)]
    true, given = (
        circular_views(np.arange(48) * 7.5, shape=(32, 48), tilt_deg=tilt, **CONE) for tilt in (30, 27)
    )
    assert dpt.calibrate(chords(board, true), given).tilt_deg == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("has_bow_tie", [False, True])
def test_a_known_spectrum_gives_water_and_bone_at_its_mean_energy(has_bow_tie):
    from dpt.spectral import Material

    kev, photons = np.array([35.0, 50, 70, 100]), np.array([20.0, 40, 30, 10])
    mean = photons @ kev**2 / (photons @ kev)
    water, bone, aluminium = (
        Material(name).mass_attenuation([*kev, mean]) * Material(name).density_g_cm3 / 10
        for name in ("water", "bone", "Al")
    )
    views = circular_views(2.0 * np.arange(90), shape=(1, 96), spacing_mm=(3, 3), parallel=True)
    body = [solid((0, 0, 0), (130, 100, LONG), 1), solid((60, 0, 0), (24, 24, LONG), -0.6, 0.6)]
    paths = trace(body, pack_views(views).reshape(-1, 4, 3), (1, 96), True).mean(axis=3)
    beam = photons * kev * np.exp(-has_bow_tie * np.outer(25 * np.linspace(-1, 1, 96) ** 2, aluminium[:-1]))
    counts, flat = (beam * np.exp(-paths @ [water[:-1], bone[:-1]])).sum(axis=-1), beam.sum(axis=1)[None]
    scan = Scan(dpt.counts_to_depths(counts, flat, floor=1e-9), tuple(views), counts, flat)
    corrected = correct_scan(scan, only="hardening", spectrum=dpt.Spectrum(kev, photons))
    assert (corrected.energy_kev, corrected.water_per_mm) == pytest.approx((mean, water[-1]))
    line = dpt.reconstruct(corrected, dpt.grid_for(views, sizes=(73, 1, 1))).values.ravel() / water[-1]
    np.testing.assert_allclose(line[:44].reshape(4, 11).mean(axis=1), 1, atol=0.01)
    assert line[53:60].mean() == pytest.approx(0.4 + 0.6 * bone[-1] / water[-1], rel=0.03)


def test_metal_leaves_no_streaks():
    views = circular_views(2.0 * np.arange(90), shape=(1, 96), spacing_mm=(1, 1), parallel=True)
    body, pins = (
        solid((0, 0, 0), (42, 34, LONG), 0.02),
        [solid((x, 0, 0), (6, 6, LONG), 0.9) for x in (-22, 22)],
    )
    light, dense = chords([body], views, 0), chords(pins, views, 0)
    signal = 0.5 * np.exp(-1.2 * light - 1.5 * dense) + 0.5 * np.exp(-0.8 * light - 0.5 * dense)
    depths = dpt.counts_to_depths(np.random.default_rng(0).poisson(1e5 * signal), 1e5)
    corrected, grid = correct_scan(depths, views, only="hardening"), dpt.grid_for(views, sizes=(21, 41, 1))
    before, after = (dpt.reconstruct(one, views, grid).values for one in (depths, corrected.depths))
    assert "rays through metal" in str(corrected)
    assert after.std() / after.mean() < min(before.std() / before.mean() / 5, 0.06)


@pytest.fixture(scope="module")
def first_run():
    scan = random_scan(7, kind="foam", orbit="cone", flaws=["axis", "rings", "hardening", "drift"], **SMALL)
    seen = []
    corrected = correct_scan(scan.depths, scan.views, skip=["motion", "drift"], callback=seen.append)
    assert tuple(seen) == corrected.findings
    return scan, corrected


def test_only_and_skip_choose_the_corrections(first_run):
    scan, corrected = first_run
    assert applied(corrected) == {"rings", "geometry", "hardening"}
    assert not {"motion", "drift"} & {finding.name for finding in corrected.findings}
    assert [finding.name for finding in correct_scan(scan.depths, scan.views, only=["rings"]).findings] == [
        "rings"
    ]


def test_a_recipe_corrects_a_sample_that_shows_little_itself(first_run, tmp_path):
    scan, corrected = first_run
    corrected.recipe.save(tmp_path / "first.json")
    recipe = Recipe.load(tmp_path / "first.json")
    assert (recipe.findings, recipe.only, recipe.skip) == (corrected.findings, None, ("motion", "drift"))
    wire = chords([solid((9, 4, 0), (2, 2, LONG), 0.1)], corrected.measured_views, 0.002)
    second = correct_scan(wire + recipe.pixels.errors, scan.views, recipe=tmp_path / "first.json")
    assert applied(second) == applied(corrected)
    assert second.recipe.beam == corrected.recipe.beam
    assert second.recipe.alignment == pytest.approx(corrected.recipe.alignment)
    # A detector that has since been mended is not given the old errors.
    assert "rings" not in applied(correct_scan(wire, scan.views, recipe=replace(recipe, beam=None)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "upgrade dpt"),
        ({"beam": [-1, 0, 0]}, "no spectrum"),
        ({"alignment": [1]}, "alignment"),
    ],
)
def test_a_damaged_recipe_is_refused(tmp_path, change, words):
    Recipe().save(path := tmp_path / "recipe.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ContractError, match=f"recipe.json.*{words}"):
        Recipe.load(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only": ["ring"]}, "'rings'"),
        ({"only": "rings", "skip": "rings"}, "both"),
        ({"only": "scatter"}, "spectrum"),
        ({"recipe": 3}, "recipe"),
        ({"memory": "10M"}, "limit"),
    ],
)
def test_bad_choices_are_refused(first_run, options, words):
    with pytest.raises(ContractError, match=words):
        correct_scan(first_run[0].depths, first_run[0].views, **options)


@pytest.mark.parametrize("seed", range(4))
def test_an_object_that_fills_every_view_is_not_taken_for_a_hardened_one(seed):
    views = circular_views(np.arange(0, 180, 2), shape=(2, 64), spacing_mm=(1, 1), parallel=True)
    places = np.random.default_rng(seed).uniform(-20, 20, (3, 2))
    inserts = [solid((*place, 0), (7, 7, LONG), 0.015) for place in places]
    depths = chords([solid((2, -3, 0), (47, 39, LONG), 0.015), *inserts], views)
    assert applied(correct_scan(depths, views, motion=False)) == {"truncation"}
