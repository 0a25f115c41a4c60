"""Every CUDA variant of the projector compiles, and keeps its state in registers."""

from functools import partial

import pytest
import warp as wp
from support.cubins import compiled_resources
from support.scenes import RULES

from dpt.kernels.projection import threads
from dpt.kernels.reductions import sum_groups
from dpt.kernels.values import scan_kernel

pytestmark = pytest.mark.cubin


def assert_no_local_memory(kernel, folder):
    for usage in compiled_resources(kernel, folder):
        assert (usage["LOCAL"], usage["STACK"]) == (0, 0), usage


@pytest.mark.parametrize("real", [wp.float32, wp.float64])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "factory",
    [
        threads.depth_kernel,
        threads.partials_kernel,
        threads.ray_derivative_kernel,
        threads.volume_kernel,
        partial(threads.depth_kernel, labelled=True),
    ],
)
def test_traversals(factory, rule, real, tmp_path):
    assert_no_local_memory(factory(rule, real), tmp_path)


@pytest.mark.parametrize(
    "kernel",
    [threads.finish_sums, sum_groups, scan_kernel(wp.float32), scan_kernel(wp.float64)],
    ids=lambda k: k.key,
)
def test_reductions_and_scans(kernel, tmp_path):
    assert_no_local_memory(kernel, tmp_path)
