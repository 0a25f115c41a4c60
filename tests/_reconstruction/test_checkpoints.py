import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.command_line import fail, succeed
from support.scans import exact_scan

import dpt
from dpt._reconstruction import checkpoints
from dpt.contracts import ContractError

# Written by dpt 0.1.0 after two iterations. Never regenerate them: every later release must open them.
VERSION_1 = Path(__file__).parent / "checkpoints_version_1"
OPTIONS = {
    "cgls": {},
    "sart": {"subsets": 2},
    "tv": {"subsets": 2, "regularisation": 0.5},
    "poisson": {"subsets": 2, "regularisation": 0.5, "open_beam": 64},
}


def run(method="tv", iterations=6, **changes):
    depths, views, grid = exact_scan()
    arguments = {"depths": depths, "views": views, "grid": grid, "device": "cpu", **OPTIONS[method]}
    if method == "poisson":
        arguments["counts"] = 64 - 32 * depths
    return dpt.reconstruct(method=method, iterations=iterations, **arguments | changes).values


def interrupt_after(count):
    def callback(progress):
        if progress.done == count:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("method", OPTIONS)
def test_an_interrupted_run_resumes_to_the_same_bits(method, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHORTEST_INTERVAL_S", 0)
    monkeypatch.setattr(checkpoints, "_WORK_PER_WRITE", 0)
    path, seen = tmp_path / "run.npz", []
    with pytest.raises(KeyboardInterrupt):
        run(method, checkpoint=path, callback=interrupt_after(3))
    resumed = run(method, checkpoint=path, callback=lambda progress: seen.append(progress.done))
    assert seen == [4, 5, 6]
    np.testing.assert_array_equal(resumed, run(method))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("method", ["tv", "poisson"])
def test_checkpoints_of_the_first_method_for_total_variation_resume_towards_the_minimum(method, tmp_path):
    path, seen = shutil.copy(VERSION_1 / f"{method}.npz", tmp_path), []
    with np.load(path) as saved:
        before = saved["volume"].reshape(GRID.shape)
    np.testing.assert_array_equal(run(method, 2, checkpoint=path), before)
    resumed = run(method, 4, checkpoint=path, callback=lambda progress: seen.append(progress.done))
    assert seen == [3, 4]
    minimum = run(method, 200)
    assert np.linalg.norm(resumed - minimum) < np.linalg.norm(run(method, 4) - minimum)
    np.testing.assert_allclose(run(method, 200, checkpoint=path), minimum, atol=2e-5 * minimum.max())


@pytest.mark.parametrize("method", ["cgls", "sart"])
def test_checkpoints_of_version_1_still_resume(method, tmp_path):
    path, seen = shutil.copy(VERSION_1 / f"{method}.npz", tmp_path), []
    # Two steps use all of the state. More would let CGLS magnify the rounding of the processor that saved it.
    resumed = run(method, 4, checkpoint=path, callback=lambda progress: seen.append(progress.done))
    assert seen == [3, 4]
    np.testing.assert_allclose(resumed, run(method, 4), atol=2e-5 * resumed.max())


@pytest.mark.parametrize("name", ["sart", "cgls", "tv", "poisson", "sart_dead_pixel"])
@pytest.mark.parametrize("release", ["7a6fba0", "0130e03"])
def test_what_the_command_saved_from_raw_counts_resumes(release, name, tmp_path, capsys):
    """The releases ran this command with --iterations 2. Never regenerate their files."""
    folder, (method, _, flaw) = VERSION_1 / "commands", name.partition("_")
    path = shutil.copy(folder / f"{release}_{name}.npz", tmp_path / "run.npz")
    words = [
        "--geometry",
        folder / "views.json",
        "--flat",
        folder / f"flat{flaw and '_dead'}.npy",
        "--dark",
        100,
    ]
    words += ["--method", method, "--iterations", 3, "--device", "cpu", "-o", tmp_path / "a.nii"]
    if not flaw:
        np.save(tmp_path / "other.npy", np.load(folder / "counts.npy") + 1)
        refusal = fail(capsys, "reconstruct", tmp_path / "other.npy", *words, "--checkpoint", path)
        assert "differs in its images" in refusal
    said = succeed(capsys, "reconstruct", folder / "counts.npy", *words, "--checkpoint", path)[1]
    assert ("read this scan in another way" if flaw else "after iteration 2") in said
    resumed = dpt.load_volume(tmp_path / "a.nii").values
    if method in ("tv", "poisson") or flaw:
        assert resumed[:, 5:7, 5:7].mean() == pytest.approx(0.1, rel=0.15)
    else:
        succeed(capsys, "reconstruct", folder / "counts.npy", *words)
        np.testing.assert_allclose(resumed, dpt.load_volume(tmp_path / "a.nii").values, atol=1e-5)


def test_a_finished_run_is_returned_at_once_and_can_be_taken_further(tmp_path):
    path = tmp_path / "run.npz"
    finished = run(iterations=3, checkpoint=path)
    np.testing.assert_array_equal(run(iterations=3, checkpoint=path, callback=interrupt_after(3)), finished)
    np.testing.assert_array_equal(run(checkpoint=path), run())
    with pytest.raises(ContractError, match="at iteration 6, beyond the 2"):
        run(iterations=2, checkpoint=path)


DEPTHS, VIEWS, GRID = exact_scan()


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"method": "sart"}, "method"),
        ({"depths": DEPTHS + 1e-6}, "images"),
        ({"views": VIEWS[::-1]}, "views"),
        ({"grid": replace(GRID, origin_mm=(-3, -2, -0.499))}, "grid"),
        ({"subsets": 3}, "subsets"),
        ({"regularisation": 1}, "regularisation"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_left_alone(changes, name, tmp_path):
    path = Path(shutil.copy(VERSION_1 / "tv.npz", tmp_path))
    with pytest.raises(ContractError, match=f"differs in its {name}"):
        run(checkpoint=path, **changes)
    assert path.read_bytes() == (VERSION_1 / "tv.npz").read_bytes()


def rewritten(folder, **members):
    with np.load(VERSION_1 / "tv.npz") as original:
        np.savez(folder / "run.npz", **{**original, **members})
    return folder / "run.npz"


def test_a_newer_version_is_refused(tmp_path):
    header = json.dumps({"format": "dpt reconstruction checkpoint", "version": 2}).encode()
    with pytest.raises(ContractError, match=r"version 2.*upgrade dpt"):
        run(checkpoint=rewritten(tmp_path, header=np.frombuffer(header, np.uint8)))


@pytest.mark.parametrize(
    "members", [{"volume": np.array([{}] * 24)}, {"volume": np.zeros(5)}, {"header": np.zeros(3, np.uint8)}]
)
def test_pickled_or_misshapen_members_are_refused(members, tmp_path):
    with pytest.raises(ContractError, match="damaged, or is not a checkpoint"):
        run(checkpoint=rewritten(tmp_path, **members))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[:800] + b"\xff" * 4 + b[804:]]
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    (tmp_path / "run.npz").write_bytes(damage((VERSION_1 / "tv.npz").read_bytes()))
    with pytest.raises(ContractError, match="damaged, or is not a checkpoint"):
        run(checkpoint=tmp_path / "run.npz")


def test_a_path_that_cannot_be_written_is_refused_before_the_first_iteration(tmp_path):
    with pytest.raises(ContractError, match="does not exist"):
        run(checkpoint=tmp_path / "missing" / "run.npz", callback=interrupt_after(1))
