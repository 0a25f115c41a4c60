import sys

import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import center_of_mass
from support.command_line import fail, succeed
from support.volume_files import oblique_volume, write_series

import dpt
from dpt.geometry import carm_view, se3_exp
from dpt.io import load_radiograph, load_views, save_pose, save_views, save_volume
from dpt.projection import _batches
from dpt.volumes import GridSpec, Volume

SMALL = ("--detector-size", 48, 64)
# Stored RAS, far from the origin.
GRID = GridSpec((20, 24, 28), (4, 4, 5), (-100, -190, -400), np.diag([-1, -1, 1]))


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_ct(tmp_path, monkeypatch):
    """ct.nii holds a bead in the patient's left, front and upper part."""
    monkeypatch.chdir(tmp_path)
    values = np.full(GRID.shape, -1000, "i2")
    values[14:17, 18:21, 4:7] = 1000
    save_volume(Volume(values, GRID, "hu"), "ct.nii")


def _depths(capsys, *flags, ct="ct.nii"):
    succeed(capsys, "render", ct, "-o", "a.npy", *flags)
    return np.load("a.npy")


@pytest.mark.parametrize(
    ("flags", "side"),
    [
        ((), "right"),
        (("--view", "AP"), "right"),
        (("--view", "pa"), "right"),
        (("--view", "lateral"), "left"),
        (("--angles", 90, 0), "left"),
        (("--angles", -90, 0), "right"),
        (("--angles", 90, 0, "--mirror"), "right"),
    ],
)
def test_a_bead_shows_where_a_radiologist_expects_it(capsys, flags, side):
    succeed(capsys, "render", "ct.nii", "-o", "a.png", *SMALL, *flags)
    row, column = center_of_mass(np.asarray(Image.open("a.png")))
    assert row < 18 and (column > 38 if side == "right" else column < 25)


def test_ap_magnifies_the_front_more_than_pa_does(capsys):
    ap, pa = (
        _depths(capsys, "--view", view, "--source-to-isocentre", 200, *SMALL).sum() for view in ("ap", "pa")
    )
    assert ap > 1.5 * pa


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--angles", 30, 50),
        ("--pixel-size", 0.2, 0.3),
        ("--detector-size", 100, 300),
        ("--source-to-detector", 100),
        ("--orbit", 3),
    ],
)
def test_the_whole_volume_is_framed_tightly(capsys, flags):
    grid = oblique_volume(2, shear=0.3).grid
    save_volume(Volume(np.ones(grid.shape), grid, "per_mm"), "block.nrrd")
    depths = _depths(capsys, *flags, "--save-geometry", "views.json", ct="block.nrrd")
    views = load_views("views.json")
    shares = np.array([(view.project(grid.corners_mm) + 0.5) / view.shape for view in views])
    assert 0.47 < np.abs(shares - 0.5).max() < 0.5
    # The detector is clear of the volume, so the image holds all of its mass.
    view = views[0]
    distance = np.linalg.norm(view.pixel_centre(*(np.subtract(view.shape, 1) / 2)) - view.source_mm)
    shrink = np.linalg.norm(grid.centre_mm - view.source_mm) / distance
    mass = depths.reshape(len(views), -1)[0].sum() * np.prod(view.spacing_mm) * shrink**2
    assert mass == pytest.approx(grid.voxels * abs(np.linalg.det(grid.affine)), rel=0.02)


@pytest.mark.parametrize("angles", [(0, 0), (40, 25), (0, 70)])
def test_thick_slices_on_fine_pixels_give_no_stripes(capsys, angles):
    grid = GridSpec((16, 200, 200), (0.2, 0.2, 2.5))
    z, y, x = np.meshgrid(*(np.linspace(-3, 3, size) for size in grid.shape), indexing="ij")
    save_volume(Volume(np.exp(-(x**2 + y**2 + z**2)).astype("f4"), grid, "per_mm"), "thick.nii")
    flags = ("--angles", *angles, "--detector-size", 256, 32, "--pixel-size", 0.2)
    usual = _depths(capsys, *flags, ct="thick.nii")
    exact = _depths(capsys, *flags, "--integration", "cell_gauss", ct="thick.nii")
    assert np.abs(usual - exact).max() < 1e-3 * exact.max()
    # Steps at the slices would show as a profile that stalls or turns on its way up.
    profile = usual[:, 16]
    rising = profile[: profile.argmax() + 1]
    assert (np.diff(rising[rising > 0.05 * profile.max()]) > 0).all()


@pytest.mark.parametrize("name", ["a.tif", "A.TIFF", "a.dcm"])
def test_images_of_numbers_read_back_with_their_geometry(capsys, name):
    succeed(capsys, "render", "ct.nii", "-o", name, "--orbit", 3, "--angles", 10, 20, *SMALL)
    image = load_radiograph(name)
    again = dpt.render(dpt.load_volume("ct.nii"), image.views)
    assert again.shape == (3, 48, 64)
    np.testing.assert_allclose(image.depths, again, atol=1e-4 * again.max())


def test_a_geometry_and_poses_from_files_give_what_render_gives(capsys):
    view = carm_view(20, 10, shape=(30, 40), spacing_mm=(5, 6))
    centred = np.eye(4)
    centred[:3, 3] = -GRID.centre_mm
    poses = np.array([se3_exp([0, 0, 0, 0, 0, angle]) @ centred for angle in (0, 1)])
    save_views(view, "views.json")
    save_pose(poses, "poses.json")
    depths = _depths(capsys, "--geometry", "views.json", "--pose", "poses.json")
    assert depths.any()
    np.testing.assert_array_equal(depths, dpt.render(dpt.load_volume("ct.nii"), [view] * 2, poses))


def test_an_orbit_does_not_depend_on_its_batches_and_shows_progress(capsys, monkeypatch):
    whole = _depths(capsys, "--orbit", 5, *SMALL)
    monkeypatch.setattr(_batches, "RAYS_PER_BATCH", 2 * 48 * 64)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, err = succeed(capsys, "render", "ct.nii", "-o", "a.npy", "--orbit", 5, *SMALL)
    assert "0/5" in err
    np.testing.assert_array_equal(np.load("a.npy"), whole)


def test_an_orbit_makes_numbered_pictures_or_a_film(capsys, tmp_path):
    for name in ("turn.png", "turn.gif"):
        succeed(capsys, "render", "ct.nii", "-o", name, "--orbit", 3, *SMALL)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [f"turn_00{n}.png" for n in range(3)]
    with Image.open("turn.gif") as film:
        assert film.n_frames == 3


def test_a_dicom_series_is_chosen_by_a_flag(capsys, tmp_path):
    write_series(tmp_path / "study", [0, 2, 4], series=1, prefix="A")
    write_series(tmp_path / "study", [0, 2, 4], series=2, prefix="B")
    assert "--series" in fail(capsys, "render", "study", "-o", "a.png")
    assert _depths(capsys, "--series", 2, *SMALL, ct="study").max() == pytest.approx(3 * 0.0193, rel=0.1)


@pytest.mark.parametrize("keep", [("7",), ("3,7",), ("5-9",), ("Left bead",), ("*_bead", "3"), ("beads",)])
def test_structures_are_kept_by_id_name_pattern_or_group(capsys, tmp_path, keep):
    bead = dpt.load_volume("ct.nii")
    save_volume(Volume(np.where(bead.values > 0, 1000, 0).astype("i2"), GRID, "hu"), "wet.nii")
    save_volume(Volume(np.where(bead.values > 0, 7, 1).astype("u1"), GRID, "unknown"), "labels.nrrd")
    (tmp_path / "names.csv").write_text("id,name,group\n1,water,\n7,left_bead,beads\n")
    kept = _depths(
        capsys, "--labels", "labels.nrrd", "--names", "names.csv", "--keep", *keep, *SMALL, ct="wet.nii"
    )
    np.testing.assert_array_equal(kept, _depths(capsys, *SMALL))


def test_overlapping_segments_from_slicer_are_kept_by_their_own_names(capsys):
    bead = dpt.load_volume("ct.nii").values > 0
    save_volume(Volume(np.where(bead, 1000, 0).astype("i2"), GRID, "hu"), "wet.nii")
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([np.full(3, np.nan), GRID.affine[:3, :3].T]),
        "space origin": GRID.origin_mm,
        "kinds": ["list", "domain", "domain", "domain"],
    }
    for layer, name in enumerate(("body", "ribs")):
        fields = {"ID": name, "Name": name, "LabelValue": 1, "Layer": layer}
        header |= {f"Segment{layer}_{key}": str(value) for key, value in fields.items()}
    nrrd.write("a.seg.nrrd", np.stack([np.ones_like(bead.T), bead.T]).astype("u1"), header)
    kept = _depths(capsys, "--labels", "a.seg.nrrd", "--keep", "ribs", *SMALL, ct="wet.nii")
    np.testing.assert_array_equal(kept, _depths(capsys, *SMALL))


@pytest.mark.parametrize("name", ["Segmentation", "SegmentationOverlapping"])
def test_the_ribs_of_a_real_segmentation_are_rendered(capsys, data, name):
    ct, labels = data / "formats/CTChest4.nrrd", data / f"formats/{name}.seg.nrrd"
    ribs = _depths(capsys, "--labels", labels, "--keep", "ribs", *SMALL, ct=ct)
    assert 0.01 < ribs.sum() / _depths(capsys, *SMALL, ct=ct).sum() < 0.2


def test_an_unknown_structure_is_refused_with_near_names(capsys, tmp_path):
    (tmp_path / "names.csv").write_text("id,name\n1,liver\n2,spleen\n")
    flags = ("--labels", "ct.nii", "--names", "names.csv", "--keep", "splen")
    assert fail(capsys, "render", "ct.nii", "-o", "a.png", *flags).endswith("spleen")


def test_raw_scanner_values_give_relative_depths_but_no_spectral_image(capsys):
    np.save("raw.npy", (dpt.load_volume("ct.nii").values + 9000).astype("u2"))
    flags = ("render", "raw.npy", "--spacing", 4, *SMALL, "-o")
    assert "relative depths" in succeed(capsys, *flags, "a.png")[1]
    picture = np.asarray(Image.open("a.png"))
    assert picture.max() == 255 and np.median(picture) == 0
    assert "relative depths" in succeed(capsys, *flags, "a.tif")[1]
    assert "--units" in fail(capsys, *flags, "a.png", "--kvp", 80)
    assert "notice" not in succeed(capsys, *flags, "a.tif", "--units", "per_mm")[1]


def test_unknown_units_with_air_are_read_as_hu_with_one_notice(capsys):
    np.save("raw.npy", dpt.load_volume("ct.nii").values)
    assert (
        succeed(capsys, "render", "raw.npy", "--spacing", 4, 4, 5, *SMALL, "-o", "a.tif")[1].count("as HU")
        == 1
    )


@pytest.mark.parametrize("value", [0, -1000])
def test_a_uniform_volume_gives_a_finite_picture(capsys, value):
    save_volume(Volume(np.full(GRID.shape, value, "i2"), GRID, "hu"), "flat.nii")
    _, err = succeed(capsys, "render", "flat.nii", "-o", "a.png", *SMALL)
    assert (np.asarray(Image.open("a.png"))[24, 32] > 128) == (value == 0)
    assert ("zero everywhere" in err) == (value == -1000) and "invalid" not in err


@pytest.mark.parametrize(
    ("placing", "cause"),
    [
        ({"isocentre_mm": GRID.centre_mm + np.array([900, 0, 0])}, "off to one side"),
        ({"isocentre_mm": GRID.centre_mm - np.array([0, 2000, 0])}, "behind the source"),
        (
            {"source_to_isocentre_mm": 0.85, "source_to_detector_mm": 1.02, "spacing_mm": (0.001, 0.001)},
            "metres",
        ),
    ],
)
def test_a_geometry_that_misses_is_an_error_with_the_reason(capsys, tmp_path, placing, cause):
    save_views(carm_view(shape=(8, 8), **placing), "views.json")
    assert cause in fail(capsys, "render", "ct.nii", "--geometry", "views.json", "-o", "a.png")
    assert not (tmp_path / "a.png").exists()


def test_a_miss_in_some_views_is_a_notice(capsys):
    save_views(
        [
            carm_view(shape=(8, 8), spacing_mm=(9, 9), isocentre_mm=at)
            for at in ([-120, -266, -325], [900, 0, 0])
        ],
        "views.json",
    )
    assert "in view 1" in succeed(capsys, "render", "ct.nii", "--geometry", "views.json", "-o", "a.npy")[1]


def test_a_detector_inside_the_volume_is_a_notice(capsys):
    flags = ("--source-to-isocentre", 800, "--source-to-detector", 810, *SMALL)
    assert (
        "beyond the detector" in succeed(capsys, "render", "ct.nii", "-o", "a.png", "--view", "ap", *flags)[1]
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.nii", "no such file"),
        ("cut.nii", "truncated"),
        ("ct.nii -o a.jpeg", ".png"),
        ("ct.nii -o nowhere/a.png", "does not exist"),
        ("old.npy --spacing 1", "also an input"),
        ("ct.nii --view ap --angles 0 0", "--view"),
        ("ct.nii --mirror", "only with --angles"),
        ("ct.nii --view top", "invalid choice"),
        ("ct.nii --angles nan 0", "finite"),
        ("ct.nii --orbit 0", "--orbit"),
        ("ct.nii --orbit 600 --detector-size 2000 2000", "the limit is"),
        ("ct.nii --detector-size 60000 60000", "the limit is"),
        ("ct.nii --detector-size 0 5", "rows"),
        ("ct.nii --pixel-size 1e-9", "whole number"),
        ("ct.nii --pixel-size 1e-320", "whole number"),
        ("ct.nii --pixel-size -1", "positive"),
        ("ct.nii --source-to-isocentre 0", "positive"),
        ("ct.nii --source-to-isocentre 10", "move it back"),
        ("ct.nii --source-to-isocentre 900 --source-to-detector 800", "at least"),
        ("ct.nii --geometry views.json --orbit 2", "--orbit"),
        ("ct.nii --layout matrices", "only with --geometry"),
        ("ct.nii --spacing 1 2", "one or three"),
        ("ct.nii --keep 1", "--labels"),
        ("ct.nii --labels ct.nii --keep liver", "--names"),
        ("ct.nii --samples 10", "midpoint"),
        ("ct.nii --device tpu", "device"),
        ("ct.nii --backend quick", "backend"),
        ("ct.nii --seed 0", "--kvp"),
        ("ct.nii --filter Al:2", "--kvp"),
        ("ct.nii --kvp 80 --filter Al", "Al:2.5"),
        ("ct.nii --kvp 80 --signal -o a.png", ".npy"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(capsys, tmp_path, words, cause):
    (tmp_path / "cut.nii").write_bytes((tmp_path / "ct.nii").read_bytes()[:2000])
    np.save("old.npy", np.ones((2, 2, 2)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in fail(capsys, "render", "-o", "old.npy", *words.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_interrupt_while_writing_an_orbit_leaves_nothing(capsys, tmp_path, monkeypatch):
    save = Image.Image.save

    def interrupted(picture, path, **options):
        save(picture, path, **options)
        if path.name == "a_002.png":
            raise KeyboardInterrupt

    monkeypatch.setattr(Image.Image, "save", interrupted)
    assert dpt.cli.main(["render", "ct.nii", "-o", "a.png", "--orbit", "4", "--pixel-size", "5"]) == 130
    assert capsys.readouterr().err.endswith("dpt: interrupted\n")
    assert [path.name for path in tmp_path.iterdir()] == ["ct.nii"]


def test_a_tube_gives_what_simulate_gives(capsys):
    pytest.importorskip("spekpy")
    flags = (
        "--kvp",
        80,
        "--filter",
        "Al:2.5",
        "--filter",
        "Cu:0.1",
        "--photons",
        50,
        "--detector",
        "counting",
        *SMALL,
    )
    succeed(
        capsys,
        "render",
        "ct.nii",
        *flags,
        "--seed",
        3,
        "--signal",
        "-o",
        "a.tif",
        "--save-geometry",
        "v.json",
    )
    spectrum = dpt.Spectrum.from_tube(80, filters={"Al": 2.5, "Cu": 0.1}, photons=50)
    scene = dpt.load_volume("ct.nii"), load_views("v.json")[0], spectrum
    np.testing.assert_array_equal(tifffile.imread("a.tif"), dpt.simulate(*scene, detector="counting", seed=3))
    expected = -np.log(dpt.simulate(*scene, detector="counting") / 50)
    np.testing.assert_allclose(_depths(capsys, *flags), expected, atol=1e-5)


def test_noise_differs_between_batches_and_zero_counts_stay_finite(capsys, tmp_path, monkeypatch):
    pytest.importorskip("xraydb")
    (tmp_path / "beam.txt").write_text("60 0.5\n")
    save_pose([np.eye(4)] * 2, "poses.json")
    monkeypatch.setattr(_batches, "RAYS_PER_BATCH", 1)
    first, second = _depths(capsys, "--spectrum", "beam.txt", "--seed", 0, "--pose", "poses.json", *SMALL)
    assert np.isfinite(first).all() and abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1
