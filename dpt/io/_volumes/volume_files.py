"""Loading volumes, whatever the format.

Each format's module is imported when it is needed, since their libraries are slow to import.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import ceil_div, finite_array, one_of, positive_tuple
from dpt._limits import Limit
from dpt._whole_files import is_run_output
from dpt.contracts import ContractError
from dpt.io._common import formats
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.npy_files import map_npy, npy_shape
from dpt.io._common.reading import PathLike, existing_path, files_in, note, noting, reading, suffix, warn_of
from dpt.io._common.shapes import volume_shape, without_spare_axes
from dpt.io._volumes.segments import Segment
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume
from dpt.volumes import GridSpec, Volume

# Each format's endings, and its reader.
_FORMATS = {
    "DICOM": ((), "dicom_volume:read_dicom"),
    "MetaImage": (formats.METAIMAGE, "metaimage:read_metaimage"),
    "NIfTI": (formats.NIFTI, "nifti:read_nifti"),
    "NRRD": (formats.NRRD, "nrrd:read_nrrd"),
    "NumPy": ((".npy",), "volume_files:read_numpy"),
    "OME-Zarr": ((), "ome_zarr:read_zarr"),
    "TIFF": (formats.TIFF, "tiff_volumes:read_tiff"),
    "TIFF slices": ((), "tiff_volumes:read_tiff_slices"),
}
_NOT_VOLUMES = {
    **dict.fromkeys(formats.PICTURES, "a 2D picture"),
    **dict.fromkeys(formats.DICOM, "named like DICOM, but does not begin as DICOM does"),
    **dict.fromkeys(formats.HDF5, "HDF5, which dpt reads only as a scan or a pose"),
    ".npz": "a NumPy archive, which dpt reads only as a scan",
    ".mat": "a MATLAB file, which dpt reads only as a scan",
}
_ARCHIVES = (".zip", ".7z", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# No scanned object is this small, and a patient measured in metres is.
_SMALLEST_LIKELY_MM = 2.0


def _detect_folder_format(folder: Path) -> str:
    if (folder / "zarr.json").is_file():
        return "OME-Zarr"
    if suffix(folder) in (".zarr", ".n5"):
        formats.refuse_unread_format(folder)
    if any(map(formats.is_dicom, files_in(folder))):
        return "DICOM"
    # One TIFF beside subfolders is a preview of the study in them.
    if len(files_in(folder, formats.TIFF)) > (nested := any(map(Path.is_dir, folder.iterdir()))):
        return "TIFF slices"
    if not nested and (volumes := files_in(folder, formats.NIFTI + formats.NRRD + formats.METAIMAGE)):
        raise ContractError(f"it is a folder with no slices; name one file in it, such as {volumes[0].name}")
    return "DICOM"


def volume_format(path: Path) -> str:
    """Name the format by its first bytes, else by the extension."""
    if path.is_dir():
        return _detect_folder_format(path)
    if suffix(path) in _ARCHIVES:
        raise ContractError("it is an archive; unpack it, and name the folder or file inside")
    named = (name for name, (endings, _) in _FORMATS.items() if suffix(path) in endings)
    if kind := formats.marked_volume_format(path) or next(named, None):
        return kind
    if formats.is_dicom(path) or path.name.upper() == "DICOMDIR":
        return "DICOM"
    formats.refuse_unread_format(path)
    what = _NOT_VOLUMES.get(suffix(path), "in a format that dpt does not know")
    raise ContractError(f"it is {what}; a volume is read from NIfTI, NRRD, MetaImage, DICOM, TIFF or .npy")


def read_numpy(path: Path) -> StoredVolume:
    shape = volume_shape(without_spare_axes(npy_shape(path))[::-1])
    return StoredVolume(shape, lambda step: map_npy(path).reshape(shape)[::step], None)


def _make_grid(stored: StoredVolume, spacing_mm: tuple[float, ...] | None, notices: list[str]) -> GridSpec:
    if stored.affine is None:
        if spacing_mm is None:
            reasons = "".join(f" ({notice})" for notice in notices)
            raise MissingArgumentError(f"it gives no voxel size{reasons}; state `spacing_mm`")
        return GridSpec(stored.shape, spacing_mm)
    affine = finite_array("its geometry", stored.affine)
    steps = np.array(positive_tuple("its voxel size", np.linalg.norm(affine[:3, :3], axis=0), 3))
    if spacing_mm and not np.allclose(spacing_mm, steps, rtol=1e-4, atol=0):
        note(f"its voxel size, {' x '.join(f'{h:g}' for h in steps)} mm, was replaced")
    # Adding zero turns the -0.0 of a change of frame into 0.0.
    return GridSpec(stored.shape, spacing_mm or steps, affine[:3, 3] + 0.0, affine[:3, :3] / steps + 0.0)


def read_volume(
    path: PathLike,
    *,
    units: str | None = None,
    spacing_mm: ArrayLike | None = None,
    series: str | int | None = None,
    most_voxels: int | None = None,
) -> tuple[Volume, GridSpec, Sequence[Segment]]:
    """Return the volume, its file's grid, and the structures that the file names. No warning is given.

    With `most_voxels`, the volume has only about that many, in evenly spaced planes.
    """
    if units is not None:
        one_of("units", units, (*UNIT_NAMES, "unknown"))
    sizes = None if spacing_mm is None else finite_array("spacing_mm", spacing_mm, (), (3,))
    spacing = None if sizes is None else positive_tuple("spacing_mm", np.broadcast_to(sizes, 3), 3)
    with reading(source := existing_path(path)):
        kind = volume_format(source)
        if series is not None and kind != "DICOM":
            raise ContractError(f"series is {series!r}, but only DICOM has series, and this is {kind}")
    # Damaged numbers overflow on their way to being refused.
    with reading(source, kind), noting() as notices, np.errstate(all="ignore"):
        read = resolve_name(f"dpt.io._volumes.{_FORMATS[kind][1]}")
        stored = read(source) if series is None else read(source, series)
        step = ceil_div(math.prod(stored.shape), most_voxels) if most_voxels else 1
        kept = ceil_div(stored.shape[0], step) * math.prod(stored.shape[1:])
        Limit.VOXELS.check(kept, "it" if step == 1 else "one plane of it")
        values = stored.load(step)
        values = np.require(values, values.dtype.newbyteorder("="), ("C", "W", "A", "E"))
        grid = _make_grid(stored, spacing, notices)
        longest = np.multiply(grid.spacing_mm, grid.shape[::-1]).max()
        # A folder's formats leave no doubt of the unit, and nor does dpt.
        is_in_mm = source.is_dir() or is_run_output(source) or "converted to mm" in "".join(notices)
        if longest < _SMALLEST_LIKELY_MM and not (spacing or is_in_mm):
            note(f"it is only {longest:.3g} mm across; its lengths may be in metres")
        if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
            note(f"{np.count_nonzero(~np.isfinite(values)):,} voxels are NaN or infinite")
        if units is not None and stored.units not in (units, "unknown"):
            note(f"its units, {UNIT_NAMES[stored.units]}, were replaced")
        planes = replace(
            grid, shape=values.shape, spacing_mm=(*grid.spacing_mm[:2], step * grid.spacing_mm[2])
        )
        return Volume(values, planes, units or stored.units, notices=tuple(notices)), grid, stored.segments


def load_volume(
    path: PathLike,
    *,
    units: str | None = None,
    spacing_mm: ArrayLike | None = None,
    series: str | int | None = None,
) -> Volume:
    """Read a CT, a reconstruction or a label map.

    The object frame is the file's patient frame in LPS and mm, never recentred. Voxels stay in the order
    stored, except that DICOM slices are sorted by position. Whatever had to be repaired or assumed is
    given as a warning, and kept in the volume's `notices`.

    Args:
        path: NIfTI-1 or -2, NRRD, MetaImage, a DICOM folder, enhanced multi-frame DICOM, a TIFF stack, a
            folder of TIFF slices, dpt's OME-Zarr, or .npy of shape (nz, ny, nx).
        units: "hu", "per_mm" or "unknown". By default, what the file states, else "unknown".
        spacing_mm: (hx, hy, hz), or one size for all three. Needed where the file gives none; otherwise it
            replaces the file's.
        series: Which of several DICOM series: its number, description or UID.

    Raises:
        ContractError: The file is missing, damaged, not 3D or larger than 2^31 - 1 voxels, or an argument
            above is needed.
    """
    volume, _, segments = read_volume(path, units=units, spacing_mm=spacing_mm, series=series)
    if any(len(ids) > 1 for _, ids in segments):
        notice = "its segments overlap, so each overlap has its own id; load_structures gives a segment's ids"
        volume = replace(volume, notices=(*volume.notices, notice))
    warn_of(path, volume.notices)
    return volume


def load_demo_ct() -> Volume:
    """Return the chest CT that comes with dpt: (133, 128, 128) voxels of 2.8 x 2.8 x 2.5 mm, in HU.

    It is LIDC-IDRI-0001, reduced, under CC BY 3.0: Armato SG III et al. (2015), Data From LIDC-IDRI, The
    Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX.
    """
    with resources.as_file(resources.files("dpt") / "data" / "ct_small.nii.gz") as path:
        return read_volume(path, units="hu")[0]
