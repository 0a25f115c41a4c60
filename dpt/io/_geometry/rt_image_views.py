"""The views of RT Images (PS3.3 C.8.8.2), through the coordinate systems of IEC 61217.

In the room's fixed system, X is to the right of someone facing the gantry, Y is towards the gantry and Z is
up. Every other system equals it while its angles are zero, and every turn is right-handed.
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
from dpt.io._geometry.patient_directions import find_table_axes, read_orientation

_COUCH_ANGLES = ("PatientSupportAngle", "TableTopEccentricAngle", "TableTopPitchAngle", "TableTopRollAngle")
_COUCH_POSITIONS = [f"TableTop{axis}Position" for axis in ("Lateral", "Longitudinal", "Vertical")]
# Along the receptor's X and against its Y, which is a beam's eye view.
_DEFAULT_ORIENTATION = (1.0, 0.0, 0.0, 0.0, -1.0, 0.0)


def _rotation(axes: str, *degrees: float) -> Floats:
    """Return the axes, as columns, of a system that turns about each of its own `axes` in order."""
    return Rotation.from_euler(axes, degrees if len(axes) > 1 else degrees[0], degrees=True).as_matrix()


def _read_gantry_axes(tags: Tags, options: GeometryOptions) -> Floats | None:
    """Return the gantry's axes in the patient's frame, as columns. Its Z points to the source."""
    table, gantry = find_table_axes(position := tags.word("PatientPosition")), tags.number("GantryAngle")
    if options.angles_deg:
        view = carm_view(*options.angles_deg, mirror=True)
        # The top of the image is the gantry's side, where the head is unless the feet go first.
        x, y = np.array([view.u, np.negative(view.v)]) * (-1 if position[:2] == "FF" else 1)
        return np.column_stack([x, y, np.cross(x, y)])
    if gantry is None:
        return None
    if table is None:
        note(
            "it has no PatientPosition that says how the patient lies (head first and supine, with the couch "
            f"at 0, its angles would be {gantry % 360 - 180:g} and 0)"
        )
        return None
    support, eccentric, pitch, roll = tags.optional(*_COUCH_ANGLES)
    couch = _rotation("ZXY", support + eccentric, pitch, roll)
    return table @ couch.T @ _rotation("YX", gantry, *tags.optional("GantryPitchAngle"))


def _read_distances(tags: Tags) -> tuple[float | None, float | None]:
    """Return the distances from the source to the isocentre and to the image plane."""
    near, far = tags.length("RadiationMachineSAD"), tags.length("RTImageSID")
    height = tags.require("XRayImageReceptorTranslation", 3, (0, 0, 0))[2]
    if near and height:
        far = far or near - height
        if abs(near - height - far) > 1:
            note(
                f"the z of its XRayImageReceptorTranslation, {height:g} mm, disagrees with its RTImageSID "
                "and is not applied; if it is right, give `source_to_detector_mm`"
            )
    return near, far


def _read_image_plane(tags: Tags, span_mm: Floats) -> Floats:
    """Return the first pixel, u and v in the receptor's system, as rows. `span_mm` reaches the last pixel."""
    tilted = tags.word("RTImagePlane") == "NON_NORMAL"
    if tilted and tags.get("RTImageOrientation") is None:
        raise ContractError("its RTImagePlane is NON_NORMAL, but it has no RTImageOrientation")
    axes = tags.require("RTImageOrientation", 6, _DEFAULT_ORIENTATION).reshape(2, 3)
    if not np.allclose(axes @ axes.T, np.eye(2), atol=0.01):
        raise ContractError("its RTImageOrientation is not two perpendicular unit vectors; export it again")
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    to_middle = span_mm @ axes / 2
    if tags.get("RTImagePosition") is None:
        note("the file has no RTImagePosition; the image is taken to be centred on the receptor")
        return np.vstack([-to_middle, axes])
    x, y = tags.require("RTImagePosition", 2)
    # C.8.8.2.7 gives the position before a tilted plane is turned. It is silent on a normal plane whose
    # image is turned or flipped, where the two readings put the image far apart.
    corner, literal = x * axes[0] - y * axes[1], np.array([x, y, 0.0])
    if not tilted and not np.allclose(corner, literal, atol=0.01):
        corner = min(literal, corner, key=lambda first: float(np.linalg.norm(first + to_middle)))
        note(
            "its RTImagePosition may hold before or after its RTImageOrientation; the reading that keeps the "
            "image nearer to the middle of the receptor is taken"
        )
    return np.vstack([corner, axes])


def _place_receptor(tags: Tags, shape: tuple[int, ...], pitch: tuple[float, ...], far: float) -> Floats:
    """Return the ray from the source to the first pixel, u and v, as rows in the gantry's system."""
    plane = _read_image_plane(tags, np.subtract(shape[::-1], 1) * pitch)
    plane = plane @ _rotation("Z", *tags.optional("XRayImageReceptorAngle")).T
    plane[0] += (*tags.require("XRayImageReceptorTranslation", 3, (0, 0, 0))[:2], -far)
    return plane


def project_to_collimator(tags: Tags, shape: tuple[int, ...]) -> Floats | None:
    """Return each pixel's (x, y) as jaw positions are given, (2, rows, columns); or None if it is unknown.

    That is in the beam limiting device's system, in mm at the isocentre.
    """
    (near, far), pitch = _read_distances(tags), tags.pitch("ImagePlanePixelSpacing")
    if not (near and far and pitch):
        return None
    collimator = _rotation("Z", *tags.optional("BeamLimitingDeviceAngle"))
    first, u, v = (_place_receptor(tags, shape, pitch, far) @ collimator)[..., None, None]
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    rays = first + columns * pitch[0] * u + rows * pitch[1] * v
    return rays[:2] * (-near / rays[2])


def _read_isocentre(tags: Tags, options: GeometryOptions) -> Floats:
    given = options.isocentre_mm
    if tags.get("IsocenterPosition") is None or (given and options.angles_deg):
        if not given:
            note("the file has no IsocenterPosition; the isocentre is put at the origin")
        return np.array(given or (0.0, 0.0, 0.0))
    own = tags.require("IsocenterPosition", 3)
    if given and not np.allclose(given, own, atol=0.01):
        note(
            f"the isocentre is the file's own, ({own[0]:g}, {own[1]:g}, {own[2]:g}) mm in the planning CT; "
            "to aim the view anew, give `angles_deg`"
        )
    return own


def read_rt_image_views(
    frames: Sequence[Tags], shape: tuple[int, ...], pitches: Sequence[Any], options: GeometryOptions
) -> list[View]:
    """Return one view per frame in the patient's frame, given each (column pitch, row pitch) or None."""
    first, exposures = frames[0], frames[0].get("ExposureSequence") or []
    if len(angles := {item.get("GantryAngle") for item in exposures} - {None}) > len(frames):
        note("its exposures were made at several gantry angles; the later ones are not applied")
    elif len(angles) > 1 and len(exposures) < len(frames):
        note("its gantry turns, but it gives no angle for some frames")
        raise MissingArgumentError("", ["geometry"])
    places = np.array([[*map(tags.number, _COUCH_POSITIONS)] for tags in frames], np.float64)
    table, moves = find_table_axes(first.word("PatientPosition")), np.nan_to_num(places - places[0])
    if table is None and moves.any():
        note("its table moves, and it has no PatientPosition that says how the patient lies on it")
        raise MissingArgumentError("", ["geometry"])
    views: list[View] = []
    for tags, pitch, move in zip(frames, pitches, moves if table is None else moves @ table.T, strict=True):
        gantry, (near, far) = _read_gantry_axes(tags, options), _read_distances(tags)
        near, far = options.source_to_isocentre_mm or near, options.source_to_detector_mm or far
        if gantry is None or not (pitch and near and far):
            raise MissingArgumentError("", missing_for_view(pitch, far, near, gantry))
        source = _read_isocentre(tags, options) - move + near * gantry[:, 2]
        ray, u, v = _place_receptor(tags, shape, pitch, far) @ gantry.T
        if far < near + 1:
            # A DRR, or an image scaled to the isocentre, has its plane in the patient, where rays would end.
            ray, pitch = ray * 2 * near / far, tuple(size * 2 * near / far for size in pitch)
            note(f"its image plane is in the patient, so it was moved along the rays to {2 * near:g} mm")
        views.append(DetectorGeometry(source, source + ray, u, v, pitch, shape))
    directions = read_orientation(first)
    if directions is not None and np.sum(directions * [views[0].u, views[0].v], axis=1).min() < 0:
        note("its PatientOrientation disagrees with the machine's angles, and is not applied")
    if options.mirror and not options.angles_deg:
        note("`mirror` had no effect, since an RT Image gives its own orientation")
    return views
