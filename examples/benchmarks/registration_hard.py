"""Registration under real conditions: organs that have moved, wrong calibration, and no start."""

import time
from dataclasses import replace

import numpy as np
from registration_scenes import describe, load_patient, load_scene, with_wrong_distances
from scipy.spatial.transform import Rotation

import dpt
from dpt.volumes import GridSpec


def misses_mm(points, views, pose, truth):
    """Return the RMS error of the points across the beam and in depth.

    One view's beam runs from its source to the points' middle. With two, across is the worse of their beams,
    so it also holds what is depth for the other.
    """
    placed = points @ truth[:3, :3].T + truth[:3, 3]
    errors = points @ pose[:3, :3].T + pose[:3, 3] - placed
    beams = np.array([placed.mean(axis=0) - view.source_mm for view in views])
    along = np.square(errors @ beams.T / np.linalg.norm(beams, axis=1)).mean(axis=0)
    return np.sqrt(np.square(errors).sum(axis=1).mean() - along.min()), np.sqrt(along.max())


def stated_views(case, centre, seed):
    """Return the views as the user states them: distances off by 2 to 5% in that kind, else by 0.5% RMS."""
    rng = np.random.default_rng([seed, 2])
    errors = rng.normal(0, 0.005, (2, 2))
    if describe(seed)[1] == "distances":
        errors[:, rng.integers(2)] = rng.uniform(0.02, 0.05, 2) * rng.choice([-1, 1], 2)
    return [with_wrong_distances(view, centre, *own) for view, own in zip(case.views, errors, strict=True)]


def scrambled(volume, seed):
    """Return the volume in a frame that is turned at random and 500 mm away, and the map into that frame."""
    rng, change = np.random.default_rng([seed, 3]), np.eye(4)
    change[:3, :3], change[:3, 3] = Rotation.random(rng=rng).as_matrix(), rng.uniform(-500, 500, 3)
    placed, spacing = change @ volume.grid.affine, volume.grid.spacing_mm
    return replace(
        volume, grid=GridSpec(volume.grid.shape, spacing, placed[:3, 3], placed[:3, :3] / spacing)
    ), change


def run_case(data, cache, seed, count, **options):
    """Register one scene in `count` views, and return what there is to know of it."""
    (case, centre, organs), (name, kind) = load_scene(data, seed, cache), describe(seed)
    patient, views = load_patient(data, name), stated_views(case, centre, seed)[:count]
    volume, change = patient.ct, np.eye(4)
    if options.get("initial") == "anywhere":
        volume, change = scrambled(volume, seed)
    wall, cpu = time.perf_counter(), time.process_time()
    result = dpt.register(volume, case.images[:count], views, **{"initial": case.start} | options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    across, depth = misses_mm(patient.bone_points, views, result.pose @ change, case.truth)
    row = {"seed": seed, "views": count, "patient": name, "kind": kind, "organs": organs}
    return row | {"across": across, "depth": depth, "wall": wall, "cpu": cpu, "result": result}
