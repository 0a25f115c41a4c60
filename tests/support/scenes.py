"""Random scenes, and the projector's calls on NumPy arrays."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import warp as wp
from scipy.spatial.transform import Rotation

from dpt.geometry import DetectorGeometry, ParallelGeometry
from dpt.projection import (
    ProjectionSpec,
    prepare_projection,
    project_optical_depth,
    projection_pose_sensitivities,
    projection_vjp,
)
from dpt.volumes import GridSpec

RULES = ("midpoint", "cell_gauss", "joseph")
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0])
KINDS = ("outside", "source_inside", "detector_inside", "parallel")
CASES = json.loads((Path(__file__).parents[1] / "projection/cases.json").read_text())


@dataclass
class Scene:
    grid: GridSpec
    views: list
    pose: np.ndarray
    mu: np.ndarray

    def on(self, backend=None, device="cpu", samples=16, **spec):
        return Projector(self, backend, device, samples, spec)

    def with_(self, **changes):
        return replace(self, **changes)


def case_scene(case):
    grid, view = GridSpec(**case["grid"]), DetectorGeometry(**case["view"])
    return Scene(grid, [view], np.array(case["pose"]), np.array(case["mu"], np.float32))


def cube_scene(views, mu=1.0, side=16):
    """A cube of 1 mm voxels about the origin."""
    grid = GridSpec((side,) * 3, (1, 1, 1), ((1 - side) / 2,) * 3)
    return Scene(grid, views, IDENTITY, np.broadcast_to(np.float32(mu), grid.shape).ravel())


def one_ray(source, pixel):
    return DetectorGeometry(source, pixel, (1, 0, 0), (0, 1, 0), (1, 1), (1, 1))


def random_pose(rng, reach=2.0):
    return np.concatenate([Rotation.random(rng=rng).as_matrix().ravel(), rng.uniform(-reach, reach, 3)])


def random_view(rng, radius, shape, kind):
    """A view of the ball of `radius` about the origin, of one of KINDS."""
    u, v, beam = Rotation.random(rng=rng).as_matrix()
    v = v + rng.uniform(-0.2, 0.2) * u
    v /= np.linalg.norm(v)
    pitch = rng.uniform(1.2, 2.4, 2) * radius / np.array(shape[::-1])
    middle = beam * radius * (0.05 if kind == "detector_inside" else 2) + rng.uniform(-0.1, 0.1, 3) * radius
    origin = middle - u * pitch[0] * (shape[1] - 1) / 2 - v * pitch[1] * (shape[0] - 1) / 2
    if kind == "parallel":
        return ParallelGeometry(beam, origin, u, v, pitch, shape)
    source = -beam * radius * (0.05 if kind == "source_inside" else rng.uniform(2, 6))
    return DetectorGeometry(source, origin, u, v, pitch, shape)


def random_scene(seed, *, shape=None, pixels=(5, 7), kinds=("outside",), pose_per_view=False):
    """An oblique grid, mirrored and sheared at random, with no zero voxels, and a view of each of `kinds`."""
    rng = np.random.default_rng(seed)
    shape = shape or tuple(rng.integers(1, 7, 3).tolist())
    axes = Rotation.random(rng=rng).as_matrix() @ (np.eye(3) + np.triu(rng.uniform(-0.4, 0.4, (3, 3)), 1))
    axes *= rng.choice([-1, 1], 3) / np.linalg.norm(axes, axis=0)
    spacing = rng.uniform(0.7, 2.5, 3)
    grid = GridSpec(shape, spacing, -(axes * spacing) @ (np.array(shape[::-1]) - 1) / 2, axes)
    radius = np.linalg.norm(spacing * shape[::-1]) / 2
    views = [random_view(rng, radius, pixels, kind) for kind in kinds]
    pose = np.concatenate(
        [random_pose(rng, 0.03 * radius) for _ in range(len(views) if pose_per_view else 1)]
    )
    return Scene(grid, views, pose, rng.uniform(0.01, 0.1, grid.voxels).astype(np.float32))


class Projector:
    """Checked calls, with outputs that start as NaN so that a skipped element shows."""

    def __init__(self, scene, backend, device, samples, spec):
        spec = ProjectionSpec(samples, **{"active_volume": True, "precision": "float64", **spec})
        self.workspace = prepare_projection(scene.grid, scene.views, spec, device=device, backend=backend)
        self.mu = self.array(scene.mu, wp.float32)
        self.pose = self.array(scene.pose, wp.float64)

    def array(self, values, dtype=None, **options):
        dtype = dtype or self.workspace.dtype
        return wp.array(np.ravel(values), dtype=dtype, device=self.workspace.device, **options)

    def blank(self, size, dtype=None):
        return self.array(np.full(size, np.nan), dtype)

    def depths(self, **options):
        out = self.blank(self.workspace.rays)
        project_optical_depth(self.mu, self.pose, workspace=self.workspace, out_L=out, **options)
        return out.numpy()

    def vjp(self, seeds, output="out_pose", **options):
        size = {"out_pose": self.pose.size // 2, "out_pose_matrix": self.pose.size, "out_mu": self.mu.size}
        size["out_views"] = 12 * len(self.workspace.geometry)
        out = self.blank(size[output], wp.float32 if output == "out_mu" else wp.float64)
        projection_vjp(
            self.mu, self.pose, adj_L=self.array(seeds), workspace=self.workspace, **{output: out}, **options
        )
        return out.numpy()

    def sensitivities(self, seeds, **options):
        out = self.blank(6 * self.workspace.rays, wp.float64)
        projection_pose_sensitivities(
            self.mu, self.pose, self.array(seeds), out_jacobian=out, workspace=self.workspace, **options
        )
        return out.numpy().reshape(-1, 6)


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of the largest expected value, as the contract measures."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
