"""Grids that hold only part of what the rays cross, detectors inside the grid, and coarse voxels."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.scans import CONE, MU, ball_depths, centred_grid, distances_from, rod_depths, small_scan

import dpt
from dpt._reconstruction.iterative import method as iterative
from dpt._reconstruction.iterative import regions
from dpt._reconstruction.memory import Budget
from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.io import load_scan

ITERATIVE = ["cgls", "sart", "tv", "poisson"]
VIEWS = circular_views(4.0 * np.arange(90), shape=(12, 64), spacing_mm=(1.6, 1.6), **CONE)
ROD = rod_depths(VIEWS, (1, -1), 26)
REGION = centred_grid((4, 16, 16), 1)


def solve(depths, views, grid, method, **options):
    if method == "poisson":
        options |= {"counts": 1e5 * np.exp(-depths), "open_beam": 1e5}
    return dpt.reconstruct(depths, views, grid, method=method, **options).values


@pytest.mark.parametrize("method", ITERATIVE)
def test_a_region_inside_a_rod_is_within_two_percent_up_to_its_faces(method):
    np.testing.assert_allclose(solve(ROD, VIEWS, REGION, method), MU, rtol=0.02)


def test_a_region_keeps_its_detail_after_a_much_coarser_pass(monkeypatch):
    monkeypatch.setattr(regions, "_COARSE_VOXELS", 64**2)
    views = circular_views(1.5 * np.arange(240), shape=(1, 192), spacing_mm=(0.5, 0.5), **CONE)
    depths = rod_depths(views, (1, -1), 26) + rod_depths(views, (2, 1), 1) + rod_depths(views, (-16, 9), 4)
    grid = centred_grid((1, 40, 40), 0.3125)
    values, distances = solve(depths, views, grid, "tv"), distances_from(grid, (2, 1, 0))
    np.testing.assert_allclose(values[distances < 0.5], 2 * MU, rtol=0.03)
    assert np.sqrt(np.mean((values[distances > 1.6] / MU - 1) ** 2)) < 0.02


def test_the_surroundings_are_ignored_when_that_is_asked_for():
    assert solve(ROD, VIEWS, REGION, "cgls", region_of_interest=False, iterations=3).mean() > 2 * MU


def test_a_rod_longer_than_the_detector_has_no_bright_ends():
    views = circular_views(9.0 * np.arange(40), shape=(16, 24), spacing_mm=(4.8, 4.8), **CONE)
    volume = dpt.reconstruct(rod_depths(views, (0, 0), 28), views, method="sart")
    inside = (
        distances_from(replace(volume.grid, spacing_mm=(3, 3, 1e-9)), (0, 0, volume.grid.origin_mm[2])) < 22
    )
    np.testing.assert_allclose([plane[inside[0]].mean() for plane in volume.values], MU, rtol=0.03)


def test_a_grid_that_holds_the_object_gets_no_coarse_pass():
    depths, views, grid = small_scan()
    noisy = depths + np.random.default_rng(0).normal(0.005, 0.03, depths.shape)
    plain = solve(noisy, views, grid, "cgls", iterations=1, region_of_interest=False, device="cpu")
    np.testing.assert_array_equal(solve(noisy, views, grid, "cgls", iterations=1, device="cpu"), plain)


@pytest.mark.parametrize("shape", [(32, 32), (28, 60), (60, 60)], ids=["cut", "cut above", "whole"])
def test_an_object_that_just_fills_the_grid_gets_no_coarse_pass(shape):
    views = circular_views(10.0 * np.arange(36), shape=shape, spacing_mm=(1.6, 1.6), **CONE)
    grid = centred_grid((32, 32, 32), 1)
    block = dpt.Volume(np.random.default_rng(0).uniform(0, 2 * MU, grid.shape), grid, "per_mm")
    scan, options = (dpt.render(block, views), views, grid, "cgls"), {"iterations": 1, "device": "cpu"}
    np.testing.assert_array_equal(solve(*scan, **options), solve(*scan, region_of_interest=False, **options))


@pytest.mark.parametrize(("centre", "radius"), [((0, 0), 37), ((5, -8), 45), ((2, 1), 80)])
def test_a_rod_wider_than_the_detector_keeps_its_level(centre, radius, caplog):
    views = circular_views(6.0 * np.arange(60), shape=(1, 32), spacing_mm=(3.2, 3.2), **CONE)
    with caplog.at_level("INFO", "dpt"):
        volume = dpt.reconstruct(rod_depths(views, centre, radius), views, method="sart", iterations=3)
    np.testing.assert_allclose(volume.values[distances_from(volume.grid, (0, 0, 0)) < 30], MU, rtol=0.02)
    assert "wider than the detector" in caplog.text


def test_a_narrow_arc_gives_a_warning_in_place_of_a_guess():
    with pytest.warns(UserWarning, match="matter outside the grid.*too few directions"):
        solve(ROD[:10], VIEWS[:10], REGION, "cgls", iterations=1)


def test_a_region_takes_weights_and_a_start_and_resumes(tmp_path):
    depths, views = ROD[::3, 5:7].copy(), [view._resample(5, 0, (2, 64)) for view in VIEWS[::3]]
    depths[:, :, 20] = np.nan
    grid, path = centred_grid((1, 8, 8), 2), tmp_path / "run.npz"
    options = {"weights": np.isfinite(depths), "initial": np.full(grid.shape, MU), "device": "cpu"}
    solve(depths, views, grid, "tv", iterations=2, checkpoint=path, **options)
    resumed = solve(depths, views, grid, "tv", iterations=4, checkpoint=path, **options)
    np.testing.assert_array_equal(resumed, solve(depths, views, grid, "tv", iterations=4, **options))
    np.testing.assert_allclose(resumed, MU, rtol=0.05)
    with pytest.raises(ContractError, match="differs in its region_of_interest"):
        solve(depths, views, grid, "tv", checkpoint=path, region_of_interest=False, **options)


def test_a_checkpoint_that_ignores_the_surroundings_goes_on_so_with_a_warning(tmp_path):
    scan, options = (
        (ROD[::9], VIEWS[::9], REGION, "cgls"),
        {"device": "cpu", "checkpoint": tmp_path / "run.npz"},
    )
    solve(*scan, iterations=1, region_of_interest=False, **options)
    with pytest.warns(UserWarning, match="ignores the matter outside the grid"):
        resumed = solve(*scan, iterations=2, **options)
    np.testing.assert_array_equal(resumed, solve(*scan, iterations=2, region_of_interest=False, device="cpu"))


def test_a_solver_that_does_not_fit_goes_slab_by_slab_and_resumes(tmp_path, monkeypatch):
    def allow_few_voxels(budget, needs, share=1.0):
        return "needs more" if needs.on_device > 330_000 else None

    views = circular_views(12.0 * np.arange(30), shape=(36, 24), spacing_mm=(1.6, 1.6), **CONE)
    depths, grid = (
        ball_depths(views, (0, 0, 4), 9) + ball_depths(views, (1, 0, -9), 6),
        centred_grid((32, 22, 22), 1),
    )
    options = {"method": "sart", "iterations": 4, "device": "cpu"}
    whole, seen = dpt.reconstruct(depths, views, grid, **options).values, []

    def interrupt(progress):
        if progress.done > 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Budget, "find_shortage", allow_few_voxels)
    monkeypatch.setattr(iterative, "choose_coarsening", lambda *_: 2)
    with pytest.raises(ContractError, match="slab by slab with reconstruct_to_file"):
        dpt.reconstruct(depths, views, grid, **options)
    with pytest.raises(KeyboardInterrupt):
        dpt.reconstruct_to_file(depths, views, grid, path=tmp_path / "a.nii", callback=interrupt, **options)
    dpt.reconstruct_to_file(depths, views, grid, path=tmp_path / "a.nii", callback=seen.append, **options)
    dpt.reconstruct_to_file(depths, views, grid, path=tmp_path / "b.nii", **options)
    assert seen[0].done == 5 and seen[-1].done == seen[-1].total >= 12
    assert (tmp_path / "a.nii").read_bytes() == (tmp_path / "b.nii").read_bytes()
    difference = (dpt.load_volume(tmp_path / "a.nii").values - whole) / MU
    assert np.sqrt(np.mean(difference**2)) < 0.001 and np.abs(difference.mean(axis=(1, 2))).max() < 0.001


@pytest.mark.parametrize("method", ["tv", "poisson"])
def test_slabs_share_the_weight_that_the_whole_would_have(method, tmp_path, monkeypatch):
    views = circular_views(12.0 * np.arange(30), shape=(36, 24), spacing_mm=(1.6, 1.6), **CONE)
    depths = ball_depths(views, (0, 0, 4), 9, 0.1) + ball_depths(views, (1, 0, -10), 4)
    counts = np.random.default_rng(0).poisson(3e3 * np.exp(-depths))
    scan, seen = (None, views, centred_grid((32, 22, 22), 1)), []
    options = {"method": method, "counts": counts, "open_beam": 3e3, "device": "cpu"}
    monkeypatch.setattr(iterative, "choose_coarsening", lambda *_: 2)
    monkeypatch.setattr(iterative, "_SAMPLE_VOXELS", 0)
    whole = dpt.reconstruct(*scan, **options).values
    monkeypatch.setattr(Budget, "find_shortage", lambda _, needs, *a: needs.largest_call > 17_000 or None)
    dpt.reconstruct_to_file(*scan, path=tmp_path / "a.nii", callback=seen.append, **options)
    assert len({progress._grid.origin_mm for progress in seen}) > 1
    assert [progress.done for progress in seen] == list(range(1, seen[-1].total + 1))
    assert np.linalg.norm(dpt.load_volume(tmp_path / "a.nii").values - whole) < 0.005 * np.linalg.norm(whole)


@pytest.mark.parametrize("method", ["fdk", *ITERATIVE])
@pytest.mark.parametrize("beyond_the_axis_mm", [0, 10])
def test_a_virtual_detector_inside_the_object_gives_the_true_attenuation(method, beyond_the_axis_mm):
    real = circular_views(9.0 * np.arange(40), shape=(1, 48), spacing_mm=(1.6, 1.6), **CONE)
    virtual = [view._magnify((200 + beyond_the_axis_mm) / 320) for view in real]
    grid, options = dpt.grid_for(virtual), {} if method == "fdk" else {"iterations": 8}
    values = solve(ball_depths(real, (0, 0, 0), 18), virtual, grid, method, **options)
    assert values[distances_from(grid, (0, 0, 0)) < 14].mean() == pytest.approx(MU, rel=0.02)


def test_a_fixed_detector_through_the_grid_gives_a_warning():
    (view,) = circular_views([0], shape=(8, 8), spacing_mm=(2, 2), **CONE)
    views = [
        replace(view._magnify(200 / 320), source_mm=np.add(view.source_mm, (x, 0, 0))) for x in (-40, 0, 40)
    ]
    with pytest.warns(UserWarning, match="the detector cuts the grid.*50%"):
        solve(np.zeros((3, 8, 8)), views, centred_grid((6, 6, 6), 2), "cgls", iterations=1)


@pytest.mark.parametrize("method", ["fdk", "cgls", "poisson"])
def test_counts_of_a_normalised_beam_keep_their_depths(method, tmp_path):
    views = circular_views(9.0 * np.arange(40), shape=(1, 48), spacing_mm=(1.6, 1.6), **CONE)
    depths = ball_depths(views, (0, 0, 0), 15, mu=0.1)
    np.save(tmp_path / "scan.npy", np.exp(-depths))
    dpt.io.save_views(views, tmp_path / "views.json")
    with warnings.catch_warnings(action="ignore"):
        scan = load_scan(tmp_path / "scan.npy", geometry=tmp_path / "views.json", flat=1)
    volume = dpt.reconstruct(None, scan.views, method=method, counts=scan.counts, open_beam=scan.open_beam)
    assert depths.max() == pytest.approx(3, abs=0.01)
    assert volume.values[distances_from(volume.grid, (0, 0, 0)) < 12].mean() == pytest.approx(0.1, rel=0.02)


def test_a_mask_that_cannot_be_used_is_refused():
    depths, views, grid = small_scan()
    masked = np.ma.masked_greater(depths, 0.5)
    for images in (masked, list(masked)):
        with pytest.raises(ContractError, match="depths has masked values"):
            dpt.reconstruct(images, views, grid)
    with pytest.raises(ContractError, match="depths has masked values"):
        dpt.find_axis(masked, views)
    unmasked = dpt.reconstruct(np.ma.array(depths), views, grid)
    np.testing.assert_array_equal(unmasked.values, dpt.reconstruct(depths, views, grid).values)


@pytest.mark.parametrize("factor", [2, 4])
def test_coarse_voxels_use_all_the_photons_as_binning_does(factor):
    views = circular_views(6.0 * np.arange(60), shape=(64, 96), spacing_mm=(0.8, 0.8), **CONE)
    noise = np.random.default_rng(0).standard_normal((60, 64, 96), np.float32)
    grid = centred_grid((40 // factor, 48 // factor, 48 // factor), 0.5 * factor)
    binned = noise.reshape(60, -1, factor, 96 // factor, factor).mean(axis=(2, 4))
    expected = dpt.reconstruct(binned, [view.bin(factor) for view in views], grid).values.std()
    assert dpt.reconstruct(noise, views, grid).values.std() < 1.3 * expected
    level = dpt.reconstruct(ball_depths(views, (0, 0, 0), 14), views, grid).values
    np.testing.assert_allclose(level[distances_from(grid, (0, 0, 0)) < 10], MU, rtol=0.01)
