"""ImageJ's and OME's descriptions of a TIFF stack, written as those programs write them."""

import re

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support.volume_files import noticed, refusal

import dpt
from dpt.io import load_radiograph, load_scan

pytestmark = pytest.mark.filterwarnings("error")

RAW = np.arange(210, dtype="u2").reshape(5, 6, 7)
SIGNED = "cf=0 c0=-32768.0 c1=1.0 vunit=Gray_Value"
SIZES = {f"PhysicalSize{axis}{unit}": "mm" if unit else 2 for axis in "XYZ" for unit in ("", "Unit")}


def imagej(path, lines, values=RAW, axis="slices=5", **options):
    text = "\n".join(["ImageJ=1.54f", "images=5", axis, "unit=mm", *lines.split(), ""])
    options = {"resolution": (2, 4), "resolutionunit": "none", "photometric": "minisblack"} | options
    tifffile.imwrite(path, values, description=text, metadata=None, **options)
    return path


def ome(path, values=RAW, **metadata):
    tifffile.imwrite(path, values, ome=True, photometric="minisblack", metadata={"axes": "ZYX"} | metadata)
    return path


@pytest.mark.parametrize(
    ("lines", "stored", "expected", "units"),
    [
        (SIGNED, RAW + 31768, RAW - 1000.0, "unknown"),
        (SIGNED, RAW.astype("i2") - 1000, RAW - 1000.0, "unknown"),
        ("cf=0 c0=-1024 c1=8 vunit=HU", RAW.astype("u1"), 8.0 * RAW - 1024, "hu"),
        ("cf=1 c0=1 c1=2 c2=0.5 vunit=1/mm", RAW, 1 + 2.0 * RAW + 0.5 * RAW * RAW, "per_mm"),
        ("cf=0 c0=-9 c1=1 vunit=x zeroclip=true", RAW, np.maximum(RAW - 9.0, 0), "unknown"),
        ("cf=0 c0=-9 c1=1 vunit=HU", RAW.astype("f4"), RAW, "hu"),
        ("min=10 max=20", RAW, RAW, "unknown"),
    ],
)
def test_imagej_calibration_is_applied(tmp_path, lines, stored, expected, units):
    volume = dpt.load_volume(imagej(tmp_path / "a.tif", lines, stored))
    np.testing.assert_array_equal(volume.values, expected)
    assert volume.units == units


@pytest.mark.parametrize(
    ("function", "coefficients", "expected"),
    [
        (4, (2, 0.01), (2, 2.44281, 5.43656, 25.6142)),
        (5, (2, 0.5), (0, 8.94427, 20, 31.9374)),
        (6, (2, 0.5), (-2000, 4.60517, 7.82405, 9.69623)),
        (7, (1, 2, 90, 7), (1, 1.28235, 4.31492, 6.33538)),
        (8, (10, 2, 1.5, 40), (0, 49.2557, 179.983, 16.7774)),
        (9, (1, 2, -3), (3.19722, 7.27099, 10.2695, 12.1059)),
        (10, (5, 2, 3, 220), (0, 0.821584, 2.66927, 0)),
        (11, (3, 0.02, 1), (4, 3.01096, 1.40601, 1.01829)),
        (12, (1, 5, 90, 40), (1.31824, 1.86506, 4.87693, 1.00081)),
        (13, (3, 0.02, 1), (1, 1.98904, 3.59399, 3.98171)),
        (21, (), (2.70757, 1.10551, 0.40654, 0)),
    ],
)
def test_each_curve_gives_the_values_that_imagej_1_53_measures(tmp_path, function, coefficients, expected):
    lines = f"cf={function} " + " ".join(f"c{index}={one}" for index, one in enumerate(coefficients))
    path = imagej(tmp_path / "a.tif", lines, np.resize(np.uint8([0, 20, 100, 255]), RAW.shape))
    np.testing.assert_allclose(dpt.load_volume(path).values[0, 0, :4], expected, rtol=1e-5)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_orientation_tag_turns_volumes_images_and_scans_as_pillow_does(tmp_path, orientation):
    picture, exif = Image.fromarray(RAW[0].astype("u1")), Image.Exif()
    exif[274] = orientation
    picture.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as saved:
        shown = np.asarray(ImageOps.exif_transpose(saved))
    path = imagej(tmp_path / "a.tif", "", extratags=[(274, "H", 1, orientation, False)])
    volume = noticed(path, "Orientation")
    np.testing.assert_array_equal(volume.values[0], shown)
    assert volume.grid.spacing_mm[:2] == ((0.5, 0.25) if orientation < 5 else (0.25, 0.5))
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(load_radiograph(tmp_path / name, pixels="depth").depths[0], shown)
    with pytest.warns(UserWarning):
        scan = load_scan(path, pixels="depth", scan_angles_deg=(0, 36))
    np.testing.assert_array_equal(scan.depths, volume.values)


def test_each_slice_of_a_folder_is_calibrated(tmp_path):
    for number, plane in enumerate(RAW):
        text = f"ImageJ=1.54f\ncf=0\nc0={-number}\nc1=1\nvunit=HU\n"
        tifffile.imwrite(tmp_path / f"{number}.tif", plane + number, description=text, metadata=None)
    volume = dpt.load_volume(tmp_path, spacing_mm=1)
    np.testing.assert_array_equal(volume.values, RAW)
    assert volume.units == "hu"


@pytest.mark.parametrize(
    ("lines", "spacing", "origin"),
    [
        ("", (0.5, 0.25, 1), (0, 0, 0)),
        ("spacing=-3 xorigin=4 yorigin=-8 zorigin=1", (0.5, 0.25, 3), (-2, 2, -3)),
    ],
)
def test_imagej_defaults_and_origins(tmp_path, lines, spacing, origin):
    grid = dpt.load_volume(imagej(tmp_path / "a.tif", lines)).grid
    assert (grid.spacing_mm, grid.origin_mm) == (spacing, origin)


@pytest.mark.parametrize(("lines", "first_row"), [("inverty=true", 1.25), ("inverty=true yorigin=2", 0.5)])
def test_an_inverted_y_falls_with_the_row(tmp_path, lines, first_row):
    grid = noticed(imagej(tmp_path / "a.tif", lines), "inverted").grid
    assert grid.affine[1].tolist() == [0, -0.25, 0, first_row]


def test_microns_with_a_resolution_per_cm(tmp_path):
    path = imagej(
        tmp_path / "a.tif", "unit=um spacing=300", resolution=(100, 50), resolutionunit="centimeter"
    )
    assert noticed(path, "converted").grid.spacing_mm == pytest.approx((0.1, 0.2, 0.3))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lines": "cf=7 c0=1 c1=1 vunit=HU"}, "function 7"),
        ({"lines": "cf=22 vunit=OD"}, "function 22"),
        ({"lines": "unit=furlong"}, "'furlong'"),
        ({"lines": "", "axis": "channels=5"}, "channels"),
        ({"lines": "", "axis": "frames=5"}, "time points"),
    ],
)
def test_what_is_not_applied_is_named(tmp_path, options, words):
    path = imagej(tmp_path / "a.tif", **options)
    volume = noticed(path, f"{words}|replaced", spacing_mm=1)
    np.testing.assert_array_equal(volume.values, RAW)
    assert words in volume.notices[0] and volume.units == "unknown"


def test_a_doubtful_default_spacing_is_named_or_asked_for(tmp_path):
    noticed(imagej(tmp_path / "a.tif", "", resolution=(100, 100)), "default of one unit")
    assert "spacing_mm" in refusal(imagej(tmp_path / "a.tif", "", axis="frames=5"))


def test_pages_beyond_a_stale_description_are_named(tmp_path):
    noticed(imagej(tmp_path / "a.tif", "", axis="slices=3"), "3 of its 5 pages")


@pytest.mark.parametrize(("photometric", "words"), [("miniswhite", "white as zero"), ("palette", "palette")])
def test_a_plain_tiff_that_is_not_shown_as_stored_is_named(tmp_path, photometric, words):
    colours = np.zeros((3, 256), "u2") if photometric == "palette" else None
    tifffile.imwrite(tmp_path / "a.tif", RAW.astype("u1"), photometric=photometric, colormap=colours)
    noticed(tmp_path / "a.tif", words, spacing_mm=1)


def test_named_axes_are_put_in_order(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RAW.transpose(1, 2, 0), metadata={"axes": "YXZ"})
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / "a.tif", spacing_mm=1).values, RAW)


def test_ome_times_and_stage_positions_are_named(tmp_path):
    assert dpt.load_volume(ome(tmp_path / "a.tif", **SIZES)).grid.spacing_mm == (2, 2, 2)
    noticed(ome(tmp_path / "a.tif", axes="TYX", **SIZES), "time points")
    noticed(ome(tmp_path / "a.tif", Plane={"PositionZ": [9, 7, 5, 3, 1]}, **SIZES), "stage positions")


@pytest.mark.parametrize(
    "planes",
    [
        {"PositionZ": [0, 2, 4, 10, 12]},
        {"PositionZ": [0, 3, 6, 9, 12], "PositionZUnit": ["mm"] * 5},
        {"PositionZ": [0, 2, 4, 6, 8], "PositionX": [0, 0, 14, 14, 14]},
        {"PositionX": [0, 14, 28, 42, 56]},
    ],
    ids=["uneven", "another step", "stepped aside", "tiles"],
)
def test_planes_whose_stage_positions_make_no_even_stack_are_refused(tmp_path, planes):
    path = ome(tmp_path / "a.tif", Plane=planes, **SIZES)
    assert re.search("stage positions.*spacing_mm", refusal(path))
    np.testing.assert_array_equal(noticed(path, "no even stack", spacing_mm=1).values, RAW)


@pytest.mark.parametrize(
    "sizes", [{"PhysicalSizeX": 2, "PhysicalSizeY": 2}, SIZES | {"PhysicalSizeZUnit": "pixel"}]
)
def test_ome_without_a_slice_spacing_asks_for_it(tmp_path, sizes):
    assert "spacing_mm" in refusal(ome(tmp_path / "a.tif", **sizes))


def test_ome_planes_are_placed_by_their_indices_and_a_missing_one_is_refused(tmp_path):
    def write(indices):
        planes = "".join(f'<TiffData IFD="{n}" FirstZ="{z}" PlaneCount="1"/>' for n, z in enumerate(indices))
        text = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="7" '
            f'SizeY="6" SizeZ="5" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(
            tmp_path / "a.tif", RAW[indices], photometric="minisblack", description=text, metadata=None
        )
        return tmp_path / "a.tif"

    np.testing.assert_array_equal(dpt.load_volume(write([4, 2, 3, 0, 1]), spacing_mm=1).values, RAW)
    assert "1 of the planes" in refusal(write([0, 1, 3, 4]), spacing_mm=1)


def test_several_ome_images_are_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as tiff:
        for _ in range(2):
            tiff.write(RAW, metadata={"axes": "ZYX"})
    assert "2 OME images" in refusal(tmp_path / "a.tif", spacing_mm=1)
