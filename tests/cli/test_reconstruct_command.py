import numpy as np
import pytest
from PIL import Image
from support.command_line import fail, succeed
from support.scans import CONE, MU, ball_depths, distances_from, save_scan

import dpt
from dpt.geometry import circular_views
from dpt.io import load_demo_scan

ANGLES, CENTRE = 6.0 * np.arange(60), (3, -1, 0)


def scan_file(folder, shift=0, angles=ANGLES):
    views = circular_views(angles, shape=(32, 48), spacing_mm=(1.2, 1.2), offset_mm=(-1.2 * shift, 0), **CONE)
    return save_scan(folder / "scan.npz", ball_depths(views, CENTRE, 10), angles, 1.2)


def assert_ball(path):
    volume = dpt.load_volume(path)
    assert volume.units == "per_mm"
    np.testing.assert_allclose(volume.values[distances_from(volume.grid, CENTRE) < 7.5], MU, rtol=0.03)
    return volume


def test_a_scan_alone_gives_a_volume_and_a_picture(tmp_path, capsys):
    out, _ = succeed(capsys, "reconstruct", scan_file(tmp_path), "-o", tmp_path / "ball.nii.gz")
    assert "48 x 48 x 32 voxels of 0.75 x 0.75 x 0.75 mm from 60 views" in out
    assert_ball(tmp_path / "ball.nii.gz")
    assert np.asarray(Image.open(tmp_path / "ball.png").convert("L")).std() > 50
    assert {path.name for path in tmp_path.iterdir()} == {"scan.npz", "ball.nii.gz", "ball.png"}


def test_the_axis_is_found_when_asked(tmp_path, capsys):
    out, _ = succeed(
        capsys, "reconstruct", scan_file(tmp_path, 4), "-o", tmp_path / "ball.nrrd", "--find-axis"
    )
    assert float(out.split("column ")[1].split(",")[0]) == pytest.approx(27.5, abs=0.1)
    assert_ball(tmp_path / "ball.nrrd")


def test_a_solver_takes_the_grid_asked_for_and_keeps_only_a_named_checkpoint(tmp_path, capsys):
    grid = ("--voxel-size", 1.5, "--size", 18, 17, 16, "--centre", *CENTRE)
    command = ("reconstruct", scan_file(tmp_path), "-o", tmp_path / "ball.mha", "--method", "tv", *grid)
    succeed(capsys, *command, "--iterations", 1)
    assert len(list(tmp_path.iterdir())) == 3
    succeed(capsys, *command, "--iterations", 2, "--checkpoint", tmp_path / "kept.npz")
    assert (
        "after iteration 2"
        in succeed(capsys, *command, "--iterations", 3, "--checkpoint", tmp_path / "kept.npz")[1]
    )
    volume = dpt.load_volume(tmp_path / "ball.mha")
    assert volume.grid.shape == (16, 17, 18)
    np.testing.assert_allclose(volume.grid.centre_mm, CENTRE, atol=1e-5)
    assert volume.values[8, 8, 9] == pytest.approx(MU, rel=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--method", "poisson"), "needs raw counts"),
        (("--iterations", 3), "takes no iterations"),
        (("--voxel-size", 0), "a positive number"),
        (("--voxel-size", 1e-4), "the limit is"),
        (("--size", 4, 0, 4), "ny in the grid's shape is 0"),
        (("--centre", 0, 0, 900), "no view sees the grid"),
        (("-o", "volume.png"), "cannot write a volume"),
        (("-o", "missing/volume.nii"), "does not exist"),
        (("--method", "cgls", "--checkpoint", "scan.npz"), "both the scan and the checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in fail(capsys, "reconstruct", scan_file(tmp_path), "-o", "volume.nii", *words)
    assert [path.name for path in tmp_path.iterdir()] == ["scan.npz"]


def test_a_limited_arc_names_the_methods_that_serve_it(tmp_path, capsys):
    path = scan_file(tmp_path, angles=ANGLES[:20])
    assert "'cgls'" in fail(capsys, "reconstruct", path, "-o", tmp_path / "volume.nii")


def test_a_projection_of_nan_is_named(tmp_path, capsys):
    depths = np.zeros((60, 8, 8))
    depths[41, 2, 2] = np.nan
    path = save_scan(tmp_path / "scan.npz", depths, ANGLES, 1)
    assert "41" in fail(capsys, "reconstruct", path, "-o", tmp_path / "volume.nii").split("scan.npz")[-1]


def test_the_embedded_walnut_is_the_measured_one_reduced(data):
    small, whole = load_demo_scan(), dpt.io.load_scan(data / "scans" / "walnut_cone.npz")
    binned = whole.depths[:240:2].reshape(120, 128, 2, 128, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(small.depths, binned, atol=0.00251)
    np.testing.assert_allclose(
        small.views[7].pixel_centre(3, 4), whole.views[14].pixel_centre(6.5, 8.5), atol=1e-3
    )
