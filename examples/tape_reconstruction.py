"""Reconstruct a small phantom by gradient descent, with wp.Tape around a loss kernel of your own."""

import numpy as np
import warp as wp

from dpt.geometry import carm_view, pack_pose
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth
from dpt.volumes import GridSpec


@wp.kernel
def squared_error(depths: wp.array[float], measured: wp.array[float], loss: wp.array[float]):
    ray = wp.tid()
    difference = depths[ray] - measured[ray]
    wp.atomic_add(loss, 0, 0.5 * difference * difference)


@wp.kernel
def descend(gradient: wp.array[float], step: float, velocity: wp.array[float], mu: wp.array[float]):
    voxel = wp.tid()
    velocity[voxel] = 0.8 * velocity[voxel] - step * gradient[voxel]
    mu[voxel] = wp.max(mu[voxel] + velocity[voxel], 0.0)


grid = GridSpec((32, 32, 32), spacing_mm=(2, 2, 2), origin_mm=(-31, -31, -31))
z, y, x = 2 * np.indices(grid.shape) - 31
truth = 0.02 * (x**2 + y**2 + z**2 < 26**2) + 0.03 * ((x - 8) ** 2 + y**2 + z**2 < 9**2)
views = [carm_view(angle, shape=(48, 48), spacing_mm=(2, 2)) for angle in range(0, 360, 10)]

spec = ProjectionSpec(1, active_pose=False, active_volume=True, integration="joseph", numerics="fast")
workspace = prepare_projection(grid, views, spec)
with wp.ScopedDevice(workspace.device):
    pose = wp.array(pack_pose(np.eye(4)), dtype=wp.float64)
    measured = wp.empty(workspace.rays, dtype=float)
    project_optical_depth(wp.array(truth.ravel(), dtype=float), pose, workspace=workspace, out_L=measured)

    mu = wp.zeros(grid.voxels, dtype=float, requires_grad=True)
    velocity = wp.zeros(grid.voxels, dtype=float)
    depths = wp.empty(workspace.rays, dtype=float, requires_grad=True)
    loss = wp.zeros(1, dtype=float, requires_grad=True)
    for _ in range(80):
        loss.zero_()
        with wp.Tape() as tape:
            project_optical_depth(mu, pose, workspace=workspace, out_L=depths, tape=tape)
            wp.launch(squared_error, workspace.rays, [depths, measured], [loss])
        tape.backward(loss)
        wp.launch(descend, grid.voxels, [mu.grad, 2e-4], [velocity, mu])
        tape.zero()

error = np.linalg.norm(mu.numpy() - truth.ravel()) / np.linalg.norm(truth)
print(f"relative error of the volume: {error:.3f}")
assert error < 0.1
