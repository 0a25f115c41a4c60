"""How a DICOM image is turned, flipped and placed on its detector (PS3.3 C.7.6.1.1.1 and C.8.11.4.1.1)."""

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.frame_tags import FrameTags
from dpt.io._common.geometry_options import describe_default_orientation
from dpt.io._geometry.patient_directions import read_orientation


def read_field_transform(tags: FrameTags) -> Floats:
    """Return the stored image's (right, down) in terms of the physical detector's, as rows."""
    (angle,) = tags.numbers_or("FieldOfViewRotation", 0)
    if angle % 90:
        raise ContractError(f"its FieldOfViewRotation is {angle:g}; 0, 90, 180 or 270 is needed")
    # A clockwise quarter turn brings the top to the right. The flip comes after the turn.
    turn = np.linalg.matrix_power([[0.0, -1.0], [1.0, 0.0]], int(angle // 90) % 4)
    return turn * [[-1], [1]] if tags.word("FieldOfViewHorizontalFlip") == "YES" else turn


def read_image_axes(tags: FrameTags, upright: View, mirror: bool, notices: list[str]) -> Floats:
    """Return the signed 2x2 permutation from the (u, v) of a C-arm's view to the stored image's."""
    directions = read_orientation(tags)
    if directions is None:
        transform = read_field_transform(tags)
        when = (
            "" if np.array_equal(transform, np.eye(2)) else "before its field of view was turned or flipped, "
        )
        notices.append(
            f"the file has no usable PatientOrientation; {when}{describe_default_orientation(mirror)}"
        )
        return transform * [-1, 1] if mirror else transform
    # PatientOrientation describes the stored pixels, so any turn and flip are already in it.
    overlap = directions @ np.array([upright.u, upright.v]).T
    straight = np.abs(overlap).trace() >= np.abs(overlap[::-1]).trace()
    chosen = overlap * (np.eye(2) if straight else np.eye(2)[::-1])
    fit, letters = np.abs(chosen).max(axis=1).min(), "/".join(tags.words("PatientOrientation"))
    if fit < 0.1:
        raise ContractError(
            f"its PatientOrientation, {letters}, names a direction along the beam; check `angles_deg`"
        )
    if fit < 0.6:
        notices.append(
            f"its PatientOrientation, {letters}, fits the angles poorly; the image may be mirrored"
        )
    if mirror and np.linalg.det(chosen) > 0:
        notices.append(f"`mirror` had no effect, since the file gives its PatientOrientation, {letters}")
    return np.sign(chosen)


def read_field_offset(tags: FrameTags, size_mm: Floats, notices: list[str]) -> Floats:
    """Return the middle of the image from where the central ray lands, in mm to its right and down."""
    projection = tags.numbers("PositionOfIsocenterProjection", 2)
    origin, element = tags.numbers("FieldOfViewOrigin", 2), tags.pitch("DetectorElementSpacing")
    if projection is None or origin is None or element is None:
        if projection is not None or (origin is not None and origin.any()):
            notices.append(
                "the place of its field of view on the detector is not applied, since that takes "
                "FieldOfViewOrigin, PositionOfIsocenterProjection and DetectorElementSpacing; the beam is "
                "taken to meet the middle of the image"
            )
        return np.zeros(2)
    # Both tags count detector elements, rows first, from the centre of the first and before any turn or flip.
    transform = read_field_transform(tags)
    return transform @ ((origin - projection - 0.5)[::-1] * element + np.abs(transform.T) @ size_mm / 2)


def describe_field_size(tags: FrameTags, size_mm: Floats) -> list[str]:
    """Return a notice if the image, of (width, height) `size_mm`, does not fill its field of view."""
    for keyword in ("FieldOfViewDimensions", "FieldOfViewDimensionsInFloat"):
        field = tags.numbers(keyword, 2)
        # Devices disagree on the order, and round the numbers.
        if field is not None and field.all() and not np.allclose(np.sort(field), np.sort(size_mm), rtol=0.1):
            return [
                f"its pixels span {size_mm[1]:.0f} x {size_mm[0]:.0f} mm, and its {keyword}, {field[0]:g} x "
                f"{field[1]:g} mm, is not applied; it may have been cropped or resized, so check `spacing_mm`"
            ]
    return []
