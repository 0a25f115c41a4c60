"""What the reader of each scan format is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_array
from dpt.contracts import ContractError
from dpt.geometry import View, circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import normalise
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._images.frames import Frames

# It returns one number or one image, or None, and adds to the notices. It is called only if it is needed.
ReferenceReader = Callable[[list[str]], NDArray | None]


@dataclass(frozen=True)
class ScanRequest:
    """The caller's arguments, checked.

    Attributes:
        resources: Closes what a reader leaves open, when the scan is closed.
        geometry: The caller's geometry file. The scan's own geometry is then not read.
        scan_angles_deg: (first, step), in place of the scan's own angles.
        detector_radius_mm: That of a cylindrical detector, for views that are placed on a circle.
        horizontal: Whether the rotation axis runs along the rows of the stored images.
        as_stored: Whether the caller said what the values are.
        other_inputs: The files and folders that the caller named for other purposes than projections.
    """

    options: GeometryOptions
    resources: ExitStack
    geometry: Path | None = None
    scan_angles_deg: tuple[float, ...] | None = None
    detector_radius_mm: float | None = None
    horizontal: bool = False
    as_stored: bool = False
    other_inputs: tuple[Path, ...] = ()


@dataclass
class StoredScan(Frames):
    """A scan as its files hold it.

    Attributes:
        files: Those that hold the projections.
        geometry: The geometry file that lies beside them.
        gap: A sentence on the first file that is missing from a numbered series.
        is_circle: Whether the reader places the views itself, with `place_on_circle`.
    """

    files: Sequence[Path] = ()
    read_flat: ReferenceReader = lambda notices: None
    read_dark: ReferenceReader = lambda notices: None
    geometry: Path | None = None
    gap: str | None = None
    is_circle: bool = False


def ask_for_pitch(notices: list[str]) -> tuple[float, ...]:
    notices.append(
        "the file gives no pixel size, so a pixel counts as 1 mm and attenuation comes out per pixel; "
        "for true lengths, give `spacing_mm`"
    )
    return (1.0, 1.0)


def place_on_circle(
    request: ScanRequest,
    shape: tuple[int, ...],
    read_angles_deg: Callable[[], ArrayLike],
    spacing_mm: Sequence[float],
    distances_mm: tuple[float | None, float | None] = (None, None),
    *,
    mirrored: tuple[bool, bool] = (False, False),
    shifts: NDArray | None = None,
) -> tuple[View, ...]:
    """Return the views of a circular scan, for the images as they are after any transposition.

    Args:
        request: Its angles and distances take the place of the file's.
        shape: (views, rows, columns), as stored. The pairs that follow are (columns, rows), also as stored.
        read_angles_deg: Returns the file's angles, in the sense of `circular_views`.
        spacing_mm: The pitch at the detector.
        distances_mm: From the source to the axis and to the detector. Without them the beam is parallel.
        mirrored: Whether the columns, and the rows, are stored in reverse order.
        shifts: (views, 2), how many pixels each image would have to move to be aligned.
    """
    count, rows, columns = shape
    if request.scan_angles_deg is None:
        angles = finite_array("its angles", read_angles_deg()).ravel()
    else:
        angles = request.scan_angles_deg[0] + request.scan_angles_deg[1] * np.arange(count)
    if len(angles) != count:
        raise ContractError(f"it has {count} projections but {len(angles)} angles; give `scan_angles_deg`")
    near = request.options.source_to_isocentre_mm or distances_mm[0]
    far = request.options.source_to_detector_mm or distances_mm[1]
    if (near is None) != (far is None):
        missing = "source_to_isocentre_mm" if near is None else "source_to_detector_mm"
        raise MissingArgumentError(f"a cone beam needs both of its distances; give `{missing}`", [missing])
    if near is None and request.detector_radius_mm:
        raise MissingArgumentError(
            "`detector_radius_mm` needs a cone beam; give `source_to_isocentre_mm` and "
            "`source_to_detector_mm`",
            ["source_to_isocentre_mm", "source_to_detector_mm"],
        )
    order = slice(None, None, -1 if request.horizontal else 1)
    views = circular_views(
        angles,
        shape=(columns, rows) if request.horizontal else (rows, columns),
        spacing_mm=spacing_mm[order],
        source_to_isocentre_mm=near,
        source_to_detector_mm=far,
        parallel=near is None,
        detector_radius_mm=request.detector_radius_mm,
    )
    if shifts is None and not any(mirrored):
        return views
    return move_detectors(
        views, np.diag(np.where(mirrored[order], -1, 1)), 0 if shifts is None else shifts[:, order]
    )


def move_detectors(views: Sequence[View], new_axes: NDArray, shifts: ArrayLike) -> tuple[View, ...]:
    """Turn or mirror detectors about their centres, and then slide them along their new columns and rows.

    The rows of the 2x2 `new_axes` give the new `u` and `v` in terms of the old. `shifts` are in pixels, and
    broadcast to (views, 2).
    """
    given = Trajectory.of(views)
    middle = (np.array(given.shape) - 1) / 2
    vectors = given.crop(*middle).vectors
    pitches = np.linalg.norm(vectors[:, 2:], axis=2, keepdims=True)
    vectors[:, 2:] = pitches * normalise(new_axes @ (vectors[:, 2:] / pitches))
    return tuple(
        given.with_vectors(vectors).crop(*(np.broadcast_to(shifts, (len(given), 2))[:, ::-1] - middle).T)
    )
