"""NIfTI-1 and NIfTI-2, whose world is RAS."""

import gzip
import math
from pathlib import Path

import nibabel
import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._views import RAS_TO_LPS
from dpt.io._common.formats import read_start
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import suffix
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.data_files import find_companion, join_parts, read_voxels
from dpt.io._volumes.volume_headers import (
    UNIT_NAMES,
    StoredVolume,
    VolumeHeader,
    is_sheared,
    parse_units,
    rescale,
)

_HEADERS = {348: nibabel.Nifti1Header, 540: nibabel.Nifti2Header}
_LENGTH_UNITS = {1: "metres", 3: "microns"}
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_SCANNER_FRAME = 1
_LONGEST_NIFTI1_AXIS = 32767


def _is_packed(path: Path) -> bool:
    """Browsers unpack or rename files, so the content decides. A .img starts with voxels of any value."""
    return suffix(path) != ".img" and read_start(path).startswith(b"\x1f\x8b")


def _find_partner(path: Path, extension: str) -> Path:
    ending = suffix(path)
    return find_companion(path, path.name[: -len(ending)] + extension + ending[len(extension) :])


def _read_header(path: Path) -> nibabel.Nifti1Header:
    with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
        block = file.read(max(_HEADERS))
    for length, kind in _HEADERS.items():
        for code in "<>":
            if block[:4] == np.array(length, f"{code}i4").tobytes():
                if len(block) < length:
                    raise ContractError("it is truncated, inside its header")
                # nibabel's checks would replace a missing voxel size by 1, and print.
                return kind(block[:length], code, check=False)
    raise ContractError("it does not begin with a NIfTI header")


def _is_usable(affine: Floats) -> bool:
    return bool(np.isfinite(affine).all()) and np.linalg.matrix_rank(affine[:3, :3], rtol=1e-9) == 3


def _read_qform(header: nibabel.Nifti1Header) -> Floats | None:
    if header["qform_code"] <= 0:
        return None
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    # Rounding can leave a half turn's quaternion a little longer than 1, which nibabel refuses.
    length = math.hypot(*(header[name] for name in _QUATERNION))
    if 1 < length < 1.01:
        for name in _QUATERNION:
            header[name] = header[name] / length
    try:
        affine = header.get_qform()
    except (ValueError, nibabel.spatialimages.HeaderDataError):
        return None
    return affine if _is_usable(affine) else None


def _read_affine(header: nibabel.Nifti1Header, shape: tuple[int, ...], notices: list[str]) -> Floats | None:
    """Return the affine in LPS and the file's unit: the sform, else the qform, else the voxel size."""
    # Analyze 7.5 has no magic, and other fields where NIfTI has its forms.
    if header["magic"].item()[:1] == b"n" and (header["sform_code"] > 0 or header["qform_code"] > 0):
        qform, sform = _read_qform(header), header.get_sform()
        if header["sform_code"] > 0 and _is_usable(sform):
            if qform is not None:
                apart = np.abs(sform - qform)[:3] @ (*shape[::-1], 1)
                if apart.max() > np.linalg.norm(sform[:3, :3], axis=0).min() / 2:
                    notice = "its sform and qform disagree; the sform was used"
                    if header["sform_code"] != _SCANNER_FRAME or is_sheared(sform):
                        notice += (
                            ", but ITK and 3D Slicer use the qform, so a saved transform would misplace "
                            "this file there (give them a copy written by save_volume)"
                        )
                    notices.append(notice)
            return RAS_TO_LPS @ sform
        if qform is None:
            raise ContractError("neither its sform nor its qform is a finite, invertible matrix")
        if header["sform_code"] > 0:
            notices.append("its sform is not an invertible matrix; the qform was used")
        return RAS_TO_LPS @ qform
    notices.append("it states no orientation, so its axes were taken as LPS; left and right may be swapped")
    affine = np.diag([*np.abs(header["pixdim"][1:4].astype(np.float64)), 1.0])
    return affine if _is_usable(affine) else None


def read_nifti(path: Path) -> StoredVolume:
    paired = suffix(path).startswith((".hdr", ".img"))
    header = _read_header(_find_partner(path, ".hdr") if paired else path)
    if not 1 <= header["dim"][0] <= 7:
        raise ContractError(f"its header gives {header['dim'][0]} dimensions, so it is damaged")
    shape = volume_shape(header["dim"][1 : header["dim"][0] + 1].tolist())
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise ContractError(f"its voxels are {header.get_value_label('datatype')}; real numbers are needed")
    notices: list[str] = []
    affine = _read_affine(header, shape, notices)
    if affine is not None:
        affine[:3] *= mm_per(_LENGTH_UNITS.get(int(header["xyzt_units"]) & 7, "mm"), notices)

    data = _find_partner(path, ".img") if paired else path
    offset = max(header.get_data_offset(), 0 if paired else header.single_vox_offset)
    encoding = "gzip" if _is_packed(data) else "raw"
    values = join_parts([read_voxels(data, 0, offset, encoding, dtype, math.prod(shape), notices)]).reshape(
        shape
    )
    # As in the reference library, a number that is not finite counts as zero, and a slope of zero as none.
    scaling = [float(header[name]) for name in ("scl_slope", "scl_inter")]
    slope, intercept = np.nan_to_num(scaling, posinf=0, neginf=0).tolist()
    if slope:
        values = rescale(values, slope, intercept)
    units = parse_units(header["intent_name"].item().decode("latin-1"))
    return StoredVolume(values, affine, units, notices)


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
