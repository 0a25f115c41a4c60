"""Optical depth and its derivatives, one ray at a time.

In voxel indices a ray is `start + s * direction`. A rule cuts it into pieces and puts nodes in each.
Every cut carries its "motion": its six derivatives with respect to the start and the direction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.geometry import View
from dpt.volumes import GridSpec

# Rounding must not decide the major axis of a ray at 45 degrees, nor tilt a ray that lies along an axis.
_TIE = 1 + 1e-12
_PARALLEL = 1e-14


@dataclass(frozen=True)
class Scene:
    """Everything but the values of mu.

    `cameras` is (views, 12), or (rays, 6) for explicit rays, which have no `views`. Otherwise those
    give each camera's kind and shape. `poses` is (1, 12) or (views, 12).
    """

    grid: GridSpec
    views: Sequence[View]
    cameras: Floats
    poses: Floats
    rule: str
    samples: int


@dataclass(frozen=True)
class _Ray:
    rotation: Floats
    world_start: Floats  # less the pose's translation
    world_direction: Floats
    by_camera: Floats  # (6, 12) or (6, 6): the derivatives of those two
    start: Floats
    direction: Floats
    s_range: tuple[float, float]


def _cast(cameras: NDArray, view: View | None, row: int, column: int) -> NDArray:
    """Return the start and the direction, (..., 6), for cameras (..., 12 or 6), which may be complex."""
    beam, pixel, *steps = np.split(cameras, cameras.shape[-1] // 3, axis=-1)
    if view and view.curvature:
        normal = np.cross(steps[0], steps[1])
        pitch, area = (np.sqrt((v * v).sum(axis=-1, keepdims=True)) for v in (steps[0], normal))
        normal = normal / area * np.sign((normal * (beam - pixel)).sum(axis=-1, keepdims=True).real)
        angle = column * pitch * view.curvature
        arc = (np.sin(angle) * steps[0] / pitch + 2 * np.sin(angle / 2) ** 2 * normal) / view.curvature
        pixel = pixel + arc + row * steps[1]
    elif view:
        pixel = pixel + column * steps[0] + row * steps[1]
    return np.concatenate([pixel, beam] if view and view.parallel else [beam, pixel - beam], axis=-1)


def _rays(scene: Scene) -> Iterator[_Ray]:
    to_index = np.linalg.inv(scene.grid.affine[:3, :3])
    for index, camera in enumerate(scene.cameras):
        view = scene.views[index] if scene.views else None
        pose = scene.poses[index % len(scene.poses)]
        rotation, translation = pose[:9].reshape(3, 3), pose[9:]
        for row, column in np.ndindex(view.shape if view else (1, 1)):
            # A tiny imaginary step gives derivatives that are exact to rounding.
            stepped = _cast(camera + 1e-100j * np.eye(len(camera)), view, row, column)
            origin, along = stepped[0, :3].real - translation, stepped[0, 3:].real
            start = to_index @ (rotation.T @ origin - scene.grid.origin_mm)
            direction = to_index @ rotation.T @ along
            direction[np.abs(direction) < _PARALLEL * np.abs(direction).max()] = 0
            s_range = (-np.inf, np.inf) if view and view.parallel else (0.0, 1.0)
            yield _Ray(rotation, origin, along, stepped.imag.T / 1e-100, start, direction, s_range)


def _crossings(ray: _Ray, axis: int, planes: NDArray) -> Floats:
    """Return a row (s, motion) for each plane across `axis`."""
    cuts = np.zeros((len(planes), 7))
    cuts[:, 0] = (planes - ray.start[axis]) / ray.direction[axis]
    cuts[:, 1 + axis] = -1 / ray.direction[axis]
    cuts[:, 4 + axis] = -cuts[:, 0] / ray.direction[axis]
    return cuts


def _cuts(ray: _Ray, scene: Scene) -> Floats:
    """Return the rows (s, motion) that bound the rule's pieces, in order; none when the ray misses."""
    size = scene.grid.shape[::-1]
    missed = np.zeros((0, 7))
    near, far = (np.array([s, 0, 0, 0, 0, 0, 0]) for s in ray.s_range)
    for axis in range(3):
        if ray.direction[axis] != 0:
            enter, leave = sorted(
                _crossings(ray, axis, np.array([-0.5, size[axis] - 0.5])), key=lambda c: c[0]
            )
            near, far = enter if enter[0] > near[0] else near, leave if leave[0] < far[0] else far
        elif not -0.5 <= ray.start[axis] <= size[axis] - 0.5:
            return missed
    if not near[0] < far[0] or not ray.direction.any():
        return missed

    if scene.rule == "midpoint":
        return np.linspace(near, far, scene.samples + 1)
    if scene.rule == "joseph":
        major = 0
        for axis in (1, 2):
            major = axis if abs(ray.direction[axis]) > abs(ray.direction[major]) * _TIE else major
        inner = _crossings(ray, major, np.arange(size[major] - 1) + 0.5)
    else:
        axes = np.flatnonzero(ray.direction).tolist()
        inner = np.vstack([_crossings(ray, axis, np.arange(float(size[axis]))) for axis in axes])
        # The rule is exact and the field is continuous, so moving these cuts changes nothing.
        inner[:, 1:] = 0
    inner = inner[(inner[:, 0] > near[0]) & (inner[:, 0] < far[0])]
    return np.vstack([near, inner[np.argsort(inner[:, 0])], far])


def _nodes(ray: _Ray, scene: Scene) -> tuple[Floats, Floats]:
    """Return the rows (s, motion) of the nodes, and the rows (weight in mm, motion) that go with them."""
    cuts = _cuts(ray, scene)
    places = (0.5 - 0.5 / np.sqrt(3), 0.5 + 0.5 / np.sqrt(3)) if scene.rule == "cell_gauss" else (0.5,)
    widths = np.diff(cuts, axis=0)
    weights = widths * np.linalg.norm(ray.world_direction) / len(places)
    return np.vstack([cuts[:-1] + place * widths for place in places]), np.vstack([weights] * len(places))


def _corners(ray: _Ray, s: Floats, grid: GridSpec) -> Iterator[tuple[NDArray[np.intp], Floats, Floats]]:
    """For each corner of the nodes' cells, yield its voxel, its trilinear share, and the share's gradient."""
    points = ray.start + s[:, None] * ray.direction
    cells = np.floor(points)
    for corner in product((0, 1), repeat=3):
        x, y, z = np.where(corner, points - cells, 1 - (points - cells)).T
        indices = (cells + corner).astype(np.intp).T[::-1]
        # Clipping holds the edge value through the outer half voxel.
        voxels = np.ravel_multi_index(tuple(indices), grid.shape, mode="clip")
        yield np.asarray(voxels), x * y * z, np.column_stack([y * z, x * z, x * y]) * np.where(corner, 1, -1)


def _field(mu: NDArray, ray: _Ray, s: Floats, grid: GridSpec) -> tuple[Floats, Floats]:
    values, gradients = np.zeros(len(s)), np.zeros((len(s), 3))
    for voxels, shares, slopes in _corners(ray, s, grid):
        values += mu[voxels] * shares
        gradients += mu[voxels, None] * slopes
    return values, gradients


def depths(mu: NDArray, scene: Scene) -> Floats:
    """Return the optical depth of every ray, for flat `mu`."""
    result = []
    for ray in _rays(scene):
        nodes, weights = _nodes(ray, scene)
        result.append(weights[:, 0] @ _field(mu, ray, nodes[:, 0], scene.grid)[0])
    return np.array(result)


def label_lengths(labels: NDArray, scene: Scene) -> Floats:
    """Return (rays, 256): the depths of the mask of each value of flat uint8 `labels`."""
    result = []
    for ray in _rays(scene):
        nodes, weights = _nodes(ray, scene)
        corners = _corners(ray, nodes[:, 0], scene.grid)
        result.append(sum(np.bincount(labels[at], weights[:, 0] * shares, 256) for at, shares, _ in corners))
    return np.array(result)


def volume_vjp(seeds: NDArray, scene: Scene) -> Floats:
    """Return the transpose of `depths`, applied to one seed per ray."""
    result = np.zeros(scene.grid.voxels)
    for ray, seed in zip(_rays(scene), seeds, strict=True):
        nodes, weights = _nodes(ray, scene)
        for voxels, shares, _ in _corners(ray, nodes[:, 0], scene.grid):
            np.add.at(result, voxels, seed * weights[:, 0] * shares)
    return result


def partials(mu: NDArray, scene: Scene) -> tuple[Floats, Floats]:
    """Return each depth's partials for R, unconstrained, and t, (rays, 12); and for its camera's numbers."""
    to_index = np.linalg.inv(scene.grid.affine[:3, :3])
    by_pose, by_camera = [], []
    for ray in _rays(scene):
        nodes, weights = _nodes(ray, scene)
        values, gradients = _field(mu, ray, nodes[:, 0], scene.grid)
        ray_moves = np.hstack([gradients, nodes[:, :1] * gradients])
        nodes_slide = (gradients @ ray.direction)[:, None] * nodes[:, 1:]
        by_ray = weights[:, 0] @ (ray_moves + nodes_slide) + values @ weights[:, 1:]
        by_start, by_direction = by_ray.reshape(2, 3) @ to_index
        by_rotation = np.outer(ray.world_start, by_start) + np.outer(ray.world_direction, by_direction)
        by_pose.append([*by_rotation.ravel(), *(-ray.rotation @ by_start)])
        # Weights are in mm, so they grow with the ray's length.
        square = ray.world_direction @ ray.world_direction
        by_length = (weights[:, 0] @ values) * ray.world_direction / (square or 1)
        by_camera.append(
            [*ray.rotation @ by_start, *(ray.rotation @ by_direction + by_length)] @ ray.by_camera
        )
    return np.array(by_pose), np.array(by_camera)


def local_gradients(poses: Floats, partials: Floats) -> Floats:
    """Convert partials (..., 12) at `poses` (..., 12) into gradients (..., 6) for `pose @ exp(delta^)`."""
    rotations = poses[..., :9].reshape(*poses.shape[:-1], 3, 3)
    by_rotation = partials[..., :9].reshape(*partials.shape[:-1], 3, 3)
    shift = (rotations * partials[..., 9:, None]).sum(axis=-2)
    return np.concatenate([shift, np.cross(by_rotation, rotations).sum(axis=-2)], axis=-1)
