"""MetaImage, with its header attached (.mha) or detached (.mhd). Its world is LPS.

ITK's reader is not used: it reports a damaged file on stderr from C++, and allocates what the header claims.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.data_files import find_data_files, join_parts, read_voxels, split_header
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, parse_units, rescale

_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}


class _Header:
    """The fields up to ElementDataFile. Several have more than one name."""

    def __init__(self, lines: list[str]) -> None:
        self._fields: dict[str, str] = {}
        for index, line in enumerate(lines):
            name, equals, value = line.partition("=")
            if equals:
                self._fields[name.strip().lower()] = value.strip()
            if "elementdatafile" in self._fields:
                self.following = lines[index + 1 :]
                return
        raise ContractError("it is truncated, or has no MetaImage header that ends with ElementDataFile")

    def text(self, *names: str) -> str:
        return next((self._fields[name.lower()] for name in names if name.lower() in self._fields), "")

    def flag(self, *names: str, default: bool = False) -> bool:
        return self.text(*names)[0] in "Tt1" if self.text(*names) else default

    def numbers(self, count: int, *names: str) -> Floats | None:
        text = self.text(*names)
        if not text:
            return None
        try:
            numbers = np.array(text.replace(",", " ").split(), dtype=np.float64)
        except ValueError:
            numbers = np.empty(0)
        if numbers.size != count or not np.isfinite(numbers).all():
            raise ContractError(f"its {names[0]} is {text[:60]!r}; {count} finite numbers are needed")
        return numbers

    def number(self, name: str, default: float) -> float:
        numbers = self.numbers(1, name)
        return default if numbers is None else float(numbers[0])


def _read_affine(header: _Header, axes: int, notices: list[str]) -> Floats | None:
    spacing = header.numbers(axes, "ElementSpacing", "ElementSize")
    if spacing is None:
        return None
    # Each row is one axis. AnatomicalOrientation only restates it, and ITK ignores it too.
    directions = header.numbers(axes * axes, "TransformMatrix", "Rotation", "Orientation")
    origin = header.numbers(axes, "Offset", "Origin", "Position")
    anatomy = header.text("AnatomicalOrientation").upper()
    if axes > 2 and ("?" in anatomy or (directions is None and anatomy not in ("", "RAI"))):
        notices.append(f"its AnatomicalOrientation, {anatomy}, was not used; its world was taken as LPS")
    affine, count = np.eye(4), min(axes, 3)
    if directions is not None:
        affine[:count, :count] = directions.reshape(axes, axes)[:3, :3].T
    affine[:3, :count] *= spacing[:3]
    if origin is not None:
        affine[:count, 3] = origin[:3]
    affine[:3] *= mm_per(header.text("DistanceUnits").strip("?"), notices)
    return affine


def read_metaimage(path: Path, *, may_be_flat: bool = False, mapped: bool = False) -> StoredVolume:
    """Read a file. A 2D image becomes one slice if it `may_be_flat`.

    With `mapped`, the values may be read-only and in the file's byte order. Raw, unscaled values in one
    file are then a memory map, and may be of any size.
    """
    lines, length = split_header(path, rb"(?i)ElementDataFile[ \t]*=[ \t]*LOCAL[ \t]*\r?\n")
    header = _Header(lines)
    axes = int(header.number("NDims", 3))
    sizes = header.numbers(axes, "DimSize")
    if sizes is None or (sizes % 1).any():
        raise ContractError("its header lacks a DimSize of whole numbers")
    shape = volume_shape(sizes.tolist() + ([1] if may_be_flat and axes == 2 else []), limited=not mapped)
    if header.number("ElementNumberOfChannels", 1) != 1:
        raise ContractError(
            f"it has {header.text('ElementNumberOfChannels')} values per voxel; one is needed"
        )
    kind = header.text("ElementType").upper()
    if kind not in _TYPES:
        raise ContractError(f"its ElementType is {kind!r}; one of {', '.join(_TYPES)} is needed")
    big_endian = header.flag("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    dtype = np.dtype((">" if big_endian else "<") + _TYPES[kind])
    notices: list[str] = []
    affine = _read_affine(header, axes, notices)

    entry, count = header.text("ElementDataFile"), math.prod(shape)
    attached = entry.upper() == "LOCAL"
    files = [path] if attached else find_data_files(path, entry, header.following, count)
    skip = int(header.number("HeaderSize", 0))
    if skip < -1:
        raise ContractError(f"its HeaderSize is {skip}; -1 or more is needed")
    encoding = "zlib" if header.flag("CompressedData") else "raw"
    encoding = encoding if header.flag("BinaryData", default=True) else "text"
    start = skip if skip > 0 else length if attached else 0
    if len(files) > 1 or encoding != "raw":
        volume_shape(shape[::-1])
    each, last = count // len(files), -1 if skip < 0 and encoding == "raw" else 0
    parts = (read_voxels(file, start, last, encoding, dtype, each, notices) for file in files)
    values = (next(parts) if mapped and len(files) == 1 else join_parts(parts)).reshape(shape)
    slope = header.number("ElementToIntensityFunctionSlope", 1)
    values = rescale(values, slope, header.number("ElementToIntensityFunctionOffset", 0))
    return StoredVolume(values, affine, parse_units(header.text("ElementUnits")), notices)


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
    }
    if volume.line:
        fields["ElementToIntensityFunctionSlope"] = volume.line[:1]
        fields["ElementToIntensityFunctionOffset"] = volume.line[1:]
    if data_files != "LOCAL":
        fields["HeaderSize"] = [-1]
    fields["ElementDataFile"] = [data_files]
    lines = (f"{name} = {' '.join(map(str, words))}\n" for name, words in fields.items())
    return path.write_bytes("".join(lines).encode())
