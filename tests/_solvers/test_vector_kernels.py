import numpy as np
import pytest
import warp as wp
from support.cubins import compiled_resources
from support.devices import DEVICES, targets
from support.scans import centred_grid

from dpt._solvers.total_variation import TotalVariation
from dpt._solvers.vectors import Vectors
from dpt.backends import Formula, coverage
from dpt.kernels import solvers, total_variation


def tv_descent(grid, start, steps, gradient, weight, rounds, backend=None, device="cpu"):
    arrays = [wp.array(np.float32(values).ravel(), device=device) for values in (start, steps, gradient)]
    dual = [wp.zeros_like(arrays[0]) for _ in range(3)]
    TotalVariation(grid, dual, backend).descend(*arrays, weight, rounds)
    return arrays[0].numpy()


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TV_STEP, reference=False))
@pytest.mark.parametrize("shape", [(5, 6, 37), (1, 9, 16), (7, 1, 17), (4, 5, 1), (1, 1, 1)])
def test_the_tv_step_agrees_with_the_reference(backend, device, shape):
    random = np.random.default_rng(2)
    case = (centred_grid(shape, (1, 1.5, 2)), *random.uniform(0.1, 1, (2, *shape)), random.normal(size=shape))
    expected = tv_descent(*case, 0.2, 3, "reference")
    tolerance = coverage(backend, Formula.TV_STEP).tolerance["fast"] * expected.max()
    np.testing.assert_allclose(tv_descent(*case, 0.2, 3, backend, device), expected, atol=tolerance, rtol=0)


def test_tv_closes_a_step_by_the_weight_over_each_side_s_length():
    edge = np.repeat([1.0, 3.0], [4, 8])
    found = tv_descent(centred_grid((1, 1, 12), 1), edge, np.ones(12), np.zeros(12), 0.8, 300)
    np.testing.assert_allclose(found, np.repeat([1 + 0.8 / 4, 3 - 0.8 / 8], [4, 8]), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [0, 1, 1025, 600_001])
def test_vector_updates_reach_every_item(device, size):
    vectors = Vectors(wp.get_device(device))
    x, y = np.random.default_rng(3).standard_normal((2, size), np.float32)
    first, second, out = (wp.array(each, device=device) for each in (x, y, 0 * x))
    vectors.add_to_sum(solvers.dot, first, second)
    assert vectors.read_sum() == pytest.approx(x.astype(float) @ y.astype(float), rel=1e-11)
    vectors.map(solvers.combine, 2.0, first, -0.5, second, out)
    np.testing.assert_allclose(out.numpy(), 2 * x - 0.5 * y, atol=1e-6)
    vectors.map(solvers.descend, second, second, wp.vec2(0, np.inf), first)
    np.testing.assert_allclose(first.numpy(), np.maximum(x - y * y, 0), atol=1e-6)


def test_the_interleaved_shares_of_a_gpu_reach_every_item():
    shares = solvers.Shares()
    shares.length, shares.apart, shares.stride = 4, 1, 3
    x, sums = wp.array(2.0 ** np.arange(10), dtype=wp.float32, device="cpu"), wp.zeros(3, wp.float64, "cpu")
    Vectors(x.device).run.each(solvers.dot(), 3, shares, x, wp.ones_like(x), sums)
    assert sums.numpy().tolist() == [0b1001001001, 0b0010010010, 0b0100100100]


@pytest.mark.cubin
@pytest.mark.parametrize(
    "factory",
    [
        total_variation.tv_primal,
        total_variation.tv_dual,
        solvers.fold,
        solvers.advance,
        solvers.combine,
        solvers.descend,
        solvers.add_in_fp64,
        solvers.dot,
        solvers.square,
        solvers.dual_residuals,
        solvers.high_pass,
        solvers.line_search,
        solvers.ascend,
        solvers.take_sample,
    ],
)
def test_cuda_kernels_compile_and_stay_in_registers(factory, tmp_path):
    for usage in compiled_resources(factory(), tmp_path):
        assert usage["REG"] <= 96
        assert usage["STACK"] == usage["LOCAL"] == 0
