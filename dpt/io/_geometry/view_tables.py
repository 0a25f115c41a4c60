"""Views from tables of numbers: projection matrices, ASTRA vectors and K, R, t calibrations."""

import re
from typing import Any

import numpy as np

from dpt._arguments import Floats, finite_array
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.geometry import View, view_from_camera, view_from_matrix, views_from_astra
from dpt.geometry._matrices import common_target, is_affine
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._common.number_tables import Row, count_rows, one_table, read_blocks
from dpt.io._common.reading import note, reading
from dpt.io._common.shapes import check_view_count

_CALIBRATION = {"image size": (2,), "camera matrix": (3, 3), "rotation": (3, 3), "translation": (3,)}
_ASTRA_COLUMNS = [vector + axis for vector in "sduv" for axis in "xyz"]
_SCALES = ("spacing_mm", "source_to_detector_mm")


def _find_scale(options: GeometryOptions) -> dict[str, Any]:
    """Return the keywords that place a camera's detector."""
    far = options.source_to_detector_mm
    if not (pitch := options.spacing_mm or (None if far else options.image_spacing_mm)) and not far:
        raise MissingArgumentError(
            "the file does not say where the detector is; give `spacing_mm` or `source_to_detector_mm`. Any "
            "distance beyond the object gives the same image"
        )
    return dict(zip(_SCALES, (pitch, far), strict=True))


def _look_like_pixel_steps(first: Floats, second: Floats) -> bool:
    """Whether pairs of vectors are nearly square to each other, and of similar lengths."""
    lengths = np.linalg.norm([first, second], axis=-1)
    square = np.abs(np.sum(first * second, axis=-1)) < 0.1 * lengths[0] * lengths[1]
    return bool(np.all(square & (lengths.max(axis=0) < 10 * lengths.min(axis=0))))


def _detect_layout(table: Floats) -> str:
    """Tell vectors from flattened matrices, where only one reading gives a detector that could be built."""
    beam, middle, across, down = table.reshape(-1, 4, 3).transpose(1, 0, 2)
    first, second, axis = table.reshape(-1, 3, 4)[..., :3].transpose(1, 0, 2)
    as_vectors = _look_like_pixel_steps(across, down)
    as_matrices = _look_like_pixel_steps(np.cross(second, axis), np.cross(axis, first))
    # A unit vector is more likely a parallel beam's direction than a source 1 mm from the origin.
    unit = np.allclose(np.linalg.norm(beam, axis=1), 1, atol=1e-3)
    distant = np.all(np.linalg.norm(middle - beam, axis=1) > 10 * np.linalg.norm(across, axis=1))
    if as_matrices and not as_vectors:
        return "matrices"
    if as_vectors and distant and not as_matrices and not unit:
        return "cone_vec"
    raise MissingArgumentError(
        "rows of 12 numbers may be 'matrices', 'cone_vec' or 'parallel3d_vec'; give `layout`"
    )


def views_from_table(numbers: Floats, options: GeometryOptions) -> tuple[View, ...]:
    """Read (3 V, 4) or (V, 3, 4) as matrices, and (V, 12) as matrices or ASTRA vectors."""
    check_view_count(max(numbers.size // 12, 1))
    table = np.atleast_2d(finite_array("the table", numbers))
    stacked = table.shape[1:] == (3, 4) or (table.shape[1:] == (4,) and len(table) % 3 == 0)
    if not table.size or not (stacked or table.shape[1:] == (12,)):
        raise ContractError(
            f"it holds {' x '.join(map(str, table.shape))} numbers; three rows of 4 or one row of 12 "
            "are needed for each view"
        )
    layout = options.layout or ("matrices" if stacked else _detect_layout(table))
    options.require("shape")
    assert options.shape is not None
    note(*options.unused("layout", *_SCALES if layout == "matrices" else ()))
    if layout != "matrices":
        if stacked:
            raise ContractError(f"it holds rows of 4 numbers; layout {layout!r} needs rows of 12")
        return views_from_astra(table, shape=options.shape, parallel=layout == "parallel3d_vec")
    matrices, views = table.reshape(-1, 3, 4), []
    placing = {name: getattr(options, name) for name in (*_SCALES, "in_front_mm")}
    if not all(map(is_affine, matrices)):
        placing |= _find_scale(options) | {"in_front_mm": options.in_front_mm or common_target(matrices)}
        if placing["in_front_mm"] is None:
            raise MissingArgumentError(
                "a matrix does not say which way it looks; give `in_front_mm`, a point before the source"
            )
    for index, matrix in enumerate(matrices):
        with reading(f"view {index}", is_input=False):
            views.append(view_from_matrix(matrix, shape=options.shape, **placing))
    return tuple(views)


def _read_calibration(rows: list[Row], options: GeometryOptions) -> View:
    """Read the MayaCam 2.0 layout, which Autoscoper and XMALab use."""
    parts = []
    for heading, shape in _CALIBRATION.items():
        section = [row for row in rows if row.heading == heading]
        if not section or (table := one_table(section).squeeze()).shape != shape:
            raise ContractError(f"a calibration needs one '{heading}' section of shape {shape}")
        parts.append(table)
    (width, height), *camera = parts
    if width % 1 or height % 1:
        raise ContractError(f"the image size is {width:g} x {height:g}; whole numbers are needed")
    note(*options.unused(*_SCALES))
    if any("distortion" in row.heading and any(row.numbers) for row in rows):
        note("the calibration's distortion is not applied; use undistorted images")
    return view_from_camera(*camera, shape=(int(height), int(width)), **_find_scale(options))


def views_from_text(text: str, options: GeometryOptions) -> tuple[View, ...]:
    # A view takes one row of 12 numbers, or three of 4.
    if (count := count_rows(text)) > Limit.VIEWS.most:
        width = one_table(read_blocks(text[: 2**16].rpartition("\n")[0])).shape[1]
        check_view_count(count * width // 12)
    rows = read_blocks(text)
    headings = {row.heading for row in rows}
    if len(headings) > 1 and headings & {"image size", "camera matrix"}:
        return (_read_calibration(rows, options),)
    table = one_table(rows)
    # Columns that have ASTRA's names are taken by name.
    names = re.sub(r"\b(source|src|ray)(?=[xyz])", "s", rows[0].heading.replace("_", "")).split()
    if sorted(names) == sorted(_ASTRA_COLUMNS) and table.shape[1] == 12:
        table = table[:, [names.index(name) for name in _ASTRA_COLUMNS]]
    return views_from_table(table, options)
