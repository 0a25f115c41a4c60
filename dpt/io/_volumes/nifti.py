"""NIfTI-1 and NIfTI-2, whose world is RAS."""

import gzip
import math
from contextlib import suppress
from itertools import product
from pathlib import Path

import nibabel
import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._views import RAS_TO_LPS
from dpt.io._common.formats import read_start
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note, suffix
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.data_files import Voxels, find_companion
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, is_sheared, parse_units

_HEADERS = {348: nibabel.Nifti1Header, 540: nibabel.Nifti2Header}
_LENGTH_UNITS = {1: "metres", 3: "microns"}
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_SCANNER_FRAME = 1
_LONGEST_NIFTI1_AXIS = 32767
_ITK_USES_QFORM = (
    ", but ITK and 3D Slicer use the qform, so a saved transform would misplace this file there (give them a "
    "copy written by save_volume)"
)


def _is_packed(path: Path) -> bool:
    """Browsers unpack or rename files, so the content decides. A .img starts with voxels of any value."""
    return suffix(path) != ".img" and read_start(path).startswith(b"\x1f\x8b")


def _find_partner(path: Path, extension: str) -> Path:
    """Return the .hdr or the .img of a pair of files. A single file is both."""
    if not (ending := suffix(path)).startswith((".hdr", ".img")):
        return path
    return find_companion(path, path.name[: -len(ending)] + extension + ending[len(extension) :])


def _read_header(path: Path) -> nibabel.Nifti1Header:
    with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
        block = file.read(max(_HEADERS))
    for (length, kind), code in product(_HEADERS.items(), "<>"):
        if block[:4] == np.array(length, f"{code}i4").tobytes() and len(block) >= length:
            # nibabel's checks would replace a missing voxel size by 1, and print.
            return kind(block[:length], code, check=False)
    raise ContractError("it is truncated, or does not begin with a NIfTI header")


def _if_usable(affine: Floats) -> Floats | None:
    is_usable = np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3], rtol=1e-9) == 3
    return affine if is_usable else None


def _read_qform(header: nibabel.Nifti1Header) -> Floats | None:
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    # Rounding can leave a half turn's quaternion a little longer than 1, which nibabel refuses.
    if 1 < (length := math.hypot(*(header[name] for name in _QUATERNION))) < 1.01:
        for name in _QUATERNION:
            header[name] = header[name] / length
    with suppress(ValueError, nibabel.spatialimages.HeaderDataError):
        return _if_usable(header.get_qform())
    return None


def _read_affine(header: nibabel.Nifti1Header, shape: tuple[int, ...]) -> Floats | None:
    """Return the affine in LPS and the file's unit: the sform, else the qform, else the voxel size."""
    # Analyze 7.5 has no magic, and other fields where NIfTI has its forms.
    if header["magic"].item()[:1] != b"n" or max(header["sform_code"], header["qform_code"]) <= 0:
        note("it states no orientation, so its axes were taken as LPS; left and right may be swapped")
        return _if_usable(np.diag([*np.abs(header["pixdim"][1:4].astype(np.float64)), 1.0]))
    sform = _if_usable(header.get_sform()) if header["sform_code"] > 0 else None
    qform = _read_qform(header) if header["qform_code"] > 0 else None
    if sform is None:
        if qform is None:
            raise ContractError("neither its sform nor its qform is a finite, invertible matrix")
        if header["sform_code"] > 0:
            note("its sform is not an invertible matrix; the qform was used")
        return RAS_TO_LPS @ qform
    apart = 0 if qform is None else (np.abs(sform - qform)[:3] @ (*shape[::-1], 1)).max()
    if apart > np.linalg.norm(sform[:3, :3], axis=0).min() / 2:
        itk_differs = header["sform_code"] != _SCANNER_FRAME or is_sheared(sform)
        note(f"its sform and qform disagree; the sform was used{_ITK_USES_QFORM if itk_differs else ''}")
    return RAS_TO_LPS @ sform


def read_nifti(path: Path) -> StoredVolume:
    header, data = _read_header(own := _find_partner(path, ".hdr")), _find_partner(path, ".img")
    shape, dtype = volume_shape(header["dim"][1:][: header["dim"][0]].tolist()), header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise ContractError(f"its voxels are {header.get_value_label('datatype')}; real numbers are needed")
    if (affine := _read_affine(header, shape)) is not None:
        affine[:3] *= mm_per(_LENGTH_UNITS.get(int(header["xyzt_units"]) & 7, "mm"))
    offset = max(header.get_data_offset(), header.single_vox_offset if data == own else 0)
    voxels = Voxels([data], shape, dtype, "gzip" if _is_packed(data) else "raw", skip=offset)
    # As in the reference library, a number that is not finite counts as zero, and a slope of zero as none.
    line = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0).tolist()
    units = parse_units(header["intent_name"].item().decode("latin-1"))
    return StoredVolume(shape, voxels.read, affine, units, line if line[0] else (1, 0))


def start_nifti(path: Path, volume: VolumeHeader) -> int:
    grid, affine = volume.grid, RAS_TO_LPS @ volume.grid.affine
    kind = nibabel.Nifti1Header if max(grid.shape) <= _LONGEST_NIFTI1_AXIS else nibabel.Nifti2Header
    header = kind(endianness="<")
    header.set_data_shape(grid.shape[::-1])
    header.set_data_dtype(volume.dtype)
    header.set_sform(affine, "scanner")
    # This also sets the voxel size, so it is written even where its code marks it as unknown.
    header.set_qform(affine, "unknown" if is_sheared(affine) else "scanner")
    header.set_xyzt_units("mm")
    header["intent_name"], header["descrip"] = UNIT_NAMES.get(volume.units, ""), volume.comment
    header.set_slope_inter(*volume.line or (1, 0))
    with path.open("wb") as file:
        header.write_to(file)
    return int(header.get_data_offset())
