"""A kernel cache that cannot be used is named, with a remedy."""

import os

import pytest
import warp as wp
from support.processes import run_python

from dpt._runtime.buffers import allocate

USE_A_KERNEL = """
    import numpy as np, warp as wp
    from dpt._runtime.devices import resolve_device
    from dpt._runtime.launcher import Launcher
    from dpt.kernels.values import scan_kernel
    try:
        Launcher(resolve_device("cpu")).load(scan_kernel(wp.float32))
    except OSError as error:
        print(error)
"""


def test_a_cache_that_cannot_be_created_is_named(tmp_path):
    (tmp_path / "file").touch()
    run = run_python(USE_A_KERNEL, WARP_CACHE_PATH=tmp_path / "file" / "cache")
    assert "kernel cache cannot be created" in run.stdout, run.stderr
    assert "WARP_CACHE_PATH" in run.stdout


def test_a_damaged_kernel_is_named(tmp_path):
    assert run_python(USE_A_KERNEL, WARP_CACHE_PATH=tmp_path).stdout == ""
    (compiled,) = tmp_path.rglob("*.o")
    os.truncate(compiled, 100)
    run = run_python(USE_A_KERNEL, WARP_CACHE_PATH=tmp_path)
    assert f"delete {compiled.parents[1]} and try again" in run.stdout, run.stderr


def test_too_large_an_array_is_a_memory_error():
    with pytest.raises(MemoryError, match="cpu has no room"):
        allocate((2**30, 2**20), wp.float64, wp.get_device("cpu"))
