"""What the reader of each scan format is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_array
from dpt.contracts import ContractError
from dpt.geometry import View, helical_views
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._common.reading import PathLike, note
from dpt.io._geometry.circles import move_detectors, move_sample
from dpt.io._images.frames import Frames
from dpt.io._images.image_headers import open_images
from dpt.io._images.references import Reference

NO_PITCH = "the file gives no pixel size"


@dataclass(frozen=True)
class ScanRequest:
    """The arguments of `open_scan`, checked.

    Attributes:
        resources: Closes what a reader leaves open, when the scan is closed.
        horizontal: Whether the rotation axis runs along the rows of the stored images.
    """

    options: GeometryOptions
    resources: ExitStack
    geometry: Path | None
    scan_angles_deg: tuple[float, ...] | None
    detector_radius_mm: float | None
    rise_per_turn_mm: float
    axis_tilt_deg: float
    axis_offset_pixels: float
    horizontal: bool
    axis_roll_deg: float
    pixels: str | None
    flat: PathLike | ArrayLike | None
    dark: PathLike | ArrayLike | None
    binning: int
    every: int
    weights: PathLike | ArrayLike | None

    def choose_distances(self, near: float | None, far: float | None) -> tuple[float | None, float | None]:
        """Return the caller's distances from the source to the axis and the detector, or else these."""
        return self.options.source_to_isocentre_mm or near, self.options.source_to_detector_mm or far

    def open_images(self, files: Sequence[Path], geometry: Path | None) -> StoredScan:
        """Open projections. Their own tags give the views, unless a geometry or the caller's angles do."""
        with_views = geometry is None and self.scan_angles_deg is None
        opened = open_images(files, self.options, as_stored=self.pixels is not None, with_views=with_views)
        note(*opened.notices)
        return StoredScan(**vars(opened), files=files, geometry=geometry)


@dataclass
class StoredScan(Frames):
    """A scan as its files hold it.

    Attributes:
        files: Those that hold the projections.
        geometry: The geometry file that lies beside them.
        gap: A sentence on the first file that is missing from a numbered series.
        read_field: Returns the "flat" or the "dark" field. It is called only if the caller gave none.
        read_circle: Returns the views, from `place_on_circle`. It is called only if no geometry is given.
        places_axis: Whether the reader's views have the axis where it was measured to be.
        doses: What each projection was exposed to, in any unit, if the file says.
        usable: False for the projections that the file marks as spoilt.
        bad_pixels: (rows, columns), True where the file says that a pixel is faulty.
        height_mm: How far the stage was raised, if the file says.
        energy_kev: That of a monochromatic beam.
        distance_mm: As in `Scan`.
    """

    files: Sequence[Path] = ()
    geometry: Path | None = None
    gap: str | None = None
    read_field: Callable[[str], Reference | None] = lambda kind: None
    read_circle: Callable[[], tuple[View, ...]] | None = None
    places_axis: bool = True
    doses: Floats | None = None
    usable: NDArray[np.bool_] | None = None
    bad_pixels: NDArray[np.bool_] | None = None
    height_mm: float | None = None
    energy_kev: float | None = None
    distance_mm: float | None = None


def place_on_circle(
    request: ScanRequest,
    shape: tuple[int, ...],
    read_angles_deg: Callable[[], ArrayLike],
    spacing_mm: Sequence[float] | None,
    distances_mm: tuple[float | None, float | None] = (None, None),
    *,
    mirrored: Sequence[bool] = (False, False),
    shifts: ArrayLike = (0, 0),
    moves_mm: Floats | None = None,
) -> tuple[View, ...]:
    """Return the views of a circular scan, for the images as they are after any transposition.

    Args:
        request: Its angles and distances take the place of the file's.
        shape: (views, rows, columns), as stored. The pairs that follow are (columns, rows), also as stored.
        read_angles_deg: Returns the file's angles, in the sense of `circular_views`.
        spacing_mm: The pitch at the detector, if it is known.
        distances_mm: From the source to the axis and to the detector. Without them the beam is parallel.
        mirrored: Whether the columns, and the rows, are stored in reverse order.
        shifts: (views, 2) or (2,), how many pixels each image would have to move to be aligned.
        moves_mm: Those of the sample, as for `move_sample`.
    """
    count, rows, columns = shape
    if not spacing_mm:
        note(
            f"{NO_PITCH}, so a pixel counts as 1 mm and attenuation comes out per pixel; for true lengths, "
            "give `spacing_mm`"
        )
    if request.scan_angles_deg is None:
        angles = finite_array("its angles", read_angles_deg()).ravel()
    else:
        angles = request.scan_angles_deg[0] + request.scan_angles_deg[1] * np.arange(count)
    if len(angles) != count:
        raise ContractError(f"it has {count} projections but {len(angles)} angles; give `scan_angles_deg`")
    near, far = request.choose_distances(*distances_mm)
    if (near is None) != (far is None):
        missing = "source_to_isocentre_mm" if near is None else "source_to_detector_mm"
        raise MissingArgumentError(f"a cone beam needs both of its distances; give `{missing}`")
    if near is None and request.detector_radius_mm:
        raise MissingArgumentError(
            "`detector_radius_mm` needs a cone beam; give `source_to_isocentre_mm` and "
            "`source_to_detector_mm`",
            ["source_to_isocentre_mm", "source_to_detector_mm"],
        )
    order = slice(None, None, -1 if request.horizontal else 1)
    views = helical_views(
        angles,
        rise_per_turn_mm=request.rise_per_turn_mm,
        tilt_deg=request.axis_tilt_deg,
        shape=(columns, rows) if request.horizontal else (rows, columns),
        spacing_mm=(spacing_mm or (1, 1))[order],
        source_to_isocentre_mm=near,
        source_to_detector_mm=far,
        parallel=near is None,
        detector_radius_mm=request.detector_radius_mm,
    )
    if moves_mm is not None and moves_mm.any():
        views = move_sample(views, angles, moves_mm)
    if not np.any(shifts) and not any(mirrored):
        return views
    return move_detectors(views, np.diag(np.where(mirrored[order], -1, 1)), np.asarray(shifts)[..., order])
