"""Meshes of simple solids, and the solids' chords in closed form."""

import numpy as np
import trimesh

import dpt


def from_trimesh(*shells):
    whole = trimesh.util.concatenate(shells)
    return dpt.Mesh(whole.vertices, whole.faces)


def make_ball(radius_mm, subdivisions=3):
    """Return the mesh, whose vertices are on the sphere, and the radius of the largest ball inside it."""
    ball = trimesh.creation.icosphere(subdivisions, radius_mm)
    return from_trimesh(ball), np.einsum("ti,ti->t", ball.face_normals, ball.triangles_center).min()


def make_wire(radius_mm, start_mm, end_mm, sides=24):
    """Return the mesh, whose vertices are on the cylinder, and the radius of the largest one inside it."""
    wire = trimesh.creation.cylinder(radius_mm, segment=[start_mm, end_mm], sections=sides)
    return from_trimesh(wire), radius_mm * np.cos(np.pi / sides)


def make_box(low_mm, high_mm):
    return trimesh.creation.box(bounds=[low_mm, high_mm])


def cast_rays(view):
    """Return the starts and unit directions of a view's rays, (rows, columns, 3)."""
    starts, directions = view.rays(*np.indices(view.shape))
    return np.broadcast_to(starts, directions.shape), directions / np.linalg.norm(directions, axis=-1)[
        ..., None
    ]


def cut_ball(view, centre_mm, radius_mm):
    starts, directions = cast_rays(view)
    misses = np.linalg.norm(np.cross(centre_mm - starts, directions), axis=-1)
    return 2 * np.sqrt(np.maximum(radius_mm**2 - misses**2, 0))


def cut_cylinder(view, start_mm, end_mm, radius_mm):
    starts, directions = cast_rays(view)
    length = np.linalg.norm(np.subtract(end_mm, start_mm))
    axis = np.subtract(end_mm, start_mm) / length
    offsets, slopes = np.cross(starts - start_mm, axis), np.cross(directions, axis)
    squares = (slopes**2).sum(axis=-1)
    middle = -(offsets * slopes).sum(axis=-1) / squares
    misses = ((offsets + middle[..., None] * slopes) ** 2).sum(axis=-1)
    half = np.sqrt(np.maximum(radius_mm**2 - misses, 0) / squares)
    caps = np.sort([(end - (starts - start_mm) @ axis) / (directions @ axis) for end in (0, length)], axis=0)
    return np.maximum(np.minimum(middle + half, caps[1]) - np.maximum(middle - half, caps[0]), 0)
