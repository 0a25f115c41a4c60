"""RTK's circular geometry XML. It places the detector in mm and leaves its pixels to the images."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from io import StringIO
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import DefusedXmlException, ElementTree
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, ParallelGeometry, View
from dpt.geometry._steps import all_parallel, bend_detector, facing
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.number_tables import number
from dpt.io._common.reading import note
from dpt.io._common.shapes import check_view_count

_ROOT = "RTKThreeDCircularGeometry"
_ANGLES = ("GantryAngle", "OutOfPlaneAngle", "InPlaneAngle")
_SOURCE = ("SourceOffsetX", "SourceOffsetY", "SourceToIsocenterDistance")
_OFFSETS = ("ProjectionOffsetX", "ProjectionOffsetY")
_DISTANCE = "SourceToDetectorDistance"
_RADIUS = "RadiusCylindricalDetector"
_PARAMETERS = (*_ANGLES, *_SOURCE, *_OFFSETS, _DISTANCE, _RADIUS)
# RTK ignores comments, so one can carry what the format has no place for.
_DETECTOR = "<!-- Images of {} rows and {} columns, centred, with spacing {!r} {!r} -->"
_DETECTOR_PATTERN = re.compile(re.sub(r"\{.*?\}", r"(\\S{1,30})", _DETECTOR))


def _rotation(axis: int, degrees: float) -> Floats:
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    return np.roll([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]], (axis, axis), (0, 1))


def _split(values: dict[str, float]) -> tuple[Floats, Floats, Floats, float]:
    """Return a projection's axes as columns; and along those its source, its offsets and its distance."""
    angles, source, offsets = (np.array([*map(values.get, names)]) for names in (_ANGLES, _SOURCE, _OFFSETS))
    axes = _rotation(1, angles[0]) @ _rotation(0, angles[1]) @ _rotation(2, angles[2])
    return axes, source, offsets, values[_DISTANCE]


def _matrix(values: dict[str, float]) -> Floats:
    """Return the matrix from the world to the detector's mm, scaled as RTK scales it."""
    axes, source, offsets, distance = _split(values)
    from_source = np.column_stack([axes.T, -source])
    if distance:
        from_source[:2] *= -distance
    else:
        from_source[2] = (0, 0, 0, 1)
    from_source[:2] += np.outer(source[:2] - offsets, from_source[2])
    return from_source


def _read_parameters(parent: Element, where: str) -> dict[str, float]:
    values = {}
    for element in parent:
        if element.tag in _PARAMETERS:
            values[element.tag] = number(element.text or "", f"{element.tag}{where}")
        elif meant := get_close_matches(element.tag, _PARAMETERS, 1, 0.85):
            raise ContractError(
                f"it has <{element.tag}>{where}, which RTK does not know; <{meant[0]}> is needed"
            )
    return values


def _match_matrix(readings: list[dict[str, float]], text: str, where: str) -> dict[str, float]:
    """Return the first reading of a projection's parameters that gives its written matrix."""
    words = text.split() if len(text.split()) == 12 else text.replace(",", " ").split()
    written = [number(word.strip(","), f"Matrix{where}") for word in words]
    for values in readings:
        if len(written) == 12 and np.allclose(written, _matrix(values).ravel(), rtol=1e-5, atol=1e-3):
            return values
    raise ContractError(f"Matrix{where} disagrees with its angles, distances and offsets")


def _read_projections(root: Element) -> list[dict[str, float]]:
    check_view_count(len(elements := root.findall("Projection")))
    shared = dict.fromkeys(_PARAMETERS, 0.0) | _read_parameters(root, "")
    projections, is_noted = [shared], False
    for index, element in enumerate(elements):
        own = _read_parameters(element, where := f" of projection {index}")
        # RTK writes a value at the root or in every projection, but reads one as holding until the next.
        values, inherited = shared | own, projections[-1] | own
        if (text := element.findtext("Matrix")) is not None:
            values = _match_matrix([values, inherited], text, where)
        elif values != inherited and not is_noted:
            name, is_noted = next(name for name in values if values[name] != inherited[name]), True
            note(f"projection {index} leaves out {name}, so it is {values[name]:g}, and not as before")
        projections.append(values)
    return projections[1:]


def _parse(text: str) -> Element:
    Limit.VIEWS.check(text.count("</Projection>"), "it")
    try:
        events, depth = ElementTree.iterparse(StringIO(text.lstrip()), ("start", "end")), 0
        for event, _ in events:
            depth = Limit.NESTING.check(depth + (1 if event == "start" else -1), "it")
        root = events.root
    except DefusedXmlException as error:
        raise ContractError("it declares XML entities, which are never expanded; remove them") from error
    if root.tag != _ROOT:
        raise ContractError(f"its root element is <{root.tag[:60]}>; <{_ROOT}> is needed")
    if root.get("version", "").strip() not in ("2", "3"):
        raise ContractError(f"it is RTK geometry version {root.get('version')!r:.20}; 2 and 3 can be read")
    return root


def _find_pixels(text: str, options: GeometryOptions) -> tuple[tuple[int, ...], tuple[float, ...], ArrayLike]:
    """Return the images' shape, their pitch, and where their first pixel is on the detector."""
    shape, pitch, first_pixel = options.shape, options.spacing_mm, options.detector_origin_mm
    comment = _DETECTOR_PATTERN.search(text)
    # The pitch of other images than those in the comment, binned perhaps, is not known.
    if comment and shape in (None, size := (int(comment[1]), int(comment[2]))):
        shape, pitch = size, pitch or (float(comment[3]), float(comment[4]))
    if pitch is None or not comment:
        pitch, first_pixel = pitch or options.image_spacing_mm, first_pixel or options.image_origin_mm
    GeometryOptions(shape, pitch).require("shape", "spacing_mm")
    assert shape is not None and pitch is not None
    if not (first_pixel or comment):
        note("the images are taken to be centred on RTK's detector origin; if not, give `detector_origin_mm`")
    return shape, pitch, first_pixel or -np.multiply(pitch, np.subtract(shape[::-1], 1)) / 2


def read_rtk(text: str, options: GeometryOptions) -> tuple[View, ...]:
    note(*options.unused("spacing_mm", "detector_origin_mm"))
    projections = _read_projections(root := _parse(text))
    # RTK keeps one radius for a scan, wherever it stands. It is 0 for a flat detector.
    radius, *others = sorted({number(element.text or "", _RADIUS) for element in root.iter(_RADIUS)}) or [0.0]
    if others:
        raise ContractError(f"{_RADIUS} is both {radius:g} and {others[-1]:g}; one value is needed")
    shape, pitch, first_pixel = _find_pixels(text, options)
    views: list[View] = []
    for axes, source, offsets, distance in map(_split, projections):
        (u, v, back), plane = axes.T, source[2] - distance if distance else 0
        detector = axes @ np.append(np.add(offsets, first_pixel), plane), u, v, pitch, shape
        if radius and radius * distance <= 0:
            raise ContractError(
                f"{_RADIUS} is {radius:g} and {_DISTANCE} is {distance:g}; a cylindrical detector must curve "
                "toward a source, so both need the same sign"
            )
        flat = DetectorGeometry(axes @ source, *detector) if distance else ParallelGeometry(-back, *detector)
        # RTK's cylinder touches the plane on the line through the isocentre, whatever the offsets are.
        views.append(bend_detector(flat, plane * back, abs(radius)) if radius else flat)
    return tuple(views)


def _unroll(view: View) -> tuple[View, float]:
    """Return the flat view and the signed radius from which RTK would make a cylindrical view."""
    radius, outward = 1 / view.curvature, facing(view)
    centre = view.centre_mm - radius * outward
    # The apex is on the line from the origin through the cylinder's axis, on the detector's side.
    sideways, forward = centre @ view._across, centre @ outward
    is_about_origin = np.hypot(sideways, forward) <= 1e-9 * radius
    turn = 0.0 if is_about_origin else np.arctan2(sideways * np.copysign(1, forward), abs(forward))
    apex_column = (view.shape[1] - 1) / 2 + float(turn) * radius / view.spacing_mm[0]
    u = view._tangent(apex_column)
    origin = view.pixel_centre(0, apex_column) - apex_column * view.spacing_mm[0] * u
    flat = DetectorGeometry(view._beam, origin, u, view.v, view.spacing_mm, view.shape)
    return flat, float(np.copysign(radius, -np.cross(view._across, view.v) @ outward))


def _refuse(what: str) -> ContractError:
    return ContractError(f"views {what}, which RTK cannot describe; save as .json")


def _parameters_from_view(view: View) -> dict[str, float]:
    if abs(np.dot(view.u, view.v)) > 1e-6:
        raise _refuse("holds a skewed detector")
    view, radius = _unroll(view) if view.curvature else (view, 0.0)
    axes = np.column_stack([view.u, view.v, np.cross(view.u, view.v)])
    # Each angle is taken from what the ones before leave over, so gimbal lock does no harm.
    gantry = np.degrees(np.arctan2(axes[0, 2], axes[2, 2]))
    rest = _rotation(1, -gantry) @ axes
    angles = (gantry, *np.degrees(np.arctan2(-rest[(1, 0), (2, 1)], rest[(2, 0), (2, 0)])))
    middle, source = view.centre_mm @ axes, view._beam @ axes
    if view.parallel:
        if np.hypot(*source[:2]) > 1e-6:
            raise _refuse("holds a slanted parallel beam")
        # RTK's parallel rays are finite, and reach this far on each side of the origin.
        source, distance = np.array([0, 0, 1000 + 2 * np.linalg.norm(middle)]), 0.0
    elif abs(distance := source[2] - middle[2]) < 1e-9:
        raise _refuse("holds a source in the detector's plane")
    elif radius * distance < 0:
        raise _refuse("holds a cylinder that curves away from its origin")
    numbers = (*np.mod(angles, 360), *source, *middle[:2], distance, radius)
    return dict(zip(_PARAMETERS, map(float, numbers), strict=True))


def format_rtk(views: Sequence[View]) -> str:
    all_parallel(views, "an RTK geometry")
    first = views[0]
    if any(v.shape != first.shape or not np.allclose(v.spacing_mm, first.spacing_mm, 1e-6, 0) for v in views):
        raise _refuse("differ in shape or pitch")
    projections = [_parameters_from_view(view) for view in views]
    if not np.allclose(radii := [values.pop(_RADIUS) for values in projections], radii[0], 1e-9, 0):
        raise _refuse("differ in curvature or mirroring")
    lines = ['<?xml version="1.0"?>', "<!DOCTYPE RTKGEOMETRY>", f'<{_ROOT} version="3">']
    lines.append("  " + _DETECTOR.format(*first.shape, *first.spacing_mm))
    if radii[0]:
        lines.append(f"  <{_RADIUS}>{radii[0]:.15g}</{_RADIUS}>")
    for values in projections:
        lines += ["  <Projection>", *(f"    <{name}>{value!r}</{name}>" for name, value in values.items())]
        rows = ["      " + " ".join(map(repr, row)) for row in _matrix(values).tolist()]
        lines += ["    <Matrix>", *rows, "    </Matrix>", "  </Projection>"]
    return "\n".join([*lines, f"</{_ROOT}>", ""])
