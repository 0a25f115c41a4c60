import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation
from support.cubins import compiled_resources
from support.devices import targets
from support.scans import CONE, centred_grid
from support.scenes import assert_close

from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reference.backprojection import Window, backproject, splat
from dpt.backends import Formula, coverage
from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.kernels import backprojection, filtering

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
    "leaning, coarse": centred_grid((37, 9, 19), 2.9, LEANING),
    "leaning across several columns": centred_grid(
        (37, 9, 19), 1.0, Rotation.from_rotvec([0.15, 0, 0]).as_matrix()
    ),
    "six rows a voxel": centred_grid((19, 5, 3), (1, 1, 6.1)),
    "wider than a bundle": centred_grid((33, 9, 35), 0.7),
    "three slices": centred_grid((3, 20, 41), 0.9),
    "one slice": centred_grid((1, 30, 21), 1.0),
    "one voxel": centred_grid((1, 1, 1), 1.0),
    "behind the source": centred_grid((9, 1, 2), (1000, 1, 1)),
}


def scene(grid, count=11, shape=(45, 26)):
    views = circular_views(7 + 33 * np.arange(count), shape=shape, spacing_mm=(1.6, 1.6), **CONE)
    images = np.random.default_rng(1).standard_normal((count, *shape[::-1]), np.float32)
    return images, Trajectory.of(views).matrices() @ grid.affine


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


@pytest.mark.parametrize(("backend", "device"), targets(Formula.FDK_BACKPROJECTION))
@pytest.mark.parametrize(
    "name", ["fine", "longer than a run", "three rows a voxel", "six rows a voxel", "tilted"]
)
@pytest.mark.parametrize(("rows", "ramp"), [(7, (0.3, 2)), (45, (0, 0)), (45, (-0.5, 19))])
def test_each_voxel_weights_its_rays_as_the_reference_does(backend, device, name, rows, ramp):
    grid, random = GRIDS[name], np.random.default_rng(2)
    images, matrices = scene(grid, 19, (rows, 26))
    images[..., [0, -1]] = 0
    bounds = random.uniform((-9, -20, -9, 0), (9, 5, 9, 25), (19, 3, 4)).astype(np.float32)
    window = Window(np.sign(20 - rows) * grid.affine[:3], bounds, ramp, (2, -0.5))
    seeds = random.standard_normal(grid.shape, np.float32)
    projector = Backprojector(
        grid.shape, matrices, (26, rows), window=window, with_transpose=True, device=device, backend=backend
    )
    given, voxels = (wp.array(a.ravel(), device=device) for a in (images, seeds))
    volume, splatted, middle = wp.zeros_like(voxels), wp.zeros_like(given), images[0].size
    for first, count, part in ((0, 1, np.s_[:middle]), (1, 18, np.s_[middle:])):
        projector.add(given[part], first, count, out_volume=volume)
        projector.splat(voxels, first, count, out_images=splatted[part])
    assert_close(volume.numpy(), backproject(images, matrices, grid.shape, window).ravel(), 1e-4)
    assert_close(splatted.numpy(), splat(seeds, matrices, (26, rows), window).ravel(), 1e-4)


def test_the_reference_reads_a_weight_at_the_voxel_s_depth_column_and_height():
    images, matrices = scene(GRIDS["one voxel"], 1)
    bounds, depth = np.array([[(0, 0, 0, 0), (2, 1, 0, 99), (0, 0, 0, 0)]]), matrices[0, 2, 3]
    found = backproject(
        np.ones_like(images),
        matrices,
        (1, 1, 1),
        Window(np.outer([3, 4, 3], [0, 0, 0, 1]), bounds, (4, 5), (1, 0)),
    )
    assert found.item() == pytest.approx(depth * (0.5 + (3 - 2 * depth - 1) / (4 * 5 + 5)) / depth**2)


@pytest.mark.parametrize("name", ["a row per voxel", "three rows a voxel", "leaning, fine", "three slices"])
def test_a_slab_gets_the_bits_of_the_whole_grid(name):
    grid = GRIDS[name]
    images, matrices = scene(grid, 19, (150, 26))
    planes = len(whole := back_projected(images, matrices, grid))
    box, rows = (slice(planes // 3, planes - 1), *(slice(0, n) for n in grid.shape[1:])), range(4, 140)
    projector = Backprojector(grid.shape, matrices, (26, 150), box=box, rows=rows, device="cpu")
    slab = wp.zeros(whole[box].size, dtype=wp.float32, device="cpu")
    for first, end in ((0, 2), (2, 19)):
        band = wp.array(images[first:end, :, rows].ravel(), device="cpu")
        projector.add(band, first, end - first, out_volume=slab)
    np.testing.assert_array_equal(slab.numpy(), whole[box].ravel())


@pytest.mark.parametrize("name", ["wider than a bundle", "leaning, fine", "x along the axis", "three slices"])
def test_only_voxels_outside_the_field_are_left_out(name):
    grid, found = GRIDS[name], []
    images, matrices = scene(grid)
    for field in (None, grid.affine[:2] / 2.5):
        volume = wp.zeros(grid.voxels, dtype=wp.float32, device="cpu")
        projector = Backprojector(grid.shape, matrices, images.shape[1:], field=field, device="cpu")
        projector.add(wp.array(images.ravel(), device="cpu"), 0, len(images), out_volume=volume)
        found.append(volume.numpy())
    inside = np.hypot(*field @ [*np.indices(grid.shape)[::-1].reshape(3, -1), np.ones(grid.voxels)]) <= 1
    np.testing.assert_array_equal(found[0][inside], found[1][inside])
    assert found[0].all() and not found[1].all()


def test_the_reference_reads_a_ramp_where_the_voxel_projects():
    grid, (view,) = GRIDS["fine"], circular_views([0], shape=(80, 60), spacing_mm=(1, 1), **CONE)
    columns, rows = np.indices((60, 80))
    found = backproject([columns + 100 * rows], Trajectory.of([view]).matrices() @ grid.affine, grid.shape)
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


@pytest.mark.cubin
@pytest.mark.parametrize(
    "factory",
    [
        backprojection.backprojection_kernel,
        lambda: backprojection.backprojection_kernel(True),
        filtering.weighting_kernel,
        filtering.convolution_kernel,
    ],
)
def test_cuda_kernels_compile_and_stay_in_registers(factory, tmp_path):
    for usage in compiled_resources(factory(), tmp_path):
        assert usage["REG"] <= 96
        assert usage["STACK"] == usage["LOCAL"] == 0
