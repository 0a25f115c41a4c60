"""RTK's circular geometry XML. It places the detector in mm and leaves its pixels to the images."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, ParallelGeometry, View
from dpt.geometry._steps import all_parallel
from dpt.io._common.geometry_options import GeometryOptions, check_options
from dpt.io._common.number_tables import number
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


def _axes(values: dict[str, float]) -> Floats:
    gantry, out_of_plane, in_plane = (values[name] for name in _ANGLES)
    return _rotation(1, gantry) @ _rotation(0, out_of_plane) @ _rotation(2, in_plane)


def _matrix(values: dict[str, float]) -> Floats:
    """Return the matrix from the world to the detector's mm, scaled as RTK scales it."""
    source = np.array([values[name] for name in _SOURCE])
    from_source = np.column_stack([_axes(values).T, -source])
    if values[_DISTANCE]:
        from_source[:2] *= -values[_DISTANCE]
    else:
        from_source[2] = (0, 0, 0, 1)
    from_source[:2] += np.outer(source[:2] - [values[name] for name in _OFFSETS], from_source[2])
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
    if values.get(_RADIUS):
        raise ContractError(f"{_RADIUS} is {values[_RADIUS]:g}; curved detectors are not supported")
    return values


def _match_matrix(readings: list[dict[str, float]], text: str, where: str) -> dict[str, float]:
    """Return the first reading of a projection's parameters that gives its written matrix."""
    words = text.split() if len(text.split()) == 12 else text.replace(",", " ").split()
    written = [number(word.strip(","), f"Matrix{where}") for word in words]
    for values in readings:
        if len(written) == 12 and np.allclose(written, _matrix(values).ravel(), rtol=1e-5, atol=1e-3):
            return values
    raise ContractError(f"Matrix{where} disagrees with its angles, distances and offsets")


def _read_projections(root: Element, notices: list[str]) -> list[dict[str, float]]:
    elements = root.findall("Projection")
    check_view_count(len(elements))
    shared = dict.fromkeys(_PARAMETERS, 0.0) | _read_parameters(root, "")
    projections: list[dict[str, float]] = []
    omissions = []
    for index, element in enumerate(elements):
        where = f" of projection {index}"
        own = _read_parameters(element, where)
        # RTK writes a value at the root or in every projection, but reads one as holding until the next.
        values, inherited = shared | own, (projections or [shared])[-1] | own
        if (text := element.findtext("Matrix")) is not None:
            values = _match_matrix([values, inherited], text, where)
        elif differing := [name for name in values if values[name] != inherited[name]]:
            omissions.append(
                f"projection {index} leaves out {differing[0]}, which is taken as {values[differing[0]]:g} "
                "and not as in the projection before"
            )
        projections.append(values)
    notices += omissions[:1]
    return projections


def _parse(text: str) -> Element:
    try:
        root = ElementTree.fromstring(text.lstrip())
    except DefusedXmlException as error:
        raise ContractError("it declares XML entities, which are never expanded; remove them") from error
    if root.tag != _ROOT:
        raise ContractError(f"its root element is <{root.tag[:60]}>; <{_ROOT}> is needed")
    if root.get("version", "").strip() not in ("2", "3"):
        raise ContractError(f"it is RTK geometry version {root.get('version')!r:.20}; 2 and 3 can be read")
    return root


def read_rtk(text: str, options: GeometryOptions) -> tuple[tuple[View, ...], list[str]]:
    notices = options.unused("spacing_mm", "detector_origin_mm")
    projections = _read_projections(_parse(text), notices)
    shape, pitch, first_pixel = options.shape, options.spacing_mm, options.detector_origin_mm
    if comment := _DETECTOR_PATTERN.search(text):
        saved = check_options(
            shape=(int(comment[1]), int(comment[2])), spacing_mm=(float(comment[3]), float(comment[4]))
        )
        # The pitch of other images, binned perhaps, is not known.
        if shape in (None, saved.shape):
            shape, pitch = saved.shape, pitch or saved.spacing_mm
    if pitch is None or not comment:
        pitch, first_pixel = pitch or options.image_spacing_mm, first_pixel or options.image_origin_mm
    GeometryOptions(shape, pitch).require("shape", "spacing_mm")
    assert shape is not None and pitch is not None
    if first_pixel is None:
        first_pixel = tuple(-np.multiply(pitch, np.subtract(shape[::-1], 1)) / 2)
        if not comment:
            notices.append(
                "the images are taken to be centred on RTK's detector origin; if not, give "
                "`detector_origin_mm`"
            )
    views: list[View] = []
    for values in projections:
        axes, source = _axes(values), np.array([values[name] for name in _SOURCE])
        across, down = np.add([values[name] for name in _OFFSETS], first_pixel)
        u, v, back = axes.T
        if values[_DISTANCE]:
            origin = axes @ (across, down, source[2] - values[_DISTANCE])
            views.append(DetectorGeometry(axes @ source, origin, u, v, pitch, shape))
        else:
            views.append(ParallelGeometry(-back, axes @ (across, down, 0), u, v, pitch, shape))
    return tuple(views), notices


def _parameters_from_view(view: View) -> dict[str, float]:
    if abs(np.dot(view.u, view.v)) > 1e-6:
        raise ContractError("views holds a skewed detector, which RTK cannot describe; save as .json")
    axes = np.column_stack([view.u, view.v, np.cross(view.u, view.v)])
    # Each angle is taken from what the ones before leave over, so gimbal lock does no harm.
    gantry = np.degrees(np.arctan2(axes[0, 2], axes[2, 2]))
    rest = _rotation(1, gantry).T @ axes
    angles = (gantry, *np.degrees(np.arctan2(-rest[(1, 0), (2, 1)], rest[(2, 0), (2, 0)])))
    middle = view.centre_mm @ axes
    if isinstance(view, DetectorGeometry):
        source = view.source_mm @ axes
        distance = source[2] - middle[2]
        if abs(distance) < 1e-9:
            raise ContractError("views holds a source in the detector's plane, which RTK cannot describe")
    elif np.linalg.norm(np.cross(view.direction, axes[:, 2])) > 1e-6:
        raise ContractError("views holds a slanted parallel beam, which RTK cannot describe; save as .json")
    else:
        # RTK's parallel rays are finite, and reach this far on each side of the origin.
        source, distance = np.array([0, 0, 1000 + 2 * np.linalg.norm(middle)]), 0.0
    return dict(
        zip(_PARAMETERS, map(float, (*np.mod(angles, 360), *source, *middle[:2], distance)), strict=False)
    )


def format_rtk(views: Sequence[View]) -> str:
    all_parallel(views, "an RTK geometry")
    first = views[0]
    if any(v.shape != first.shape or not np.allclose(v.spacing_mm, first.spacing_mm, 1e-6, 0) for v in views):
        raise ContractError("views differ in shape or pitch, which RTK cannot describe; save as .json")
    lines = ['<?xml version="1.0"?>', "<!DOCTYPE RTKGEOMETRY>", f'<{_ROOT} version="3">']
    lines.append("  " + _DETECTOR.format(*first.shape, *first.spacing_mm))
    for values in map(_parameters_from_view, views):
        lines.append("  <Projection>")
        lines += [f"    <{name}>{value!r}</{name}>" for name, value in values.items()]
        rows = ["      " + " ".join(map(repr, row)) for row in _matrix(values).tolist()]
        lines += ["    <Matrix>", *rows, "    </Matrix>", "  </Projection>"]
    return "\n".join([*lines, f"</{_ROOT}>", ""])
