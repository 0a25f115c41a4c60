"""NIfTI-1 and NIfTI-2, whose world is RAS."""

import gzip
import math
import warnings
from pathlib import Path

import nibabel
import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._views import RAS_TO_LPS
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import suffix
from dpt.io._common.shapes import volume_shape
from dpt.io._common.voxel_bytes import companion, read_voxels
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, is_sheared, rescaled, stated_units
from dpt.volumes import Volume

_HEADERS = {348: nibabel.Nifti1Header, 540: nibabel.Nifti2Header}
_LENGTH_UNITS = {1: "metres", 3: "microns"}
_LONGEST_NIFTI1_AXIS = 32767


def _encoding(path: Path) -> str:
    if suffix(path) == ".img":  # Voxels come first, and may be anything.
        return "raw"
    with path.open("rb") as file:
        return "gzip" if file.read(2) == b"\x1f\x8b" else "raw"


def _other_half(path: Path, extension: str) -> Path:
    ending = suffix(path)
    return companion(path, path.name[: -len(ending)] + extension + ending[len(extension) :])


def _header(path: Path) -> nibabel.Nifti1Header:
    with gzip.open(path) if _encoding(path) == "gzip" else path.open("rb") as file:
        block = file.read(max(_HEADERS))
    for length, kind in _HEADERS.items():
        for order, code in (("little", "<"), ("big", ">")):
            if block[:4] == np.array(length, f"{code}i4").tobytes():
                if len(block) < length:
                    raise ContractError(f"it is truncated, inside its {order}-endian header")
                # nibabel's checks would replace a missing voxel size by 1, and print.
                return kind(block[:length], code, check=False)
    raise ContractError("it does not begin with a NIfTI header")


def _usable(affine: Floats) -> bool:
    return bool(np.isfinite(affine).all()) and np.linalg.matrix_rank(affine[:3, :3], rtol=1e-9) == 3


def _qform(header: nibabel.Nifti1Header) -> Floats | None:
    if header["qform_code"] <= 0:
        return None
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    try:
        affine = header.get_qform()
    except (ValueError, nibabel.spatialimages.HeaderDataError):
        return None
    return affine if _usable(affine) else None


def _placement(header: nibabel.Nifti1Header, shape: tuple[int, ...], notices: list[str]) -> Floats | None:
    """Return the affine in LPS and the file's unit: the sform, else the qform, else the voxel size."""
    # Analyze 7.5 has no magic, and other fields where NIfTI has its forms.
    if header["magic"].item()[:1] == b"n" and (header["sform_code"] > 0 or header["qform_code"] > 0):
        qform, sform = _qform(header), header.get_sform()
        if header["sform_code"] > 0 and _usable(sform):
            if qform is not None:
                apart = np.abs(sform - qform)[:3] @ (*shape[::-1], 1)
                if apart.max() > np.linalg.norm(sform[:3, :3], axis=0).min() / 2:
                    notices.append("its sform and qform disagree; the sform was used")
            return RAS_TO_LPS @ sform
        if qform is None:
            raise ContractError("neither its sform nor its qform is a finite, invertible matrix")
        if header["sform_code"] > 0:
            notices.append("its sform is not an invertible matrix; the qform was used")
        return RAS_TO_LPS @ qform
    notices.append("it states no orientation, so its axes were taken as LPS; left and right may be swapped")
    affine = np.diag([*np.abs(header["pixdim"][1:4].astype(np.float64)), 1.0])
    return affine if _usable(affine) else None


def read_nifti(path: Path) -> StoredVolume:
    paired = suffix(path).startswith((".hdr", ".img"))
    header = _header(_other_half(path, ".hdr") if paired else path)
    if not 1 <= header["dim"][0] <= 7:
        raise ContractError(f"its header gives {header['dim'][0]} dimensions, so it is damaged")
    shape = volume_shape(header["dim"][1 : header["dim"][0] + 1].tolist())
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise ContractError(f"its voxels are {header.get_value_label('datatype')}; real numbers are needed")
    notices: list[str] = []
    affine = _placement(header, shape, notices)
    if affine is not None:
        affine[:3] *= mm_per(_LENGTH_UNITS.get(int(header["xyzt_units"]) & 7, "mm"), notices)

    data = _other_half(path, ".img") if paired else path
    offset = max(header.get_data_offset(), 0 if paired else header.single_vox_offset)
    with data.open("rb") as file:
        values = read_voxels(file, dtype, math.prod(shape), _encoding(data), notices, skip=offset)
    # As in the reference library, a number that is not finite counts as zero, and a slope of zero as none.
    scaling = [float(header[name]) for name in ("scl_slope", "scl_inter")]
    slope, intercept = np.nan_to_num(scaling, posinf=0, neginf=0).tolist()
    if slope:
        values = rescaled(values, slope, intercept)
    units = stated_units(header["intent_name"].item().decode("latin-1"))
    return StoredVolume(values.reshape(shape), affine, units, notices)


def write_nifti(volume: Volume, path: Path) -> None:
    affine = RAS_TO_LPS @ volume.grid.affine
    kind = nibabel.Nifti1Image if max(volume.grid.shape) <= _LONGEST_NIFTI1_AXIS else nibabel.Nifti2Image
    image = kind(volume.values.T, affine, dtype=volume.values.dtype)
    image.set_sform(affine, "scanner")
    if is_sheared(affine):
        image.set_qform(None, "unknown")
        warnings.warn(
            "the grid is sheared, which NIfTI's sform holds but its qform cannot; programs built on ITK may "
            "refuse the file (NRRD has no such limit)",
            stacklevel=3,
        )
    else:
        image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["intent_name"] = UNIT_NAMES.get(volume.units, "")
    with gzip.GzipFile(path, "wb", 1, mtime=0) if suffix(path) == ".nii.gz" else path.open("wb") as file:
        image.to_stream(file)
