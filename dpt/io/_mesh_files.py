"""Reading a closed surface from STL, OBJ or PLY."""

import re
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import positive_number
from dpt._limits import Limit
from dpt._spectrum import spectral_extra
from dpt.contracts import ContractError
from dpt.geometry._mesh import Mesh
from dpt.io._common.formats import read_start
from dpt.io._common.reading import PathLike, decode_text, existing_path, read_text, reading, suffix, warn_of

_SUFFIXES = (".stl", ".obj", ".ply")
_STL_HEADER, _STL_TRIANGLE = 84, np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "u2")])
_SOLID_LINE = re.compile(r"^[ \t]*((?:end)?solid).*", re.IGNORECASE | re.MULTILINE)
_COMMA_LINE = re.compile(r"^[ \t]*(?:v|vertex)?[-+.\de \t]+,.*", re.IGNORECASE | re.MULTILINE)
_ELEMENT = re.compile(rb"[\r\n]element[ \t]+(\w+)[ \t]+(\d+)")
# No instrument is smaller, and one of half a metre would be this long if its unit were misread.
_SMALLEST_MM = 0.5


def _refuse_commas(text: str) -> str:
    if "," in text and (found := _COMMA_LINE.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        raise ContractError(
            f"line {line} is {found[0].strip()[:60]!r}; numbers with decimal points and no commas are needed"
        )
    return text


def _parse_obj(text: str) -> tuple[NDArray, NDArray]:
    """trimesh drops faces that have tabs, and counts relative indices from the file's last vertex."""
    vertices: list[tuple[float, float, float]] = []
    triangles: list[tuple[int, int, int]] = []
    for number, line in enumerate(text.replace("\\\n", " ").split("\n"), 1):
        kind, *words = line.partition("#")[0].lower().split() or [""]
        if kind == "surf":
            raise ContractError(f"line {number} is a free-form surface; export it as polygons")
        try:
            if kind == "v":
                vertices.append((float(words[0]), float(words[1]), float(words[2])))
            elif kind == "f":
                given = (int(word.partition("/")[0]) for word in words)
                first, second, *others = (each - 1 if each >= 0 else len(vertices) + each for each in given)
                triangles += zip([first] * len(others), [second, *others], others, strict=False)
        except (IndexError, ValueError):
            raise ContractError(f"line {number} is {line.strip()[:60]!r}; three numbers are needed") from None
    return np.array(vertices), np.array(triangles)


def _parse_stl(content: bytes) -> NDArray:
    """Return (triangles, 3, 3). A binary file is known by its size, since it too may begin with "solid"."""
    needed = _STL_HEADER + _STL_TRIANGLE.itemsize * int.from_bytes(content[80:_STL_HEADER], "little")
    if 0 <= len(content) - needed < _STL_TRIANGLE.itemsize:
        return np.frombuffer(content[_STL_HEADER:needed], _STL_TRIANGLE)["corners"]
    if "\0" in (text := decode_text(content).lower()):
        raise ContractError(
            f"it has {len(content):,} bytes, but as binary STL its header calls for {needed:,}; it is "
            "truncated, or is not STL"
        )
    if not (marks := _SOLID_LINE.findall(text)):
        raise ContractError("it is neither binary STL nor text that begins with 'solid'")
    # A solid's name may hold any word.
    text = _refuse_commas(_SOLID_LINE.sub("", text))
    corners = re.findall(r"vertex\s+(\S+)\s+(\S+)\s+(\S+)", text)
    if marks.count("solid") != marks.count("endsolid") or len(corners) != 3 * text.count("endfacet"):
        raise ContractError("it is truncated or damaged: a 'solid' has no end, or a facet lacks a vertex")
    return np.array(corners, np.float64).reshape(-1, 3, 3)


def _read_triangles(path: Path, kind: str) -> tuple[NDArray, NDArray]:
    """Return the vertices and triangles, having checked that there are as many as the file states."""
    Limit.TRIANGLES.check(path.stat().st_size // _STL_TRIANGLE.itemsize, "by its size, it")
    if kind == ".obj":
        return _parse_obj(_refuse_commas(read_text(path)))
    if kind == ".stl":
        vertices = _parse_stl(path.read_bytes()).reshape(-1, 3).astype(np.float64)
        return vertices, np.arange(len(vertices)).reshape(-1, 3)
    with spectral_extra("PLY files"):
        import trimesh
    header = read_start(path).partition(b"end_header")[0]
    counts = {name: Limit.TRIANGLES.check(int(n), "its header") for name, n in _ELEMENT.findall(header)}
    content = path.read_bytes() if b"format binary" in header else _refuse_commas(read_text(path)).encode()
    loaded = trimesh.load_mesh(BytesIO(content), "ply", process=False, skip_materials=True)
    if (found := len(loaded.faces)) < (stated := counts.get(b"face", 0)):
        raise ContractError(f"it is truncated or damaged: {found:,} of its {stated:,} faces were read")
    return np.asarray(loaded.vertices), np.asarray(loaded.faces)


def load_mesh(path: PathLike, *, unit_mm: float = 1.0) -> Mesh:
    """Read a closed surface from STL (binary or text), OBJ or PLY. PLY needs the extra `spectral`.

    All the file's solids become one `dpt.Mesh`. Coordinates stay as they are, unless the header says
    "SPACE=RAS", as that of 3D Slicer can; those are turned into LPS, with a notice.

    Args:
        path: The file.
        unit_mm: The length of the file's unit, which these formats do not state: 1000 for metres.
    """
    scale, source = positive_number("unit_mm", unit_mm), existing_path(path)
    with reading(source, (kind := suffix(source))[1:].upper()):
        if kind not in _SUFFIXES:
            raise ContractError(f"a mesh's name must end in one of {', '.join(_SUFFIXES)}")
        (vertices, triangles), is_ras = _read_triangles(source, kind), b"SPACE=RAS" in read_start(source)
        if not len(triangles):
            raise ContractError("it holds no triangles")
        mesh = Mesh(scale * vertices * ((-1, -1, 1) if is_ras else 1), triangles)
    notices = ["its header says RAS, so it is turned into LPS, the frame of volumes"] if is_ras else []
    if (size := np.ptp(mesh.vertices_mm, axis=0).max()) < _SMALLEST_MM and scale == 1:
        notices.append(f"it is only {size:.3g} mm across; if its unit is the metre, state a unit of 1000 mm")
    warn_of(source, notices)
    return mesh
