"""A DICOM image on its detector: pitch, turn, flip and place (PS3.3 10.7.1, C.7.6.1.1.1 and C.8.11.4.1.1)."""

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.dicom_files import Tags
from dpt.io._common.geometry_options import describe_default_orientation
from dpt.io._common.reading import note
from dpt.io._geometry.patient_directions import read_orientation

_DETECTOR_PITCHES = ("ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")


def read_pitch(tags: Tags) -> tuple[float, ...] | None:
    """Return (column pitch, row pitch) at the detector."""
    patient, keyword = tags.pitch("PixelSpacing"), next(filter(tags.pitch, _DETECTOR_PITCHES), "")
    detector = tags.pitch(keyword) if keyword else None
    if patient is None or (detector is None and tags.get("PixelSpacingCalibrationType")):
        return detector
    if detector is None:
        note("the pitch is from PixelSpacing, which may be calibrated at the patient")
        return patient
    # Calibration for magnification can only make pixels smaller, seldom by half, and alike both ways.
    least, most = np.sort(np.divide(patient, detector))
    if not 0.55 <= least <= 1.02 or most > 1.02 * least:
        note(
            f"its PixelSpacing, {patient[0]:g} x {patient[1]:g} mm, is far from its {keyword}, "
            f"{detector[0]:g} x {detector[1]:g} mm, as in a resized image; "
            f"{keyword if least > 1.02 else 'PixelSpacing'} is not applied; if wrong, give `spacing_mm`"
        )
    return patient if least > 1.02 else detector


def read_field_transform(tags: Tags) -> Floats:
    """Return the stored image's (right, down) in terms of the physical detector's, as rows."""
    if (angle := tags.optional("FieldOfViewRotation")[0]) % 90:
        raise ContractError(f"its FieldOfViewRotation is {angle:g}; 0, 90, 180 or 270 is needed")
    # A clockwise quarter turn brings the top to the right. The flip comes after the turn.
    turn = np.linalg.matrix_power([[0.0, -1.0], [1.0, 0.0]], int(angle // 90) % 4)
    return turn * [[-1], [1]] if tags.word("FieldOfViewHorizontalFlip") == "YES" else turn


def read_image_axes(tags: Tags, upright: Floats, mirror: bool) -> Floats:
    """Return the signed 2x2 permutation from a C-arm's `upright` (u, v) to the stored image's."""
    if (directions := read_orientation(tags)) is None:
        transform = read_field_transform(tags)
        when = "" if transform.trace() == 2 else "before its field of view was turned or flipped, "
        note(f"the file has no usable PatientOrientation; {when}{describe_default_orientation(mirror)}")
        return transform * [-1, 1] if mirror else transform
    # PatientOrientation describes the stored pixels, so any turn and flip are already in it.
    overlap, letters = directions @ upright.T, "/".join(tags.words("PatientOrientation"))
    stated = f"its PatientOrientation, {letters}"
    chosen = max(overlap * np.eye(2), overlap * np.eye(2)[::-1], key=lambda part: np.abs(part).sum())
    if (fit := np.abs(chosen).max(axis=1).min()) < 0.1:
        raise ContractError(f"{stated}, names a direction along the beam; check `angles_deg`")
    if fit < 0.6:
        note(f"{stated}, fits the angles poorly; the image may be mirrored")
    if mirror and np.linalg.det(chosen) > 0:
        note(f"`mirror` had no effect, since the file gives {stated}")
    return np.sign(chosen)


def read_field_offset(tags: Tags, size_mm: Floats) -> Floats:
    """Return the middle of an image of (width, height) from the central ray, in mm to its right and down."""
    for keyword in ("FieldOfViewDimensions", "FieldOfViewDimensionsInFloat"):
        # Devices disagree on the order, and round the numbers.
        if (field := tags.pitch(keyword)) and not np.allclose(np.sort(field), np.sort(size_mm), rtol=0.1):
            note(
                f"its pixels span {size_mm[1]:.0f} x {size_mm[0]:.0f} mm, and its {keyword}, {field[1]:g} x "
                f"{field[0]:g} mm, is not applied; it may have been cropped or resized, so check `spacing_mm`"
            )
    projection, origin = tags.numbers("PositionOfIsocenterProjection"), tags.numbers("FieldOfViewOrigin")
    if len(projection) == len(origin) == 2 and (element := tags.pitch("DetectorElementSpacing")):
        # Both count detector elements, rows first, from the centre of the first and before any turn or flip.
        transform, corner = read_field_transform(tags), np.subtract(origin, projection)[::-1] - 0.5
        return transform @ (corner * element + np.abs(transform.T) @ size_mm / 2)
    if projection or any(origin):
        note(
            "the place of its field of view on the detector is not applied, since that takes "
            "FieldOfViewOrigin, PositionOfIsocenterProjection and DetectorElementSpacing; the beam is "
            "taken to meet the middle of the image"
        )
    return np.zeros(2)
