from argparse import Namespace
from inspect import signature

import numpy as np
import pytest
from support.views import RTK, as_text, assert_same_rays, write_radiograph

from dpt.cli import _view_options as options
from dpt.cli._flags import GEOMETRY, IMAGE_VALUES, RADIOGRAPH_GEOMETRY, SCAN
from dpt.cli._messages import name_of
from dpt.cli._parsers import Parser, add_groups
from dpt.cli._scan_options import scan_from
from dpt.contracts import ContractError
from dpt.geometry import carm_view, view_to_matrix
from dpt.io import open_scan, save_views

VIEWS = tuple(carm_view(angle, shape=(5, 8), spacing_mm=(0.5, 0.75)) for angle in (0, 90))
RADIOGRAPHS = [RADIOGRAPH_GEOMETRY, IMAGE_VALUES]


def parsed(groups, words=""):
    parser = Parser()
    add_groups(parser, groups)
    return parser.parse_args(words.split())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, view in enumerate(VIEWS):
        np.save(f"{index}.npy", np.full((5, 8), 100.0 * (index + 1)))
        save_views(view, f"{index}.json")
    save_views(VIEWS, "both.json")
    return tmp_path


def test_every_flag_that_a_message_names_exists():
    known = {name for groups in ([GEOMETRY], RADIOGRAPHS, SCAN) for name in vars(parsed(groups))}
    keywords = {
        *signature(open_scan).parameters,
        "shape",
        "angles_deg",
        "mirror",
        "energy_kev",
        "distance_mm",
    }
    named = {name_of(keyword, Namespace()) for keyword in keywords - {"path", "weights"}}
    assert known == {*named, "view", "more_scans", "delta_over_beta", "find_axis"}


def test_flags_complete_an_rtk_file(folder):
    (folder / "rtk.xml").write_text(RTK)
    words = "--geometry rtk.xml --detector-size 5 8 --pixel-size 0.5 0.75 --detector-origin -2 4"
    (view,) = options.views_from(parsed([GEOMETRY], words))
    np.testing.assert_allclose(view.pixel_centre(2, 1), (-500, 5.5, 12))


def test_a_matrix_faces_the_volume(folder):
    (folder / "p.txt").write_text(as_text(-view_to_matrix(VIEWS[0])))
    arguments = parsed([GEOMETRY], "--geometry p.txt --detector-size 5 8 --source-to-detector 1020")
    assert_same_rays(options.views_from(arguments, centre_mm=np.zeros(3)), VIEWS[:1])


def test_angles_beside_a_geometry_file_are_refused():
    with pytest.raises(ContractError, match="--angles cannot be used"):
        options.views_from(parsed([GEOMETRY], "--geometry 0.json --angles 1 2"))


@pytest.mark.parametrize("files", ["--geometry both.json", "--geometry 0.json --geometry 1.json"])
def test_images_take_their_views_in_turn(files):
    arguments = parsed(RADIOGRAPHS, f"{files} --flat 400")
    images = options.radiographs_from(arguments, ["0.npy", "1.npy"])
    assert [image.views for image in images] == [VIEWS[:1], VIEWS[1:]]
    assert [image.depths.mean() for image in images] == pytest.approx(np.log([4, 2]))


def test_two_image_files_do_not_share_one_view():
    with pytest.raises(ContractError, match="1 views, but there are 2 frames"):
        options.radiographs_from(parsed(RADIOGRAPHS, "--geometry 0.json"), ["0.npy", "1.npy"])


def test_an_image_without_a_view_asks_for_flags_which_then_place_it():
    write_radiograph("a.dcm", np.ones((5, 8)), DistanceSourceToDetector=1020)
    with pytest.raises(ContractError, match=r"a\.dcm: .*--pixel-size.*--source-to-isocentre.*--angles"):
        options.radiographs_from(parsed(RADIOGRAPHS), ["a.dcm"])
    arguments = parsed(RADIOGRAPHS, "--pixel-size 0.5 0.75 --source-to-isocentre 850 --angles 90 0")
    with pytest.warns(UserWarning, match=r"a\.dcm: "):
        assert_same_rays(options.radiographs_from(arguments, ["a.dcm"])[0].views, VIEWS[1:])


def test_named_views_place_plain_images_as_render_does():
    words = (
        "--view lateral --view AP --pixel-size 0.5 0.75 --source-to-isocentre 850 --source-to-detector 1020"
    )
    images = options.radiographs_from(parsed(RADIOGRAPHS, f"{words} --flat 400"), ["0.npy", "1.npy"])
    ap = carm_view(180, shape=(5, 8), spacing_mm=(0.5, 0.75), mirror=True)
    assert_same_rays([image.views[0] for image in images], [VIEWS[1], ap])
    by_angles = parsed(RADIOGRAPHS, words.replace("--view lateral --view AP", "--angles 180 0 --mirror"))
    assert_same_rays(options.load_images(by_angles, ["0.npy"], None, None)[0].views, [ap])
    with pytest.raises(ContractError, match="--view cannot be used with --angles"):
        options.radiographs_from(parsed(RADIOGRAPHS, "--view ap --angles 0 0"), ["0.npy"])


def test_a_scan_takes_its_flat_field_from_a_file():
    scan = scan_from(parsed(SCAN, "--geometry 0.json --flat 1.npy"), "0.npy")
    assert scan.views == VIEWS[:1] and scan.depths[:].mean() == pytest.approx(np.log(2))
