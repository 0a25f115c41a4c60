from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.command_line import fail, succeed
from support.scans import CONE, MU, ball_depths, distances_from, save_scan

import dpt
from dpt.cli import _progress
from dpt.geometry import circular_views
from dpt.io import load_demo_scan
from dpt.volumes import GridSpec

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


def test_a_folder_of_pictures_needs_only_flags(tmp_path, capsys):
    views = circular_views(
        -3 * np.arange(120), shape=(64, 96), spacing_mm=(0.6, 0.6), offset_mm=(-1.8, 0), **CONE
    )
    (tmp_path / "scan").mkdir()
    for index, depths in enumerate(ball_depths(views, CENTRE, 10)):
        Image.fromarray(np.rint(5e4 * np.exp(-depths.T)).astype("u2")).save(
            tmp_path / "scan" / f"{3 * index}.png"
        )
    flags = ["--scan-angles", 0, -3, "--pixel-size", 0.6, "--axis", "horizontal", "--bin", 2, "--every", 2]
    flags += ["--source-to-isocentre", CONE["source_to_isocentre_mm"]]
    flags += ["--source-to-detector", CONE["source_to_detector_mm"]]
    command = ("reconstruct", tmp_path / "scan", "-o", tmp_path / "ball.nii", *flags)
    assert "of 0.75 x 0.75 x 0.75 mm from 60 views" in succeed(capsys, *command, "--axis-offset", 3)[0]
    assert_ball(tmp_path / "ball.nii")
    out, _ = succeed(capsys, *command, "--axis-offset", 1, "--find-axis")
    assert float(out.split("--axis-offset ")[1].split(")")[0]) == pytest.approx(3, abs=0.2)
    assert "60 projections of 32 rows x 48 columns" in succeed(capsys, "info", tmp_path / "scan", *flags)[0]
    assert "120 projections of 96 rows x 64 columns" in succeed(capsys, "info", tmp_path / "scan")[0]
    (tmp_path / "scan" / "99.png").unlink()
    assert "99.png is missing" in fail(capsys, *command)


def test_one_slice_goes_straight_to_a_picture(tmp_path, capsys):
    succeed(capsys, "reconstruct", scan_file(tmp_path), "-o", tmp_path / "slice.png", "--slice", 6)
    assert {path.name for path in tmp_path.iterdir()} == {"scan.npz", "slice.png"}
    rows, columns = np.nonzero(np.asarray(Image.open(tmp_path / "slice.png")) > 128)
    assert len(rows) * 0.75**2 == pytest.approx(np.pi * (10**2 - 6**2), rel=0.05)
    np.testing.assert_allclose(
        0.75 * np.array([columns.mean() - 23.5, 23.5 - rows.mean()]), CENTRE[:2], atol=0.1
    )


def test_a_slice_lies_across_the_axis_and_may_be_in_hu(tmp_path, capsys):
    scan = dpt.io.load_scan(scan_file(tmp_path))
    names = ("source_mm", "origin_mm", "u", "v")
    about_y = [
        replace(view, **{name: np.roll(getattr(view, name), 2) for name in names}) for view in scan.views
    ]
    dpt.io.save_radiograph(scan.depths, about_y, tmp_path / "scan.tif")
    flags = ("--slice", "--units", "hu", "--water-per-mm", MU / 2, "--memory", "8G")
    succeed(capsys, "reconstruct", tmp_path / "scan.tif", "-o", tmp_path / "slice.nrrd", *flags)
    volume = dpt.load_volume(tmp_path / "slice.nrrd")
    assert (volume.grid.shape, volume.units) == ((48, 1, 48), "hu")
    np.testing.assert_allclose(
        volume.values[distances_from(volume.grid, np.roll(CENTRE, 2)) < 7.5], 1000, atol=60
    )
    assert Image.open(tmp_path / "slice.png").size == (48, 48)


def test_a_log_gets_the_time_left_counted_from_where_a_run_resumed(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=iter([-50, 0, 30, 100]).__next__))
    with _progress.progress_bar("fdk") as report:
        for done in (500, 530, 600):
            report(done, 1000)
    assert capsys.readouterr().err == "fdk: 60% done, 06:40 left\n"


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


def solve(capsys, *words):
    grid = ("--voxel-size", 2, "--size", 14, 13, 12, "--centre", *CENTRE, "--no-region-of-interest")
    succeed(capsys, "reconstruct", "scan.npz", "-o", "out.mha", "--method", "sart", *grid, *words)
    return dpt.load_volume("out.mha")


@pytest.mark.parametrize("name", ["stack.npy", "image.png"])
def test_weights_follow_the_binning_and_leave_spoilt_pixels_out(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    depths, kept = dpt.io.load_scan(scan_file(tmp_path)).depths, np.ones((60, 32, 48), bool)
    kept[:, 15, 21] = False
    Image.fromarray(kept[0].astype("u1") * 255).save("image.png")
    if name == "stack.npy":
        kept[4, :, 27] = False
        np.save(name, kept)
    save_scan("scan.npz", np.where(kept, depths, 25), ANGLES, 1.2)
    volume = solve(capsys, "--weights", name, "--bin", 2, "--every", 2, "--iterations", 3)
    np.testing.assert_allclose(volume.values[distances_from(volume.grid, CENTRE) < 6], MU, rtol=0.15)
    command = ("reconstruct", "scan.npz", "--method", "sart", "--weights", name)
    assert "also an input" in fail(capsys, *command, "-o", "a.nii", "--checkpoint", name)


def test_support_and_start_are_resampled_and_bounds_are_kept(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan_file(tmp_path)
    # The file's x falls with its index, and its voxels are finer than the result's.
    mirrored = GridSpec((40, 40, 40), (0.8,) * 3, (17, -16, -15), np.diag([-1, 1, 1]))
    distances = distances_from(mirrored, CENTRE)
    dpt.io.save_volume(dpt.Volume((distances < 11).astype("u1"), mirrored, "unknown"), "support.nii")
    dpt.io.save_volume(dpt.Volume(np.where(distances < 10, 0.0, -1000), mirrored, "hu"), "start.nrrd")
    volume = solve(capsys, "--support", "support.nii", "--bounds", MU / 10, MU / 2, "--iterations", 1)
    distances = distances_from(volume.grid, CENTRE)
    assert not volume.values[distances > 11.7].any() and volume.values[distances < 10.3].min() >= MU / 10
    assert volume.values.max() == pytest.approx(MU / 2)
    np.save("support.npy", volume.values > 0)
    flags = ("--support", "support.npy", "--bounds", "none", "none", "--iterations", 1, "--subsets", 1)
    started = solve(capsys, "--initial", "start.nrrd", "--units", "hu", "--water-per-mm", MU, *flags)
    np.testing.assert_allclose(started.values[distances < 7], 0, atol=30)
    np.testing.assert_array_equal(started.values[volume.values == 0], -1000)


@pytest.mark.parametrize("flag", ["--initial", "--support"])
def test_a_prior_that_lies_on_its_side_is_refused(flag, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = GridSpec((30, 30, 30), (1.1,) * 3, (-16,) * 3)
    rod = MU * (np.hypot(*(np.indices((30, 30)) - 14.5)) < 5) * np.ones((30, 1, 1))
    views = circular_views(ANGLES, shape=(32, 48), spacing_mm=(1.2, 1.2), **CONE)
    save_scan("scan.npz", dpt.render(dpt.Volume(rod, grid, "per_mm"), views), ANGLES, 1.2)
    for name, values in (("upright.nii", rod), ("sideways.nii", rod.swapaxes(0, 1))):
        dpt.io.save_volume(dpt.Volume(values, grid, "per_mm"), name)
    command = ("reconstruct", "scan.npz", "-o", "a.nii", "--method", "sart", "--voxel-size", 3, flag)
    assert "does not lie where the scan shows the object" in fail(capsys, *command, "sideways.nii")
    succeed(capsys, *command, "upright.nii", "--iterations", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--weights", "small.npy"), "has shape (2, 3, 4); weights need the size"),
        (("--weights", "text.npy"), "text.npy: cannot be read as weights"),
        (("--weights", "absent.npy"), "absent.npy"),
        (("--support", "small.npy"), "needs the grid's 48 x 48 x 32 voxels, but has 4 x 3 x 2"),
        (("--initial", "far.nrrd"), "both must be in one frame"),
        (("--bounds", 1, 0), "a lowest value under the highest"),
        (("--bounds", 0, 1, "--method", "fdk"), "takes no bounds"),
    ],
)
def test_a_prior_that_does_not_fit_is_named(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("small.npy", np.ones((2, 3, 4)))
    (tmp_path / "text.npy").write_text("1 2 3 4 5 6")
    far = dpt.Volume(np.ones((2, 3, 4)), GridSpec((2, 3, 4), (1, 1, 1), (90, 0, 0)), "per_mm")
    dpt.io.save_volume(far, "far.nrrd")
    assert message in fail(
        capsys, "reconstruct", scan_file(tmp_path), "-o", "a.nii", "--method", "tv", *words
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--method", "poisson"), "needs raw counts"),
        (("--iterations", 3), "takes no iterations"),
        (("--region-of-interest",), "takes no region_of_interest"),
        (("--voxel-size", 0), "a positive number"),
        (("--voxel-size", 1e-4), "the limit is"),
        (("--size", 4, 0, 4), "ny in the grid's shape is 0"),
        (("--centre", 0, 0, 900), "no view sees the grid"),
        (("-o", "volume.png"), "cannot write a volume"),
        (("-o", "volume.stl"), "cannot write a volume"),
        (("-o", "volume.npy", "--auto"), "cannot write a volume"),
        (("--memory", "plenty"), "plenty"),
        (("--auto", "--memory", "50M"), "allow more memory"),
        (("--auto", "--iterations", 3), "takes no iterations"),
        (("--bin", 0), "--bin is 0"),
        (("--slice", 900), "no view sees the grid"),
        (("--slice", "-o", "slice.png", "--units", "hu"), "grey levels"),
        (("--water-per-mm", 0.02), "add --units hu"),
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
