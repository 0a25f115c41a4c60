"""Folders as Nikon's Inspect-X and CT Pro leave them."""

import numpy as np
import pytest
from support.scan_files import COUNTS, DARK, DEPTHS, FLAT, write_folder
from support.views import NIKON, assert_same_rays

from dpt.contracts import ContractError
from dpt.io import load_scan, load_views

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CORRECTED = 60000 * np.exp(-DEPTHS)
CLOSED = np.concatenate([CORRECTED, CORRECTED[:1]])


def add_settings(*lines):
    return NIKON.replace("[Xrays]", "\n".join([*lines, "[Xrays]"]))


def write_nikon(folder, *lines, images=CORRECTED):
    (write_folder(folder, images, "ball_{:04}.tif") / "ball.xtekct").write_text(add_settings(*lines))
    return folder


def test_the_closing_image_is_left_out(tmp_path):
    scan = load_scan(write_nikon(tmp_path, images=CLOSED))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    assert "ball_0013.tif was left out" in scan.notices[0]


@pytest.mark.parametrize("images", [CORRECTED, CLOSED])
@pytest.mark.parametrize("name", ["ball_0001.tif", "ball_0007.tif", "ball_0012.tif"])
def test_the_closing_image_does_not_hide_a_missing_one(tmp_path, images, name):
    (write_nikon(tmp_path, images=images) / name).unlink()
    with pytest.raises(ContractError, match=f"{name} is missing"):
        load_scan(tmp_path)


def test_flat_and_dark_images_take_the_place_of_the_white_level(tmp_path):
    write_folder(write_folder(write_nikon(tmp_path, images=COUNTS), [FLAT], "Flat.tif"), [DARK], "Dark.tif")
    scan = load_scan(tmp_path)
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    assert scan.notices == (
        "the flat field is Flat.tif, in place of Nikon's WhiteLevel",
        "the dark field is Dark.tif",
    )


def test_the_settings_name_the_projections_among_other_series(tmp_path):
    write_folder(write_nikon(tmp_path), [FLAT] * 20, "ball slice {}.tif")
    np.testing.assert_allclose(load_scan(tmp_path).depths, DEPTHS, atol=1e-4)


@pytest.mark.parametrize("later", ["ball_recon.xtekct", "ball_01/ball_01.xtekct"])
@pytest.mark.parametrize(
    "axis", ["CentreOfRotationTop=0.6\nCentreOfRotationBottom=0.6", f"ObjectOffsetX={0.6 * 80.5 / 400.25}"]
)
def test_a_reconstructions_settings_place_the_axis(tmp_path, later, axis):
    write_nikon(tmp_path, "CentreOfRotationTop=0", "ObjectOffsetX=0", "AutomaticCentreOfRotation=1")
    write_folder(tmp_path / "ball_01", [FLAT] * 3, "ball_01_{:04}.tif")
    (tmp_path / later).write_text(add_settings(axis))
    for path in (tmp_path, tmp_path / "ball.xtekct", tmp_path / later):
        scan = load_scan(path)
        assert scan.views[3].project((0, 0, 0))[1] == pytest.approx(3.5 + 0.6 / 0.2)
        np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    assert_same_rays(load_views(tmp_path / "ball.xtekct"), scan.views)


def test_an_axis_that_was_never_measured_is_named_and_not_taken_from_another_scan(tmp_path):
    write_nikon(tmp_path, "AutomaticCentreOfRotation=1")
    (tmp_path / "ball_2.xtekct").write_text(add_settings("ObjectOffsetX=1").replace("=80.5", "=90"))
    scan = load_scan(tmp_path / "ball.xtekct")
    assert scan.views[0].project((0, 0, 0))[1] == pytest.approx(3.5) and "find_axis" in scan.notices[0]
    with pytest.raises(ContractError, match="several files may be its geometry"):
        load_scan(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        *("CoefX2=0.25", "CoefX1=0.75", "Scale=1.32", "BeamHardeningLUTFile=steel.lut", "Scattering=0.05"),
        *("RegionStartY=1", "RegionPixelsX=4", "MedianFilterKernelSize=3", "Increment=2"),
        *("ObjectOffsetY=2", "CentreOfRotation=0.3", "[CTPro]\nShuttling=True"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(tmp_path, line):
    (notice,) = load_scan(write_nikon(tmp_path, line)).notices
    assert line.split("\n")[-1] in notice


def test_the_real_settings_have_nothing_that_is_not_applied(data):
    from dpt.io._common.reading import noting
    from dpt.io._geometry.nikon import note_unused_processing, read_settings

    with noting() as notices:
        note_unused_processing(read_settings(data / "geometry" / "settings.xtekct"))
    assert notices == []


def write_ctdata(folder, angles):
    rows = "".join(f"{number}\t{angle:.3f}\t{number / 2}\r\n" for number, angle in enumerate(angles, 1))
    heading = "Projections\tFrames per Projection\tExposure(ms)\r\n12\t1\t500\r\n"
    heading += "Projection\tAngle(deg)\tTime(s)\r\n"
    (folder / "_ctdata.txt").write_text(heading + rows)


def write_ang(folder, angles):
    rows = "".join(f"{number}: {(40 - angle) % 360:.3f}\n" for number, angle in enumerate(angles, 1))
    (folder / "ball.ang").write_text("Proj Angle\n" + rows)


@pytest.mark.parametrize("write", [write_ctdata, write_ang])
def test_a_list_of_angles_counts_where_it_is_not_even(tmp_path, write):
    even = load_scan(write_nikon(tmp_path)).views
    write(tmp_path, 30.0 * np.arange(13) + 0.002)
    assert (load_scan(tmp_path).views, load_scan(tmp_path).notices) == (even, ())
    for order in (np.arange(12) * 5 % 12, np.array([0, 5, 1, 4, 2, 3, 8, 7, 11, 6, 10, 9])):
        write(tmp_path, 30.0 * order)
        assert_same_rays(load_scan(tmp_path).views, [even[index] for index in order])
    write(tmp_path, order[:5])
    assert "lists 5 angles for 12 projections" in load_scan(tmp_path).notices[0]


def test_a_helical_scan_is_refused_by_name(tmp_path):
    (write_folder(tmp_path) / "ball.xtekhelixct").write_text(NIKON.replace("XTekCT", "XTekHelixCT"))
    with pytest.raises(ContractError, match="helical"):
        load_scan(tmp_path)
