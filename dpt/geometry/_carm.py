"""Views from clinical angles."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import checked_shape, finite_array, finite_number, positive_tuple
from dpt.geometry._trajectories import check_distances
from dpt.geometry._views import DetectorGeometry


def carm_view(
    primary_deg: float = 0.0,
    secondary_deg: float = 0.0,
    *,
    isocentre_mm: ArrayLike = (0.0, 0.0, 0.0),
    source_to_isocentre_mm: float = 850.0,
    source_to_detector_mm: float = 1020.0,
    shape: tuple[int, ...] = (512, 512),
    spacing_mm: ArrayLike = (0.8, 0.8),
    mirror: bool = False,
) -> DetectorGeometry:
    """Return the view of a C-arm around a patient in LPS coordinates.

    The angles place the detector, as in DICOM. At (0, 0) it is in front of the patient, which is a PA
    view. The image is as seen from the detector with the head up, so the patient's left is then on the
    right. An AP view, as radiologists hang it, is `carm_view(180, mirror=True)`.

    Args:
        primary_deg: Positive towards LAO, negative towards RAO.
        secondary_deg: Positive towards the head.
        isocentre_mm: The point that the arm turns about, which lands on the middle of the image.
        source_to_isocentre_mm: Distance along the central ray.
        source_to_detector_mm: Distance along the central ray.
        shape: (rows, columns).
        spacing_mm: (column pitch, row pitch).
        mirror: Show the image as seen from the source.
    """
    primary = np.radians(finite_number("primary_deg", primary_deg))
    secondary = np.radians(finite_number("secondary_deg", secondary_deg))
    to_isocentre, to_detector = check_distances(False, source_to_isocentre_mm, source_to_detector_mm)
    rows, columns = checked_shape("shape", shape, ("rows", "columns"), "rays")
    pitch = positive_tuple("spacing_mm", spacing_mm, 2)

    level = np.array([np.sin(primary), -np.cos(primary), 0.0])
    head = np.array([0.0, 0.0, 1.0])
    beam = np.cos(secondary) * level + np.sin(secondary) * head
    down = np.sin(secondary) * level - np.cos(secondary) * head
    right = np.cross(head, level) * (-1 if mirror else 1)
    source = finite_array("isocentre_mm", isocentre_mm, (3,)) - to_isocentre * beam
    corner = (columns - 1) / 2 * pitch[0] * right + (rows - 1) / 2 * pitch[1] * down
    return DetectorGeometry(source, source + to_detector * beam - corner, right, down, pitch, (rows, columns))
