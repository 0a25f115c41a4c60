from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support.command_line import fail, succeed
from support.volume_files import write_series

from dpt.geometry import circular_views, se3_exp, view_to_matrix
from dpt.io import FileType, identify, save_pose, save_radiograph, save_views, save_volume
from dpt.volumes import GridSpec, Volume

GRID = GridSpec((4, 5, 6), (1, 2, 3), (10, 20, 30), np.diag([-1, -1, 1]))
ORBIT = circular_views(
    [0, 45, 90], shape=(6, 8), spacing_mm=(2, 3), source_to_isocentre_mm=500, source_to_detector_mm=700
)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_ct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_volume(Volume(np.arange(120, dtype="i2").reshape(GRID.shape) - 20, GRID, "hu"), "ct.nii")


def _facts(capsys, *words):
    out, err = succeed(capsys, "info", *words)
    assert not err
    title, *lines = out.splitlines()
    return {"kind": title.partition(": ")[2]} | {line[:15].strip(): line[15:] for line in lines}


def test_a_volume(capsys):
    assert _facts(capsys, "ct.nii") == {
        "kind": "a volume (NIfTI)",
        "size": "6 x 5 x 4 voxels along x, y, z",
        "spacing": "1 x 2 x 3 mm",
        "extent": "6 x 10 x 12 mm",
        "orientation": "RAS (x, y and z grow towards right, anterior, superior)",
        "origin": "(10, 20, 30) mm in LPS",
        "centre": "(7.5, 16, 34.5) mm in LPS",
        "units": "HU",
        "range": "-20 to 99 (int16)",
    }


def test_a_volume_beyond_the_limit_of_memory_is_described_from_some_slices(capsys, monkeypatch):
    monkeypatch.setattr("dpt.cli._info._DESCRIBED_VOXELS", 2**22)
    with Path("large.mha").open("wb") as file:
        file.write(b"NDims = 3\nDimSize = 1024 1024 2100\nElementSpacing = 1 1 2\nElementType = MET_UCHAR\n")
        file.write(b"ElementDataFile = LOCAL\n\7")
        file.truncate(file.tell() + 1024 * 1024 * 2100 - 1)
    facts = _facts(capsys, "large.mha")
    assert (facts["extent"], facts["range"]) == (
        "1024 x 1024 x 4200 mm",
        "0 to 7 (uint8), in 4 of the slices",
    )


def test_a_tilted_series_with_a_gap(capsys, tmp_path):
    write_series(tmp_path / "ct", [0, 2, 4, 8, 10], lean=1)
    facts = _facts(capsys, "ct")
    assert facts["orientation"].endswith("sheared by 45 degrees") and "a gap of 4 mm" in facts["notice"]


def test_a_stack_without_a_spacing_is_described_without_inventing_one(capsys):
    tifffile.imwrite("stack.tif", np.ones((5, 6, 7), "u2"))
    facts = _facts(capsys, "stack.tif")
    assert facts["size"].startswith("7 x 6 x 5") and "spacing" not in facts and "--spacing" in facts["notice"]
    assert _facts(capsys, "stack.tif", "--as", "radiograph")["size"].startswith("5 frames")


def test_a_geometry(capsys):
    save_views(ORBIT, "views.json")
    facts = _facts(capsys, "views.json")
    assert (facts["kind"], facts["views"], facts["pixel size"][:8]) == (
        "a geometry",
        "3, cone beam",
        "2 x 3 mm",
    )
    assert facts["sweep"].startswith("90 degrees") and facts["distance"].startswith("700 mm")


def test_a_geometry_without_a_detector_is_described_without_inventing_one(capsys, tmp_path):
    projections = "".join(
        f"<Projection><GantryAngle>{angle}</GantryAngle></Projection>" for angle in (0, 9, 18)
    )
    (tmp_path / "views.xml").write_text(
        '<RTKThreeDCircularGeometry version="3"><SourceToIsocenterDistance>500</SourceToIsocenterDistance>'
        f"<SourceToDetectorDistance>700</SourceToDetectorDistance>{projections}</RTKThreeDCircularGeometry>"
    )
    facts = _facts(capsys, "views.xml")
    assert facts["views"] == "3, cone beam" and "detector" not in facts and "--pixel-size" in facts["notice"]
    assert "--detector-size" in facts["notice"]
    assert "--pixel-size" in fail(capsys, "info", "views.xml", "-o", "scene.png")


@pytest.mark.parametrize("name", ["a.dcm", "a.tif", "a.png"])
def test_a_radiograph(capsys, name):
    save_radiograph(np.linspace(0, 2, 48).reshape(6, 8), ORBIT[0], name)
    facts = _facts(capsys, name)
    assert (facts["kind"], facts["size"], facts["views"]) == (
        "a radiograph",
        "1 frame of 6 rows x 8 columns",
        "1, cone beam",
    )


def test_a_folder_of_images_is_a_scan_if_it_has_a_geometry(capsys, tmp_path):
    (tmp_path / "scan").mkdir()
    for index in range(3):
        tifffile.imwrite(f"scan/{index}.tif", np.full((6, 8), 0.1 * index, "f4"))
    assert _facts(capsys, "scan")["kind"] == "a volume (TIFF slices)"
    save_views(ORBIT, "scan/views.json")
    assert _facts(capsys, "scan")["size"] == "3 projections of 6 rows x 8 columns"


@pytest.mark.parametrize("geometry", ["scan/views.json", "views.json"])
def test_a_folder_of_metaimages_with_a_geometry_is_a_scan(capsys, tmp_path, geometry):
    (tmp_path / "scan").mkdir()
    for index in range(3):
        sitk.WriteImage(sitk.GetImageFromArray(np.full((6, 8), 0.1 * index, "f4")), f"scan/{index}.mha")
    save_views(ORBIT, geometry)
    flags = () if geometry.startswith("scan") else ("--geometry", geometry)
    assert _facts(capsys, "scan", *flags)["size"] == "3 projections of 6 rows x 8 columns"


def test_a_calibration_that_starts_with_two_numbers_is_no_spectrum(tmp_path):
    (tmp_path / "a.txt").write_text("image size\n6,8\n\ncamera matrix\n" + "1,0,0\n0,1,0\n0,0,1\n" * 2)
    assert identify("a.txt").kinds[0] == "geometry"


@pytest.mark.parametrize("name", ["a.json", "a.tfm", "a.txt", "a.npy"])
def test_a_pose(capsys, name):
    pose = se3_exp([0, 0, 5, 0, 0, np.pi / 6])
    {"a.txt": np.savetxt, "a.npy": np.save}.get(name, lambda path, pose: save_pose(pose, path))(name, pose)
    facts = _facts(capsys, name)
    assert (facts["rotation"], facts["translation"]) == ("30 degrees about (0, 0, 1)", "(0, 0, 5) mm")


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr"])
def test_a_2d_metaimage_or_nrrd_is_a_radiograph(capsys, name):
    sitk.WriteImage(sitk.GetImageFromArray(np.linspace(0, 2, 48, dtype="f4").reshape(6, 8)), name)
    assert identify(name).kinds == ("radiograph",)
    assert _facts(capsys, name)["size"] == "1 frame of 6 rows x 8 columns"
    sitk.WriteImage(sitk.GetImageFromArray(np.ones((2, 6, 8), "f4")), name)
    assert _facts(capsys, name)["kind"].startswith("a volume")


def test_an_itk_transform_in_hdf5_is_a_pose(capsys):
    sitk.WriteTransform(sitk.TranslationTransform(3, (0, 0, -5)), "a.h5")
    assert identify("a.h5") == FileType("HDF5", ("pose",))
    assert _facts(capsys, "a.h5")["translation"] == "(0, 0, 5) mm"


@pytest.mark.parametrize(("name", "words"), [("a.mnc", "MINC"), ("a.zip", "archive"), ("a.xyz", "format")])
def test_a_format_that_is_not_read_is_named_as_such(capsys, tmp_path, name, words):
    (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(600))
    for command in (("info", name), ("render", name, "-o", "a.png")):
        line = fail(capsys, *command)
        assert words in line and "not DICOM" not in line


def test_text_tables_are_told_apart(capsys, tmp_path):
    (tmp_path / "beam.csv").write_text("keV,photons\n40,1\n80,3\n")
    (tmp_path / "names.csv").write_text("1,liver\n5,spleen\n")
    np.savetxt("matrix.txt", view_to_matrix(ORBIT[1]))
    np.savetxt("rigid.txt", np.eye(3, 4))
    assert _facts(capsys, "rigid.txt")["kind"] == "a pose"
    assert _facts(capsys, "matrix.txt")["source"] == "(353.553, -353.553, 0) mm"
    assert _facts(capsys, "beam.csv")["mean energy"] == "70 keV"
    assert _facts(capsys, "names.csv")["names"] == "liver, spleen"
    assert (
        _facts(capsys, "matrix.txt", "--detector-size", 6, 8, "--source-to-detector", 700)["kind"]
        == "a geometry"
    )


@pytest.mark.parametrize(
    "name", ["a.nii", "a.json", "a.txt", "a.npy", "a.tif", "a.png", "a.h5", "a.dcm", "a"]
)
def test_a_damaged_file_is_one_line_that_names_it(capsys, tmp_path, name):
    (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(600))
    assert f"error: {name}: " in fail(capsys, "info", name)


def test_a_ct_with_a_geometry_is_drawn_and_a_miss_explained(capsys):
    assert _facts(capsys, "ct.nii", "--view", "pa")["in view"] == "the whole volume"
    save_views(ORBIT, "views.json")
    facts = _facts(capsys, "ct.nii", "--geometry", "views.json", "-o", "scene.png")
    assert "off to one side" in facts["in view"]
    assert np.asarray(Image.open("scene.png")).std() > 10


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("formats/eCT_Supplemental.dcm", "a volume (DICOM)"),
        ("geometry/geometry_elekta.xml", "a geometry"),
        ("scans/tooth.h5", "a scan"),
        ("xray/dx_image.dcm", "a radiograph"),
        ("xray/wrist_biplane/mc3_dcm_cropped.tif", "a volume (TIFF)"),
        ("xray/wrist_biplane/xr_calib_wrist_cam01.txt", "a geometry"),
        ("ct/chest/structures.csv", "a table of structures"),
    ],
)
def test_real_files_are_told_apart(capsys, data, name, kind):
    assert _facts(capsys, data / name)["kind"] == kind
