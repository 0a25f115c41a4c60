"""`dpt render` with scatter, a collimator, a grid and instruments."""

import numpy as np
import pytest
from PIL import Image
from support.command_line import fail, succeed

import dpt
from dpt.io import load_mesh, load_views, save_pose, save_volume
from dpt.transport import Collimator
from dpt.volumes import GridSpec, Volume

pytest.importorskip("xraylib")
RENDER = ("render", "ct.nii", "--detector-size", 24, 32, "--pixel-size", 8, 8)


@pytest.fixture(autouse=True)
def ct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.full((10, 10, 12), -1000, "i2")
    values[1:-1, 1:-1, 1:-1], values[4:6, 4:6, 5:7] = 0, 900
    save_volume(Volume(values, GridSpec(values.shape, (12, 12, 12), (40, -200, 300)), "hu"), "ct.nii")
    return dpt.load_volume("ct.nii")


def test_the_signal_is_that_of_simulate(capsys, ct):
    np.savetxt("beam.txt", [[50, 400], [80, 600]])
    flags = "--scatter", "--collimator", 150, 100, -8, 4, "--grid-transmission", 0.7, 0.2, "--seed", 4
    succeed(
        capsys,
        *RENDER,
        "--spectrum",
        "beam.txt",
        *flags,
        "--signal",
        "-o",
        "a.npy",
        "--save-geometry",
        "g.json",
    )
    options = {"collimator": Collimator(150, 100, (-8, 4)), "grid_transmission": (0.7, 0.2), "seed": 4}
    expected = dpt.simulate(
        ct, load_views("g.json"), dpt.Spectrum([50, 80], [400, 600]), scatter=True, **options
    )
    np.testing.assert_allclose(np.load("a.npy"), expected[0], rtol=1e-4)


def test_scatter_lowers_the_depths_and_a_grid_restores_them(capsys):
    depths = []
    for flags in ((), ("--scatter", "--grid-transmission", 0.7, 0), ("--scatter",)):
        succeed(capsys, *RENDER, *flags, "-o", "a.npy")
        depths.append(np.load("a.npy"))
    np.testing.assert_allclose(depths[1], depths[0], atol=2e-3)
    assert (depths[2] < depths[0]).all()


def test_a_collimated_picture_keeps_its_contrast(capsys):
    succeed(capsys, *RENDER, "--collimator", 128, 96, "-o", "a.png")
    picture = np.asarray(Image.open("a.png")).astype(int)
    assert np.ptp(picture[6:18, 8:24]) > 150 and picture[0, 0] > 128


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--collimator", 100), "a width and a height"),
        (("--collimator", 100, -5), "a positive number is needed"),
        (("--grid-transmission", 0.1, 0.7), "swapped"),
    ],
)
def test_bad_flags_get_one_line(capsys, flags, words):
    assert words in fail(capsys, *RENDER, *flags, "-o", "a.npy")


@pytest.fixture
def box(ct):
    box = pytest.importorskip("trimesh").creation.box((20, 10, 30))
    box.export("box.stl")
    type(box)(box.vertices, box.faces[1:]).export("open.stl")
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, :3, 3] = ct.grid.centre_mm + np.outer([-20, 0, 20], (1, 0, 0))
    save_pose(poses, "moves.json")
    save_pose(poses[0], "place.json")
    return poses


def test_instruments_are_those_of_simulate_and_their_poses_make_a_film(capsys, ct, box):
    moving = "--instrument", "box.stl", "steel", "moves.json"
    still = "--instrument", "box.stl", "TiO2:4.2", "place.json"
    flags = "--mesh-unit", 0.5, "--save-geometry", "g.json"
    assert "3 views" in succeed(capsys, *RENDER, *moving, *still, *flags, "-o", "a.npy")[0]
    mesh = load_mesh("box.stl", unit_mm=0.5)
    both = (
        dpt.Instrument(mesh, "steel", box),
        dpt.Instrument(mesh, dpt.spectral.Material("TiO2", 4.2), box[0]),
    )
    signal = dpt.simulate(ct, load_views("g.json"), dpt.Spectrum(70, 1), instruments=both)
    np.testing.assert_allclose(np.load("a.npy"), -np.log(signal / 70), atol=1e-4)
    assert np.ptp(np.load("a.npy"), axis=0).max() > 2


def test_info_says_how_large_a_mesh_is(capsys, box):
    assert "20 x 10 x 30 mm" in succeed(capsys, "info", "box.stl")[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--instrument", "open.stl", "steel"), "open.stl: the mesh is open along 3 edges"),
        (("--instrument", "box.stl"), "a mesh, a material"),
        (("--instrument", "box.stl", "TiO2"), "give it as TiO2:G_CM3"),
        (("--instrument", "box.stl", "Ti:heavy"), "not a material and its g/cm3"),
        (("--instrument", "box.stl", "Ti", "moves.json", "--orbit", 2), "moves.json has 3 poses; 1 or 2"),
        (("--instrument", "box.stl", "Ti", "--mesh-unit", 0), "--mesh-unit is 0"),
        (("--mesh-unit", 1000), "only with --instrument"),
    ],
)
def test_a_bad_instrument_gets_one_line(capsys, box, flags, words):
    assert words in fail(capsys, *RENDER, *flags, "-o", "a.npy")
