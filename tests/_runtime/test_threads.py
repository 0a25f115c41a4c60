"""The thread pool: its size, errors, forks, and callers with threads of their own."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.scenes import random_scene

import dpt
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
