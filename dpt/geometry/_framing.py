"""C-arm views that take in a whole volume."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import checked_shape, finite_array, positive_number, positive_tuple, whole_number
from dpt.contracts import ContractError, GeometryNotice, warn
from dpt.geometry._carm import carm_view
from dpt.geometry._views import DetectorGeometry
from dpt.volumes import GridSpec

# About where a chest is radiographed from. Closer, the faces of the volume's box show as wedges.
_USUAL_SOURCE_TO_ISOCENTRE_MM = 1500.0
_MARGIN = 1.02


def _choose_distances(
    reach: float, to_isocentre: float | None, to_detector: float | None
) -> tuple[float, float]:
    """Fill in the distances so that the detector clears a volume that extends `reach` along the beam."""
    clearance = math.ceil(reach * _MARGIN)
    if to_isocentre is None and to_detector is None:
        to_isocentre = max(_USUAL_SOURCE_TO_ISOCENTRE_MM, 4.0 * clearance)
    if to_detector is not None:
        to_detector = positive_number("source_to_detector_mm", to_detector)
        if to_isocentre is None:
            return max(to_detector - clearance, to_detector / 2), to_detector
    to_isocentre = positive_number("source_to_isocentre_mm", to_isocentre or 0.0)
    return to_isocentre, to_detector or to_isocentre + clearance


def framing_views(
    grid: GridSpec,
    angles_deg: ArrayLike,
    *,
    mirror: bool = False,
    source_to_isocentre_mm: float | None = None,
    source_to_detector_mm: float | None = None,
    shape: tuple[int, ...] | None = None,
    spacing_mm: ArrayLike | None = None,
    longest_side: int = 1024,
) -> tuple[DetectorGeometry, ...]:
    """Return C-arm views about the grid's centre. Whatever is not given is chosen so that all of it shows.

    Args:
        grid: The volume's grid, in LPS.
        angles_deg: (primary, secondary) for each view, (V, 2), or one such pair. All views share their
            distances and detector.
        mirror: As for `carm_view`.
        source_to_isocentre_mm: By default 1500, or more for a large volume.
        source_to_detector_mm: By default the detector just clears the volume.
        shape: (rows, columns).
        spacing_mm: (column pitch, row pitch), or one number.
        longest_side: In pixels, when neither `shape` nor `spacing_mm` is given.
    """
    if not isinstance(grid, GridSpec):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec, such as volume.grid, is needed")
    pairs = np.atleast_2d(finite_array("angles_deg", angles_deg))
    if pairs.shape[1:] != (2,) or not pairs.size:
        raise ContractError(f"angles_deg has shape {np.shape(angles_deg)}; (2,) or (V, 2) is needed")
    # The corners in each view's own axes: down the rows, along the columns and along the beam.
    bare = [carm_view(*angles, shape=(1, 1)) for angles in pairs]
    axes = np.array([(view.v, view.u, np.cross(view.v, view.u)) for view in bare])
    corners = np.einsum("vij,cj->vci", axes, grid.corners_mm - grid.centre_mm)
    reach = float(np.abs(corners[..., 2]).max())
    to_isocentre, to_detector = _choose_distances(reach, source_to_isocentre_mm, source_to_detector_mm)

    pitch = None
    if spacing_mm is not None:
        pitch = np.resize(finite_array("spacing_mm", spacing_mm, (), (1,), (2,)), 2)
        positive_tuple("spacing_mm", pitch, 2)
    if shape is None or pitch is None:
        if to_isocentre <= reach:
            raise ContractError(
                f"the source is {to_isocentre:g} mm from the isocentre and the volume reaches "
                f"{reach:.4g} mm; move it back, or give the detector's size and its pixels' size"
            )
        # A box is its own mirror image through its centre, so the beam's sign does not matter.
        slopes = np.abs(corners[..., :2]) / (to_isocentre + corners[..., 2:])
        extent = 2 * _MARGIN * to_detector * slopes.max(axis=(0, 1))
        if pitch is None:
            sizes = (
                (whole_number("longest_side", longest_side),) * 2
                if shape is None
                else checked_shape("shape", shape, ("rows", "columns"), "rays")
            )
            pitch = np.full(2, (extent / sizes).max())
        if shape is None:
            # Too many pixels are refused below, but infinity cannot be rounded.
            counts = extent / np.maximum(pitch[::-1], 1e-15 * extent)
            shape = tuple(max(math.ceil(round(count, 6)), 1) for count in counts)
    views = tuple(
        carm_view(
            *angles,
            isocentre_mm=grid.centre_mm,
            source_to_isocentre_mm=to_isocentre,
            source_to_detector_mm=to_detector,
            shape=shape,
            spacing_mm=pitch,
            mirror=mirror,
        )
        for angles in pairs
    )
    for end, room in (("source", to_isocentre), ("detector", to_detector - to_isocentre)):
        if room < reach:
            warn(
                GeometryNotice(
                    f"the {end} is {room:g} mm from the isocentre and the volume reaches {reach:.4g} mm; "
                    f"anything beyond the {end} is not in the image"
                )
            )
    return views
