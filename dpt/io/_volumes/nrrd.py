"""NRRD, with its header attached (.nrrd) or detached (.nhdr).

pynrrd parses the header. Its reader of voxels is not used, since it expands a stream without limit.
"""

import math
import re
from itertools import islice
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import suffix
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.data_files import find_data_files, join_parts, read_voxels, split_header
from dpt.io._volumes.segments import find_segments, merge_layers
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, parse_units, rescale

_Header = dict[str, Any]

_ENCODINGS = {"raw": "raw", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
_ENCODINGS |= dict.fromkeys(("txt", "text", "ascii"), "text")
_INTEGERS = ("byte", "short", "longlong", "int8", "int16", "int32", "int64")
_TYPES = {sign + name: np.dtype(sign + name) for name in _INTEGERS for sign in ("", "u")}
_TYPES |= {"int": np.dtype("i4"), "uint": np.dtype("u4"), "float": np.dtype("f4"), "double": np.dtype("f8")}
_RESCALE = "dpt slope, intercept and units"
_DATA_FILE = re.compile(r"(?i)\s*data ?file:")
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def _tidy_field(name: str, value: str) -> str:
    """pynrrd wants spaces alone between numbers, and commas alone inside a vector."""
    if name in ("sizes", "spacings"):
        return value.replace(",", " ")
    if name in ("space directions", "space origin", "measurement frame"):
        return re.sub(
            r"\(([^()]*)\)", lambda vector: f" ({','.join(vector[1].replace(',', ' ').split())}) ", value
        )
    return value


def _parse(lines: list[str]) -> tuple[_Header, dict[str, str], list[str]]:
    """Return the fields (named without spaces), the `key:=value` pairs, and the lines after a LIST."""
    lines = [line.strip() for line in lines if line.strip()]
    listing = [re.match(r"(?i)data ?file: *LIST\b", line) is not None for line in lines]
    end = listing.index(True) + 1 if any(listing) else len(lines)
    fields, pairs = lines[:1], {}
    for line in lines[1:end]:
        name, colon, value = line.partition(":")
        if not colon and not line.startswith("#"):
            raise ContractError(f"its header has the line {line[:40]!r}; 'field: value' is needed")
        if value.startswith("="):
            pairs[name] = value[1:]
        elif colon:
            fields.append(f"{name.lower()}:{_tidy_field(name.lower(), value)}")
    header = {name.replace(" ", ""): value for name, value in nrrd.read_header(fields or [""]).items()}
    for name in ("sizes", "type", "encoding"):
        if name not in header:
            raise ContractError(f"its header lacks the field {name!r}")
    return header, pairs, lines[end:]


def _find_dtype(header: _Header, encoding: str) -> np.dtype:
    kind = header["type"].lower()
    # NumPy knows C's names in their short forms.
    name = re.sub(r"nsigned |signed |_t$|(?<=hort|long) int$| ", "", kind).replace("char", "byte")
    dtype = _TYPES.get(name)
    if dtype is None:
        raise ContractError(f"its type is {kind!r}; an integer type, float or double is needed")
    endian = header.get("endian", "").lower()
    if endian not in ("little", "big") and dtype.itemsize > 1 and encoding != "text":
        raise ContractError("its header lacks an endian of little or big")
    return dtype.newbyteorder(">" if endian == "big" else "<")


def _read_part(path: Path, start: int, header: _Header, count: int, notices: list[str]) -> NDArray:
    if (encoding := _ENCODINGS.get(header["encoding"].lower())) is None:
        raise ContractError(f"its encoding is {header['encoding']!r}; raw, gzip, bzip2 or text is needed")
    with path.open("rb") as file:
        file.seek(start)
        start += sum(map(len, islice(file, max(header.get("lineskip", 0), 0))))
    dtype = _find_dtype(header, encoding)
    return read_voxels(path, start, header.get("byteskip", 0), encoding, dtype, count, notices)


def _find_spatial_axes(header: _Header) -> list[int]:
    sizes = header["sizes"]
    if header.get("dimension", len(sizes)) != len(sizes):
        raise ContractError(f"its dimension is {header['dimension']}, but it gives {len(sizes)} sizes")
    spatial = np.ones(len(sizes), bool)
    if "kinds" in header:
        spatial &= [kind.lower() in _SPATIAL_KINDS for kind in header["kinds"]]
    if "spacedirections" in header:
        spatial &= [row is not None and not np.isnan(row).all() for row in header["spacedirections"]]
    if len(sizes) == 3 and not spatial.all():
        raise ContractError("it holds a 2D image with several values per pixel; a 3D volume is needed")
    return np.flatnonzero(spatial).tolist()


def _read_affine(header: _Header, axes: list[int], notices: list[str]) -> Floats | None:
    affine, count = np.eye(4), len(axes)
    origin = header.get("spaceorigin", (0, 0, 0))[:3]
    affine[: len(origin), 3] = origin
    if "spacedirections" in header:
        steps = np.array([header["spacedirections"][axis][:3] for axis in axes]).T
        affine[: max(len(steps), count), :count] = steps
        units = header.get("spaceunits", ["mm"] * 3)[:3]
    elif "spacings" in header and np.isfinite(header["spacings"][axes]).all():
        steps = header["spacings"][axes]
        affine[:count, :count] = np.diag(steps)
        if "axismins" in header:
            centres = header.get("centerings") or header.get("centers", "").split()
            on_nodes = np.array([bool(centres) and centres[axis] == "node" for axis in axes])
            affine[:count, 3] = np.nan_to_num(header["axismins"][axes] + np.where(on_nodes, 0, steps / 2))
        units = [header["units"][axis] if "units" in header else "mm" for axis in axes]
    else:
        return None
    space = header.get("space", "").lower().removesuffix("-time")
    initials = "".join(word[:1] for word in space.split("-")) if "-" in space else space[:3]
    signs = [1, 1, 1]
    if re.fullmatch("[lr][pa][si]", initials):
        signs = [1 if letter in "lps" else -1 for letter in initials]
    elif len(axes) == 3:
        notices.append("it names no anatomical space, so its axes were taken as LPS")
    scales = [mm_per(unit, notices) for unit in units]
    affine[: len(scales)] *= np.multiply(scales, signs[: len(scales)])[:, None]
    return affine


def read_nrrd(path: Path, *, may_be_flat: bool = False) -> StoredVolume:
    """Read a file. A 2D image becomes one slice if it `may_be_flat`."""
    # An empty line ends an attached header. In a detached one, fields may follow an empty line.
    lines, length = split_header(path, rb"\n\r?\n")
    if suffix(path) == ".nhdr" and not any(map(_DATA_FILE.match, lines)):
        lines, length = split_header(path, rb"(?!)")
    elif length == path.stat().st_size and not any(map(_DATA_FILE.match, lines)):
        raise ContractError("it is truncated, or is not NRRD: no voxels follow its header")
    header, pairs, listed = _parse(lines)
    axes, sizes = _find_spatial_axes(header), header["sizes"].tolist()
    flat = may_be_flat and len(sizes) == len(axes) == 2
    others = [1] if flat else [size for axis, size in enumerate(sizes) if axis not in axes]
    names = find_segments(pairs)
    layers = others.pop() if names and axes == [1, 2, 3] and len(others) == 1 else 1
    shape = (*volume_shape([sizes[axis] for axis in axes] + others), layers)
    Limit.VOXELS.check(math.prod(shape), "it")
    if len(axes) < 3 and not flat:
        raise ContractError(f"it has {len(axes)} axes in space; a 3D volume is needed")
    notices: list[str] = []
    affine = _read_affine(header, axes[:3], notices)
    files, start = [path], length
    if "datafile" in header:
        files, start = find_data_files(path, header["datafile"], listed, math.prod(shape)), 0
    parts = (_read_part(file, start, header, math.prod(shape) // len(files), notices) for file in files)
    values, segments = merge_layers(np.moveaxis(join_parts(parts).reshape(shape), -1, 0), names)
    slope, intercept, units = pairs.get(_RESCALE, f"1 0 {header.get('sampleunits', '')}").split(" ", 2)
    values = rescale(values, float(slope), float(intercept))
    return StoredVolume(values, affine, parse_units(units), notices, segments)


def start_nrrd(path: Path, volume: VolumeHeader) -> int:
    grid, dtype, units = volume.grid, volume.dtype, UNIT_NAMES.get(volume.units)
    # The format has no field for a rescaling, and other readers must not take whole numbers for values.
    meaning = [f"sample units: {units}"] if units else []
    if volume.line:
        meaning = [f"{_RESCALE}:={volume.line[0]!r} {volume.line[1]!r} {units or 'unknown'}"]
    lines = [
        "NRRD0005",
        f"# {volume.comment}",
        f"type: {dtype.name.replace('float32', 'float').replace('float64', 'double')}",
        "dimension: 3",
        "space: left-posterior-superior",
        f"sizes: {nrrd.format_number_list(np.array(grid.shape[::-1]))}",
        f"space directions: {nrrd.format_matrix(grid.affine[:3, :3].T)}",
        f"space origin: {nrrd.format_vector(np.array(grid.origin_mm))}",
        'space units: "mm" "mm" "mm"',
        "kinds: domain domain domain",
        *meaning,
        "endian: little",
        "encoding: raw",
    ]
    return path.write_bytes(("\n".join(lines) + "\n\n").encode())
