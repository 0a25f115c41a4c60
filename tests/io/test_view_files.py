import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.views import CALIBRATION, NIKON, RTK, as_text, assert_same_rays, random_view, seeds

from dpt import geometry
from dpt.contracts import ContractError
from dpt.io import load_views, save_views

DETECTOR = {"shape": (5, 8), "spacing_mm": (0.5, 0.75)}
CIRCLE = geometry.circular_views(
    [0, 50, 90, 200], source_to_isocentre_mm=500, source_to_detector_mm=800, offset_mm=(3, 1), **DETECTOR
)
MATRICES = np.array([geometry.view_to_matrix(view) for view in CIRCLE])
TEXTS = {
    "rtk.xml": (RTK, {**DETECTOR, "detector_origin_mm": (0, 0)}),
    "scan.xtekct": (NIKON, {}),
    "camera.txt": (CALIBRATION, {"spacing_mm": 0.6}),
    "matrices.txt": (as_text(MATRICES.reshape(-1, 4)), DETECTOR),
    "vectors.csv": (as_text(geometry.views_to_astra(CIRCLE), ","), {"shape": (5, 8)}),
    "views.json": ((Path(__file__).parent / "version_1" / "views.json").read_text(), {}),
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="geometry.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_views(tmp_path / name, **options)

    return write_and_load


@given(seed=seeds)
def test_json_keeps_any_views_exactly(tmp_path, seed):
    views = (random_view(seed, skew=True), random_view(seed, parallel=True, shape=(1, 3)))
    save_views(views, tmp_path / "views.json")
    assert load_views(tmp_path / "views.json") == views


def test_the_first_version_of_the_json_still_opens():
    assert load_views(Path(__file__).parent / "version_1" / "views.json") == (
        geometry.DetectorGeometry(
            (0, -500, 0), (-1.75, 300, 1.5), (1, 0, 0), (0, 0, -1), (0.5, 0.75), (5, 8)
        ),
        geometry.ParallelGeometry((-1, 0, 0), (0, -1.75, 1.5), (0, 1, 0), (0, 0, -1), (0.5, 0.75), (5, 8)),
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "upgrade dpt"),
        ({"format": "dpt-pose"}, "dpt-views"),
        ({"views": []}, "0 views"),
        ({"views": [{"beam": "cone"}]}, "view 0 lacks source_mm"),
    ],
)
def test_json_that_is_newer_or_incomplete_is_refused(load, change, words):
    with pytest.raises(ContractError, match=words):
        load(json.dumps(json.loads(TEXTS["views.json"][0]) | change), "views.json")


@given(seed=seeds, parallel=st.booleans())
def test_rtk_xml_comes_back(tmp_path, seed, parallel):
    views = [random_view(seed, parallel=parallel)]
    save_views(views, tmp_path / "rtk.xml")
    assert_same_rays(load_views(tmp_path / "rtk.xml"), views)


def test_rtk_xml_holds_a_circle_about_z_through_gimbal_lock(tmp_path):
    save_views(CIRCLE, tmp_path / "rtk.xml")
    assert_same_rays(load_views(tmp_path / "rtk.xml"), CIRCLE)


def test_rtk_turns_about_y_and_counts_pixels_from_the_images_origin(load):
    (view,) = load(RTK, "rtk.xml", detector_origin_mm=(-2, 4), **DETECTOR)
    np.testing.assert_allclose(view.source_mm, (1000, 0, 0), atol=1e-9)
    np.testing.assert_allclose(view.pixel_centre(2, 1), (-500, 4 + 1.5, 10.5 + 2 - 0.5))
    with pytest.warns(UserWarning, match="centred.*detector_origin_mm"):
        (view,) = load(RTK, "rtk.xml", **DETECTOR)
    np.testing.assert_allclose(view.pixel_centre(2, 3.5), (-500, 0, 10.5))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "<Projection>",
            "<RadiusCylindricalDetector>-9</RadiusCylindricalDetector><Projection>",
            "RadiusCyl",
        ),
        (">90<", ">91<", "Matrix of projection 0 disagrees"),
        (">90<", ">nan<", "GantryAngle of projection 0"),
        ('"3"', '"4"', "version '4'"),
        ("RTKGEOMETRY", 'a [<!ENTITY b "90">]', "entities"),
        ("</Projection>", "", "cannot be read"),
    ],
)
def test_rtk_xml_that_cannot_be_trusted_is_refused(load, old, new, words):
    with pytest.raises(ContractError, match=rf"rtk\.xml: .*{words}"):
        load(RTK.replace(old, new), "rtk.xml", **DETECTOR)


@pytest.mark.parametrize(
    ("views", "name", "words"),
    [
        (random_view(0, skew=True), "a.xml", "skewed"),
        ([random_view(0), random_view(1)], "a.xml", "differ in shape or pitch"),
        (CIRCLE, "a.txt", r"\.json or \.xml"),
        ([], "a.json", "empty"),
    ],
)
def test_views_that_a_format_cannot_hold_leave_no_file(tmp_path, views, name, words):
    with pytest.raises(ContractError, match=words):
        save_views(views, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_each_elekta_view_reproduces_its_own_matrix(data):
    path = data / "geometry" / "geometry_elekta.xml"
    written = np.array(
        [text.split() for text in re.findall("<Matrix>(.*?)</", path.read_text(), re.S)], float
    )
    views = load_views(path, shape=(512, 384), spacing_mm=(0.8, 0.7), detector_origin_mm=(-150, -180))
    to_mm = np.array([[0.8, 0, -150], [0, 0.7, -180], [0, 0, 1]])
    # RTK's w is negative in front of the source.
    found = [-to_mm @ geometry.view_to_matrix(view) for view in views]
    assert len(views) == 691
    np.testing.assert_allclose(np.reshape(found, (-1, 12)), written, rtol=0, atol=1e-6)


def test_nikon_views_are_a_mirrored_circle_that_starts_opposite(load):
    circle = geometry.circular_views(
        180 + 30 * np.arange(12),
        shape=(5, 8),
        spacing_mm=(0.2, 0.25),
        source_to_isocentre_mm=80.5,
        source_to_detector_mm=400.25,
    )
    for view, plain in zip(load(NIKON, "a.xtekct"), circle, strict=True):
        row, column = plain.project((0.1, 0.2, 0.3))
        np.testing.assert_allclose(view.project((0.1, 0.2, 0.3)), (row, 7 - column))


def test_nikons_centres_of_rotation_place_the_shadow_of_the_axis(load):
    text = NIKON.replace("Units=mm", "CentreOfRotationTop=0.21\nCentreOfRotationBottom=0.19")
    with pytest.warns(UserWarning, match="CentreOfRotationTop"):
        views = load(text, "a.xtekct")
    for view in views:
        (low_row, low), (high_row, high) = view.project([(0, 0, -0.1), (0, 0, 0.1)])
        edges = low + (np.array([-0.5, 4.5]) - low_row) * (high - low) / (high_row - low_row)
        np.testing.assert_allclose((edges - 3.5) * 0.2, (0.21, 0.19), atol=1e-9)


def test_the_real_nikon_settings_close_a_circle(data):
    views = load_views(data / "geometry" / "settings.xtekct")
    assert (len(views), views[0].shape, views[0].spacing_mm) == (3142, (2000, 2000), (0.2, 0.2))
    # The file's own voxel size is one pixel at the axis.
    np.testing.assert_allclose(views[77].project((0, 0, 0.0136091712918298)), (998.5, 999.5), atol=1e-6)
    assert np.linalg.norm(np.subtract(views[0].source_mm, views[-1].source_mm)) < 0.16


def test_a_calibration_gives_column_and_row_from_the_top_left(load):
    (view,) = load(CALIBRATION, source_to_detector_mm=1200)
    x, y, z = 0.8 * 20 - 0.6 * 5 - 16.5, 9 - 7.25, 0.6 * 20 + 0.8 * 5 + 900.125
    assert view.shape == (5, 8)
    np.testing.assert_allclose(view.project((20, 9, 5)), (1999.5 * y / z + 2.75, 2000.5 * x / z + 3.25))


@pytest.mark.parametrize("shape", [(-1, 4), (-1, 12), (-1, 3, 4)])
def test_matrices_of_mixed_signs_face_the_point_where_they_cross(load, tmp_path, shape):
    far = np.eye(4)
    far[:3, 3] = (900, -1900, 400)
    table = (MATRICES @ np.linalg.inv(far) * np.reshape([1, -1, 1e-6, -2], (4, 1, 1))).reshape(shape)
    np.save(tmp_path / "matrices.npy", table)
    views = load_views(tmp_path / "matrices.npy", **DETECTOR)
    for view, moved in zip(CIRCLE, views, strict=True):
        np.testing.assert_allclose(moved.origin_mm, view.origin_mm + far[:3, 3], atol=1e-6)


@pytest.mark.parametrize("parallel", [False, True])
def test_astra_vectors_are_told_from_matrices_or_the_layout_is_asked_for(load, parallel):
    views = geometry.circular_views([0, 30], parallel=True, **DETECTOR) if parallel else CIRCLE
    text = as_text(geometry.views_to_astra(views))
    if parallel:
        with pytest.raises(ContractError, match="layout"):
            load(text, shape=(5, 8))
    assert_same_rays(load(text, shape=(5, 8), layout="parallel3d_vec" if parallel else None), views)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (RTK, {}, "`shape` and `spacing_mm`"),
        (CALIBRATION, {}, "`spacing_mm` or `source_to_detector_mm`"),
        (CALIBRATION, {"shape": (8, 5), "spacing_mm": 1}, r"\(5, 8\), but .* \(8, 5\)"),
        (CALIBRATION.replace("0.6,0,0.8\n", ""), {}, "'rotation'"),
        (as_text(MATRICES[0]), DETECTOR, "in_front_mm"),
        ("1 2 3 4\n5 6 7\n8 9 10 11", DETECTOR, "line 2 has 3 numbers"),
        ("1 2 3 4\n5 6 7 nan\n8 9 10 11", DETECTOR, "line 2 holds 'nan'"),
        ("1,2,3,4\n5,,7,8\n8,9,10,11", DETECTOR, "line 2 holds ''"),
        ("1;2;3;1,536\n5;6;7;8\n8;9;10;11", DETECTOR, "thousands"),
        ("1,2,3,4\n#DIV/0!,6,7,8\n8,9,10,11", DETECTOR, "line 2 holds '#DIV/0!'"),
        ("1,2,3,4\n5,(6.5),7,8\n8,9,10,11", DETECTOR, "use a minus sign"),
        (NIKON.replace("SrcToObject", "X"), {}, "SrcToObject is missing"),
        (NIKON.replace("=12", "=2000000000"), {}, "2,000,000,000 views"),
        (NIKON.replace("X=8", "X=2000000000"), {}, "the limit is"),
        (NIKON.replace("Name=ball", "AngularStep=15"), {}, "more than once"),
    ],
    ids=range(15),
)
def test_a_missing_or_unclear_option_is_named_with_the_file(load, text, options, words):
    with pytest.raises(ContractError, match=rf"geometry\.txt: .*{words}"):
        load(text, **options)


def test_columns_with_astras_names_may_come_in_any_order(load):
    names = ["srcX", "srcY", "srcZ", "dX", "dY", "dZ", "uX", "uY", "uZ", "vX", "vY", "vZ"]
    text = ",".join(names[::-1]) + "\n" + as_text(geometry.views_to_astra(CIRCLE)[:, ::-1], ",")
    assert_same_rays(load(text, shape=(5, 8)), CIRCLE)


@pytest.mark.parametrize("name", ["views.json", "scan.xtekct", "camera.txt"])
def test_comment_lines_change_nothing(load, name):
    text, options = TEXTS[name]
    assert load("# Room 2\n" + text.replace("\n", "\n  # checked\n"), **options) == load(text, **options)


def test_an_option_that_changes_nothing_is_reported(load):
    with pytest.warns(UserWarning, match="`spacing_mm` had no effect"):
        load(NIKON, spacing_mm=1)


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.save(tmp_path / "views.npy", np.array([{}, {}], dtype=object))
    with pytest.raises(ContractError, match=r"views\.npy"):
        load_views(tmp_path / "views.npy")


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: ("\n\n" + text.replace("\n", " \t\n\n").rstrip()).encode(),
    ],
    ids=["CRLF and mark", "CR and UTF-16", "blanks"],
)
def test_text_as_people_save_it_gives_the_same_views(load, name, saved):
    text, options = TEXTS[name]
    assert load(saved(text), f"géométrie à {name.upper()}", **options) == load(text, name, **options)


@pytest.mark.parametrize(
    "spelled",
    [
        lambda text: text.replace(" ", ", "),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: text.replace(".", ","),
        lambda text: "# 4 views, 2026\n% more\n" + text.replace("\n", " // note\n"),
        lambda text: "Scan of 3 May\np1,p2,p3,p4\n" + text.replace(" ", ",").replace("\n", ",,\n,,,\n"),
        lambda text: re.sub(r"\S+", r'"\g<0>"', text).replace(" ", ","),
        lambda text: "[[" + text.replace("\n", "],\n [").replace("e", "E") + "]]",
    ],
    ids=["commas", "tabs", "semicolons", "decimal commas", "comments", "spreadsheet", "quotes", "brackets"],
)
def test_numbers_as_people_spell_them_give_the_same_views(load, spelled):
    text, options = TEXTS["matrices.txt"]
    assert load(spelled(text), **options) == load(text, **options)


@pytest.mark.parametrize("count", [1, 12])
def test_a_detector_at_the_rotation_axis_is_read_as_it_is(load, count):
    sine, cosine = np.sin(np.arange(count) / 2), np.cos(np.arange(count) / 2)
    zero = 0 * sine
    source, u = [500 * sine, -500 * cosine, zero], [cosine, sine, zero]
    vectors = np.column_stack([*source, zero, zero, zero, *u, zero, zero, zero + 1])
    # Whether it cuts the object is for the jobs to say, which have the object.
    with warnings.catch_warnings(action="error"):
        views = load(as_text(vectors), shape=(5, 8), layout="cone_vec")
    np.testing.assert_allclose([view.centre_mm for view in views], 0, atol=1e-9)
