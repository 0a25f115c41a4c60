"""The form in which a volume is handed on: its format, its type of voxel, and its place in a patient.

What needs pydicom is imported late, since that is slow.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dpt._arguments import finite_tuple, one_of, positive_number
from dpt._whole_files import MARK, check_ending, check_writable, is_run_output, whole_file
from dpt._whole_files.drafts import check_replaceable_folder, draft_folder, replace_file
from dpt.contracts import ContractError, Notice, ResultNotice, warn
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory
from dpt.io._common.reading import PathLike
from dpt.io._slabs.ome_zarr import ZarrStore, is_zarr_part
from dpt.io._slabs.stores import RAW_FORMATS, Box, RawStore, plane_box
from dpt.io._volumes.ome_zarr import import_zarr
from dpt.io._volumes.volume_headers import UNIT_NAMES, VolumeHeader, is_sheared
from dpt.volumes import GridSpec, Volume, require_volume

ReadBox = Callable[[Box], NDArray]

DICOM, TIFF_SLICES, ZARR = "dicom", "tiff-slices", ".zarr"
_ENDINGS = {**{ending: ending for ending in (*RAW_FORMATS, ZARR)}, ".dcm": DICOM}
_POSITIONS = tuple(f"{end}F{side}" for end in "HF" for side in ("S", "P", "DR", "DL"))
_SHORTCOMINGS = {
    ".nii": "sheared, which NIfTI's sform holds but its qform cannot; programs built on ITK may refuse it",
    ".tif": "sheared, which TIFF cannot hold; dpt reads that back, but other programs will show it distorted",
    ".zar": "turned, mirrored or sheared, which OME-Zarr cannot hold; dpt reads that back, unlike viewers",
}
_NEEDS_ISOCENTRE = "to lie in the frame of `planning_ct`, the scan needs `isocentre_mm`"
# A gantry's sag and a calibration's scatter stay well within these of a room's axis and isocentre.
_MOST_TILT_DEG, _MOST_OFFSET_MM = 5.0, 20.0


class ExportKeywords(TypedDict, total=False):
    """What `save_volume` and `reconstruct_to_file` take about the file. `save_volume` describes them."""

    format: str | None
    dtype: DTypeLike | None
    window: ArrayLike | None
    isocentre_mm: ArrayLike | None
    patient_position: str | None
    planning_ct: PathLike | None
    energy_kev: float | None


class Export:
    """Those keywords, checked. Making one touches no output.

    Attributes:
        kind: The name's ending, or `DICOM` or `TIFF_SLICES`.
        placement: The position and the isocentre, or None if the scan's frame is kept.
        comment: For the file's header.
    """

    def __init__(self, path: PathLike, **keywords: Unpack[ExportKeywords]) -> None:
        if unknown := keywords.keys() - ExportKeywords.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        self.path, self.comment, window = Path(path), MARK, keywords.get("window")
        if (energy := keywords.get("energy_kev")) is not None:
            self.comment += f"; values at {positive_number('`energy_kev`', energy):.4g} keV"
        if (format := keywords.get("format")) is None:
            what = "a volume" if self.path.suffix else "a volume with no `format`"
            self.kind = _ENDINGS[check_ending(path, _ENDINGS, what)]
        else:
            self.kind = one_of("`format`", format, (DICOM, TIFF_SLICES))
        self._dtype = self._check_dtype(keywords.get("dtype"), window is not None)
        self._window = None if window is None else finite_tuple("`window`", window, 2)
        if self._window and not self._window[0] < self._window[1]:
            raise ContractError(f"`window` is {self._window}; the lower value is needed first")
        planning_ct, isocentre = keywords.get("planning_ct"), keywords.get("isocentre_mm")
        position = keywords.get("patient_position")
        self._tags: dict[str, str] = {}
        if planning_ct is not None:
            from dpt.io._slabs.slice_folders import read_planning_tags

            self._tags = read_planning_tags(planning_ct)
        self.placement: list | None = None
        if isocentre is None and position is None:
            return
        if isocentre is None and planning_ct is not None:
            raise ContractError(_NEEDS_ISOCENTRE)
        if not (position := str(position or self._tags.get("PatientPosition", "")).upper()):
            raise ContractError("`isocentre_mm` needs to know how the patient lay; give `patient_position`")
        self._tags["PatientPosition"] = one_of("`patient_position`", position, _POSITIONS)
        isocentre = finite_tuple("`isocentre_mm`", (0, 0, 0) if isocentre is None else isocentre, 3)
        self.placement = [position, *isocentre]

    def _check_dtype(self, dtype: DTypeLike | None, has_window: bool) -> np.dtype | None:
        if dtype is None and has_window and self.kind != DICOM:
            raise ContractError("`window` is the range of whole numbers; give `dtype` too")
        if dtype is None:
            return None
        name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
        allowed = ("uint16",) if self.kind == DICOM else ("uint8", "uint16")
        return np.dtype(one_of("`dtype`", name, allowed)).newbyteorder("<")

    @property
    def is_folder(self) -> bool:
        return self.kind not in RAW_FORMATS

    @property
    def converts(self) -> bool:
        """Whether the output is made from the finished values, and is not just those under a header."""
        return self._dtype is not None or self.kind in (DICOM, TIFF_SLICES)

    @property
    def copies(self) -> float:
        """The most disk space that a streamed run takes, as a multiple of the voxels' bytes in FP32."""
        share = 0.5 if self.kind == DICOM else 1.0 if self._dtype is None else self._dtype.itemsize / 4
        return 1 + share * (self.converts + {".nii.gz": 1, ZARR: 1 / 3}.get(self.kind, 0))

    def check_target(self) -> None:
        """Refuse a path that may not be written."""
        if not self.is_folder:
            check_writable(self.path)
            return
        if self.kind == ZARR:
            import_zarr()
        check_replaceable_folder(self.path, is_zarr_part if self.kind == ZARR else _is_slice)

    def place(self, grid: GridSpec, views: View | Iterable[View] | None) -> GridSpec:
        """Return the grid in the file's frame, or refuse one that the format cannot hold."""
        if self.placement:
            if views is None:
                raise ContractError("placing a volume in a patient needs the `views` that it was made from")
            turn = _turn_to_patient(Trajectory.of(views), self.placement[0])
            axes = turn @ np.reshape(grid.orientation, (3, 3)) + 0.0
            grid = replace(grid, origin_mm=turn @ grid.origin_mm + self.placement[1:], orientation=axes)
        elif views is not None and self._tags:
            raise ContractError(_NEEDS_ISOCENTRE)
        elif views is not None and self.kind == DICOM and abs(Trajectory.of(views).axis.direction[1]) > 0.9:
            raise ContractError("the views are in a room's frame, about y; for DICOM give `patient_position`")
        if self.kind == DICOM:
            from dpt.io._slabs.slice_folders import orient_axially

            orient_axially(grid)
        is_turned = self.kind == ZARR and not np.allclose(grid.orientation, np.eye(3).ravel(), atol=1e-6)
        if (is_turned or is_sheared(grid.affine)) and (fault := _SHORTCOMINGS.get(self.kind[:4])):
            warn(Notice(f"the grid is {fault} (NRRD has no such limit)"))
        return grid

    def open_store(self, folder: Path, header: VolumeHeader) -> RawStore | ZarrStore:
        """Return a store for slabs in any order. For a folder of slices it is only a scratch file."""
        if self.kind == ZARR:
            return ZarrStore(folder, header)
        return RawStore(folder, header, self.kind if self.kind in RAW_FORMATS else ".mha")

    def write(
        self, folder: Path, header: VolumeHeader, read: ReadBox, *, axis: int = 0, is_streamed: bool
    ) -> Path:
        """Write the values that `header` describes, and return the finished file or folder, within `folder`.

        They are read a plane at a time, across `axis` of (z, y, x) where the format leaves the choice.
        """
        grid = header.grid
        boxes = [plane_box(grid, axis, index) for index in range(grid.shape[axis])]
        header, outside = self._choose_levels(header, map(read, boxes)), np.zeros(3, np.int64)

        def read_stored(box: Box) -> NDArray:
            return _quantise(read(box), header, outside) if header.line else read(box)

        if self.kind in (DICOM, TIFF_SLICES):
            from dpt.io._slabs import slice_folders

            def read_plane(normal: int, index: int) -> NDArray:
                return read_stored(plane_box(grid, normal, index)).squeeze(normal)

            (finished := folder / "slices").mkdir()
            if self.kind == DICOM:
                slice_folders.write_dicom_series(finished, header, read_plane, self._tags)
            else:
                slice_folders.write_tiff_slices(finished, header, read_plane)
        else:
            store = self.open_store(folder, header)
            store.create(axis)
            for box in boxes:
                store.write(box, read_stored(box))
            finished = store.finish(is_streamed=is_streamed)
        if outside.any():
            warn(ResultNotice(_describe_outside(header, *outside.tolist())))
        return finished

    def _choose_levels(self, header: VolumeHeader, planes: Iterable[NDArray]) -> VolumeHeader:
        """Without a window, the levels span the values, so that none is clipped."""
        if self._dtype is None and self.kind != DICOM:
            return header
        dtype = np.dtype("<u2") if self._dtype is None else self._dtype
        low, high = self._window or _find_range(planes)
        is_left_open = self._dtype is None and self._window is None
        if is_left_open and header.units == "hu" and max(-low, high) < 2**15 - 1:
            return replace(header, dtype=np.dtype("<i2"), line=(1.0, 0.0))
        return replace(header, dtype=dtype, line=((high - low) / np.iinfo(dtype).max or 1.0, low))


def _is_slice(file: Path, name: str) -> bool:
    return bool(re.fullmatch(r"slice_\d+\.(dcm|tif)|volume\.mhd", name)) and is_run_output(file)


def _find_range(planes: Iterable[NDArray]) -> tuple[float, float]:
    finite = (plane[np.isfinite(plane)] if not np.isfinite(plane.sum()) else plane for plane in planes)
    ends = [end for values in finite if values.size for end in (float(values.min()), float(values.max()))]
    return min(ends, default=0.0), max(ends, default=0.0)


def _quantise(values: NDArray, header: VolumeHeader, outside: NDArray) -> NDArray:
    """Return the nearest levels, and add to `outside` how many values were below, above and NaN."""
    assert header.line
    (slope, intercept), ends = header.line, np.iinfo(header.dtype)
    levels = np.subtract(values, intercept, dtype=np.float64)
    levels = np.rint(np.divide(levels, slope, out=levels), out=levels)
    undefined = np.isnan(levels)
    outside += [np.count_nonzero(mask) for mask in (levels < ends.min, levels > ends.max, undefined)]
    levels[undefined] = ends.min
    return np.clip(levels, ends.min, ends.max, out=levels).astype(header.dtype)


def _describe_outside(header: VolumeHeader, below: int, above: int, undefined: int) -> str:
    assert header.line
    (slope, intercept), ends = header.line, np.iinfo(header.dtype)
    span = f"{slope * ends.min + intercept:.6g} to {slope * ends.max + intercept:.6g}"
    span += f" {UNIT_NAMES[header.units]}" if header.units in UNIT_NAMES else ""
    counts = f"{below:,} below and {above:,} above" + f", and {undefined:,} NaN" * bool(undefined)
    share = f"{below + above + undefined:,} of {header.grid.voxels:,} voxels"
    return f"{share} are outside the window of {span}, and were stored as its ends: {counts}"


def _turn_to_patient(views: Trajectory, position: str) -> NDArray:
    """Return the rotation from a scan's world, whose origin is the isocentre, to the patient's LPS.

    A gantry that turns about y is in IEC 61217's room, as RTK's is. One that turns about z is in the frame
    of a patient who lies head first and supine, as `circular_views` is.
    """
    from dpt.io._geometry.patient_directions import find_table_axes

    direction, centre = views.axis.direction, views.axis.centre
    along = int(np.abs(direction).argmax())
    offset = float(np.linalg.norm(np.cross(centre, direction)))
    if along == 0 or abs(direction[along]) < np.cos(np.radians(_MOST_TILT_DEG)) or offset > _MOST_OFFSET_MM:
        raise ContractError(
            f"the views turn about {np.round(direction, 2).tolist()}, {offset:.3g} mm from their origin; "
            "placing them in a patient needs a gantry that turns about the y or z axis. If they are in the "
            "patient's frame already, leave out `isocentre_mm` and `patient_position`"
        )
    table, supine = find_table_axes(position), find_table_axes("HFS")
    assert table is not None and supine is not None
    return table if along == 1 else table @ supine.T


def save_volume(
    volume: Volume,
    path: PathLike,
    *,
    views: View | Iterable[View] | None = None,
    **keywords: Unpack[ExportKeywords],
) -> None:
    """Write a volume with its geometry and units, whole or not at all.

    Args:
        volume: Without `dtype`, its values keep their type; bool becomes uint8 and FP16 becomes FP32.
        path: Ends in .nii, .nii.gz, .nrrd, .mha, .tif or .tiff; or for a folder, in .zarr or .dcm. A folder
            is replaced only if dpt wrote all that it holds.
        format: "dicom" or "tiff-slices", for a folder of any name with a CT series or numbered TIFFs. The
            series has axial slices of 16 bits, and by default holds HU as whole numbers.
        dtype: "uint8" or "uint16". The file records the window, and `load_volume` undoes it.
        window: The values, in the volume's units, of the lowest and the highest whole number. Those outside
            are clipped, and counted in a notice. The default is from the least value to the greatest.
        isocentre_mm: Where the scan's isocentre, the origin of `views`, was in the planning CT, in LPS.
        patient_position: How the patient lay in the scan, as DICOM's code: "HFS", "FFP", "HFDR" and so on.
            The file is then in the patient's LPS. With `isocentre_mm`, the default is the planning CT's.
        planning_ct: A DICOM file or folder, whose patient, study and frame of reference a series takes.
        energy_kev: The energy at which the values hold, for the header's comment.
        views: Those that the volume was reconstructed from, for `isocentre_mm` and `patient_position`.
    """
    own = require_volume(volume).values.dtype
    if own.kind in "bf":
        own = np.dtype("u1" if own.kind == "b" else "f4" if own.itemsize <= 4 else "f8")
    export = Export(path, **keywords)
    export.check_target()
    header = VolumeHeader(export.place(volume.grid, views), volume.units, own.newbyteorder("<"))
    write = partial(export.write, header=header, read=volume.values.__getitem__, is_streamed=False)
    if export.is_folder:
        with draft_folder(export.path.resolve().parent) as folder:
            replace_file(write(folder), export.path)
    else:
        with whole_file(path) as draft:
            write(draft.parent).replace(draft)
