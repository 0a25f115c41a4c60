"""The views of DX, CR, XA and RF images, enhanced ones included (PS3.3 C.8.7.5, C.8.11.5 and C.8.19.6)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View, carm_view
from dpt.io._common.frame_tags import FrameTags, describe_changing, describe_nonzero
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError, missing_for_view
from dpt.io._geometry import field_of_view

# The primary angle that puts the detector against each side of the patient.
_PRIMARY_ANGLES = {"PA": 0.0, "LL": 90.0, "AP": 180.0, "RL": -90.0}
# The same views in ViewCodeSequence, by their SNOMED CT codes and the older SNOMED RT ones.
_VIEW_CODES = {
    **dict.fromkeys(("272479007", "R-40888", "R-10214"), "PA"),
    **dict.fromkeys(("399173006", "R-10236"), "LL"),
    **dict.fromkeys(("399348003", "R-10206"), "AP"),
    **dict.fromkeys(("399198007", "R-10232"), "RL"),
}
_DIGITAL_X_RAY = ("DX", "MG", "IO", "PX")
_TABLE_ANGLES = ("TableHorizontalRotationAngle", "TableHeadTiltAngle", "TableCradleTiltAngle")
_TABLE_POSITIONS = (
    *(f"Table{axis}PositionToIsocenter" for axis in "XYZ"),
    *(f"TableTop{axis}Position" for axis in ("Vertical", "Longitudinal", "Lateral")),
)
_UNAPPLIED = (
    "ColumnAngulation",
    "ColumnAngulationPatient",
    "DetectorPrimaryAngle",
    "DetectorSecondaryAngle",
    "PositionerIsocenterDetectorRotationAngle",
    "PixelDataAreaOriginRelativeToFOV",
    "PixelDataAreaRotationAngleRelativeToFOV",
    *_TABLE_ANGLES,
)


def _read_arm_angles(frames: Sequence[FrameTags]) -> Floats | None:
    """Return (primary, secondary) for each frame."""
    angles = np.empty((len(frames), 2))
    for axis, keyword in enumerate(("PositionerPrimaryAngle", "PositionerSecondaryAngle")):
        values = [frame.number(keyword) for frame in frames]
        if None in values:
            return None
        angles[:, axis] = values
        # A single increment is the change from frame to frame; one per frame is the offset from the first.
        if (steps := frames[0].numbers(f"{keyword}Increment")) is not None:
            if len(steps) not in (1, len(frames)):
                raise ContractError(
                    f"{keyword}Increment has {len(steps)} values; 1 or {len(frames)} is needed"
                )
            angles[:, axis] += steps * np.arange(len(frames)) if len(steps) == 1 else steps
    return angles


def _read_view_position(tags: FrameTags) -> str:
    codes = [str(item.get("CodeValue")) for item in tags.get("ViewCodeSequence") or []]
    return tags.word("ViewPosition") or next((_VIEW_CODES[code] for code in codes if code in _VIEW_CODES), "")


def _read_angles(frames: Sequence[FrameTags], reasons: list[str], notices: list[str]) -> Floats | None:
    """Return (primary, secondary) for each frame, or None with a reason where it is not plain."""
    first = frames[0]
    positioner, modality = first.word("PositionerType"), first.word("Modality")
    if modality in ("MG", "PX") or positioner in ("MAMMOGRAPHIC", "PANORAMIC"):
        reasons.append("the angles of a mammographic or panoramic positioner are not read")
        return None
    position = _read_view_position(first)
    primary, arm = _PRIMARY_ANGLES.get(position), _read_arm_angles(frames)
    # The angles are a C-arm's only where PositionerType is CARM. Plain XA has no such tag.
    may_be_arm = positioner == "CARM" or not (
        positioner or (modality in _DIGITAL_X_RAY and primary is not None)
    )
    if arm is not None and may_be_arm:
        if len(frames) > 1 and first.word("PositionerMotion") == "DYNAMIC" and not np.ptp(arm, axis=0).any():
            reasons.append("its positioner moves, but it does not say how")
            return None
        if primary is not None and np.cos(np.radians(arm[0, 0] - primary)) < 0.5:
            notices.append(
                f"its ViewPosition, {position}, disagrees with its positioner's angles and is not applied; "
                "if it is right, give `angles_deg`"
            )
        elif not positioner and modality in _DIGITAL_X_RAY:
            notices.append("the file has no PositionerType; its angles are taken to be a C-arm's")
        return arm
    if primary is None or (may_be_arm and first.number("PositionerPrimaryAngle")):
        if position and primary is None:
            reasons.append(f"its ViewPosition, {position}, does not fix the direction of the beam")
        elif first.get("PositionerIsocenterPrimaryAngle") is not None:
            reasons.append("its isocentre reference system, which belongs to the room, is not applied")
        return None
    notices += describe_nonzero(frames, "PositionerPrimaryAngle", "PositionerSecondaryAngle")
    return np.tile((primary, 0.0), (len(frames), 1))


def _read_distances(
    tags: FrameTags, options: GeometryOptions, reasons: list[str], notices: list[str]
) -> tuple[float | None, float | None]:
    """Return the distances from the source to the isocentre and to the detector."""
    far = options.source_to_detector_mm or tags.length("DistanceSourceToDetector")
    isocentre = options.source_to_isocentre_mm or tags.length("DistanceSourceToIsocenter")
    patient = tags.length("DistanceSourceToPatient")
    # In digital radiography, the distance to the patient and the magnification are those of the table.
    at_table = tags.word("Modality") in _DIGITAL_X_RAY
    if magnification := tags.length("EstimatedRadiographicMagnificationFactor"):
        near = patient if at_table else isocentre or patient
        far, patient = far or (near and near * magnification), patient or (far and far / magnification)
    if isocentre or not patient:
        return isocentre, far
    if not at_table and (not far or patient < far):
        return patient, far
    if at_table and (thickness := tags.length("BodyPartThickness")):
        notices.append(
            f"the isocentre is put half of BodyPartThickness, {thickness:g} mm, in front of the table"
        )
        return patient - thickness / 2, far
    reasons.append(
        f"its distance to the patient, {patient:g} mm, ends at the {'table' if at_table else 'detector'}, "
        "and the middle of the patient is nearer to the source"
    )
    return None, far


def _describe_unapplied(frames: Sequence[FrameTags], size_mm: Floats) -> list[str]:
    first = frames[0]
    notices = describe_nonzero(frames, *_UNAPPLIED) + describe_changing(frames, *_TABLE_POSITIONS)
    if any(map(first.number, _TABLE_POSITIONS)):
        notices.append(
            "its table position is not applied; images between which the table moved do not fit together"
        )
    steps = (first.numbers(f"Table{axis}Increment") for axis in ("Vertical", "Longitudinal", "Lateral"))
    moves = first.word("TableMotion") == "DYNAMIC" or any(step is not None and step.any() for step in steps)
    if len(frames) > 1 and moves:
        notices.append(
            "the table moves between frames, which is not applied; for exact views, give `geometry`"
        )
    properties = first.word("GeometricalProperties")
    intensifier = first.word("XRayReceptorType") == "IMG_INTENSIFIER" or first.length("IntensifierSize")
    if properties == "NON_UNIFORM" or (intensifier and not properties):
        notices.append("its pixels may be distorted, as by an image intensifier; a correction is not applied")
    return notices + field_of_view.describe_field_size(first, size_mm)


def read_positioner_views(
    frames: Sequence[FrameTags],
    shape: tuple[int, ...],
    pitches: Sequence[Any],
    options: GeometryOptions,
    notices: list[str],
) -> list[View]:
    """Return one view per frame, given each frame's (column pitch, row pitch) or None."""
    reasons: list[str] = []
    count, given = len(frames), options.angles_deg
    angles: Any = [given] * count if given else _read_angles(frames, reasons, notices)
    distances: list[Any] = [_read_distances(tags, options, reasons, notices) for tags in frames]
    nears, fars = zip(*distances, strict=True)
    complete = (None if None in values else values for values in (pitches, fars, nears))
    if missing := missing_for_view(*complete, angles):
        raise MissingArgumentError("; ".join(dict.fromkeys(reasons)), missing)
    views: list[View] = []
    described = None
    for tags, pitch, pair, (near, far) in zip(frames, pitches, angles, distances, strict=True):
        upright = carm_view(
            *pair,
            isocentre_mm=options.isocentre_mm or (0, 0, 0),
            source_to_isocentre_mm=near,
            source_to_detector_mm=far,
        )
        # An orientation that frames share is that of the first, and the detector then turns with the arm.
        orientation = id(tags.get("PatientOrientation")), field_of_view.read_field_transform(tags).tolist()
        if orientation != described:
            axes, described = (
                field_of_view.read_image_axes(tags, upright, options.mirror, notices),
                orientation,
            )
        u, v = axes @ (upright.u, upright.v)
        size_mm = np.multiply(shape[::-1], pitch)
        right, down = field_of_view.read_field_offset(tags, size_mm, notices) - (size_mm - pitch) / 2
        views.append(
            DetectorGeometry(upright.source_mm, upright.centre_mm + right * u + down * v, u, v, pitch, shape)
        )
    notices += _describe_unapplied(frames, np.multiply(shape[::-1], pitches[0]))
    return views
