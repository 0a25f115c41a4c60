"""Views to and from the cameras of nanodrr and DiffDRR, whose world is RAS where dpt has LPS."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, checked_shape, finite_array, finite_number, flag, one_of, positive_number
from dpt.contracts import ContractError
from dpt.geometry._matrices import view_to_camera
from dpt.geometry._steps import facing, require_flat, views_from_rays
from dpt.geometry._views import RAS_TO_LPS, View, as_views

# nanodrr puts the centre of the first pixel at (0.5, 0.5).
_TO_NANODRR_PIXELS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
# Where DiffDRR's `read(orientation=...)` sends the camera's axes before the pose acts.
_DIFFDRR_AXES = {
    "AP": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "PA": np.array([[1.0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    None: np.eye(3),
}


def _as_batch(name: str, value: ArrayLike, *shape: int) -> Floats:
    array = finite_array(name, value)
    if not array.size or shape not in (array.shape, array.shape[1:]):
        raise ContractError(f"{name} has shape {array.shape}; {shape}, or a batch of that, is needed")
    return array.reshape(-1, *shape)


def _cameras_in_lps(name: str, camera_to_ras: ArrayLike) -> Floats:
    matrices = _as_batch(name, camera_to_ras, 4, 4)
    if not np.allclose(matrices[:, 3], (0, 0, 0, 1), atol=1e-5):
        raise ContractError(f"{name} does not end in the row (0, 0, 0, 1); is it transposed?")
    return RAS_TO_LPS @ matrices


def _require_cone_views(views: View | Iterable[View], tool: str) -> tuple[View, ...]:
    listed = as_views("views", views)
    if any(view.parallel for view in listed):
        raise ContractError(f"views holds a parallel beam; a {tool} camera needs a cone beam")
    require_flat(listed, f"a {tool} camera")
    return listed


def views_from_nanodrr(
    k_inv: ArrayLike, rt_inv: ArrayLike, sdd: ArrayLike, height: int, width: int
) -> tuple[View, ...]:
    """Return views in LPS, from the arguments of nanodrr's `render`.

    Args:
        k_inv: (B, 3, 3) inverse intrinsics. A batch of one is shared, here and below.
        rt_inv: (B, 4, 4) from the camera to the RAS world.
        sdd: (B,) source to detector, in mm.
        height: Rows.
        width: Columns.
    """
    shape = checked_shape("(height, width)", (height, width), ("rows", "columns"), "rays")
    rays, cameras = _as_batch("k_inv", k_inv, 3, 3), _cameras_in_lps("rt_inv", rt_inv)
    distances = _as_batch("sdd", sdd)
    positive_number("sdd", distances.min())
    sizes = (len(rays), len(cameras), len(distances))
    if len(set(sizes) - {1}) > 1:
        raise ContractError(f"k_inv, rt_inv and sdd have batches of {sizes}; one size, or 1, is needed")
    rays = distances[:, None, None] * cameras[:, :3, :3] @ rays @ _TO_NANODRR_PIXELS
    return views_from_rays(cameras[:, :3, 3], rays, shape)


def views_to_nanodrr(views: View | Iterable[View]) -> dict[str, Any]:
    """Return `k_inv`, `rt_inv` and `sdd` (NumPy batches), `height` and `width`, for nanodrr's `render`."""
    cones = _require_cone_views(views, "nanodrr")
    k_inv, rt_inv = np.empty((len(cones), 3, 3)), np.tile(np.eye(4), (len(cones), 1, 1))
    for index, view in enumerate(cones):
        intrinsics, rotation, _ = view_to_camera(view)
        k_inv[index] = np.linalg.inv(_TO_NANODRR_PIXELS @ intrinsics)
        rt_inv[index, :3] = np.column_stack([rotation.T, view._beam])
    distances = np.array([facing(view) @ np.subtract(view.origin_mm, view._beam) for view in cones])
    rt_inv, (height, width) = RAS_TO_LPS @ rt_inv, cones[0].shape
    return {"k_inv": k_inv, "rt_inv": rt_inv, "sdd": distances, "height": height, "width": width}


def _diffdrr_axes(orientation: str | None) -> Floats:
    return _DIFFDRR_AXES[None if orientation is None else one_of("orientation", orientation, ("AP", "PA"))]


def views_from_diffdrr(
    pose: ArrayLike,
    *,
    centre_mm: ArrayLike,
    sdd: float,
    height: int,
    delx: float,
    width: int | None = None,
    dely: float | None = None,
    x0: float = 0.0,
    y0: float = 0.0,
    reverse_x_axis: bool = True,
    orientation: str | None = "AP",
) -> tuple[View, ...]:
    """Return views in LPS, from DiffDRR's pose and the arguments that its `DRR` was made with.

    Args:
        pose: (B, 4, 4), the `.matrix` of DiffDRR's `RigidTransform`.
        centre_mm: DiffDRR's world origin, in LPS: `volume.grid.centre_mm`, or zero for a subject
            read with `center_volume=False`.
        sdd: Source to detector, in mm.
        height: Rows.
        delx: Column pitch, in mm.
        width: Columns; by default `height`.
        dely: Row pitch; by default `delx`.
        x0: As given to `DRR`. Its `detector.x0` reports the opposite sign.
        y0: Likewise.
        reverse_x_axis: As given to `DRR`.
        orientation: As given to `diffdrr.data.read`.
    """
    shape = (height, height if width is None else width)
    rows, columns = checked_shape("(height, width)", shape, ("rows", "columns"), "rays")
    across = positive_number("delx", delx) * (-1 if flag("reverse_x_axis", reverse_x_axis) else 1)
    down = -positive_number("dely", delx if dely is None else dely)
    x = finite_number("x0", x0) - (columns - 1) / 2 * across
    y = finite_number("y0", y0) - (rows - 1) / 2 * down
    detector = np.array([[across, 0, x], [0, down, y], [0, 0, positive_number("sdd", sdd)]])
    centre, cameras = finite_array("centre_mm", centre_mm, (3,)), _cameras_in_lps("pose", pose)[:, :3]
    rays = cameras[..., :3] @ _diffdrr_axes(orientation) @ detector
    return views_from_rays(cameras[..., 3] + centre, rays, (rows, columns))


def views_to_diffdrr(
    views: View | Iterable[View], *, centre_mm: ArrayLike, orientation: str | None = "AP"
) -> dict[str, Any]:
    """Return `pose` (B, 4, 4) and the keywords of DiffDRR's `DRR`, named as in `views_from_diffdrr`.

    The views must share one detector, whose axes are square to each other. Every pose is a rotation.
    """
    cones = _require_cone_views(views, "DiffDRR")
    reorient, centre = _diffdrr_axes(orientation), finite_array("centre_mm", centre_mm, (3,))
    poses, detectors = np.tile(np.eye(4), (len(cones), 1, 1)), []
    for pose, view in zip(poses, cones, strict=True):
        if abs(np.dot(view.u, view.v)) > 1e-6:
            raise ContractError("views holds a skewed detector; DiffDRR needs axes that are square")
        axes = np.column_stack([view.u, np.negative(view.v), facing(view)])
        handedness = np.sign(np.linalg.det(axes @ reorient))
        axes[:, 0] *= handedness
        source = np.array(view._beam)
        pose[:3] = np.column_stack([axes @ reorient.T, source - centre])
        detectors.append([*(view.centre_mm - source) @ axes, *view.spacing_mm, handedness])
    if not np.allclose(detectors, detectors[0], rtol=1e-6, atol=1e-4):
        raise ContractError(
            "views differ in distance, pitch, offset or mirroring; convert them one at a time"
        )
    x0, y0, sdd, delx, dely, handedness = map(float, detectors[0])
    height, width = cones[0].shape
    return {
        "pose": RAS_TO_LPS @ poses,
        "sdd": sdd,
        "height": height,
        "width": width,
        "delx": delx,
        "dely": dely,
        "x0": x0,
        "y0": y0,
        "reverse_x_axis": handedness < 0,
    }
