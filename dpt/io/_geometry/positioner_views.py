"""The views of DX, CR, XA and RF images, enhanced ones included (PS3.3 C.8.7.4 to 6, C.8.11.5 and C.8.19.6).

The room's axes are the LPS of a patient who lies head first and supine, on a table that is not turned.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View, carm_view
from dpt.io._common.dicom_files import Tags
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError, missing_for_view
from dpt.io._common.reading import note
from dpt.io._geometry import field_of_view
from dpt.io._geometry.patient_directions import find_table_axes

# The primary angle that puts the detector against each side of the patient.
_PRIMARY_ANGLES = {"PA": 0.0, "LL": 90.0, "AP": 180.0, "RL": -90.0}
# The same views in ViewCodeSequence, by their SNOMED CT codes and the older SNOMED RT ones.
_VIEW_CODES = {"272479007": "PA", "399173006": "LL", "399348003": "AP", "399198007": "RL"}
_VIEW_CODES |= {"R-40888": "PA", "R-10214": "PA", "R-10236": "LL", "R-10206": "AP", "R-10232": "RL"}
_DIGITAL_X_RAY = ("DX", "MG", "IO", "PX")
_TABLE_ANGLES = ("TableHorizontalRotationAngle", "TableHeadTiltAngle", "TableCradleTiltAngle")
# Along x, y and z. The standard names them as seen from the side of the table.
_TABLE_AXES = ("Longitudinal", "Vertical", "Lateral")
_TABLE_TOP = [f"TableTop{axis}Position" for axis in _TABLE_AXES]
_TABLE_IN_ROOM = [f"Table{axis}PositionToIsocenter" for axis in "XYZ"]
# The standard's text does not say from which side these are seen.
_UNFIXED = (
    "PositionerIsocenterDetectorRotationAngle",
    "PixelDataAreaRotationAngleRelativeToFOV",
    "PixelDataAreaOriginRelativeToFOV",
)
# A positioner's readings waver by less than this, in degrees or mm.
_STEADY = 0.3


def _read_arm_angles(frames: Sequence[Tags], system: str = "") -> Floats | None:
    """Return (primary, secondary) for each frame: about the patient, or in the "Isocenter" `system`."""
    keywords = [f"Positioner{system}{axis}Angle" for axis in ("Primary", "Secondary")]
    angles = np.array([[*map(tags.number, keywords)] for tags in frames], np.float64)
    for column, keyword in zip(angles.T, () if system else keywords, strict=False):
        # A single increment is the change from frame to frame; one per frame is the offset from the first.
        if len(steps := frames[0].numbers(f"{keyword}Increment") or [0]) not in (1, len(frames)):
            raise ContractError(f"{keyword}Increment has {len(steps)} values; 1 or {len(frames)} is needed")
        column += np.multiply(steps, np.arange(len(frames)) if len(steps) == 1 else 1)
    return None if np.isnan(angles).any() else angles


def _read_angles(frames: Sequence[Tags]) -> tuple[Floats | None, bool]:
    """Return each frame's (primary, secondary) if known, and whether they aim the detector alone."""
    first, arm = frames[0], _read_arm_angles(frames)
    positioner, is_digital = first.word("PositionerType"), first.word("Modality") in _DIGITAL_X_RAY
    if first.word("Modality") in ("MG", "PX") or positioner in ("MAMMOGRAPHIC", "PANORAMIC"):
        note("the angles of a mammographic or panoramic positioner are not read")
        return None, False
    codes = (_VIEW_CODES.get(str(item.get("CodeValue")), "") for item in first.get("ViewCodeSequence") or [])
    primary = _PRIMARY_ANGLES.get(position := first.word("ViewPosition") or max(codes, default=""))
    # The angles are a C-arm's only where PositionerType is CARM. Plain XA has no such tag.
    may_be_arm = positioner == "CARM" or not (positioner or (is_digital and primary is not None))
    if arm is not None and may_be_arm:
        if len(frames) > 1 and first.word("PositionerMotion") == "DYNAMIC" and not np.ptp(arm, axis=0).any():
            note("its positioner moves, but it does not say how")
            return None, False
        if primary is not None and np.cos(np.radians(arm[0, 0] - primary)) < 0.5:
            note(
                f"its ViewPosition, {position}, disagrees with its positioner's angles and is not applied; "
                "if it is right, give `angles_deg`"
            )
        elif is_digital and not positioner:
            note("the file has no PositionerType; its angles are taken to be a C-arm's")
        return arm, False
    if primary is None or (may_be_arm and first.number("PositionerPrimaryAngle")):
        if position and primary is None:
            note(f"its ViewPosition, {position}, does not fix the direction of the beam")
        return None, False
    if first.number("PositionerPrimaryAngle") or first.number("PositionerSecondaryAngle"):
        note("its positioner is no C-arm, so its angles are not applied; if it is one, give `angles_deg`")
    return np.tile((primary, 0.0), (len(frames), 1)), True


def _read_distances(tags: Tags, options: GeometryOptions) -> tuple[float | None, float | None]:
    """Return the distances from the source to the detector and to the isocentre, along the central ray."""
    far = options.source_to_detector_mm or tags.length("DistanceSourceToDetector")
    isocentre = options.source_to_isocentre_mm or tags.length("DistanceSourceToIsocenter")
    # In digital radiography, the distance to the patient and the magnification are those of the table.
    patient, at_table = tags.length("DistanceSourceToPatient"), tags.word("Modality") in _DIGITAL_X_RAY
    if magnification := tags.length("EstimatedRadiographicMagnificationFactor"):
        near = patient if at_table else isocentre or patient
        far, patient = far or (near and near * magnification), patient or (far and far / magnification)
    if isocentre or not patient or not (at_table or (far and patient >= far)):
        return far, isocentre or patient
    if at_table and (thickness := tags.length("BodyPartThickness")):
        note(f"the isocentre is put half of BodyPartThickness, {thickness:g} mm, in front of the table")
        return far, patient - thickness / 2
    note(
        f"its distance to the patient, {patient:g} mm, ends at the {'table' if at_table else 'detector'}, "
        "and the middle of the patient is nearer to the source"
    )
    return far, None


def read_table(tags: Tags) -> tuple[Floats, Floats, Floats]:
    """Return the rotations from the room to the table and on to the patient, and the table's place.

    The second is NaN without a PatientPosition. The place is in mm along the table's own axes.
    """
    lying, supine = find_table_axes(tags.word("PatientPosition")), find_table_axes("HFS")
    lying = np.full((3, 3), np.nan) if lying is None or supine is None else lying @ supine.T
    turn = Rotation.from_euler("YXZ", tags.optional(*_TABLE_ANGLES) * (1, 1, -1), degrees=True).as_matrix().T
    is_in_room = tags.get(_TABLE_IN_ROOM[0]) is not None
    return turn, lying, turn @ tags.optional(*_TABLE_IN_ROOM) if is_in_room else tags.optional(*_TABLE_TOP)


def follow_table(lyings: Floats, places: Floats) -> Floats:
    """Return the isocentre's moves in the patient since the first of `read_table`'s places, or NaN."""
    moves = places[0] - places
    return np.einsum("nij,nj->ni", lyings, moves) if np.abs(moves).max() > _STEADY else np.zeros_like(moves)


def _read_table_steps(first: Tags, count: int) -> Floats | float:
    """Return the table's moves that a plain angiogram gives, in the patient's frame; NaN if unknown."""
    steps = [first.numbers(f"Table{axis}Increment") for axis in _TABLE_AXES]
    if count == 1 or not (any(map(any, steps)) or first.word("TableMotion") == "DYNAMIC"):
        return 0
    # They follow the positioner's angles, but not for a patient on one side. The vertical one has no sign.
    if {*map(len, steps)} - {0} != {count} or any(steps[1]) or "D" in first.word("PatientPosition"):
        return np.nan
    return np.transpose([one or [0] * count for one in steps])


def _read_tilt(tags: Tags, image_axes: Floats, upright: Floats) -> Rotation:
    """Return the turn from the detector's normal to the central ray. `upright` has a C-arm's u, v and ray."""
    primary, secondary = np.tan(np.radians(tags.optional("DetectorPrimaryAngle", "DetectorSecondaryAngle")))
    lean, first_in = (primary, -secondary) @ image_axes, tags.word("PatientPosition")[:2]
    to_head, to_table_head = tags.optional("ColumnAngulationPatient", "ColumnAngulation")
    if not lean.any() and tags.word("PositionerType") != "CARM":
        if to_table_head and not to_head and first_in not in ("HF", "FF"):
            note("its ColumnAngulation is toward the head of the table, where the patient's is taken to be")
        lean = -np.tan(np.radians(to_head or to_table_head * (-1 if first_in == "FF" else 1))) * upright[1]
    return Rotation.align_vectors(upright[2] + lean, upright[2])[0]


def _find_set(frames: Sequence[Tags], keywords: Sequence[str]) -> list[str]:
    """Return those of the tags that are not zero in some frame, each with its largest value."""
    most = (max([0, *(n for tags in frames for n in tags.numbers(one))], key=abs) for one in keywords)
    return [f"{one}, {value:g}" for one, value in zip(keywords, most, strict=True) if abs(value) > _STEADY]


def read_positioner_views(
    frames: Sequence[Tags], shape: tuple[int, ...], pitches: Sequence[Any], options: GeometryOptions
) -> list[View]:
    """Return one view per frame, given each frame's (column pitch, row pitch) or None."""
    first, given = frames[0], options.angles_deg
    turns, lyings, places = map(np.array, zip(*map(read_table, frames), strict=True))
    rooms, moves = lyings @ turns, follow_table(lyings, places) - _read_table_steps(first, len(frames))
    if np.isnan(moves).any():
        note("its table moves, and which way is not fixed by its PatientPosition or by the standard")
        raise MissingArgumentError("", ["geometry"])
    if places[0].any():
        note("its table position is not applied, except between images that are loaded together")
    angles: Any
    angles, is_of_detector = ([given] * len(frames), False) if given else _read_angles(frames)
    # Angles about the patient leave open how a turned table rolls the image. Those in the room fix that too.
    turned, in_room = _find_set(frames, _TABLE_ANGLES), _read_arm_angles(frames, "Isocenter")
    if in_room is not None and not given and (angles is None or turned) and not np.isnan(rooms).any():
        angles, is_of_detector, turned = in_room, False, []
    else:
        rooms[:] = np.eye(3)
    for tag in turned + _find_set(frames, _UNFIXED):
        note(f"its {tag}, turns or moves the image in a way that it does not fix, and is not applied")
        angles = angles if given else None
    distances: list[Any] = [_read_distances(tags, options) for tags in frames]
    complete = (None if None in values else values for values in (pitches, *zip(*distances, strict=True)))
    if missing := missing_for_view(*complete, angles):
        raise MissingArgumentError("", missing)
    views: list[View] = []
    described = None
    for index, (tags, pitch, (far, near)) in enumerate(zip(frames, pitches, distances, strict=True)):
        arm = carm_view(*angles[index], source_to_isocentre_mm=near, source_to_detector_mm=far)
        upright = np.array([arm.u, arm.v, np.divide(arm.source_mm, -near)]) @ rooms[index].T
        # An orientation that frames share is that of the first, and the detector then turns with the arm.
        orientation = id(tags.get("PatientOrientation")), field_of_view.read_field_transform(tags).tolist()
        if orientation != described:
            axes, described = field_of_view.read_image_axes(tags, upright[:2], options.mirror), orientation
        plane, ray = axes @ upright[:2], upright[2]
        tilt = _read_tilt(tags, plane, upright)
        plane, ray = (plane, tilt.apply(ray)) if is_of_detector else (tilt.apply(plane, inverse=True), ray)
        size_mm = np.multiply(shape[::-1], pitch)
        corner = (field_of_view.read_field_offset(tags, size_mm) - (size_mm - pitch) / 2) @ plane
        source = moves[index] + (options.isocentre_mm or 0) - near * ray
        views.append(DetectorGeometry(source, source + far * ray + corner, plane[0], plane[1], pitch, shape))
    properties = first.word("GeometricalProperties")
    intensifier = first.word("XRayReceptorType") == "IMG_INTENSIFIER" or first.length("IntensifierSize")
    if properties == "NON_UNIFORM" or (intensifier and not properties):
        note("its pixels may be distorted, as by an image intensifier; a correction is not applied")
    return views
