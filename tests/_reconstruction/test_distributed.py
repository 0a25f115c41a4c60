"""Two real processes, which talk over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from support.scans import save_scan, small_scan

import dpt
from dpt._reconstruction import planning
from dpt.contracts import ContractError
from dpt.io import load_scan

pytest.importorskip("torch")
PATIENCE_S = 300


def cases():
    depths, views, grid = small_scan(15)
    common = {"depths": depths, "views": views, "grid": grid, "device": "cpu"}
    photons = {"counts": 1e3 * np.exp(-depths), "open_beam": np.full((15, 1, 1), 1e3)}
    return {
        "fdk": common,
        "cgls": {**common, "method": "cgls", "iterations": 50},
        "sart with idle processes": {**common, "method": "sart", "subsets": 15, "iterations": 2},
        "tv": {**common, "method": "tv"},
        "poisson": {**common, "method": "poisson", "subsets": 10, "iterations": 4, **photons},
    }


@contextmanager
def two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        "DPT_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
    }
    with ExitStack() as cleanup:
        processes = []
        for rank in "01":
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, env={**shared, "RANK": rank}, stderr=subprocess.PIPE, text=True
            )
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        yield processes


def succeed(processes):
    said = [process.communicate(timeout=PATIENCE_S)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], said
    return said


def work_in_a_group(folder):
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    results = {name: dpt.reconstruct(**case, distributed=True).values for name, case in cases().items()}
    np.savez(folder / f"{rank}.npz", **results)

    # Five slabs, so that one process is idle in the last turn, and an interrupted run to resume.
    planning._THICKEST_FDK_SLAB, slabs = 3, []

    def interrupt(progress):
        if 3 * progress.done > progress.total:
            raise ContractError("interrupted")

    to_file = cases()["fdk"] | {"path": folder / f"slabs_{rank}.nrrd", "distributed": True}
    with pytest.raises(ContractError, match="interrupted"):
        dpt.reconstruct_to_file(**to_file, callback=interrupt)
    saved = dpt.reconstruct_to_file(**to_file, callback=lambda p: slabs.append(p.volume().grid.shape[0]))
    assert slabs == [[3, 2], [3]][rank] and saved.path.exists() == (rank == 0)

    case = cases()["cgls"] | {"distributed": True}
    dpt.reconstruct(**case, checkpoint=folder / "stopped.npz", callback=lambda p: rank == 1 and p.done == 7)
    with pytest.raises(ContractError, match="were given different"):
        dpt.reconstruct(**case | {"depths": case["depths"] + rank})
    with pytest.raises(ContractError, match="in view 0" if rank else "another process could not"):
        dpt.reconstruct(**case | {"depths": case["depths"] + (np.nan if rank else 0)})
    torch.distributed.destroy_process_group()


def test_two_processes_give_the_volume_of_one_and_refuse_bad_input_together(tmp_path):
    alone = {name: dpt.reconstruct(**case).values for name, case in cases().items()}
    with two_processes(__file__, tmp_path) as processes:
        succeed(processes)
    with np.load(tmp_path / "0.npz") as first, np.load(tmp_path / "1.npz") as second:
        for name, expected in alone.items():
            np.testing.assert_array_equal(first[name], second[name])
            np.testing.assert_allclose(
                first[name], expected, atol=1e-5 * expected.max(), rtol=0, err_msg=name
            )
    by_one = dpt.reconstruct_to_file(**cases()["fdk"], path=tmp_path / "slabs.nrrd").path
    assert (tmp_path / "slabs_0.nrrd").read_bytes() == by_one.read_bytes()
    seen = []
    resumed = dpt.reconstruct(**cases()["cgls"], checkpoint=tmp_path / "stopped.npz", callback=seen.append)
    assert seen[0].done == 8
    np.testing.assert_allclose(resumed.values, alone["cgls"], atol=1e-5 * alone["cgls"].max(), rtol=0)


def test_when_one_process_is_killed_the_other_fails_and_the_run_resumes(tmp_path):
    path = save_scan(tmp_path / "scan.npz", small_scan()[0], 15 * np.arange(24), 2.4)
    output, checkpoint = tmp_path / "volume.nii", tmp_path / "volume.nii.checkpoint.npz"
    command = ("-m", "dpt", "reconstruct", path, "-o", output, "--method", "cgls", "--device", "cpu")
    with two_processes(*command, "--iterations", 10**5) as (first, second):
        deadline = time.monotonic() + PATIENCE_S
        while not checkpoint.exists():
            assert first.poll() is None, first.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        second.kill()
        said = first.communicate(timeout=PATIENCE_S)[1]
    assert first.returncode == 1
    assert "dpt: error: process 0 lost contact" in said and "Traceback" not in said
    assert not output.exists()

    with np.load(checkpoint) as kept:
        iterations = json.loads(kept["header"].tobytes())["iteration"] + 30
    with two_processes(*command, "--iterations", iterations) as processes:
        assert "Resuming from" in succeed(processes)[0]
    scan = load_scan(path)
    expected = dpt.reconstruct(
        scan.depths, scan.views, method="cgls", iterations=iterations, device="cpu"
    ).values
    np.testing.assert_allclose(dpt.load_volume(output).values, expected, atol=1e-5 * expected.max(), rtol=0)
    assert not checkpoint.exists()


def test_distributed_without_a_launcher_names_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ContractError, match="torchrun"):
        dpt.reconstruct(**cases()["cgls"], distributed=True)


if __name__ == "__main__":
    work_in_a_group(Path(sys.argv[1]))
