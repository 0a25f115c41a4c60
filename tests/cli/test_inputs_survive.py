"""No command replaces a file that it reads, and each says so before the long work."""

from pathlib import Path

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support.command_line import fail, succeed
from support.scans import CONE
from support.volume_files import write_series

import dpt
from dpt.geometry import circular_views
from dpt.io import save_views, save_volume
from dpt.volumes import GridSpec, Volume

VIEWS = circular_views(30.0 * np.arange(12), shape=(16, 16), spacing_mm=(1, 1), **CONE)
SMALL = ("--detector-size", 8, 8)


@pytest.fixture(autouse=True)
def _among_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.full((4, 6, 8), 100, "i2")
    save_volume(Volume(values, GridSpec(values.shape, (2, 2, 2)), "hu"), "ct.nii")
    write_series(tmp_path / "study", [0, 2, 4])
    Path("study/IM.dcm").write_bytes(b"")
    next(path for path in sorted(Path("study").iterdir()) if path.stat().st_size).replace("study/IM.dcm")
    Path("scan").mkdir()
    for index in range(12):
        tifffile.imwrite(f"scan/p{index}.tif", np.full((16, 16), 900 - index, "u2"))
    save_views(VIEWS, "scan/views.json")
    save_views(VIEWS[0], "one.json")
    flat = np.full((16, 16), 1000, "u2")
    tifffile.imwrite("flat.tif", flat)
    tifffile.imwrite("scan/flat.tif", flat)
    Path("out").mkdir()
    for name in ("air.png", "out/overlay.png"):
        Image.fromarray(flat).save(name)
    Path("turn_001.png").symlink_to("ct.nii")
    # Headers whose voxels are in another file.
    values.tofile("nrrd_data.npy")
    nrrd.write("ct.nhdr", values.T, {"encoding": "raw", "spacings": [2, 2, 2]})
    Path("ct.nhdr").write_text(Path("ct.nhdr").read_text().replace("ct.raw", "nrrd_data.npy"))
    values.tofile("meta_data.npy")
    sitk.WriteImage(sitk.GetImageFromArray(values), "ct.mhd")
    Path("ct.mhd").write_text(Path("ct.mhd").read_text().replace("ct.raw", "meta_data.npy"))
    sitk.WriteImage(sitk.GetImageFromArray(values), "pair.hdr")
    Path("pair.npy").symlink_to("pair.img")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "reconstruct scan --flat air.png -o air.nii.gz",
        "reconstruct scan --flat flat.tif -o flat.tif",
        "reconstruct scan --dark flat.tif -o ./out/../flat.tif",
        "reconstruct scan -o scan/p7.tif",
        "reconstruct scan -o scan/flat.tif",
        "reconstruct scan/views.json -o scan/p0.tif",
        "reconstruct scan --method cgls --checkpoint scan/views.json -o a.nii",
        "render study -o study/IM.dcm",
        "render ct.nhdr -o nrrd_data.npy",
        "render ct.mhd -o meta_data.npy",
        "render pair.hdr -o pair.npy",
        "render ct.nii --labels ct.nhdr --keep 100 -o nrrd_data.npy",
        "render ct.nii --orbit 3 -o turn.png",
        "render ct.nii --geometry one.json --save-geometry one.json -o a.png",
        "register ct.nii scan/p0.tif --geometry one.json --flat out/overlay.png -o out",
        "info scan --flat air.png -o air.png",
    ],
)
def test_an_output_that_is_an_input_is_refused_before_the_work(capsys, monkeypatch, words):
    for job in ("reconstruct_to_file", "render", "register_sequence"):
        monkeypatch.setitem(vars(dpt), job, lambda *_, **__: pytest.fail("the work began"))
    before = contents()
    assert "also an input" in fail(capsys, *words.split())
    assert contents() == before


def test_an_earlier_output_in_the_input_folder_may_be_replaced(capsys):
    for columns in (8, 9):
        succeed(capsys, "render", "study", "-o", "study/ap.png", "--detector-size", 8, columns)
    assert np.shape(Image.open("study/ap.png")) == (8, 9)


def test_a_shorter_orbit_leaves_no_stale_frames(capsys):
    for count in (4, 2):
        succeed(capsys, "render", "ct.nii", "-o", "a.png", "--orbit", count, *SMALL)
    assert sorted(path.name for path in Path().glob("a_*")) == ["a_000.png", "a_001.png"]
