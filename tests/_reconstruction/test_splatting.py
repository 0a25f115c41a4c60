"""The transpose of FDK's back projector."""

import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation
from support.cubins import compiled_resources
from support.devices import targets
from support.scans import CONE, centred_grid
from support.scenes import assert_close

from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reference.backprojection import backproject, splat
from dpt.backends import Formula, coverage
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.kernels.backprojection import splat_kernel

UPSIDE_DOWN = np.diag([1, 1, -1])
GRIDS = {
    f"{rows} rows per voxel{note}": centred_grid((41, 9, 19), (1.7, 1.7, rows), axes)
    for rows in (0.05, 0.3, 0.6, 1.1, 3.1, 20)
    for note, axes in (("", np.eye(3)), (", upside down", UPSIDE_DOWN))
} | {
    "longer than a run": centred_grid((300, 2, 3), (1, 1, 0.5)),
    "x along the axis": centred_grid((5, 7, 20), 0.9, np.eye(3)[:, [2, 0, 1]]),
    "tilted": centred_grid((11, 13, 18), 2.7, Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix()),
    "one slice": centred_grid((1, 30, 21), 1.0),
    "one voxel": centred_grid((1, 1, 1), 1.0),
    "behind the source": centred_grid((9, 1, 3), (1000, 1, 1)),
}


def make_scene(grid, rows=45):
    views = circular_views(7 + 33 * np.arange(5), shape=(rows, 26), spacing_mm=(1.6, 1.6), **CONE)
    volume = np.random.default_rng(1).standard_normal(grid.shape, np.float32)
    return volume, Trajectory.of(views).matrices() @ grid.affine, (26, rows)


def run_splatter(volume, matrices, image_shape, backend=None, device="cpu"):
    splatter = Backprojector(
        volume.shape, matrices, image_shape, with_transpose=True, device=device, backend=backend
    )
    images = wp.full(len(matrices) * np.prod(image_shape).item(), np.nan, dtype=wp.float32, device=device)
    middle, values = 2 * image_shape[0] * image_shape[1], wp.array(volume.ravel(), device=device)
    splatter.splat(values, 0, 2, out_images=images[:middle])
    splatter.splat(values, 2, len(matrices) - 2, out_images=images[middle:])
    return images.numpy().reshape(-1, *image_shape)


def test_the_reference_is_the_transpose_of_back_projection():
    volume, matrices, image_shape = make_scene(GRIDS["tilted"])
    images = np.pad(np.random.default_rng(2).normal(size=(5, 24, 43)), ((0, 0), (1, 1), (1, 1)))
    expected = np.vdot(backproject(images, matrices, volume.shape), volume)
    assert np.vdot(splat(volume, matrices, image_shape), images) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.FDK_BACKPROJECTION_VJP))
@pytest.mark.parametrize("name", GRIDS)
def test_splatting_agrees_with_the_reference(backend, device, name):
    for rows in (5, 45):
        scene = make_scene(GRIDS[name], rows)
        tolerance = coverage(backend, Formula.FDK_BACKPROJECTION_VJP).tolerance["fast"]
        assert_close(run_splatter(*scene, backend, device), splat(*scene), tolerance)


def test_splatting_has_the_same_bits_on_any_number_of_threads(set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(run_splatter(*make_scene(GRIDS["1.1 rows per voxel"])))
    np.testing.assert_array_equal(*results)


@pytest.mark.cubin
def test_the_cuda_kernel_needs_no_local_memory(tmp_path):
    assert all(
        usage["STACK"] == usage["LOCAL"] == 0 for usage in compiled_resources(splat_kernel(), tmp_path)
    )
