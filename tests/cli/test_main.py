import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.command_line import fail, succeed

import dpt
from dpt import cli
from dpt.io import load_demo_ct, save_volume

COMMANDS = list(cli.COMMANDS)


def test_help_imports_nothing_heavy():
    script = "import sys, dpt.cli; dpt.cli._parser().format_help(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"numpy", "warp", "torch", "tqdm", "PIL"} & set(modules.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit) as stop:
        cli.main([command, "--help"])
    assert stop.value.code == 0 and f"\n  dpt {command}" in capsys.readouterr().out.partition("\nexample")[2]


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"dpt {dpt.__version__}\n"


@pytest.mark.parametrize("words", [(), ("paint",), ("render", "ct.nii"), ("demo", "--out", "x")])
def test_a_mistake_in_the_words_is_one_line(capsys, words):
    assert "--help" in fail(capsys, *words)


def test_the_demo_shows_a_chest_the_right_way_round(capsys, tmp_path):
    out, _ = succeed(capsys, "demo", "-o", tmp_path / "new" / "folder")
    assert "CC BY 3.0" in out
    ap, lateral, both = (
        np.asarray(Image.open(tmp_path / "new" / "folder" / f"{name}.png"))
        for name in ("ap", "lateral", "chest")
    )
    assert both.shape[1] > ap.shape[1] + lateral.shape[1] - 1
    right_lung, heart, belly = ap[215:245, 175:215], ap[245:275, 325:355], ap[360:420, 175:215]
    assert right_lung.mean() + 50 < min(heart.mean(), belly.mean())


def test_the_demo_refuses_a_file_as_its_folder(capsys, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert "a folder is needed" in fail(capsys, "demo", "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "error: out of memory; free some"),
        (MemoryError("cuda:0 has no room; use the CPU"), "out of memory (cuda:0 has no room); use the CPU"),
        (RuntimeError("Failed to allocate 8 bytes on device 'cuda:0'"), "out of memory (Failed to allocate"),
        (ImportError("a.so: failed to map segment from shared object"), "out of memory (a.so"),
        (RuntimeError("can't start new thread"), "DPT_NUM_THREADS=1"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS), "/home/a"), "/home/a: Read-only file system; choose"),
        (OSError(errno.EACCES, "the cache is read-only; set it"), "error: the cache is read-only; set it"),
    ],
)
def test_a_shortage_is_one_line_with_its_remedy(capsys, monkeypatch, error, words):
    def run(arguments):
        raise error

    monkeypatch.setattr("dpt.cli._demo.run", run)
    assert words in fail(capsys, "demo")


def test_a_fault_in_dpt_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("dpt.cli._demo.run", lambda arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli.main(["demo"])


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's variables")
def test_a_home_that_cannot_be_written_is_one_line_with_its_remedy(tmp_path):
    # Nobody can make a folder inside a file, whereas root ignores permissions.
    (tmp_path / "home").touch()
    kept = {
        name: value for name, value in os.environ.items() if name not in ("WARP_CACHE_PATH", "XDG_CACHE_HOME")
    }
    done = subprocess.run(
        [sys.executable, "-m", "dpt", "backends"],
        env=kept | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
        check=False,
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "kernel cache" in line and "set WARP_CACHE_PATH" in line


def test_a_full_disk_is_one_line_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    def sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    line = fail(capsys, "demo", "-o", tmp_path)
    assert (
        f"error: cannot write {tmp_path / 'ap.png'}" in line and "the disk is full; free some space" in line
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_during_a_render_leaves_no_file_and_no_traceback(tmp_path):
    demo = load_demo_ct()
    save_volume(dpt.Volume(demo.values, demo.grid, "unknown"), tmp_path / "ct.nii")
    words = [sys.executable, "-m", "dpt", "render", "ct.nii", "--orbit", "720", "-o", "a.tif"]
    # A shell starts background jobs with the signal ignored, and children inherit that.
    with subprocess.Popen(
        words,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "read as HU" in process.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == 130 and err.endswith("dpt: interrupted\n") and "Traceback" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["ct.nii"]


def test_ctrl_c_inside_a_finaliser_still_stops_the_command():
    script = """
import signal, sys, time, dpt.cli._demo
class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def run(arguments):
    Interrupted()
    for _ in range(1000):
        time.sleep(0.01)
signal.signal(signal.SIGINT, signal.default_int_handler)
dpt.cli._demo.run = run
sys.exit(dpt.cli.main(["demo"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "dpt: interrupted\n")
