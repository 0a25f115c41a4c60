"""Implants as unions of convex parts, so that their chords can be found without dpt's ray caster."""

from functools import cache
from itertools import pairwise

import numpy as np
from scipy.spatial import ConvexHull

import dpt
from dpt.volumes import GridSpec

# Cobalt-chrome, as the g/cm^2 of iron that a mm of it is worth.
COBALT_CHROME = 1.0


def ring(centre, first, second, roundness=1.0, count=20):
    """Points round a section with two half axes. It is squarer below a roundness of 1."""
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    x, y = (np.sign(each) * np.abs(each) ** roundness for each in (np.cos(angles), np.sin(angles)))
    return np.add(centre, np.outer(x, first) + np.outer(y, second))


def loft(sections):
    return [np.vstack(pair) for pair in pairwise(sections)]


def hip_stem():
    """A tapered stem of 135 mm with a shoulder, a neck at 45 degrees and a head of 28 mm."""
    sections = ((0, -110, 3.5, 3), (0, -100, 5, 4.5), (1, -40, 7.5, 6), (4, -10, 12, 7), (8, 10, 17, 8))
    parts = loft([ring((x, 0, z), (a, 0, 0), (0, b, 0), 0.6) for x, z, a, b in sections])
    parts.append(np.vstack([parts[-1][20:], ring((-2, 0, 25), (6, 0, 0), (0, 6, 0), 0.6)]))
    side = np.array([1, 0, -1]) / np.sqrt(2)
    parts += loft([ring((x, 0, x - 6), r * side, (0, r, 0)) for x, r in ((11, 7.5), (42, 5.5))])
    height, turn = 1 - (2 * np.arange(300) + 1) / 300, np.pi * (1 + np.sqrt(5)) * np.arange(300)
    ball = np.c_[np.sqrt(1 - height**2)[:, None] * np.c_[np.cos(turn), np.sin(turn)], height]
    return [*parts, (42, 0, 36) + 14 * ball]


def knee_component():
    """A femoral component: two condyles of unequal size, a skewed flange in front, and two pegs."""

    def arc(degrees, xs, half_widths, scale=1.0):
        sections = []
        for angle, x, width in zip(*np.broadcast_arrays(np.radians(degrees), xs, half_widths), strict=True):
            outward = np.array([0, np.sin(angle), -np.cos(angle)])
            centre = (x, 0, 0) + scale * outward * (0, 27, 21)
            sections.append(ring(centre, (width, 0, 0), 4.2 * outward, 0.55, 12))
        return loft(sections)

    parts = arc(np.linspace(-40, 130, 11), -21, 11.5) + arc(np.linspace(-40, 120, 11), 22, 12.5, 1.04)
    parts += arc(np.linspace(-30, -90, 5), 0, np.linspace(32, 24, 5))
    flange = ((0, -27, 0, 24, 4.2), (3, -29, 20, 19, 3.2), (6, -30, 33, 9, 1.8))
    parts += loft([ring(place, (a, 0, 0), (0, b, 0), 0.55, 12) for *place, a, b in flange])
    for x in (-21, 22):
        parts += loft([ring((x, 0, z), (r, 0, 0), (0, r, 0), count=12) for z, r in ((-20, 3.5), (-4, 2.8))])
    return parts


@cache
def hulls_of(shape):
    return [ConvexHull(points) for points in shape()]


def mesh_of(shape):
    vertices, triangles, count = [], [], 0
    for hull in hulls_of(shape):
        a, b, c = hull.points[hull.simplices].swapaxes(0, 1)
        inward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(axis=1) < 0
        triangles.append(count + np.where(inward[:, None], hull.simplices[:, ::-1], hull.simplices))
        vertices.append(hull.points)
        count += len(hull.points)
    return dpt.Mesh(np.vstack(vertices), np.vstack(triangles))


@cache
def voxels_of(shape, voxel_mm=0.8):
    """The implant as a user would voxelise it: each voxel is all metal or all air."""
    points = np.vstack(shape())
    low, counts = points.min(axis=0) - 2 * voxel_mm, np.int_(np.ptp(points, axis=0) / voxel_mm) + 5
    centres = low + voxel_mm * np.moveaxis(np.indices(counts[::-1])[::-1], 0, -1)
    inside = np.zeros(counts[::-1], bool)
    for hull in hulls_of(shape):
        near = ((centres >= hull.min_bound) & (centres <= hull.max_bound)).all(axis=-1)
        inside[near] |= (centres[near] @ hull.equations[:, :3].T + hull.equations[:, 3] <= 0).all(axis=1)
    return dpt.Volume(np.float32(0.7 * inside), GridSpec(inside.shape, (voxel_mm,) * 3, low), "per_mm")


def chords_mm(shape, view, pose):
    """Clip each ray to each part's planes, and measure the union of what is left."""
    source = (view.source_mm - pose[:3, 3]) @ pose[:3, :3]
    hulls = hulls_of(shape)
    near, far = np.zeros((2, len(hulls), *view.shape), np.float32)
    for index, hull in enumerate(hulls):
        pixels = view.project(hull.points @ pose[:3, :3].T + pose[:3, 3])
        low, high = np.clip([pixels.min(axis=0), pixels.max(axis=0) + 1], 0, view.shape).astype(int)
        box = np.s_[low[0] : high[0], low[1] : high[1]]
        rays = (view.pixel_centre(*np.mgrid[box]) - view.source_mm) @ pose[:3, :3]
        slopes = rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ hull.equations[:, :3].T
        places = -(hull.equations @ [*source, 1]) / slopes
        enters = np.where(slopes < 0, places, -np.inf).max(axis=-1)
        leaves = np.where(slopes > 0, places, np.inf).min(axis=-1)
        near[index][box], far[index][box] = np.where(leaves > enters, [enters, leaves], 0)
    order = near.argsort(axis=0)
    near, far = np.take_along_axis(near, order, 0), np.maximum.accumulate(np.take_along_axis(far, order, 0))
    return (far - np.maximum(near, np.r_[near[:1], far[:-1]])).sum(axis=0)
