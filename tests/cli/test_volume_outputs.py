"""The files of `dpt reconstruct`, and `dpt info` on each."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.command_line import fail, succeed

import dpt
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory

WORDS = ("reconstruct", "p.npy", "--geometry", "v.xml", "--pixels", "depth")
# In IEC 61217's room: to the right of someone who faces the gantry, towards it, and up.
BALL_MM, RADIUS_MM, MU = np.array([6.0, 3, 9]), 7, 0.02


@pytest.fixture(autouse=True)
def _scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    distances = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
    circle = circular_views(np.arange(60) * 6.0, shape=(16, 28), spacing_mm=(2.4, 2.4), **distances)
    views = list(Trajectory.of(circle).transform(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])))
    starts, rays = np.array(
        [np.broadcast_arrays(*view.rays(*np.indices(view.shape))) for view in views]
    ).swapaxes(0, 1)
    misses = np.linalg.norm(np.cross(BALL_MM - starts, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    np.save("p.npy", 2 * MU * np.sqrt(np.maximum(RADIUS_MM**2 - misses**2, 0)).astype("f4"))
    dpt.io.save_views(views, "v.xml")


def test_a_patients_scan_becomes_a_ct_series_in_the_planning_frame(capsys):
    place = ("--isocentre", 10, -150, 40, "--patient-position", "ffs")
    succeed(capsys, *WORDS, "-o", "cbct.dcm", *place, "--water-per-mm", MU)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("cbct.dcm"))
    hu = sitk.GetArrayFromImage(image)
    centre = image.TransformContinuousIndexToPhysicalPoint(np.argwhere(hu > -500).mean(axis=0)[::-1].tolist())
    np.testing.assert_allclose(centre, (10 - 6, -150 - 9, 40 - 3), atol=0.3)
    assert abs(np.median(hu[hu > -200])) < 30 and Path("cbct.png").exists()
    np.testing.assert_allclose(image.GetDirection(), np.eye(3).ravel(), atol=1e-9)
    assert "HU" in succeed(capsys, "info", "cbct.dcm")[0]


@pytest.mark.parametrize("output", ["a.nii.gz", "a.zarr", "a_0.5mm --format tiff-slices"])
def test_a_window_is_recorded_and_what_it_clips_is_counted(capsys, output):
    succeed(capsys, *WORDS, "-o", "whole.nii")
    whole, name = dpt.load_volume("whole.nii"), output.split()[0]
    _, err = succeed(capsys, *WORDS, "-o", *output.split(), "--dtype", "uint16", "--window", "-1e-2", 0.015)
    assert f"0 below and {np.count_nonzero(whole.values > 0.0150002):,} above" in err
    np.testing.assert_allclose(dpt.load_volume(name).values, whole.values.clip(max=0.015), atol=2e-7)
    out, _ = succeed(capsys, "info", name)
    assert "a volume" in out and "1/mm" in out and "notice" not in out
    assert Path("a_0.5mm.png" if "mm" in name else "a.png").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o a.nii --window 0 1", "--window is the range of whole numbers; give --dtype too"),
        (
            "-o a.nii --isocentre 0 0 0",
            "--isocentre needs to know how the patient lay; give --patient-position",
        ),
        ("-o a.png --slice --dtype uint8", "--dtype describes a volume's file"),
        ("-o a.dcm", "give --patient-position"),
        ("-o a.dcm --slice --patient-position HFS", "a DICOM series needs two or more"),
        ("-o . --format dicom", "holds an input"),
    ],
)
def test_flags_that_cannot_be_meant_are_refused(capsys, flags, words):
    assert words in fail(capsys, *WORDS, *flags.split())
    assert sorted(path.name for path in Path().iterdir()) == ["p.npy", "v.xml"]


def test_the_implied_picture_replaces_its_own_but_not_a_photograph(capsys):
    Image.new("RGB", (9, 9)).save("sample.png")
    for _ in range(2):
        out, _ = succeed(capsys, *WORDS, "-o", "sample.nii")
    assert "sample.dpt.png" in out and Image.open("sample.png").size == (9, 9)
    assert sorted(path.name for path in Path().glob("*.png")) == ["sample.dpt.png", "sample.png"]


def test_info_reads_a_checkpoint_and_a_film(capsys):
    succeed(capsys, *WORDS, "-o", "a.nii", "--method", "sart", "--iterations", 1, "--checkpoint", "c.npz")
    out, _ = succeed(capsys, "info", "c.npz")
    assert "checkpoint" in out and "sart" in out
    assert "a picture" in succeed(capsys, "info", "a.png")[0]
    succeed(capsys, "render", "a.nii", "--orbit", 3, "--detector-size", 20, 30, "-o", "a.gif")
    assert "3 frames of 20 rows x 30 columns" in succeed(capsys, "info", "a.gif")[0]
