"""MetaImage, with its header attached (.mha) or detached (.mhd). Its world is LPS.

ITK's reader is not used: it reports a damaged file on stderr from C++, and allocates what the header claims.
"""

from collections.abc import Sequence
from itertools import starmap
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.data_files import TextHeader, Voxels
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, make_affine, parse_units

_INTEGER_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_TYPES = {f"MET_{name}": f"i{size}" for name, size in _INTEGER_BYTES.items()}
_TYPES |= {f"MET_U{name}": f"u{size}" for name, size in _INTEGER_BYTES.items()}
_TYPES |= {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"}
_LINE = {"ElementToIntensityFunctionSlope": 1, "ElementToIntensityFunctionOffset": 0}
_DIRECTIONS = ("TransformMatrix", "Rotation", "Orientation")
_TRUE = tuple("Tt1")


def _read_affine(header: TextHeader, axes: int) -> Floats | None:
    if not header.text("ElementSpacing", "ElementSize"):
        return None
    # AnatomicalOrientation only restates the directions, and ITK ignores it too.
    anatomy = header.text("AnatomicalOrientation").upper()
    if axes > 2 and ("?" in anatomy or not (header.text(*_DIRECTIONS) or anatomy in ("", "RAI"))):
        note(f"its AnatomicalOrientation, {anatomy}, was not used; its world was taken as LPS")
    directions = header.numbers(axes * axes, *_DIRECTIONS, default=np.eye(axes).ravel()).reshape(axes, axes)
    steps = directions * header.numbers(axes, "ElementSpacing", "ElementSize")[:, None]
    mm = mm_per(header.text("DistanceUnits").strip("?"))
    return make_affine(mm * steps, mm * header.numbers(axes, "Offset", "Origin", "Position", default=0))


def read_metaimage(path: Path, *, may_be_flat: bool = False) -> StoredVolume:
    """Open a file. A 2D image becomes one slice if it `may_be_flat`."""
    header = TextHeader(path, "=", rb"(?i)ElementDataFile[ \t]*=[ \t]*LOCAL[ \t]*\r?\n")
    if not (entry := header.text("ElementDataFile")):
        raise ContractError("it is truncated, or has no MetaImage header that ends with ElementDataFile")
    axes = int(header.number("NDims", 3))
    shape = volume_shape([*header.numbers(axes, "DimSize"), *[1] * (may_be_flat and axes == 2)])
    if (channels := header.number("ElementNumberOfChannels", 1)) != 1:
        raise ContractError(f"it has {channels:g} values per voxel; one is needed")
    if (kind := header.text("ElementType").upper()) not in _TYPES:
        raise ContractError(f"its ElementType is {kind!r}; one of {', '.join(_TYPES)} is needed")
    if (skip := int(header.number("HeaderSize", 0))) < -1:
        raise ContractError(f"its HeaderSize is {skip}; -1 or more is needed")
    is_big_endian = header.text("BinaryDataByteOrderMSB", "ElementByteOrderMSB").startswith(_TRUE)
    dtype = np.dtype(_TYPES[kind]).newbyteorder(">" if is_big_endian else "<")
    encoding = "zlib" if header.text("CompressedData").startswith(_TRUE) else "raw"
    encoding = encoding if (header.text("BinaryData") or "True").startswith(_TRUE) else "text"
    files, start = header.find_data("" if entry.upper() == "LOCAL" else entry)
    voxels = Voxels(files, shape, dtype, encoding, max(skip, 0) or start, min(skip, 0))
    line, units = [*starmap(header.number, _LINE.items())], parse_units(header.text("ElementUnits"))
    return StoredVolume(shape, voxels.read, _read_affine(header, axes), units, line)


def start_metaimage(path: Path, volume: VolumeHeader, data_files: str = "LOCAL") -> int:
    """Each of `data_files`, if they are detached, ends with its voxels."""
    grid, dtype, axes = volume.grid, volume.dtype, volume.grid.affine[:3, :3].T
    spacing = np.linalg.norm(axes, axis=1)
    fields: dict[str, Sequence[object]] = {
        "ObjectType": ["Image"],
        "NDims": [3],
        "Comment": [volume.comment],
        "BinaryData": [True],
        "BinaryDataByteOrderMSB": [False],
        "CompressedData": [False],
        "TransformMatrix": (axes / spacing[:, None]).ravel().tolist(),
        "Offset": grid.origin_mm,
        "ElementSpacing": spacing.tolist(),
        "DimSize": grid.shape[::-1],
        "ElementUnits": [UNIT_NAMES.get(volume.units, "unknown")],
        "ElementType": [next(name for name, code in _TYPES.items() if np.dtype(code) == dtype)],
        **{name: [number] for name, number in zip(_LINE, volume.line or (), strict=False)},
        **({} if data_files == "LOCAL" else {"HeaderSize": [-1]}),
        "ElementDataFile": [data_files],
    }
    lines = (f"{name} = {' '.join(map(str, words))}\n" for name, words in fields.items())
    return path.write_bytes("".join(lines).encode())
