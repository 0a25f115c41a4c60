"""The views of RT Images (PS3.3 C.8.8.2), through the coordinate systems of IEC 61217.

In the room's fixed system, X is to the right of someone facing the gantry, Y is towards the gantry and Z is
up. Every other system equals it while its angles are zero, and every turn is right-handed.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View, carm_view
from dpt.io._common.frame_tags import FrameTags, describe_changing
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError, missing_for_view
from dpt.io._geometry.patient_directions import find_table_axes, read_orientation

_COUCH_ANGLES = ("PatientSupportAngle", "TableTopEccentricAngle", "TableTopPitchAngle", "TableTopRollAngle")
# Along the receptor's X and against its Y, which is a beam's eye view.
_DEFAULT_ORIENTATION = (1.0, 0.0, 0.0, 0.0, -1.0, 0.0)


def _rotation(axes: str, *degrees: float) -> Floats:
    """Return the axes, as columns, of a system that turns about each of its own `axes` in order."""
    return Rotation.from_euler(axes, degrees if len(axes) > 1 else degrees[0], degrees=True).as_matrix()


def _read_gantry_axes(tags: FrameTags, options: GeometryOptions, reasons: list[str]) -> Floats | None:
    """Return the gantry's axes in the patient's frame, as columns. Its Z points to the source."""
    table, gantry = find_table_axes(tags.word("PatientPosition")), tags.number("GantryAngle")
    if options.angles_deg:
        view = carm_view(*options.angles_deg, mirror=True)
        # The top of the image is the gantry's side, where the head is unless the feet go first.
        x, y = np.array([view.u, np.negative(view.v)]) * (
            -1 if tags.word("PatientPosition")[:2] == "FF" else 1
        )
        return np.column_stack([x, y, np.cross(x, y)])
    if gantry is None:
        return None
    if table is None:
        reasons.append(
            "it has no PatientPosition that says how the patient lies (head first and supine, with the couch "
            f"at 0, its angles would be {gantry % 360 - 180:g} and 0)"
        )
        return None
    support, eccentric, pitch, roll = (tags.numbers_or(keyword, 0)[0] for keyword in _COUCH_ANGLES)
    couch = _rotation("ZXY", support + eccentric, pitch, roll)
    return table @ couch.T @ _rotation("YX", gantry, *tags.numbers_or("GantryPitchAngle", 0))


def _read_distances(tags: FrameTags, notices: list[str]) -> tuple[float | None, float | None]:
    """Return the distances from the source to the isocentre and to the image plane."""
    near, far = tags.length("RadiationMachineSAD"), tags.length("RTImageSID")
    height = tags.numbers_or("XRayImageReceptorTranslation", 0, 0, 0)[2]
    if near and height:
        far = far or near - height
        if abs(near - height - far) > 1:
            notices.append(
                f"the z of its XRayImageReceptorTranslation, {height:g} mm, disagrees with its RTImageSID "
                "and is not applied; if it is right, give `source_to_detector_mm`"
            )
    return near, far


def _read_image_plane(tags: FrameTags, span_mm: Floats, notices: list[str]) -> Floats:
    """Return the first pixel, u and v in the receptor's system, as rows. `span_mm` reaches the last pixel."""
    tilted = tags.word("RTImagePlane") == "NON_NORMAL"
    if tilted and tags.get("RTImageOrientation") is None:
        raise ContractError(
            "its RTImagePlane is NON_NORMAL, but it has no RTImageOrientation; export it again"
        )
    axes = tags.numbers_or("RTImageOrientation", *_DEFAULT_ORIENTATION).reshape(2, 3)
    if not np.allclose(axes @ axes.T, np.eye(2), atol=0.01):
        raise ContractError("its RTImageOrientation is not two perpendicular unit vectors; export it again")
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    to_middle = span_mm @ axes / 2
    if tags.get("RTImagePosition") is None:
        notices.append("the file has no RTImagePosition; the image is taken to be centred on the receptor")
        return np.vstack([-to_middle, axes])
    x, y = tags.numbers_or("RTImagePosition", 0, 0)
    # C.8.8.2.7 gives the position before a tilted plane is turned. It is silent on a normal plane whose
    # image is turned or flipped, where the two readings put the image far apart.
    corner, literal = x * axes[0] - y * axes[1], np.array([x, y, 0.0])
    if not tilted and not np.allclose(corner, literal, atol=0.01):
        corner = min(literal, corner, key=lambda first: float(np.linalg.norm(first + to_middle)))
        notices.append(
            "its RTImagePosition may hold before or after its RTImageOrientation; the reading that keeps the "
            "image nearer to the middle of the receptor is taken"
        )
    return np.vstack([corner, axes])


def _place_receptor(
    tags: FrameTags, shape: tuple[int, ...], pitch: tuple[float, ...], far: float, notices: list[str]
) -> Floats:
    """Return the ray from the source to the first pixel, u and v, as rows in the gantry's system."""
    plane = _read_image_plane(tags, np.subtract(shape[::-1], 1) * pitch, notices)
    plane = plane @ _rotation("Z", *tags.numbers_or("XRayImageReceptorAngle", 0)).T
    plane[0] += (*tags.numbers_or("XRayImageReceptorTranslation", 0, 0, 0)[:2], -far)
    return plane


def project_to_collimator(tags: FrameTags, shape: tuple[int, ...]) -> Floats | None:
    """Return each pixel's (x, y) as jaw positions are given, (2, rows, columns); or None if it is unknown.

    That is in the beam limiting device's system, in mm at the isocentre.
    """
    (near, far), pitch = _read_distances(tags, []), tags.pitch("ImagePlanePixelSpacing")
    if not (near and far and pitch):
        return None
    collimator = _rotation("Z", *tags.numbers_or("BeamLimitingDeviceAngle", 0))
    first, u, v = (_place_receptor(tags, shape, pitch, far, []) @ collimator)[..., None, None]
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    rays = first + columns * pitch[0] * u + rows * pitch[1] * v
    return rays[:2] * (-near / rays[2])


def _read_isocentre(tags: FrameTags, options: GeometryOptions, notices: list[str]) -> Floats:
    given = options.isocentre_mm
    if tags.get("IsocenterPosition") is None or (given and options.angles_deg):
        if not given:
            notices.append("the file has no IsocenterPosition; the isocentre is put at the origin")
        return np.array(given or (0.0, 0.0, 0.0))
    own = tags.numbers_or("IsocenterPosition", 0, 0, 0)
    if given and not np.allclose(given, own, atol=0.01):
        notices.append(
            f"the isocentre is the file's own, ({own[0]:g}, {own[1]:g}, {own[2]:g}) mm in the planning CT; "
            "to aim the view anew, give `angles_deg`"
        )
    return own


def _describe_unapplied(frames: Sequence[FrameTags], view: View) -> list[str]:
    first = frames[0]
    notices = describe_changing(
        frames, *(f"TableTop{axis}Position" for axis in ("Vertical", "Longitudinal", "Lateral"))
    )
    directions = read_orientation(first)
    if directions is not None and np.sum(directions * [view.u, view.v], axis=1).min() < 0:
        notices.append("its PatientOrientation disagrees with the machine's angles, and is not applied")
    exposures = first.get("ExposureSequence") or []
    angles = {item.get("GantryAngle") for item in exposures} - {None}
    if len(angles) > len(frames):
        notices.append("its exposures were made at several gantry angles; the later ones are not applied")
    elif len(angles) > 1 and len(exposures) < len(frames):
        raise MissingArgumentError("its gantry turns, but it gives no angle for some frames", ["geometry"])
    return notices


def read_rt_image_views(
    frames: Sequence[FrameTags],
    shape: tuple[int, ...],
    pitches: Sequence[tuple[float, ...] | None],
    options: GeometryOptions,
    notices: list[str],
) -> list[View]:
    """Return one view per frame in the patient's frame, given each (column pitch, row pitch) or None."""
    views: list[View] = []
    for tags, pitch in zip(frames, pitches, strict=True):
        reasons: list[str] = []
        gantry = _read_gantry_axes(tags, options, reasons)
        near, far = _read_distances(tags, notices)
        near, far = options.source_to_isocentre_mm or near, options.source_to_detector_mm or far
        if gantry is None or not (pitch and near and far):
            raise MissingArgumentError("; ".join(reasons), missing_for_view(pitch, far, near, gantry))
        source = _read_isocentre(tags, options, notices) + near * gantry[:, 2]
        ray, u, v = _place_receptor(tags, shape, pitch, far, notices) @ gantry.T
        if far < near + 1:
            # A DRR, or an image scaled to the isocentre, has its plane in the patient, where rays would end.
            ray, pitch = ray * 2 * near / far, tuple(size * 2 * near / far for size in pitch)
            notices.append(
                f"its image plane is in the patient, so it was moved along the rays to {2 * near:g} mm"
            )
        views.append(DetectorGeometry(source, source + ray, u, v, pitch, shape))
    notices += _describe_unapplied(frames, views[0])
    if options.mirror and not options.angles_deg:
        notices.append("`mirror` had no effect, since an RT Image gives its own orientation")
    return views
