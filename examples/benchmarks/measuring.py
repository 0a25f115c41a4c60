"""What the benchmarks share: options, alternating timing, and a header of versions and hardware."""

import argparse
import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import warp as wp

import dpt
from dpt._runtime.devices import start_warp


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu", help="cpu or cuda")
    options.add_argument(
        "--data", type=Path, default=os.environ.get("DPT_TEST_DATA"), help="the folder of real data"
    )
    return options


def print_header(title, device, *peers):
    """Name the hardware, the thread count and the version of each distribution."""
    start_warp()
    wp.config.log_level = wp.LOG_WARNING
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    vectors = next(
        (name for name in ("avx512f", "avx2") if name in facts.get("flags", "")), platform.machine()
    )
    gpu = f"; {wp.get_device(device).name}" if device != "cpu" else ""
    print(f"\n# {title}")
    print(
        f"{facts.get('model name', platform.processor())} ({vectors}), {dpt.get_num_threads()} threads{gpu}"
    )
    print(", ".join(f"{name} {version(name)}" for name in ("dpt-xray", "warp-lang", *peers)), flush=True)


def alternate(calls, rounds=5):
    """Warm each of the named calls up, then time them in turn. Returns the median seconds of each."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            wp.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
