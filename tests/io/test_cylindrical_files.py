"""Cylindrical detectors in geometry files, radiographs and scans."""

import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from support.views import RTK, assert_same_rays, random_cylinder, random_view, seeds

from dpt import geometry, io
from dpt.contracts import ContractError
from dpt.volumes import GridSpec

CONE = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 180, "spacing_mm": (9, 5)}
CIRCLE = geometry.circular_views([0, 30, 60], shape=(4, 12), detector_radius_mm=180, **CONE)
RADIUS = "<RadiusCylindricalDetector>{}</RadiusCylindricalDetector>"


def load_rtk(path, text):
    path.write_text(text)
    return io.load_views(path, shape=(5, 8), spacing_mm=(40, 2), detector_origin_mm=(-100, 4))


def test_rtks_cylinder_touches_the_flat_detector_opposite_the_isocentre(tmp_path):
    (view,) = load_rtk(tmp_path / "a.xml", RTK.replace("<Projection>", RADIUS.format(800) + "<Projection>"))
    turn = (-100 - 10.5 + 40 * np.arange(8)) / 800
    expected = np.stack([-500 + 800 * (1 - np.cos(turn)), np.full(8, 8), -800 * np.sin(turn)], axis=1)
    np.testing.assert_allclose(view.pixel_centre(2, np.arange(8)), expected, atol=1e-9)
    (flat,) = load_rtk(tmp_path / "a.xml", RTK.replace("<Projection>", RADIUS.format(0) + "<Projection>"))
    assert type(flat) is geometry.DetectorGeometry


def test_an_rtk_file_with_two_radii_is_refused(tmp_path):
    text = RTK.replace("<Projection>", RADIUS.format(800) + "<Projection>" + RADIUS.format(900))
    with pytest.raises(ContractError, match="both 800 and 900"):
        load_rtk(tmp_path / "a.xml", text)


@settings(max_examples=30)
@given(seed=seeds)
def test_any_cylinder_comes_back_from_json_exactly_and_from_rtk_xml_closely(tmp_path, seed):
    view = random_cylinder(seed)
    io.save_views([view, random_view(seed)], tmp_path / "a.json")
    assert io.load_views(tmp_path / "a.json") == (view, random_view(seed))
    io.save_views(view, tmp_path / "a.xml")
    assert_same_rays(io.load_views(tmp_path / "a.xml"), [view])


@pytest.mark.parametrize("radius", [180, 80])
def test_a_circle_of_cylinders_comes_back_from_rtk_xml(tmp_path, radius):
    views = geometry.circular_views([0, 90, 200], shape=(4, 12), detector_radius_mm=radius, **CONE)
    io.save_views(views, tmp_path / "a.xml")
    assert_same_rays(io.load_views(tmp_path / "a.xml"), views)
    with pytest.raises(ContractError, match="differ in curvature"):
        io.save_views([views[0], replace(views[1], radius_mm=500)], tmp_path / "b.xml")


def test_only_files_that_hold_a_cylinder_need_version_2(tmp_path):
    for views, version in ((CIRCLE, 2), (random_view(0), 1)):
        io.save_views(views, tmp_path / "a.json")
        assert json.loads((tmp_path / "a.json").read_text())["version"] == version


def test_a_misspelt_radius_does_not_leave_the_detector_flat(tmp_path):
    path = tmp_path / "a.json"
    io.save_views(CIRCLE, path)
    path.write_text(path.read_text().replace("radius_mm", "Radius"))
    with pytest.raises(ContractError, match="view 0 lacks radius_mm"):
        io.load_views(path)


@pytest.mark.parametrize("name", ["a.tif", "a.dcm", "a.png"])
def test_a_saved_radiograph_keeps_its_cylinder(tmp_path, name):
    io.save_radiograph(np.random.default_rng(0).random((4, 12)), CIRCLE[1], tmp_path / name)
    assert io.load_radiograph(tmp_path / name).views == CIRCLE[1:2]
    if name == "a.dcm":
        tags = pydicom.dcmread(tmp_path / name)
        assert tags.PositionerPrimaryAngle is None and "DistanceSourceToDetector" not in tags


@pytest.fixture
def stack(tmp_path):
    np.save(tmp_path / "scan.npy", np.random.default_rng(0).random((3, 4, 12), np.float32))
    return tmp_path / "scan.npy"


def test_a_scan_is_binned_and_offset_along_the_arc(stack):
    options = {"pixels": "depth", "scan_angles_deg": (0, 30), "detector_radius_mm": 180}
    scan = io.load_scan(stack, binning=2, axis_offset_pixels=1.5, **options, **CONE)
    expected = geometry.circular_views(
        [0, 30, 60],
        shape=(2, 6),
        offset_mm=(-13.5, 0),
        detector_radius_mm=180,
        **CONE | {"spacing_mm": (18, 10)},
    )
    assert_same_rays(scan.views, expected)


def test_a_radius_that_a_scan_cannot_use_is_refused(stack, tmp_path):
    with pytest.raises(ContractError, match="`detector_radius_mm` needs a cone beam"):
        io.load_scan(stack, pixels="depth", scan_angles_deg=(0, 30), spacing_mm=1, detector_radius_mm=180)
    io.save_views(CIRCLE, tmp_path / "a.json")
    with pytest.raises(ContractError, match="already gives the detector's shape"):
        io.load_scan(stack, pixels="depth", geometry=tmp_path / "a.json", detector_radius_mm=180)


@pytest.mark.parametrize("angles", [[(0, 0)], [(180, 0)], [(0, 0), (90, 0), (45, 20)]])
@pytest.mark.parametrize("origin", [(0, 0, 0), (-3.5, -3.5, -3.5)])
def test_a_detector_that_just_clears_a_small_volume_is_not_called_virtual(tmp_path, recwarn, angles, origin):
    io.save_views(geometry.framing_views(GridSpec((8, 8, 8), (1, 1, 1), origin), angles), tmp_path / "a.json")
    io.load_views(tmp_path / "a.json")
    assert not recwarn.list
