"""NRRD, with its header attached (.nrrd) or detached (.nhdr).

pynrrd's reader is not used: it expands a stream without limit, and refuses headers that others read.
"""

import re
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note, suffix
from dpt.io._common.shapes import check_fits, volume_shape
from dpt.io._volumes.data_files import TextHeader, Voxels
from dpt.io._volumes.segments import find_segments, merge_layers
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, make_affine, parse_units

_ENCODINGS = {"raw": "raw", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
_ENCODINGS |= dict.fromkeys(("txt", "text", "ascii"), "text")
_INTEGERS = ("byte", "short", "longlong", "int8", "int16", "int32", "int64")
_TYPES = {sign + name: sign + name for name in _INTEGERS for sign in ("", "u")}
_TYPES |= {"int": "i4", "uint": "u4", "float": "f4", "double": "f8"}
_RESCALE = "dpt slope, intercept and units"
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def _find_voxels(header: TextHeader, shape: tuple[int, ...]) -> Voxels:
    kind, endian, encoding = (header.text(name).lower() for name in ("type", "endian", "encoding"))
    # NumPy knows C's names in their short forms.
    name = re.sub(r"nsigned |signed |_t$|(?<=hort|long) int$| ", "", kind).replace("char", "byte")
    if name not in _TYPES:
        raise ContractError(f"its type is {kind!r}; an integer type, float or double is needed")
    if encoding not in _ENCODINGS:
        raise ContractError(f"its encoding is {encoding!r}; raw, gzip, bzip2 or text is needed")
    dtype = np.dtype(_TYPES[name]).newbyteorder(">" if endian == "big" else "<")
    if endian not in ("little", "big") and dtype.itemsize > 1 and _ENCODINGS[encoding] != "text":
        raise ContractError("its header lacks an endian of little or big")
    files, start = header.find_data(header.text("data file"))
    skip, lines = int(header.number("byte skip", 0)), int(header.number("line skip", 0))
    return Voxels(files, shape, dtype, _ENCODINGS[encoding], start, skip, lines)


def _read_affine(header: TextHeader, spatial: list[int], count: int) -> Floats | None:
    """`spatial` are those of the `count` axes that lie in space."""
    origin = np.array(header.words("space origin"), np.float64)
    if directions := [float(word) for word in header.words("space directions") if "n" not in word.lower()]:
        steps, units = np.reshape(directions, (len(spatial), -1)), header.words("space units")
    elif np.isfinite(sizes := header.numbers(count, "spacings", default=np.nan)[spatial]).all():
        steps, units = np.diag(sizes), re.findall(r'"(.*?)"', header.text("units")) or [""] * count
        units = [units[axis] for axis in spatial]
        if header.text("axis mins"):
            on_nodes = np.equal(header.words("centers", "centerings") or ["cell"] * count, "node")[spatial]
            origin = np.nan_to_num(header.numbers(count, "axis mins")[spatial] + ~on_nodes * sizes / 2)
    else:
        return None
    affine, space = make_affine(steps, origin), header.text("space").lower().removesuffix("-time")
    initials = "".join(word[:1] for word in space.split("-")) if "-" in space else space[:3]
    if re.fullmatch("[lr][pa][si]", initials):
        affine[:3] *= [[1 if letter in "lps" else -1] for letter in initials]
    elif len(spatial) > 2:
        note("it names no anatomical space, so its axes were taken as LPS")
    for row, unit in zip(affine[:3], units, strict=False):
        row *= mm_per(unit)
    return affine


def read_nrrd(path: Path, *, may_be_flat: bool = False) -> StoredVolume:
    """Open a file. A 2D image becomes one slice if it `may_be_flat`."""
    # An empty line ends an attached header. In a detached one, fields may follow an empty line.
    header = TextHeader(path, ":", rb"\Z" if suffix(path) == ".nhdr" else rb"\n\r?\n")
    if header.length == path.stat().st_size and not header.text("data file"):
        raise ContractError("it is truncated, or is not NRRD: no voxels follow its header")
    if strays := [line for line in header.lines if not re.match(r"\s*($|#|NRRD000)|.*:", line)]:
        raise ContractError(f"its header has the line {strays[0][:40]!r}; 'field: value' is needed")
    count = int(header.number("dimension", len(header.words("sizes")) or 3))
    sizes = header.numbers(count, "sizes")
    kinds = header.text("kinds").lower().split() or ["space"] * count
    vectors = re.findall(r"\(.*?\)|none", header.text("space directions").lower()) or [""] * count
    # An axis that is not in space has "none" or NaN for its direction.
    described = enumerate(zip(kinds, vectors, strict=True))
    spatial = [axis for axis, (kind, vector) in described if kind in _SPATIAL_KINDS and "n" not in vector]
    if len(spatial) < 3 <= count:
        raise ContractError("it holds a 2D image with several values per pixel; a 3D volume is needed")
    pairs = dict(line.strip().split(":=", 1) for line in header.lines if re.match(r"[^#:]+:=", line))
    others = np.delete(sizes, spatial).tolist() + [1] * (may_be_flat and count == 2)
    names = find_segments(pairs)
    layers = int(others.pop()) if names and spatial == [1, 2, 3] and count == 4 else 1
    shape = volume_shape([*sizes[spatial], *others])
    slope, intercept, units = pairs.get(_RESCALE, f"1 0 {header.text('sample units')}").split(" ", 2)
    described_as = _read_affine(header, spatial, count), parse_units(units), (float(slope), float(intercept))
    if not names:
        return StoredVolume(shape, _find_voxels(header, shape).read, *described_as)
    check_fits((*shape, layers))
    stored = _find_voxels(header, (*shape, layers)).read(1)
    labels, segments = merge_layers(np.moveaxis(stored, -1, 0), names)
    return StoredVolume.of(labels, *described_as, segments)


def start_nrrd(path: Path, volume: VolumeHeader) -> int:
    grid, dtype, units = volume.grid, volume.dtype, UNIT_NAMES.get(volume.units)
    *steps, origin = (f"({','.join(map(repr, vector))})" for vector in grid.affine[:3].T.tolist())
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
        f"sizes: {' '.join(map(str, grid.shape[::-1]))}",
        f"space directions: {' '.join(steps)}",
        f"space origin: {origin}",
        'space units: "mm" "mm" "mm"',
        "kinds: domain domain domain",
        *meaning,
        "endian: little",
        "encoding: raw",
    ]
    return path.write_bytes(("\n".join(lines) + "\n\n").encode())
