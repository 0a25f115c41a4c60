"""The real biplane wrist. It has no reference pose, so only spread and agreement can be measured."""

import time
import warnings

import numpy as np
from registration_cases import distance, motion, points_of
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import se3_exp
from dpt.io import load_radiograph

# Rough starts, as a user would click them: the middle of the bone as (row, column) in each camera's image,
# and its turn in degrees about the forearm.
CLICKS = {
    ("0002", "rad"): ((1350, 925), (1370, 595), 210),
    ("0002", "uln"): ((1350, 855), (1350, 760), 135),
    ("0099", "rad"): ((1320, 775), (1320, 655), 180),
    ("0099", "uln"): ((1350, 875), (1370, 840), 135),
}


def load_frame(folder, frame):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The calibration is in pixels, and any distance beyond the wrist gives the same rays.
        cameras = [
            load_radiograph(
                folder / f"xr_rad_uln_cam0{camera}_UND.{frame}.tif",
                geometry=folder / f"xr_calib_wrist_cam0{camera}.txt",
                source_to_detector_mm=1500,
            )
            for camera in (1, 2)
        ]
    return [camera.depths[0] for camera in cameras], [camera.views[0] for camera in cameras]


def clicked_pose(volume, views, clicks):
    *pixels, turn_deg = clicks
    rays = [view.pixel_centre(*pixel) - view.source_mm for view, pixel in zip(views, pixels, strict=True)]
    across = [np.eye(3) - np.outer(ray, ray) / (ray @ ray) for ray in rays]
    middle = np.linalg.solve(
        sum(across), sum(a @ view.source_mm for a, view in zip(across, views, strict=True))
    )
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("xy", (-90, turn_deg), degrees=True).as_matrix()
    pose[:3, 3] = middle - pose[:3, :3] @ volume.grid.centre_mm
    return pose


def in_image_mm(view, points, first, second):
    """The mean distance between the points at two poses, across the rays of one view."""
    here, there = (points @ pose[:3, :3].T + pose[:3, 3] for pose in (first, second))
    rays = here - view.source_mm
    return float((np.linalg.norm(np.cross(there - here, rays), axis=1) / np.linalg.norm(rays, axis=1)).mean())


def report(folder, starts, device):
    print(f"\nWrist: {starts} starts within 20 degrees and 15 mm on every axis of the first result")
    print(
        "| Frame | Bone | Similarity | Trusted | Spread, median; most "
        "| Each view alone, across its rays; in 3D | CPU time |"
    )
    for (frame, bone), clicks in CLICKS.items():
        images, views = load_frame(folder, frame)
        volume = dpt.load_volume(folder / f"{bone}_dcm_cropped.tif", spacing_mm=(0.39625, 0.39625, 0.625))
        points, rng = points_of(volume.values > 0, volume.grid), np.random.default_rng(0)
        first = dpt.register(
            volume, images, views, initial=clicked_pose(volume, views, clicks), device=device
        )
        began = time.process_time()
        others = [
            dpt.register(
                volume,
                images,
                views,
                initial=first.pose @ motion(rng, points.mean(axis=0), 20, 15),
                device=device,
            )
            for _ in range(starts)
        ]
        seconds = (time.process_time() - began) / starts
        spread = [distance(points, first.pose, other.pose) for other in others]
        nudged = first.pose @ se3_exp([0.5, 0.5, 0.5, 0, 0, 0])
        alone = [
            dpt.register(volume, image, view, initial=nudged, search_deg=0, search_mm=0, device=device).pose
            for image, view in zip(images, views, strict=True)
        ]
        across = ", ".join(
            f"{in_image_mm(view, points, first.pose, pose):.2f}"
            for view, pose in zip(views, alone, strict=True)
        )
        whole = ", ".join(f"{distance(points, first.pose, pose):.1f}" for pose in alone)
        print(
            f"| {frame} | {bone} | {first.similarity[0]:.2f}, {first.similarity[1]:.2f} "
            f"| {sum(other.trusted for other in others)} of {starts} "
            f"| {np.median(spread):.3f}; {max(spread):.3f} mm "
            f"| {across}; {whole} mm | {seconds:.1f} s |",
            flush=True,
        )
