"""Meshes from STL, OBJ and PLY, written here byte by byte."""

import struct

import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.io import load_mesh

pytest.importorskip("trimesh")
CORNERS = np.array([[1, 2, 3], [11.5, 2, 3], [1, 22, 3], [1, 2, -27.25]])
FACES = np.array([[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]])
SOLID = CORNERS[FACES]


def as_binary(triangles, header=b"solid, though binary \xe9"):
    records = b"".join(struct.pack("<12fH", 0, 0, 0, *one.ravel(), 0) for one in triangles)
    return header.ljust(80) + struct.pack("<I", len(triangles)) + records


def as_text(triangles, name="part"):
    loops = ("".join("vertex {:.9e} {:.9e} {:.9e}\n".format(*p) for p in one) for one in triangles)
    facets = "".join(f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
    return f"solid {name}\n{facets}endsolid {name}\n"


def list_rows(prefix, rows):
    return "".join(f"{prefix}{' '.join(map(str, row))}\n" for row in rows)


OBJ = "mtllib absent.mtl\n" + list_rows("v ", CORNERS) + list_rows("f ", FACES + 1)
PLY = (
    "ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty float y\nproperty float z\n"
    "element face 4\nproperty list uchar int vertex_indices\nend_header\n"
    + list_rows("", CORNERS)
    + list_rows("3 ", FACES)
)


@pytest.fixture
def load(tmp_path):
    def write_and_load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        mesh = load_mesh(tmp_path / name, **options)
        return mesh.vertices_mm[mesh.triangles]

    return write_and_load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.stl", as_binary(SOLID)),
        ("a.STL", as_binary(SOLID) + b"\r\n"),
        ("a.stl", as_text(SOLID)),
        ("a.stl", as_text(SOLID, "solid vertex 7 à Zürich").replace("\n", "\r\n").encode("cp1252")),
        ("a.stl", as_text(SOLID).upper().replace(" ", "\t").encode("utf-16")),
        ("a.stl", as_text(SOLID[:2]) + as_text(SOLID[2:])),
        ("a.obj", OBJ),
        ("a.obj", OBJ.replace("f ", "  f\t").replace("v ", "v\t").replace(" 2\n", " \\\n2/1/1 # last\n")),
        ("a.obj", list_rows("v ", CORNERS) + list_rows("f ", FACES - 4) + "v 50 50 50\n"),
        ("a.ply", PLY.replace("\n", "\r")),
    ],
    ids=["binary", "padded", "text", "named", "capitals", "patches", "obj", "tabs", "relative", "ply"],
)
def test_every_form_gives_the_triangles(load, name, content):
    assert sorted(load(name, content).tolist()) == sorted(SOLID.tolist())


def test_a_seam_left_by_rounding_is_closed(load):
    np.testing.assert_allclose(load("a.stl", as_text([*SOLID[:3], SOLID[3] + 1e-5])), SOLID, atol=2e-5)


def test_metres_are_told_and_can_be_stated(load):
    with pytest.warns(UserWarning, match="if its unit is the metre"):
        load("a.stl", as_text(SOLID / 1000))
    np.testing.assert_allclose(load("a.stl", as_text(SOLID / 1000), unit_mm=1000), SOLID)


def test_slicers_ras_becomes_lps(load):
    with pytest.warns(UserWarning, match="turned into LPS"):
        found = load("a.stl", as_binary(SOLID, b"3D Slicer output. SPACE=RAS"))
    np.testing.assert_array_equal(found, SOLID * (-1, -1, 1))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.stl", as_binary(SOLID[1:]), "open along 3 edges"),
        ("a.stl", as_binary(SOLID)[:-20], "truncated"),
        ("a.stl", as_text(SOLID)[:-60], "truncated"),
        ("a.stl", as_binary([]), "no triangles"),
        ("a.stl", as_text([]), "no triangles"),
        ("a.stl", as_binary(SOLID * np.nan), "finite"),
        ("a.stl", as_text(SOLID).replace(".", ","), "line 4 is .vertex 1,0.*no commas"),
        ("a.stl", "<html></html>", "neither binary STL nor text"),
        ("a.ply", PLY.replace("face 4", "face 8"), "4 of its 8 faces"),
        ("a.ply", PLY.replace("face 4", "face 4000000000"), "the limit is"),
        ("a.obj", OBJ + "f 1 2 x\n", "line 10 is 'f 1 2 x'"),
        ("a.obj", OBJ + "f 0 1 2\n", "integers from 0 to 3"),
        ("a.obj", OBJ + list_rows("f ", FACES[:, ::-1] + 1), "two-sided"),
        ("a.stl", as_binary([*SOLID, *(SOLID + 50), *(SOLID + 50)[:, ::-1]]), r"two-sided at \[51"),
        ("a.step", "ISO-10303-21;", "must end in one of"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "binary",
)
def test_a_bad_file_gets_one_line_with_its_name(load, name, content, words):
    with pytest.raises(ContractError, match=f"{name}: .*{words}") as caught:
        load(name, content)
    assert "\n" not in str(caught.value)


def test_solids_may_share_a_wall(load):
    mirrored = (SOLID * (1, 1, -1) + (0, 0, 6))[:, ::-1]
    assert len(load("a.stl", as_binary([*SOLID, *mirrored]))) == 8
