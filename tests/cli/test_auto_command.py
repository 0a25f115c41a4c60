import numpy as np
from PIL import Image
from support.command_line import fail, succeed
from support.flawed_scans import FLAWS, flawed_scan, measure_error

import dpt
from dpt.io import load_views, save_views

SIZE = {"columns": 64, "rows": 24, "views": 64}


def write_scan(folder, scan):
    np.save(folder / "scan.npy", scan.depths)
    save_views(scan.views, folder / "nominal.json")
    return "reconstruct", folder / "scan.npy", "--pixels", "depth", "--geometry", folder / "nominal.json"


def test_every_flaw_is_found_printed_and_corrected(tmp_path, capsys):
    scan, flawless = flawed_scan("core", FLAWS, **SIZE), flawed_scan("core", ["wide"], margin=16, **SIZE)
    out, _ = succeed(capsys, *write_scan(tmp_path, scan), "-o", tmp_path / "core.nii.gz", "--auto")
    for words in (
        "bad pixels: filled",
        "rings: removed",
        "Axis shift",
        "flux varies",
        "hardening: raised",
        "cut off",
    ):
        assert words in out
    truth, best = scan.truth, dpt.reconstruct(flawless.depths, flawless.views, scan.grid).values
    assert measure_error(dpt.load_volume(tmp_path / "core.nii.gz").values, truth) < 1.6 * measure_error(
        best, truth
    )
    points = scan.grid.corners_mm / 2
    saved = load_views(tmp_path / "core.geometry.json")
    misses = [
        found.project(points) - true.project(points)
        for found, true in zip(saved, scan.true_views, strict=True)
    ]
    assert np.linalg.norm(misses, axis=-1).mean() < 0.5
    assert np.asarray(Image.open(tmp_path / "core.corrections.png").convert("L")).std() > 50


def test_a_short_arc_gives_the_plain_result_and_a_warning(tmp_path, capsys):
    words = write_scan(tmp_path, flawed_scan("part", (), columns=32, rows=8, views=16, arc_deg=80))
    words += ("--method", "cgls", "--iterations", 2)
    succeed(capsys, *words, "-o", tmp_path / "plain.nii")
    out, err = succeed(capsys, *words, "-o", tmp_path / "auto.nii", "--auto")
    assert "geometry: not determined" in out
    assert "the geometry stays as it was given" in err
    plain, auto = (dpt.load_volume(tmp_path / name).values for name in ("plain.nii", "auto.nii"))
    np.testing.assert_array_equal(auto, plain)
    assert (tmp_path / "auto.corrections.png").exists()


def test_weights_follow_a_detector_that_gains_columns(tmp_path, capsys):
    scan = flawed_scan("core", ["wide"], columns=32, rows=2, views=20)
    np.save(tmp_path / "weights.npy", np.ones((2, 32)))
    words = (*write_scan(tmp_path, scan), "--auto", "--method", "cgls", "--iterations", 2)
    out, _ = succeed(capsys, *words, "-o", tmp_path / "weighted.nii", "--weights", tmp_path / "weights.npy")
    assert "more columns" in out
    assert dpt.load_volume(tmp_path / "weighted.nii").values.shape == scan.grid.shape


def test_what_cannot_be_done_is_refused_before_the_work(tmp_path, capsys):
    words = (*write_scan(tmp_path, flawed_scan("nothing", (), columns=8, rows=2, views=4)), "--auto")
    assert "needs raw counts" in fail(capsys, *words, "-o", tmp_path / "a.nii", "--method", "poisson")
    kept = (tmp_path / "nominal.json").rename(tmp_path / "a.geometry.json")
    before = kept.read_bytes()
    assert "a.geometry.json" in fail(capsys, *words, "-o", tmp_path / "a.nii", "--geometry", kept)
    assert kept.read_bytes() == before


def test_a_recipe_repeats_a_run_but_for_the_flags_that_are_typed(tmp_path, capsys):
    words = write_scan(tmp_path, flawed_scan("part", ["axis", "bad_pixels"], columns=48, rows=2, views=40))
    flags = "--only", "geometry", "bad-pixels", "--method", "cgls", "--iterations", 2, "--size", 30, 20, 1
    out, _ = succeed(capsys, *words, *flags, "-o", tmp_path / "a.nii")
    assert "drift" not in out
    again = (*words[:2], "--recipe", tmp_path / "a.recipe.json")
    assert (
        "from the recipe" in succeed(capsys, *again, "--skip", "motion", "drift", "-o", tmp_path / "b.nii")[0]
    )
    assert "fdk: 30 x 20 x 1" in succeed(capsys, *again, "--method", "fdk", "-o", tmp_path / "c.nii")[0]
    first, second = (dpt.load_volume(tmp_path / name) for name in ("a.nii", "b.nii"))
    assert second.grid == first.grid
    np.testing.assert_allclose(second.values, first.values, atol=0.03 * first.values.max())
    assert "none of zingers, bad-pixels" in fail(capsys, *words, "--skip", "noise", "-o", tmp_path / "d.nii")
