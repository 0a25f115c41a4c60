"""Views on a circle or a helix about the z axis."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import checked_shape, finite_array, finite_number, flag, positive_number, positive_tuple
from dpt.contracts import ContractError
from dpt.geometry._steps import bend_detector
from dpt.geometry._views import View, make_views


def check_distances(
    parallel: bool, to_isocentre: float | None, to_detector: float | None
) -> tuple[float, float]:
    if parallel:
        if to_isocentre is not None or to_detector is not None:
            raise ContractError("a parallel beam has no source; leave its distances out")
        return 0.0, 0.0
    if to_isocentre is None or to_detector is None:
        raise ContractError(
            "a cone or fan beam needs source_to_isocentre_mm and source_to_detector_mm; "
            "for a parallel beam, pass parallel=True"
        )
    near = positive_number("source_to_isocentre_mm", to_isocentre)
    far = positive_number("source_to_detector_mm", to_detector)
    if far < near:
        raise ContractError(
            f"source_to_detector_mm is {far:g}; at least source_to_isocentre_mm ({near:g}) is needed"
        )
    return near, far


def circular_views(
    angles_deg: ArrayLike,
    *,
    shape: tuple[int, ...],
    spacing_mm: ArrayLike,
    source_to_isocentre_mm: float | None = None,
    source_to_detector_mm: float | None = None,
    parallel: bool = False,
    offset_mm: ArrayLike = (0.0, 0.0),
    isocentre_mm: ArrayLike = (0.0, 0.0, 0.0),
    detector_radius_mm: float | None = None,
    tilt_deg: float = 0.0,
) -> tuple[View, ...]:
    """Return the views of a scan about the z axis.

    At angle t the source lies along (sin t, -cos t, 0) from the isocentre, and the column index grows along
    (cos t, sin t, 0). Row 0 is at the top (+z). A fan beam is a detector of one row.

    Args:
        angles_deg: (V,), such as `np.arange(360)`. Falling angles turn the other way.
        shape: (rows, columns).
        spacing_mm: (column pitch, row pitch).
        source_to_isocentre_mm: Needed for a cone or fan beam.
        source_to_detector_mm: Needed for a cone or fan beam.
        parallel: Use a parallel beam, which takes no distances.
        offset_mm: How far the detector is moved towards higher columns and towards higher rows.
        isocentre_mm: The point of the axis that the beam aims at.
        detector_radius_mm: Makes the detector a cylinder about a line along z. The column pitch and offset
            are then lengths of arc. With `source_to_detector_mm` as the radius, it is centred on the source.
        tilt_deg: For laminography, the angle between the beam and the plane square to the axis. Source and
            detector turn about the column direction through the isocentre, the source upward if positive.
    """
    return helical_views(
        angles_deg,
        rise_per_turn_mm=0.0,
        shape=shape,
        spacing_mm=spacing_mm,
        source_to_isocentre_mm=source_to_isocentre_mm,
        source_to_detector_mm=source_to_detector_mm,
        parallel=parallel,
        offset_mm=offset_mm,
        isocentre_mm=isocentre_mm,
        detector_radius_mm=detector_radius_mm,
        tilt_deg=tilt_deg,
    )


def helical_views(
    angles_deg: ArrayLike,
    *,
    rise_per_turn_mm: float,
    shape: tuple[int, ...],
    spacing_mm: ArrayLike,
    source_to_isocentre_mm: float | None = None,
    source_to_detector_mm: float | None = None,
    parallel: bool = False,
    offset_mm: ArrayLike = (0.0, 0.0),
    isocentre_mm: ArrayLike = (0.0, 0.0, 0.0),
    detector_radius_mm: float | None = None,
    tilt_deg: float = 0.0,
) -> tuple[View, ...]:
    """Return the views of a helical scan about the z axis.

    Source and detector move by `rise_per_turn_mm` along z while the angle grows by 360 degrees, and pass the
    isocentre midway between the least and the greatest angle. The other arguments are those of
    `circular_views`.
    """
    angles = np.radians(finite_array("angles_deg", angles_deg))
    if angles.ndim != 1 or not angles.size:
        raise ContractError(
            f"angles_deg has shape {angles.shape}; one angle per view is needed, such as np.arange(360)"
        )
    near, far = check_distances(flag("parallel", parallel), source_to_isocentre_mm, source_to_detector_mm)
    radius = None if detector_radius_mm is None else positive_number("detector_radius_mm", detector_radius_mm)
    if radius and parallel:
        raise ContractError("a cylindrical detector needs a cone or fan beam; leave detector_radius_mm out")
    rows, columns = checked_shape("shape", shape, ("rows", "columns"), "rays")
    pitch = positive_tuple("spacing_mm", spacing_mm, 2)
    first_pixel = finite_array("offset_mm", offset_mm, (2,)) - np.multiply(pitch, (columns - 1, rows - 1)) / 2
    isocentre = finite_array("isocentre_mm", isocentre_mm, (3,))
    turns = (angles - (angles.min() + angles.max()) / 2) / (2 * np.pi)
    heights = finite_number("rise_per_turn_mm", rise_per_turn_mm) * turns

    if abs(finite_number("tilt_deg", tilt_deg)) >= 90:
        raise ContractError(f"tilt_deg is {tilt_deg:g}; an angle between -90 and 90 is needed")
    up, tilt, sines, cosines = np.array([0.0, 0.0, 1.0]), np.radians(tilt_deg), np.sin(angles), np.cos(angles)
    level, across = (
        np.column_stack([*xy, np.zeros(len(angles))]) for xy in ((-sines, cosines), (cosines, sines))
    )
    beams, downs = np.cos(tilt) * level - np.sin(tilt) * up, 0 - np.cos(tilt) * up - np.sin(tilt) * level
    sources = isocentre + heights[:, None] * up - near * beams
    apexes = sources + far * beams
    origins = apexes + first_pixel[0] * across + first_pixel[1] * downs
    parts = beams if parallel else sources, origins, across, downs, np.tile(pitch, (len(angles), 1))
    flat = make_views(parts, (rows, columns), parallel=parallel, radius_mm=None)
    return tuple(bend_detector(*pair, radius) for pair in zip(flat, apexes, strict=True)) if radius else flat
