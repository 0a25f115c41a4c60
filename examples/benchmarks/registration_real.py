"""Error bars on measured images, and a whole wrist from one command."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
from PIL import Image
from registration_cases import motion, points_of
from registration_wrist import load_frame
from scipy.signal import correlate
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import circular_views
from dpt.volumes import GridSpec

ERROR_HEADINGS = "| Cases | Across: within 2.5 sigmas; RMS error; RMS stated | The same in depth |"
BONES, FRAMES, SPACING_MM = ("rad", "uln", "mc2_mc3"), ("0002", "0099"), (0.39625, 0.39625, 0.625)


def split_error_mm(points, views, result, truth):
    """Return the points' RMS error across and in depth, in the directions for which the result states it."""
    errors = points @ (result.pose - truth)[:3, :3].T + (result.pose - truth)[:3, 3]
    beam = result.pose[:3] @ [*points.mean(axis=0), 1] - views[0].source_mm
    if len(views) > 1:
        turns = np.cross(np.eye(3)[None], points[:, None]).swapaxes(1, 2)
        moves = result.pose[:3, :3] @ np.concatenate([np.broadcast_to(np.eye(3), turns.shape), turns], axis=2)
        beam = np.linalg.eigh((moves @ result.covariance @ moves.swapaxes(1, 2)).mean(axis=0))[1][:, -1]
    along = np.mean(np.square(errors @ beam)) / (beam @ beam)
    return np.sqrt(np.square(errors).sum(axis=1).mean() - along), np.sqrt(along)


def print_error_bars(name, pairs):
    """Compare pairs of `split_error_mm` and a result."""
    errors = np.array([error for error, _ in pairs])
    stated = np.array([(result.across_mm, result.depth_mm) for _, result in pairs])
    cells = (
        f"{(error < 2.5 * sigma).sum()} of {len(error)}; {np.sqrt(np.mean(error**2)):.2f}; "
        f"{np.sqrt(np.mean(sigma**2)):.2f} mm"
        for error, sigma in zip(errors.T, stated.T, strict=True)
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def load_cylinder(folder):
    """Return depths and views, with the axis where the cylinder's walls put it."""
    paths = sorted(folder.glob("Projection*.png"), key=lambda path: float(path.stem[10:]))
    counts = np.array([np.asarray(Image.open(path)).T for path in paths])
    depths = -np.log(np.maximum(counts, 1) / np.quantile(counts[0], 0.99)).astype(np.float32)
    (rows, columns), pitch = depths.shape[1:], 127 / 343
    distances = {"source_to_isocentre_mm": 308.7, "source_to_detector_mm": 457.7}
    angles, views = [-float(path.stem[10:]) for path in paths], []
    for view in circular_views(angles, shape=(rows, columns), spacing_mm=(pitch, pitch), **distances):
        cosine, sine = np.cos(np.radians(1.0)), np.sin(np.radians(1.0))
        u = cosine * np.array(view.u) - sine * np.array(view.v)
        v = sine * np.array(view.u) + cosine * np.array(view.v)
        origin = view.centre_mm - pitch * (176.9 * u + (rows - 1) / 2 * v)
        views.append(replace(view, origin_mm=origin, u=u, v=v))
    return depths, views


def report_cylinder(folder, device):
    """Register the full scan's volume to the sparse scan's views. The truth is the identity, to 0.3 mm."""
    depths, views = load_cylinder(folder / "full")
    volume = dpt.reconstruct(depths, views, dpt.grid_for(views, voxel_mm=0.5), device=device)
    points = points_of(volume.values > np.quantile(volume.values, 0.9), volume.grid, 3000)
    (depths, views), rng = load_cylinder(folder / "sparse"), np.random.default_rng(0)
    print(f"\n{ERROR_HEADINGS}")
    for offsets in ((0,), (0, 4)):
        pairs = []
        for first in range(0, len(views), 2):
            chosen = (first + np.array(offsets)) % len(views)
            own, start = [views[index] for index in chosen], motion(rng, points.mean(axis=0), 3, 2)
            near = {"initial": start, "search_deg": 5, "search_mm": 5}
            result = dpt.register(volume, depths[chosen], own, **near, device=device)
            pairs.append((split_error_mm(points, own, result, np.eye(4)), result))
        trusted = sum(result.trusted for _, result in pairs)
        print_error_bars(f"Cylinder, {len(offsets)} views, {trusted} trusted", pairs)


def run_wrist(folder, output, device):
    """Register three bones in two frames, with no start."""
    bones = [folder / f"{bone}_dcm_cropped.tif" for bone in BONES]
    words = [bones[0], *(folder / f"xr_rad_uln_cam0{n}_UND.{frame}.tif" for frame in FRAMES for n in (1, 2))]
    words += [word for n in (1, 2, 1, 2) for word in ("--geometry", folder / f"xr_calib_wrist_cam0{n}.txt")]
    words += ["--body", bones[1], "--body", bones[2], "--joint", bones[0].stem, bones[2].stem]
    words += ["--spacing", *SPACING_MM, "--source-to-detector", 1500, "--initial", "anywhere"]
    began = time.perf_counter()
    command = [sys.executable, "-m", "dpt", "register", *words, "--device", device, "-o", output]
    subprocess.run(list(map(str, command)), check=True)
    print(f"The whole command took {time.perf_counter() - began:.0f} s for {len(FRAMES)} frames.", flush=True)


def report_metacarpal(folder, output, device):
    """Compare the third metacarpal alone with itself within the pair, starting from `run_wrist`'s poses."""
    pair, alone = (
        dpt.load_volume(folder / f"{bone}_dcm_cropped.tif", spacing_mm=SPACING_MM)
        for bone in ("mc2_mc3", "mc3")
    )
    # Both were cut out of one CT, so the single bone gets the origin at which it lies in the pair.
    match = correlate(np.float32(pair.values > 0), np.float32(alone.values > 0), method="fft")
    corner = np.array(np.unravel_index(match.argmax(), match.shape)) - alone.grid.shape + 1
    origin = pair.grid.affine[:3] @ [*corner[::-1], 1]
    alone = replace(alone, grid=GridSpec(alone.grid.shape, SPACING_MM, origin, pair.grid.orientation))
    print(f"{match.max() / (alone.values > 0).sum():.0%} of the single bone's voxels are in the pair.")
    points, pairs = points_of(alone.values > 0, alone.grid, 3000), []
    for index, frame in enumerate(FRAMES):
        images, views = load_frame(folder, frame)
        start = dpt.io.load_pose(output / "mc2_mc3_dcm_cropped" / f"pose_{index:03}.json")
        near = {"initial": start, "search_deg": 5, "search_mm": 5, "device": device}
        both, one = (dpt.register(volume, images, views, **near) for volume in (pair, alone))
        pairs.append((split_error_mm(points, views, one, both.pose), one))
        turn = Rotation.from_matrix(one.pose[:3, :3].T @ both.pose[:3, :3]).magnitude()
        stated = np.sqrt(np.trace((one.covariance + both.covariance)[3:, 3:]))
        print(
            f"Frame {frame}: {np.degrees(turn):.1f} degrees apart, with {np.degrees(stated):.1f} stated; "
            f"trusted: {one.trusted} alone, {both.trusted} in the pair"
        )
    print(f"\n{ERROR_HEADINGS}")
    print_error_bars("The third metacarpal alone, against the pair", pairs)
