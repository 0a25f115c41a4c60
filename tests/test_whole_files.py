"""The guard on inputs, and how an output takes the place of an older one."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import dpt
from dpt import plot
from dpt._whole_files import (
    change_together,
    claim_frames,
    claim_output,
    publish_outputs,
    retire_outputs,
    whole_file,
)
from dpt._whole_files.drafts import check_replaceable_folder
from dpt.contracts import ContractError
from dpt.geometry import carm_view
from dpt.io import load_pose, load_views, protect_inputs, save_pose, save_radiograph, save_views, save_volume
from dpt.volumes import GridSpec, Volume

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links, modes and signals")
VOLUME = Volume(np.ones((3, 4, 5), "f4"), GridSpec((3, 4, 5), (1, 1, 1)), "per_mm")
VIEW = carm_view(shape=(4, 5))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    ("name", "load", "save"),
    [
        ("a.nrrd", dpt.load_volume, lambda path: save_volume(VOLUME, path)),
        ("a.json", load_pose, lambda path: save_pose(np.eye(4), path)),
        ("a.json", load_views, lambda path: save_views(VIEW, path)),
        ("a.tif", dpt.io.load_radiograph, lambda path: save_radiograph(VOLUME.values[0], VIEW, path)),
        ("a.png", dpt.io.load_radiograph, lambda path: plot.save_pictures(VOLUME.values[0], VIEW, path)),
    ],
)
def test_a_file_read_in_a_run_is_not_written_until_the_run_ends(name, load, save):
    with protect_inputs():
        save(name)
        save(name)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(load, name).result()
        with pytest.raises(ContractError, match="also an input"):
            save(name)
    load(name)
    save(name)


@pytest.mark.parametrize("alias", ["soft.json", "hard.json", "folder/../a.json", "here/a.json"])
def test_an_input_is_known_by_every_name(alias):
    save_pose(np.eye(4), "a.json")
    Path("soft.json").symlink_to("a.json")
    Path("hard.json").hardlink_to("a.json")
    Path("here").symlink_to(".")
    Path("folder").mkdir()
    for read, written in ((alias, "a.json"), ("a.json", alias)):
        with protect_inputs(read), pytest.raises(ContractError, match="also an input"):
            save_pose(np.eye(4), written)


def test_a_folder_that_holds_an_input_is_not_replaced():
    Path("out").mkdir()
    save_pose(np.eye(4), "out/a.json")
    with protect_inputs("out/a.json"), pytest.raises(ContractError, match="holds an input"):
        check_replaceable_folder("out", bool)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(mode):
    Path("a.nii").touch()
    Path("a.nii").chmod(mode)
    save_volume(VOLUME, "a.nii")
    assert stat.S_IMODE(Path("a.nii").stat().st_mode) == mode


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(exists):
    Path("store").mkdir()
    if exists:
        Path("store/blob").write_text("old")
    Path("a.nrrd").symlink_to("store/blob")
    save_volume(VOLUME, "a.nrrd")
    assert Path("a.nrrd").is_symlink() and Path("store/blob").read_bytes().startswith(b"NRRD")
    assert [path.name for path in Path("store").iterdir()] == ["blob"]


def test_a_pipe_or_a_loop_of_links_is_not_replaced():
    os.mkfifo("pipe.json")
    Path("loop.json").symlink_to("loop.json")
    for name in ("pipe.json", "loop.json"):
        with pytest.raises(ContractError, match="not an ordinary file"):
            save_pose(np.eye(4), name)


def test_a_shorter_series_removes_its_stale_frames_and_nothing_else():
    plot.save_pictures(np.ones((5, 4, 5)), None, "a.png")
    plot.save_pictures(np.ones((4, 5)), None, "a_120.png")
    Image.new("L", (2, 2)).save("a_005.png")
    with pytest.warns(UserWarning, match=r"a_005\.png .* kept"):
        plot.save_pictures(np.ones((2, 4, 5)), None, "a.png")
    assert names() == ["a_000.png", "a_001.png", "a_005.png", "a_120.png"]


def test_a_stale_frame_that_was_read_is_kept():
    plot.save_pictures(np.ones((3, 4, 5)), None, "a.png")
    with protect_inputs("a_002.png"), pytest.warns(UserWarning, match="kept"):
        plot.save_pictures(np.ones((2, 4, 5)), None, "a.png")
    assert "a_002.png" in names()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_while_writing_leaves_the_old_file_and_no_draft(name):
    Path("a.txt").write_text("old")
    script = f"""
import signal
from dpt._whole_files import whole_file
signal.signal(signal.{name}, signal.SIG_DFL)
with whole_file("a.txt") as draft:
    draft.write_text("new")
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -getattr(signal, name)
    assert names() == ["a.txt"] and Path("a.txt").read_text() == "old"


def test_the_draft_of_a_killed_run_is_removed_by_the_next_and_that_of_a_live_one_is_not():
    script = """
import signal, sys
from dpt._whole_files import whole_file
with whole_file(sys.argv[1]) as draft:
    draft.write_text("new")
    if sys.argv[2:]:
        signal.raise_signal(signal.SIGKILL)
"""
    with whole_file("live.txt") as draft:
        draft.write_text("live")
        subprocess.run([sys.executable, "-c", script, "a.txt", "killed"], check=False)
        assert len(list(Path().glob(".dpt-draft-*"))) == 2
        subprocess.run([sys.executable, "-c", script, "b.txt"], check=True)
    assert contents() == {"b.txt": b"new", "live.txt": b"live"}


def test_signal_handlers_are_as_they_were_after_a_write():
    before = signal.getsignal(signal.SIGTERM)
    with whole_file("a.txt") as draft:
        draft.touch()
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.tif", "a.npy"])
@pytest.mark.parametrize("side", [8, 40])
def test_a_write_that_runs_out_of_room_says_so_and_keeps_the_old_file(name, side):
    import resource

    values = np.random.default_rng(0).random((side,) * 3, "f4")
    Path(name).write_text("old")

    def save():
        if name.endswith(".npy"):
            with whole_file(name) as draft:
                np.save(draft, values)
        else:
            save_volume(Volume(values, GridSpec(values.shape, (1, 1, 1)), "per_mm"), name)

    # A limit on a file's size cuts a write short just as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {name}: it is larger than the disk.*another disk"):
            save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names() == [name] and Path(name).read_text() == "old"


def write_run(*names, retired=(), fails=False):
    with change_together():
        paths = [claim_output(name) for name in names]
        retire_outputs(*retired)
        for path in paths:
            if path.suffix == ".png":
                with whole_file(path) as draft:
                    Image.new("L", (2, 2)).save(draft)
            else:
                save_pose(np.diag([-1.0, -1, 1, 1]) if fails else np.eye(4), path)
        if fails:
            raise KeyboardInterrupt


def contents():
    return {name: Path(name).read_bytes() for name in names()}


def test_a_runs_files_change_together_or_not_at_all_and_stale_ones_go():
    write_run("a.json", "a.tfm", "b.png")
    before = contents()
    with pytest.raises(KeyboardInterrupt):
        write_run("a.json", "a.tfm", retired=["b.png"], fails=True)
    assert contents() == before
    Image.open("b.png").verify()
    for name in ("a.json", "a.tfm"):
        np.testing.assert_array_equal(load_pose(name), np.eye(4))
    write_run("a.json", retired=["a.tfm", "b.png"])
    assert names() == ["a.json"]


def test_what_the_user_saved_or_named_is_neither_replaced_nor_retired():
    save_pose(np.eye(4), "mine.json")
    Image.new("RGB", (9, 9)).save("photo.png")
    before = contents()
    with pytest.raises(ContractError, match="not an earlier run's output"):
        write_run("mine.json")
    for _ in range(2):
        with pytest.warns(UserWarning, match="kept"):
            write_run("photo.png", retired=["mine.json"])
    assert contents().items() > before.items() and "photo.dpt.png" in names()


def test_an_earlier_output_that_is_now_an_input_is_not_retired():
    write_run("a.json")
    with protect_inputs("a.json"):
        write_run("b.json", retired=["a.json"])
    assert names() == ["a.json", "b.json"]


def test_publishing_early_keeps_the_finished_frames_and_none_of_the_old():
    write_run("a_000.json", "a_001.json", "a_002.json", "a.json")
    with pytest.raises(KeyboardInterrupt), change_together():
        save_pose(np.eye(4), claim_frames("a.json", 2)[0])
        publish_outputs()
        raise KeyboardInterrupt
    assert names() == ["a_000.json"]


def test_a_frame_does_not_replace_someone_elses_picture():
    Image.new("L", (2, 2)).save("a_001.png")
    with pytest.raises(ContractError, match=r"a_001\.png: it is not an earlier run's output"):
        plot.save_pictures(np.ones((2, 4, 5)), None, "a.png")
    assert names() == ["a_001.png"]


def test_on_windows_drafts_are_not_private(monkeypatch):
    monkeypatch.setattr("dpt._whole_files.drafts.sys", SimpleNamespace(platform="win32"))
    Path("usual").mkdir()
    with whole_file("a.txt") as draft:
        draft.touch()
        assert {folder.stat().st_mode for folder in draft.parents[:2]} == {Path("usual").stat().st_mode}


def test_the_pictures_of_a_batch_are_not_frames_of_another_run():
    for name in ("sample_000.png", "sample_001.png", "sample.png"):
        write_run(name)
    assert len(names()) == 3
