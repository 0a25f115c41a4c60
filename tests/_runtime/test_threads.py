"""The thread pool: its size, errors, forks, and callers with threads of their own."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_python
from support.scenes import random_scene

import dpt
from dpt._runtime import quotas, threads
from dpt._runtime.threads import run_on_threads
from dpt.contracts import ContractError

SCENE = random_scene(0, shape=(20, 20, 20), pixels=(64, 64))


def test_the_size_comes_from_the_call_then_the_environment(set_threads, monkeypatch):
    monkeypatch.setenv("DPT_NUM_THREADS", "5")
    assert dpt.get_num_threads() == 5
    monkeypatch.setenv("DPT_NUM_THREADS", "many")
    with pytest.raises(ContractError, match="DPT_NUM_THREADS is 'many'"):
        dpt.get_num_threads()
    set_threads(3)
    assert dpt.get_num_threads() == 3
    with pytest.raises(ContractError):
        set_threads(0)


def test_tasks_run_side_by_side_and_their_errors_come_back():
    together = threading.Barrier(4, timeout=60)

    def task(index):
        together.wait()
        if index == 2:
            raise KeyError(index)

    with pytest.raises(KeyError):
        run_on_threads(task, 4)


def _gradient(_=None):
    return SCENE.on().vjp(np.ones(64 * 64))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_working_pool(set_threads):
    set_threads(2)
    expected, context = _gradient(), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(_gradient()), daemon=True)
    child.start()
    np.testing.assert_array_equal(results.get(timeout=120), expected)


def test_workspaces_may_be_used_from_several_threads_at_once():
    expected = _gradient()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(_gradient, range(16)):
            np.testing.assert_array_equal(result, expected)


def test_no_child_hangs_when_forked_beside_a_rendering_thread(tmp_path):
    run = run_python(
        """
        import os, signal, threading, warnings
        import dpt
        from support.scenes import random_scene
        warnings.simplefilter("ignore", DeprecationWarning)
        dpt.set_num_threads(2)
        scene = random_scene(0, shape=(8, 8, 8), pixels=(40, 40))
        render = lambda: dpt.render(dpt.Volume(scene.mu.reshape(8, 8, 8), scene.grid, "per_mm"), scene.views)
        expected = render()

        def keep_rendering():
            while True:
                render(), scene.on().depths()

        threading.Thread(target=keep_rendering, daemon=True).start()
        codes = []
        for _ in range(200):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int((render() != expected).any()))
            codes.append(os.waitpid(child, 0)[1])
        print(codes.count(0), flush=True)
        os._exit(0)
        """
    )
    assert run.stdout.split() == ["200"], run.stderr


def test_a_thread_that_outlives_the_main_one_still_runs():
    run = run_python(
        """
        import threading
        from dpt._runtime.threads import run_on_threads

        def late():
            threading.main_thread().join()
            seen = []
            run_on_threads(seen.append, 3)
            print(sorted(seen))

        run_on_threads(id, 3)
        threading.Thread(target=late).start()
        """
    )
    assert run.stdout.strip() == "[0, 1, 2]", run.stderr


def test_a_limit_on_threads_is_named_with_its_remedy(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(OSError, match="DPT_NUM_THREADS=1"):
        run_on_threads(id, 500)


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 0.5, np.inf),
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 300\nfile 600"}, np.inf, 700),
        (
            "1:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "100", "cpu/cpu.cfs_period_us": "100"},
            1,
            np.inf,
        ),
        (
            "1:cpu:/\n4:memory:/",
            {"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": "9"},
            np.inf,
            9,
        ),
    ],
)
def test_a_containers_quotas_are_respected(membership, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(quotas, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(quotas, "_ROOT", tmp_path)
    monkeypatch.setattr(threads, "cores_in_quota", quotas.cores_in_quota.__wrapped__)
    monkeypatch.delenv("DPT_NUM_THREADS", raising=False)
    assert (threads.cores_in_quota(), quotas.memory_left_in_quota()) == (cores, memory)
    assert dpt.get_num_threads() == (1 if cores <= 1 else len(os.sched_getaffinity(0)))
