"""Files as the commands of each release wrote them, in a folder named by its commit. They must keep opening.

The radiographs show a 100 mm cube of 0.02/mm, from 600 mm, on a flat detector at 1000 mm in the first release
and on a cylinder about the source in the second. The poses are registrations of a shift of (2, -1, 3) mm.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.command_line import succeed

import dpt
from dpt._whole_files import is_run_output
from dpt.io import load_pose, load_radiograph, load_views

RELEASED = Path(__file__).parent / "released"
FIRST, SECOND = RELEASED / "7a6fba0", RELEASED / "0130e03"
FLAGS = ("--flat", 1000, "--scan-angles", 0, 30, "--pixel-size", 1)


@pytest.mark.parametrize(("folder", "curvature"), [(FIRST, 0), (SECOND, 1e-3)])
def test_views_and_radiographs(folder, curvature):
    (view,) = load_views(folder / "views.json")
    assert (view.shape, view.spacing_mm, view.curvature) == ((5, 7), (10, 10), curvature)
    assert np.linalg.norm(view.centre_mm - view.source_mm) == pytest.approx(1000)
    _, rays = view.rays(*np.indices(view.shape))
    depths = 2 * np.linalg.norm(rays, axis=-1) / np.abs(rays[..., 1])
    for ending in (".tif", ".dcm", ".png"):
        image = load_radiograph(folder / f"radiograph{ending}")
        assert image.views == (view,) and image.depths.shape == (1, 5, 7)
        # The PNG is a picture, whose levels are not depths.
        if ending != ".png":
            np.testing.assert_allclose(image.depths[0], depths, rtol=1e-5)


@pytest.mark.parametrize("folder", [FIRST, SECOND])
def test_poses_open_and_a_new_run_may_replace_them(folder):
    result = dpt.Registration.load(folder / "pose.json")
    assert result.trusted
    for pose in (result.pose, load_pose(folder / "pose.json"), load_pose(folder / "pose.tfm")):
        np.testing.assert_allclose(pose[:3, 3], (2, -1, 3), atol=0.2)
    assert is_run_output(folder / "pose.json") and is_run_output(folder / "pose.tfm")
    assert not is_run_output(folder / "views.json")


def test_a_table_of_poses(capsys):
    out, _ = succeed(capsys, "info", SECOND / "poses.csv")
    assert "a table of poses" in out and "bone.x_mm" in out and is_run_output(SECOND / "poses.csv")


def test_volumes(tmp_path):
    stack, store = (dpt.load_volume(SECOND / name) for name in ("volume.tif", "volume.zarr"))
    np.testing.assert_array_equal(stack.values, store.values)
    assert (stack.units, stack.grid) == (store.units, store.grid) and stack.units == "per_mm"
    assert stack.values[0, 2:4, 2:4].mean() == pytest.approx(0.05, rel=0.1)
    dpt.io.save_volume(stack, shutil.copytree(SECOND / "volume.zarr", tmp_path / "a.zarr"))


def test_an_unfinished_volume_resumes(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chords = 2 * np.sqrt(2.5**2 - (np.arange(6) - 2.5) ** 2)
    np.save("counts.npy", np.tile(np.rint(1000 * np.exp(-0.05 * chords)).astype("u2"), (6, 260, 1)))
    # That release knew a scan by its file's name, size and time.
    os.utime("counts.npy", (1e9, 1e9))
    shutil.copytree(SECOND / "volume.nii.partial", "volume.nii.partial")
    assert "144" in succeed(capsys, "info", "volume.nii.partial")[0]
    _, err = succeed(capsys, "reconstruct", "counts.npy", *FLAGS, "--size", 3, 3, 260, "-o", "volume.nii")
    assert "after 144 of 260 planes" in err
    values = dpt.load_volume("volume.nii").values
    np.testing.assert_allclose(values, np.broadcast_to(values[0], values.shape), atol=1e-3)
    assert values[-1, 1, 1] == pytest.approx(0.05, rel=0.1)
