"""The folders of Bruker SkyScan and Waygate scanners."""

import shutil

import numpy as np
import pytest
import tifffile

from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.io import load_scan, save_views
from dpt.io._geometry.lab_scans import read_lab_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BEAD = np.array([0.5, -0.3, 0.2])
LOG = """[System]
Camera Pixel Size (um)=   50.0
[Acquisition]
Filename Prefix={prefix}
Number Of Files=   12
Number Of Rows=   30
Number Of Columns=   48
Camera binning=4x4
Optical Axis (line)=  17
Camera to Source (mm)=200.0
Object to Source (mm)=100.0
Image Pixel Size (um)=100.0
Reference Intensity=57000
Rotation Step (deg)=30.000
Rotation Direction={direction}
Scanning position={height:.3f} mm
Number of connected scans={parts}
"""
PCA = """[Geometry]
FDD=200.0
FOD=100.0
VoxelSizeX=0.1
CalibValue={offset}
cx=23.5
cy=12.0
[CT]
NumberImages=12
RotationSector=360.0
[CalibValue]
NumberImages=18
[Image]
DimX=48
DimY=30
FreeRay=57000
"""


def write_images(folder, name, angles, axis=0.0, bead=BEAD):
    """Write a bead's images, with the axis so many columns right of the middle and the beam on row 12."""
    views = circular_views(
        angles,
        shape=(30, 48),
        spacing_mm=(0.2, 0.2),
        source_to_isocentre_mm=100,
        source_to_detector_mm=200,
        offset_mm=(-0.2 * axis, 0.5),
    )
    for index, view in enumerate(views):
        squares = np.square(np.indices((30, 48)).T - view.project([bead])[0]).sum(axis=-1).T
        tifffile.imwrite(folder / name(index), np.rint(57000 * np.exp(-np.exp(-squares / 8))).astype("u2"))


def write_skyscan(folder, prefix="bone_", direction="CC", height=0, parts=1, more="", **images):
    (folder / f"{prefix}.log").write_text(LOG.format(**locals()) + more)
    angles = (30 if direction == "CC" else -30) * np.arange(12)
    write_images(folder, f"{prefix}{{:08}}.tif".format, angles, **images)
    tifffile.imwrite(folder / f"{prefix}_arc.tif", np.zeros((2, 2), "u2"))
    return folder


def write_waygate(folder, offset=0.0, angles=30.0 * np.arange(13), **images):  # noqa: B008
    (folder / "plug 2.pca").write_text(PCA.format(offset=offset))
    write_images(folder, lambda index: f"plug 2{index + 1:05}.tif", angles, **images)
    tifffile.imwrite(folder / "plug 2_Dark_333.tif", np.full((30, 48), 900, "u2"))
    return folder


def assert_sees_bead(scan, bead=BEAD):
    assert abs(scan.depths[:, 0, 0]).max() < 1e-4
    for image, view in zip(scan.depths, scan.views, strict=True):
        centroid = (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()
        np.testing.assert_allclose(view.project([bead])[0], centroid, atol=0.02)


@pytest.mark.parametrize("direction", ["CC", "CW"])
def test_a_skyscan_folder_opens_by_its_log_and_leaves_its_axis_to_be_found(tmp_path, direction):
    scan = load_scan(write_skyscan(tmp_path, direction=direction))
    assert_sees_bead(scan)
    assert not scan.places_axis and not scan.notices


@pytest.mark.parametrize("stated", [3.5, -3.5])
def test_the_vendors_offset_gets_the_sign_that_the_images_show(tmp_path, stated):
    for name in ("bruker/bone_Rec", "waygate"):
        (tmp_path / name).mkdir(parents=True)
    log = (write_skyscan(tmp_path / "bruker", axis=3.5) / "bone_.log").read_text()
    (tmp_path / "bruker/bone_Rec/bone__rec.log").write_text(f"{log}[Reconstruction]\nPostalignment={stated}")
    for folder in (tmp_path / "bruker", write_waygate(tmp_path / "waygate", stated, axis=3.5)):
        scan = load_scan(folder)
        assert_sees_bead(scan)
        assert scan.places_axis and len(scan.views) == 12


def test_connected_scans_are_one_scan_and_each_part_opens_alone(tmp_path):
    for part, raised in enumerate((-0.3, 0.3)):
        write_skyscan(
            tmp_path, f"bone~0{part}", height=20 + raised, parts=2, bead=BEAD + np.array([0, 0, raised])
        )
    shutil.copy(tmp_path / "bone~00.log", tmp_path / "bone.log")
    assert_sees_bead(whole := load_scan(tmp_path))
    np.testing.assert_array_equal(load_scan(tmp_path / "bone~01.log").depths, whole.depths[12:])
    (tmp_path / "bone~01.log").unlink()
    with pytest.raises(ContractError, match=r"bone~01\.log: no such file"):
        load_scan(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("=   12", "=13"), ("[System]", "[System]\nScanner=Skyscan1172")])
def test_a_last_image_may_be_missing_if_the_log_shows_it_to_be_spare(tmp_path, old, new):
    log, count = write_skyscan(tmp_path) / "bone_.log", 11 if "1172" in new else 12
    log.write_text(log.read_text().replace(old, new))
    (tmp_path / f"bone_{count:08}.tif").unlink(missing_ok=True)
    assert_sees_bead(scan := load_scan(tmp_path))
    assert len(scan.views) == count and f"bone_{count:08}.tif is missing" in scan.notices[0]


def test_waygates_table_gives_the_angles(tmp_path):
    angles = 30.0 * np.arange(13) + np.random.default_rng(0).uniform(-3, 3, 13)
    rows = "".join(f"{n}\t{angle:.3f}\t80\r\n".replace(".", ",") for n, angle in enumerate(angles, 1))
    (write_waygate(tmp_path, angles=angles) / "plug 2.pcp").write_text(
        f"datos|x\r\nImgNr\tRotPos\tU\r\n{rows}"
    )
    assert_sees_bead(load_scan(tmp_path / "plug 2.pca"))


def test_a_saved_geometry_keeps_the_scanners_files_and_open_beam(tmp_path):
    (tmp_path / "scan").mkdir()
    save_views(load_scan(write_waygate(tmp_path / "scan")).views, tmp_path / "found.json")
    assert_sees_bead(load_scan(tmp_path / "scan", geometry=tmp_path / "found.json"))


@pytest.mark.parametrize(
    ("write", "name", "old", "new", "words"),
    [
        (write_skyscan, "bone_00000007.tif", None, None, "bone_00000007.tif is missing"),
        (write_skyscan, "bone_00000000.tif", None, None, "bone_00000000.tif is missing"),
        (write_skyscan, "bone_00000011.tif", None, None, "bone_00000011.tif is missing"),
        (write_waygate, "plug 200012.tif", None, None, "plug 200012.tif is missing"),
        (write_skyscan, "bone_.log", "Object to", "Sample to", r"Object to Source \(mm\) is missing"),
        (write_skyscan, "bone_.log", "=   12", "=2000000000", "the limit is 200,000"),
        (write_skyscan, "bone_.log", "=   30", "=31", r"bone_.log says \(31, 48\)"),
        (write_skyscan, "bone_.log", "Camera binning", "Scanning Trajectory=SPIRAL\n;", "only ROUND"),
        (write_waygate, "plug 2.pca", "FOD", "DOF", r"FOD is missing from \[Geometry\]"),
        (write_waygate, "plug 2.pca", "[CT]", "[Helixscan]\nActive=1\n[CT]", "Helixscan"),
    ],
)
def test_what_is_missing_is_named_on_one_line(tmp_path, write, name, old, new, words):
    path = write(tmp_path) / name
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    with pytest.raises(ContractError, match=words) as caught:
        load_scan(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["proj/Tooth011.log", "rec/Tooth011_rec.log"])
def test_the_real_logs_give_the_geometry_that_they_state(data, name):
    views = read_lab_scan(data / "geometry" / "bruker" / name).views()
    assert (len(views), views[0].shape) == (5 * 482, (1092, 1632))
    np.testing.assert_allclose(views[0].spacing_mm, 3 * 7.4e-3, rtol=1e-5)
    sources = np.array([view.source_mm for view in views])
    np.testing.assert_allclose(np.hypot(*sources.T[:2]), 78.411)
    np.testing.assert_allclose(np.diff(sources[::482, 2]), -7.828)
    np.testing.assert_allclose(np.diff(np.unwrap(np.arctan2(*sources[:482].T[1::-1]))), np.radians(0.4))
    axes = np.array([view.project([(0, 0, view.source_mm[2])])[0] for view in views[::482]])
    np.testing.assert_allclose(
        axes - (1091 - 580, 815.5), np.c_[[0] * 5, [20.5, 18.5, 18.5, 18.5, 19.5]], atol=1e-6
    )
    # NRecon states the cone's angles too.
    halves = np.multiply(views[0].spacing_mm, (816, 546)) / np.linalg.norm(
        views[0].pixel_centre(511, 836) - sources[0]
    )
    np.testing.assert_allclose(2 * np.degrees(np.arctan(halves)), (11.882415, 7.966494), rtol=1e-5)
