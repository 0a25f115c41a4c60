"""The views that DICOM's standard tags describe."""

from __future__ import annotations

import numpy as np
from pydicom import Dataset

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View, carm_view
from dpt.geometry._steps import middle_of
from dpt.io._common.dicom_files import frame_tag
from dpt.io._common.geometry_options import GeometryOptions

# The primary angle that puts the detector against each side of the patient.
_VIEW_POSITIONS = {"PA": 0.0, "LL": 90.0, "AP": 180.0, "RL": -90.0}
# The letters for -x and +x, and so on, in LPS.
LETTERS = ("RL", "AP", "FH")


def _numbers(dataset: Dataset, frame: int, keyword: str) -> Floats:
    """Return a tag's numbers; none if it is absent or unreadable, so that it is asked for instead."""
    try:
        value = frame_tag(dataset, frame, keyword)
        numbers = np.array([] if value is None else value, dtype=np.float64, ndmin=1)
    except (TypeError, ValueError):
        return np.empty(0)
    return numbers if np.isfinite(numbers).all() else np.empty(0)


def _length(dataset: Dataset, frame: int, *keywords: str) -> float | None:
    found = [number for keyword in keywords for number in _numbers(dataset, frame, keyword) if number > 0]
    return float(found[0]) if found else None


def tagged_pitch(dataset: Dataset, notices: list[str]) -> tuple[float, ...] | None:
    """Return (column pitch, row pitch) at the detector. DICOM gives the row pitch first."""
    for keyword in ("ImagerPixelSpacing", "ImagePlanePixelSpacing", "PixelSpacing"):
        pitch = _numbers(dataset, 0, keyword)
        if pitch.shape != (2,) or pitch.min() <= 0:
            continue
        if keyword == "PixelSpacing":
            if dataset.get("PixelSpacingCalibrationType"):
                return None
            notices.append("the pitch is from PixelSpacing, which may be calibrated at the patient")
        return tuple(pitch[::-1].tolist())
    return None


def _angles(dataset: Dataset, frames: int) -> Floats | None:
    """Return (primary, secondary) for each frame."""
    if dataset.get("Modality") == "MG":
        # Mammography measures these angles about other axes.
        return None
    angles = np.empty((frames, 2))
    for axis, name in enumerate(("PositionerPrimaryAngle", "PositionerSecondaryAngle")):
        found = np.concatenate([_numbers(dataset, frame, name) for frame in range(frames)])
        if len(found) != frames:
            position = _VIEW_POSITIONS.get(str(dataset.get("ViewPosition")))
            return None if axis or position is None else np.tile((position, 0.0), (frames, 1))
        # One increment is the change from frame to frame; one a frame is the offset from the first angle.
        increments = _numbers(dataset, 0, f"{name}Increment")
        if len(increments) not in (0, 1, frames):
            raise ContractError(f"{name}Increment has {len(increments)} values; 1 or {frames} is needed")
        if len(increments) == 1:
            increments = increments * np.arange(frames)
        angles[:, axis] = found + increments if len(increments) else found
    if frames > 1 and dataset.get("PositionerMotion") == "DYNAMIC" and not np.ptp(angles, axis=0).any():
        return None
    return angles


def _direction(letters: object) -> Floats | None:
    """Return the rough direction that letters such as "LH" name, the main one first."""
    text = str(letters).strip().upper()
    if not text or set(text) - set("".join(LETTERS)):
        return None
    weights = {letter: 0.5**place for place, letter in enumerate(text)}
    return np.array([weights.get(high, 0.0) - weights.get(low, 0.0) for low, high in map(tuple, LETTERS)])


def _hanging(dataset: Dataset, view: View, notices: list[str]) -> Floats:
    """Return the signed 2x2 permutation from a C-arm view's (u, v) to the image's axes."""
    letters = dataset.get("PatientOrientation") or []
    wanted = [] if isinstance(letters, str) else [_direction(each) for each in letters]
    if len(wanted) != 2 or wanted[0] is None or wanted[1] is None:
        notices.append(
            "the file has no PatientOrientation; the image is taken as seen from the detector, head up"
        )
        return np.eye(2)
    overlap = np.array(wanted) @ np.array([view.u, view.v]).T
    straight = np.abs(overlap).trace() >= np.abs(overlap[::-1]).trace()
    chosen = overlap * (np.eye(2) if straight else np.eye(2)[::-1])
    if np.abs(chosen).max(axis=1).min() < 0.1:
        raise ContractError(
            f"its PatientOrientation, {'/'.join(letters)}, names a direction along the beam; "
            f"check `angles_deg`"
        )
    return np.sign(chosen)


def _distances(dataset: Dataset, frame: int, options: GeometryOptions) -> tuple[float | None, float | None]:
    far = options.source_to_detector_mm or _length(dataset, frame, "DistanceSourceToDetector")
    near = options.source_to_isocentre_mm or _length(
        dataset, frame, "DistanceSourceToIsocenter", "DistanceSourceToPatient"
    )
    if magnification := _length(dataset, frame, "EstimatedRadiographicMagnificationFactor"):
        return near or (far and far / magnification), far or (near and near * magnification)
    return near, far


def tagged_views(
    dataset: Dataset, shape: tuple[int, ...], pitch: tuple[float, ...] | None, options: GeometryOptions
) -> tuple[tuple[View, ...] | None, tuple[str, ...], list[str]]:
    """Return a view for each frame, or else the keywords that are missing; and notices."""
    frames, rows, columns = shape
    pitch = options.spacing_mm or pitch
    angles = (
        _angles(dataset, frames) if options.angles_deg is None else np.tile(options.angles_deg, (frames, 1))
    )
    distances = [_distances(dataset, frame, options) for frame in range(frames)]
    known = {
        "spacing_mm": pitch is not None,
        "source_to_detector_mm": all(far for _, far in distances),
        "source_to_isocentre_mm": all(near for near, _ in distances),
        "angles_deg": angles is not None,
    }
    if pitch is None or angles is None or not all(known.values()):
        return None, tuple(name for name, present in known.items() if not present), []
    notices: list[str] = []
    if frames > 1 and dataset.get("TableMotion") == "DYNAMIC":
        notices.append("the table moves between frames, which the views leave out")
    views, hanging = [], None
    for (primary, secondary), (near, far) in zip(angles, distances, strict=True):
        assert near and far
        upright = carm_view(
            primary,
            secondary,
            isocentre_mm=options.isocentre_mm or (0, 0, 0),
            source_to_isocentre_mm=near,
            source_to_detector_mm=far,
        )
        hanging = _hanging(dataset, upright, notices) if hanging is None else hanging
        u, v = hanging @ (upright.u, upright.v)
        origin = middle_of(upright) - (columns - 1) / 2 * pitch[0] * u - (rows - 1) / 2 * pitch[1] * v
        views.append(DetectorGeometry(upright.source_mm, origin, u, v, pitch, (rows, columns)))
    return tuple(views), (), notices
