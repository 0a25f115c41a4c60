"""`dpt register`, from files to files."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.command_line import fail, succeed
from support.registration import chest, error_mm, moved, pebble, shadows, two_views, xray

from dpt import Registration, Volume, render
from dpt.cli import main
from dpt.cli._register import _make_masks
from dpt.io import Radiograph, load_pose, save_pose, save_views, save_volume

VIEWS = two_views(chest(), 80)
TRUTHS = [moved(chest(), (10, -8, turn), (20, -15, 10)) for turn in (12, 15)]


def distrust(capsys, *words):
    """Run a registration that writes its results, of which some are not trusted."""
    assert main(list(map(str, words))) == 3
    return capsys.readouterr()


@pytest.fixture
def words(tmp_path, monkeypatch):
    """Write a CT and two frames of two cameras, and return the flags that all runs share."""
    monkeypatch.chdir(tmp_path)
    save_volume(chest(), "ct.nrrd")
    for name, view in zip("ab", VIEWS, strict=True):
        frames = np.float32([xray(chest(), view, truth) for truth in TRUTHS])
        np.save(f"{name}.npy", frames[0])
        np.save(f"{name}_cine.npy", frames)
        save_views(view, f"{name}.json")
    return "--geometry", "a.json", "--geometry", "b.json", "--units", "hu", "--pixels", "depth", "-o", "out"


def test_it_writes_the_pose_twice_and_a_picture(capsys, words, tmp_path):
    Image.fromarray(np.uint8(np.indices((80, 80))[0] < 70) * 255).save("mask.png")
    out, _ = succeed(capsys, "register", "ct.nrrd", "a.npy", "b.npy", "--mask", "mask.png", *words)
    assert out.startswith("Trusted: ")
    pose, record = load_pose("out/pose.json"), json.loads((tmp_path / "out/pose.json").read_text())
    assert error_mm(chest(), pose, TRUTHS[0]) < 0.5
    assert record["trusted"] is True and np.shape(record["covariance"]) == (6, 6)
    # ITK's transforms run from the world to the volume.
    centre = chest().grid.centre_mm
    back = sitk.ReadTransform("out/pose.tfm").TransformPoint((pose[:3] @ [*centre, 1]).tolist())
    np.testing.assert_allclose(back, centre, atol=1e-9)
    with Image.open("out/overlay.png") as picture:
        red, green = np.moveaxis(np.array(picture.convert("RGB"), int), 2, 0)[:2]
    before, after = np.array_split(red - green, 2, axis=1)
    assert (before > 80).sum() > 500 and (after < -80).sum() > 500


def test_frames_that_share_views_are_a_sequence(capsys, words):
    out, _ = succeed(capsys, "register", "ct.nrrd", "a_cine.npy", "b_cine.npy", *words)
    assert "Frame 1. Trusted" in out
    for index, truth in enumerate(TRUTHS):
        assert error_mm(chest(), load_pose(f"out/pose_00{index}.tfm"), truth) < 0.5


def test_a_shorter_sequence_leaves_no_stale_frames(capsys, words, tmp_path):
    (tmp_path / "out").mkdir()
    stale = Registration(
        pose=np.eye(4),
        covariance=np.eye(6),
        trusted=True,
        reason="",
        similarity=(1.0,),
        across_mm=0.1,
        depth_mm=0.1,
    )
    for index in range(3):
        stale.save(f"out/pose_00{index}.json")
        save_pose(stale.pose, f"out/pose_00{index}.tfm")
        (tmp_path / f"out/overlay_00{index}.png").touch()
    near = ("--search-deg", 0, "--search-mm", 0)
    succeed(capsys, "register", "ct.nrrd", "a_cine.npy", "b_cine.npy", *near, *words)
    assert sorted(path.stem[-3:] for path in (tmp_path / "out").iterdir()) == ["000"] * 3 + ["001"] * 3


def test_plain_pictures_are_registered_by_the_names_of_their_views(capsys, words):
    placing = ("--pixel-size", 6, "--source-to-isocentre", 800, "--source-to-detector", 1200, "--units", "hu")
    save_pose(TRUTHS[0], "truth.json")
    for view in ("ap", "lateral"):
        flags = ("--view", view, "--pose", "truth.json", "--detector-size", 80, 80)
        succeed(capsys, "render", "ct.nrrd", "-o", "bare.npy", *flags, *placing)
        Image.fromarray(np.uint16(60000 * np.exp(-np.load("bare.npy")))).save(f"{view}.png")
    images = ("ap.png", "lateral.png", "--view", "ap", "--view", "lateral")
    succeed(capsys, "register", "ct.nrrd", *images, *placing, "-o", "out")
    assert error_mm(chest(), load_pose("out/pose.json"), TRUTHS[0]) < 0.5


def test_a_files_own_mask_is_joined_to_the_one_given(words):
    rows, columns = np.indices((80, 80))
    np.save("mask.npy", np.uint8(rows < 70))
    image = Radiograph(np.ones((1, 80, 80), "f4"), (VIEWS[1],), mask=(columns > 9)[None])
    first, second = _make_masks(["mask.npy"], [image], list(VIEWS))
    assert (first == (rows < 70)).all() and (second == (rows < 70) & (columns > 9)).all()


def test_swapped_images_are_written_as_not_trusted(capsys, words, tmp_path):
    out, _ = distrust(
        capsys, "register", "ct.nrrd", "b.npy", "a.npy", "--search-deg", 0, "--search-mm", 0, *words
    )
    assert out.startswith("NOT TRUSTED: ")
    assert json.loads((tmp_path / "out/pose.json").read_text())["trusted"] is False


def test_mistakes_get_one_line_and_write_nothing(capsys, words, tmp_path):
    np.save("flat.npy", np.ones((80, 80), np.float32))
    assert "throughout" in fail(capsys, "register", "ct.nrrd", "a.npy", "flat.npy", *words)
    assert "[1, 2] frames" in fail(capsys, "register", "ct.nrrd", "a.npy", "b_cine.npy", *words)
    assert "not a folder" in fail(capsys, "register", "ct.nrrd", "a.npy", "b.npy", *words, "-o", "a.npy/out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    save_pose(np.eye(4), "out/pose.json")
    assert "also an input" in fail(
        capsys, "register", "ct.nrrd", "a.npy", "b.npy", "--initial", "out/pose.json", *words
    )


def test_labelled_bones_in_a_sequence_give_one_table(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bones = [pebble(0, (-12, 0, 0)), pebble(1, (12, 0, 0))]
    save_volume(replace(bones[0], values=bones[0].values + bones[1].values), "ct.nrrd")
    labels = np.uint8(1 + (np.indices(bones[0].grid.shape)[2] >= 20))
    save_volume(Volume(labels, bones[0].grid, "unknown"), "labels.nrrd")
    views = two_views(bones[0], 72, 100)
    frames = [shadows(bones, views, [np.eye(4), moved(bones[1], (bend, 0, 0), 0)]) for bend in (4, 7)]
    frames.insert(1, np.zeros_like(frames[0]))
    for index, name in enumerate("ab"):
        np.save(f"{name}.npy", np.float32(frames)[:, index])
        save_views(views[index], f"{name}.json")
    words = "register ct.nrrd a.npy b.npy --geometry a.json --geometry b.json --pixels depth --units per_mm"
    words += " --labels labels.nrrd --keep 1 2 --separate --search-deg 5 --search-mm 3 --no-overlays -o out"
    assert "two of 1, 2" in fail(capsys, *words.split(), "--joint", "1", "3")
    distrust(capsys, *words.split(), "--joint", "1", "2")
    with (tmp_path / "out/poses.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["1/2.trusted"] for row in rows] == ["1", "0", "1"]
    np.testing.assert_allclose([float(row["1/2.rx_deg"]) for row in rows[::2]], (4, 7), atol=0.7)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1", "2", "poses.csv", "poses.png"]


def test_a_file_without_counts_is_one_untrusted_frame(capsys, words):
    for name, photons in (("lit", 60000), ("dark", 0)):
        Image.fromarray(np.uint16(photons * np.exp(-render(chest(), VIEWS[0])))).save(f"{name}.png")
    flags = (3 * "--geometry a.json " + "--units hu --search-deg 0 --search-mm 0 --no-overlays").split()
    out, _ = distrust(capsys, "register", "ct.nrrd", "lit.png", "dark.png", "lit.png", *flags, "-o", "out")
    assert "Frame 1. NOT TRUSTED: the frame is blank" in out and "Frame 2. Trusted" in out


def test_a_second_run_leaves_nothing_of_the_first_and_names_stay_text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bones, views = [pebble(0, (-12, 0, 0)), pebble(1, (12, 0, 0))], two_views(pebble(0), 56, 100)
    for name, bone in zip(("-2-3", "b"), bones, strict=True):
        save_volume(bone, f"{name}.nrrd")
    np.save("x.npy", shadows(bones, views, [np.eye(4)] * 2))
    save_views(views, "v.json")
    words = [
        "x.npy",
        "--geometry",
        "v.json",
        "--pixels",
        "depth",
        "--units",
        "per_mm",
        "--search-deg",
        "0",
        "--search-mm",
        "0",
        "-o",
        "out",
    ]
    succeed(capsys, "register", "./-2-3.nrrd", *words, "--body", "b.nrrd")
    assert (tmp_path / "out/poses.csv").read_text().startswith("frame,'-2-3.trusted,")
    (tmp_path / "out/notes.txt").touch()
    succeed(capsys, "register", "b.nrrd", *words, "--no-overlays", "--gantry", "--free", "translation")
    files = sorted(path.name for path in (tmp_path / "out").rglob("*.*"))
    assert files == ["notes.txt", "pose_000.json", "pose_000.tfm", "pose_001.json", "pose_001.tfm"]
