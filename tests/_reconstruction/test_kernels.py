import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation
from support.cubins import compiled_resources
from support.devices import DEVICES, targets
from support.scans import CONE, centred_grid

from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reconstruction.orbit import Detectors
from dpt._reconstruction.solvers.total_variation import TotalVariation
from dpt._reconstruction.solvers.vectors import Vectors
from dpt._reference.backprojection import backproject
from dpt.backends import Formula, coverage
from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.kernels import backprojection, filtering, solvers, total_variation

TILTED = Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix()
LEANING = Rotation.from_rotvec([0.03, -0.04, 0.5]).as_matrix()
GRIDS = {
    "fine": centred_grid((37, 9, 19), 0.8),
    "a row per voxel": centred_grid((37, 9, 19), 1.0),
    "a row per voxel, upside down": centred_grid((37, 9, 19), 1.13, np.diag([1, 1, -1])),
    "a row and a half a voxel": centred_grid((37, 9, 19), 1.5),
    "three rows a voxel": centred_grid((37, 9, 19), 3.1),
    "upside down": centred_grid((21, 5, 3), (1, 1, 1.3), np.diag([1, 1, -1])),
    "longer than a run": centred_grid((300, 2, 3), 0.2),
    "y along the axis": centred_grid((5, 20, 7), 0.9, np.eye(3)[:, [1, 2, 0]]),
    "x along the axis": centred_grid((5, 7, 20), 0.9, np.eye(3)[:, [2, 0, 1]]),
    "tilted": centred_grid((11, 13, 18), 1.7, TILTED),
    "leaning, fine": centred_grid((37, 9, 19), 0.8, LEANING),
    "leaning, past the image's corners": centred_grid((37, 19, 19), 1.5, LEANING),
    "one slice": centred_grid((1, 30, 21), 1.0),
    "one voxel": centred_grid((1, 1, 1), 1.0),
    "behind the source": centred_grid((9, 1, 2), (1000, 1, 1)),
}


def scene(grid, count=11, shape=(45, 26)):
    views = circular_views(7 + 33 * np.arange(count), shape=shape, spacing_mm=(1.6, 1.6), **CONE)
    images = np.random.default_rng(1).standard_normal((count, *shape[::-1]), np.float32)
    return images, Detectors.of(views).matrices() @ grid.affine


def back_projected(images, matrices, grid, backend=None, device="cpu"):
    projector = Backprojector(grid.shape, matrices, images.shape[1:], device=device, backend=backend)
    volume = wp.zeros(grid.voxels, dtype=wp.float32, device=device)
    for first, end in ((0, 2), (2, len(images))):
        projector.add(
            wp.array(images[first:end].ravel(), device=device), first, end - first, out_volume=volume
        )
    return volume.numpy().reshape(grid.shape)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.FDK_BACKPROJECTION))
@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("rows", [2, 45])
def test_back_projection_agrees_with_the_reference(backend, device, name, rows):
    images, matrices = scene(GRIDS[name], shape=(rows, 26))
    expected = backproject(images, matrices, GRIDS[name].shape)
    tolerance = coverage(backend, Formula.FDK_BACKPROJECTION).tolerance["fast"] * np.abs(expected).max()
    found = back_projected(images, matrices, GRIDS[name], backend, device)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_the_reference_reads_a_ramp_where_the_voxel_projects():
    grid, (view,) = GRIDS["fine"], circular_views([0], shape=(80, 60), spacing_mm=(1, 1), **CONE)
    columns, rows = np.indices((60, 80))
    found = backproject([columns + 100 * rows], Detectors.of([view]).matrices() @ grid.affine, grid.shape)
    row, column = view.project(grid.origin_mm)
    assert found[0, 0, 0] == pytest.approx((column + 100 * row) * (320 / (200 + grid.origin_mm[1])) ** 2)


def test_back_projection_has_the_same_bits_on_any_number_of_threads(set_threads):
    grid = centred_grid((40, 30, 50), 0.8)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(back_projected(*scene(grid), grid))
    np.testing.assert_array_equal(*results)


def test_a_batch_of_the_wrong_length_is_refused():
    grid = GRIDS["fine"]
    images, matrices = scene(grid)
    projector = Backprojector(grid.shape, matrices, images.shape[1:], device="cpu")
    volume = wp.zeros(grid.voxels, dtype=wp.float32, device="cpu")
    with pytest.raises(ContractError, match="images has shape"):
        projector.add(wp.array(images[0].ravel(), device="cpu"), 0, 2, out_volume=volume)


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
    first, second, out = vectors.to_device(x), vectors.to_device(y), vectors.zeros(size)
    assert vectors.dot(first, second) == pytest.approx(x.astype(float) @ y.astype(float), rel=1e-11)
    vectors.combine(2.0, first, -0.5, second, out=out)
    np.testing.assert_allclose(out.numpy(), 2 * x - 0.5 * y, atol=1e-6)
    vectors.descend(first, second, second, out=out)
    np.testing.assert_allclose(out.numpy(), np.maximum(x - y * y, 0), atol=1e-6)


def test_the_interleaved_shares_of_a_gpu_reach_every_item():
    shares = solvers.Shares()
    shares.length, shares.apart, shares.stride = 4, 1, 3
    x, sums = wp.array(2.0 ** np.arange(10), dtype=wp.float32, device="cpu"), wp.zeros(3, wp.float64, "cpu")
    Vectors(x.device)._run.each(solvers.dot_kernel(), 3, shares, x, wp.ones_like(x), sums)
    assert sums.numpy().tolist() == [0b1001001001, 0b0010010010, 0b0100100100]


@pytest.mark.cubin
@pytest.mark.parametrize(
    "factory",
    [
        backprojection.backprojection_kernel,
        total_variation.primal_kernel,
        total_variation.dual_kernel,
        filtering.weighting_kernel,
        filtering.convolution_kernel,
        solvers.fold_kernel,
        solvers.advance_kernel,
        solvers.combine_kernel,
        solvers.descend_kernel,
        solvers.fp64_sum_kernel,
        solvers.dot_kernel,
        solvers.squares_kernel,
        solvers.poisson_kernel,
    ],
)
def test_cuda_kernels_compile_and_stay_in_registers(factory, tmp_path):
    for usage in compiled_resources(factory(), tmp_path):
        assert usage["REG"] <= 96
        assert usage["STACK"] == usage["LOCAL"] == 0
