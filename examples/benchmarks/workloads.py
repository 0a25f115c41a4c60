"""The chest and scan workloads, and dpt's projector with its buffers ready."""

import numpy as np
import warp as wp
from scipy.ndimage import zoom

import dpt
from dpt.geometry import carm_view, circular_views, pack_pose, se3_exp
from dpt.io import load_demo_ct
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth, projection_vjp
from dpt.volumes import GridSpec


def chest(data):
    """Return (mu, grid) of `chest_in_hu`."""
    volume = chest_in_hu(data)
    return volume.attenuation(), volume.grid


def chest_in_hu(data):
    """Return the 512x512x133 chest CT, or the embedded one enlarged to that size."""
    if data is not None:
        return dpt.load_volume(data / "ct/chest/ct.nii.gz", units="hu")
    print("No --data folder: using the embedded chest CT, enlarged to 512x512x133.")
    small = load_demo_ct()
    hu = zoom(np.float32(small.values), (1, 4, 4), order=1, grid_mode=True, mode="nearest")
    origin = (small.grid.affine @ (-3 / 8, -3 / 8, 0, 1))[:3]
    grid = GridSpec(hu.shape, np.divide(small.grid.spacing_mm, (4, 4, 1)), origin, small.grid.orientation)
    return dpt.Volume(hu, grid, "hu")


def orbit(grid, count, side, detector_mm=400.0, tilt_deg=0.0):
    """Views all round the long axis, at 850 and 1020 mm, starting off the grid's axes."""
    detector = {"shape": (side, side), "spacing_mm": (detector_mm / side,) * 2}
    angles = 7 + np.arange(count) * 360 / count
    return [carm_view(angle, tilt_deg, isocentre_mm=grid.centre_mm, **detector) for angle in angles]


def scan():
    """Return (mu, grid, views): 256^3 voxels of 1 mm, none zero, and 90 views of 256x256 at 1.6 mm."""
    grid = GridSpec((256,) * 3, (1.0,) * 3, (-127.5,) * 3)
    z, y, x = np.ogrid[-1:1:256j, -1:1:256j, -1:1:256j]
    mu = 0.02 * np.exp(-4 * (x**2 + y**2 + z**2)) * (1.5 + np.sin(9 * x) * np.cos(7 * y + 3 * z))
    return mu.astype(np.float32), grid, orbit(grid, 90, 256, 256 * 1.6)


def circular_scan(shape, count=90, pitch=1.0, parallel=False, tilt_deg=0.0):
    """Return (mu, grid, views) for random voxels of 1 mm. Rays are `pitch` apart at the axis."""
    side, axes = shape[2], se3_exp((0, 0, 0, np.radians(tilt_deg), 0, 0))[:3, :3]
    grid = GridSpec(shape, (1.0,) * 3, axes @ (1 - np.array(shape[::-1])) / 2, axes)
    cone = {} if parallel else {"source_to_isocentre_mm": 2.5 * side, "source_to_detector_mm": 3.75 * side}
    detector = {
        "shape": (round(shape[0] / pitch), round(side / pitch)),
        "spacing_mm": (pitch * (1 if parallel else 1.5),) * 2,
    }
    views = circular_views(3 + np.arange(count) * 360 / count, parallel=parallel, **detector, **cone)
    return np.random.default_rng(0).random(shape, np.float32), grid, views


class Projector:
    """Unchecked calls for a list of views."""

    def __init__(self, mu, grid, views, device, integration="joseph", numerics="fast", samples=500, **spec):
        spec = ProjectionSpec(samples, integration=integration, numerics=numerics, **spec)
        self.workspace = prepare_projection(grid, views, spec, device=device)
        self.mu = wp.array(mu.ravel(), device=device, copy=device != "cpu")
        self.pose = wp.array(pack_pose(np.eye(4)), dtype=wp.float64, device=device)
        self.depths = wp.zeros(self.workspace.rays, dtype=wp.float32, device=device)
        self.shape = (len(views), *views[0].shape)

    def forward(self):
        project_optical_depth(self.mu, self.pose, workspace=self.workspace, out_L=self.depths, validate=False)

    def backward(self, seeds, **outputs):
        projection_vjp(self.mu, self.pose, adj_L=seeds, workspace=self.workspace, validate=False, **outputs)

    def image(self):
        self.forward()
        return self.depths.numpy().reshape(self.shape).copy()
