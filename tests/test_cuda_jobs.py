"""Every job and command, on the default CUDA device, gives what the CPU gives."""

import numpy as np
import pytest
import warp as wp
from support.command_line import succeed
from support.registration import chest, error_mm, moved, two_views
from support.scans import CONE, ball_depths, save_scan, small_scan
from support.scenes import assert_close

import dpt
from dpt.geometry import circular_views
from dpt.io import load_pose, load_radiograph, save_pose, save_views, save_volume
from dpt.persistence import grid_h0, h0_batched, h0_edges, prepare_h0

pytestmark = pytest.mark.cuda
SPECTRUM = dpt.Spectrum([40, 60, 80], [3e3, 5e3, 2e3])


@pytest.fixture(scope="module")
def scan():
    return small_scan()


def on_both(job, *arguments, **options):
    return job(*arguments, **options), job(*arguments, device="cpu", **options)


def test_render():
    assert_close(*on_both(dpt.render, chest(), two_views(chest(), 48)), 1e-4)


@pytest.mark.parametrize("options", [{"blur_mm": 3}, {"detector": "counting"}])
def test_simulate(options):
    assert_close(*on_both(dpt.simulate, chest(), two_views(chest(), 32), SPECTRUM, **options), 1e-4)


@pytest.mark.parametrize("detector", ["integrating", "counting"])
def test_a_seed_gives_the_same_noise(detector):
    on_cuda, on_cpu = on_both(
        dpt.simulate, chest(), two_views(chest(), 16), SPECTRUM, detector=detector, seed=1
    )
    # Rounding can move a draw that lies at a threshold.
    assert np.isclose(on_cuda, on_cpu, rtol=1e-4).mean() > 0.95


def test_register():
    ct, views = chest(), two_views(chest(), 64)
    truth = moved(ct, (4, -3, 3), (6, -4, 5))
    on_cuda, on_cpu = on_both(dpt.register, ct, dpt.render(ct, views, truth, device="cpu"), views)
    assert on_cuda.trusted and on_cpu.trusted
    assert error_mm(ct, on_cuda.pose, on_cpu.pose) < 0.05


@pytest.mark.parametrize("method", ["fdk", "cgls", "sart", "tv", "poisson"])
def test_reconstruct(scan, method):
    depths, views, grid = scan
    options = {} if method == "fdk" else {"iterations": 2}
    if method == "poisson":
        depths, options = None, options | {"counts": 1e3 * np.exp(-depths), "open_beam": 1e3}
    on_cuda, on_cpu = on_both(dpt.reconstruct, depths, views, grid, method=method, **options)
    assert_close(on_cuda.values, on_cpu.values, 2e-4)


def test_dense_h0():
    halves = np.random.default_rng(0).random((2, 70, 70), np.float32)
    distances, edges = halves + halves.swapaxes(1, 2), wp.empty((2, 69, 2), dtype=wp.int32, device="cuda")
    h0_edges(wp.array(distances, device="cuda"), workspace=prepare_h0(2, 70), out_edges=edges)
    np.testing.assert_array_equal(edges.numpy(), h0_batched(distances))


def test_grid_h0():
    values = np.random.default_rng(0).random((12, 13, 14), np.float32)
    on_cuda, on_cpu = (grid_h0(values, connectivity="full", device=device) for device in ("cuda", "cpu"))
    np.testing.assert_array_equal(on_cuda.pairs, on_cpu.pairs)


def test_the_commands(driver, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ct, views = chest(), two_views(chest(), 64)
    truth = moved(ct, (4, -3, 3), (6, -4, 5))
    save_volume(ct, "ct.nrrd")
    save_pose(truth, "truth.json")

    def run(*words):
        before = driver.counts["launches"]
        succeed(capsys, *words)
        assert driver.counts["launches"] > before

    for name, view in zip("ab", views, strict=True):
        save_views(view, f"{name}.json")
        run("render", "ct.nrrd", "--geometry", f"{name}.json", "--pose", "truth.json", "-o", f"{name}.tif")
        assert_close(
            load_radiograph(f"{name}.tif").depths[0], dpt.render(ct, view, truth, device="cpu"), 1e-4
        )
    run("register", "ct.nrrd", "a.tif", "b.tif", "-o", "found")
    assert error_mm(ct, load_pose("found/pose.json"), truth) < 0.5

    angles = 6.0 * np.arange(60)
    orbit = circular_views(angles, shape=(32, 48), spacing_mm=(1.2, 1.2), **CONE)
    save_scan(tmp_path / "scan.npz", ball_depths(orbit, (3, -1, 0), 10), angles, 1.2)
    run("reconstruct", "scan.npz", "-o", "cuda.nrrd")
    succeed(capsys, "reconstruct", "scan.npz", "-o", "cpu.nrrd", "--device", "cpu")
    assert_close(dpt.load_volume("cuda.nrrd").values, dpt.load_volume("cpu.nrrd").values, 2e-4)
    assert "This machine: cuda:0" in succeed(capsys, "backends")[0]
