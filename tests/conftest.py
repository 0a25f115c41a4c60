import os
from pathlib import Path

import pytest
import warp as wp
from hypothesis import HealthCheck, settings
from support import emulator

import dpt
from dpt._runtime.devices import start_warp

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-cuda", action="store_true", help="run the CUDA cases alone, on the PTX emulator"
    )


def pytest_configure(config):
    if config.getoption("--emulate-cuda"):
        emulator.install()
    start_warp()
    wp.config.log_level = wp.LOG_WARNING


def pytest_collection_modifyitems(config, items):
    """The CUDA cases are those marked `cuda`, and those with a CUDA device among their parameters."""
    for item in items:
        if "cuda:" in item.name:
            item.add_marker("cuda")
        if item.get_closest_marker("cuda") and not wp.is_cuda_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device; `make test-cuda` emulates one"))
    if emulator.driver:
        items[:] = [item for item in items if item.get_closest_marker("cuda")]


@pytest.fixture
def driver():
    """The emulator's driver, for tests of what only it can show. They are marked `cuda`."""
    if not emulator.driver:
        pytest.skip("this needs the emulator, which `make test-cuda` runs")
    return emulator.driver


@pytest.fixture(scope="session")
def data():
    """The folder of real data."""
    folder = os.environ.get("DPT_TEST_DATA")
    if not folder:
        pytest.skip("DPT_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture
def cooperating_lanes(monkeypatch):
    """Give CPU blocks real lanes, so that tiled kernels run as they do on a GPU."""
    monkeypatch.setattr(wp.config, "enable_cpu_blocks", True)


@pytest.fixture
def set_threads():
    yield dpt.set_num_threads
    dpt.set_num_threads(None)
