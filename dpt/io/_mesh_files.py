"""Reading a closed surface from STL, OBJ or PLY."""

import re
from io import BytesIO

import numpy as np

from dpt._arguments import positive_number
from dpt._spectrum import spectral_extra
from dpt.contracts import ContractError
from dpt.geometry._mesh import Mesh
from dpt.io._common.reading import PathLike, decode_text, existing_path, reading, suffix, warn_of

_SUFFIXES = (".stl", ".obj", ".ply")
_STL_HEADER, _STL_TRIANGLE = 84, 50
_SOLID_LINE = re.compile(r"^[ \t]*((?:end)?solid).*", re.IGNORECASE | re.MULTILINE)
_COMMA_LINE = re.compile(r"^[ \t]*(?:v|vertex)?[-+.\de \t]+,.*", re.IGNORECASE | re.MULTILINE)
# No instrument is smaller, and one of half a metre would be this long if its unit were misread.
_SMALLEST_MM = 0.5


def _encode_text(text: str) -> bytes:
    if "," in text and (found := _COMMA_LINE.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        raise ContractError(
            f"line {line} is {found[0].strip()[:60]!r}; numbers with decimal points and no commas are needed"
        )
    return text.encode()


def _normalise_stl(content: bytes) -> bytes:
    """Return the file as trimesh reads it best. It would take a truncated one for an empty one."""
    needed = _STL_HEADER + _STL_TRIANGLE * int.from_bytes(content[80:_STL_HEADER], "little")
    if 0 <= len(content) - needed < _STL_TRIANGLE:
        # The header is free text in any encoding.
        return bytes(80) + content[80:needed]
    text = decode_text(content)
    if "\0" in text:
        raise ContractError(
            f"it has {len(content):,} bytes, but as binary STL its header calls for {needed:,}; it is "
            "truncated, or is not STL"
        )
    marks = [mark.lower() for mark in _SOLID_LINE.findall(text)]
    if not marks:
        raise ContractError("it is neither binary STL nor text that begins with 'solid'")
    if marks.count("solid") != marks.count("endsolid"):
        raise ContractError("it is truncated: a 'solid' has no 'endsolid'")
    # A solid's name may hold the words that trimesh searches for.
    return _encode_text(_SOLID_LINE.sub(r"\1", text))


def load_mesh(path: PathLike, *, unit_mm: float = 1.0) -> Mesh:
    """Read a closed surface from STL (binary or text), OBJ or PLY. Needs the extra `spectral`.

    All the file's solids become one `dpt.Mesh`. Coordinates stay as they are, unless the header says
    "SPACE=RAS", as that of 3D Slicer can; those are turned into LPS, with a notice.

    Args:
        path: The file.
        unit_mm: The length of the file's unit, which these formats do not state: 1000 for metres.
    """
    scale, source = positive_number("unit_mm", unit_mm), existing_path(path)
    kind, notices = suffix(source), []
    if kind not in _SUFFIXES:
        raise ContractError(f"{source}: a mesh's name must end in one of {', '.join(_SUFFIXES)}")
    with spectral_extra("mesh files"):
        import trimesh
    with reading(source, kind[1:].upper()):
        content = source.read_bytes()
        is_ras = b"SPACE=RAS" in content[:512]
        if kind == ".stl":
            content = _normalise_stl(content)
        elif kind == ".obj" or b"format binary" not in content[:512]:
            content = _encode_text(decode_text(content))
        loaded = trimesh.load_mesh(BytesIO(content), kind[1:], process=False, skip_materials=True)
        if not len(loaded.faces):
            raise ContractError("it holds no triangles")
        mesh = Mesh(scale * np.asarray(loaded.vertices) * ((-1, -1, 1) if is_ras else 1), loaded.faces)
    if is_ras:
        notices.append("its header says RAS, so it is turned into LPS, the frame of volumes")
    if (size := np.ptp(mesh.vertices_mm, axis=0).max()) < _SMALLEST_MM and scale == 1:
        notices.append(f"it is only {size:.3g} mm across; if its unit is the metre, state a unit of 1000 mm")
    warn_of(source, notices)
    return mesh
