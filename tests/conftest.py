import os
from pathlib import Path

import pytest
import warp as wp
from hypothesis import HealthCheck, settings

import dpt
from dpt._runtime.devices import start_warp

start_warp()
wp.config.log_level = wp.LOG_WARNING

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
