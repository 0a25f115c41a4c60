import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.io import load_structures


@pytest.mark.parametrize(
    "content",
    [
        b"id,name\n1,spleen\n25,rib_left_1\n",
        b"\xef\xbb\xbfMy labels;;\r\n\r\nStructure;Note;Label ID\r\nSpleen;a, b;1\r\n;;\r\nRib left 1;;25,0",
        "# exported\nlabel\tindex\nspleen\t1\nrib left 1\t25\n".encode("utf-16"),
        b'1, "spleen"\n25, "rib left 1"\n',
        b"spleen 1\nrib_left_1 25\n",
        b'# ITK-SnAP Label Description\n  1  255 0 0  1 1 1  "spleen"\n 25  0 9 0  1 1 1  "rib left 1"\n',
    ],
    ids=range(6),
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "a.CSV").write_bytes(content)
    assert load_structures(tmp_path / "a.CSV") == {"spleen": (1,), "rib_left_1": (25,)}


def test_composed_and_decomposed_accents_are_one_name(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n1,c\u00f4te\n2,co\u0302te\n", encoding="utf-8")
    assert load_structures(tmp_path / "a.csv") == {"c\u00f4te": (1, 2)}


def test_a_group_names_all_its_members(tmp_path):
    (tmp_path / "a.csv").write_text("group,original_idx,structure,id\nribs,7,a,1\nribs,8,b,2\n,9,c,3\n")
    assert load_structures(tmp_path / "a.csv") == {"a": (1,), "b": (2,), "c": (3,), "ribs": (1, 2)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,name\n1,a\n2.5,b\n", "line 3"),
        ("id,name\n1\n", "line 2"),
        ("1,2,a\n", "headings"),
        ("id,name\n", "no struc"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ContractError, match=cause):
        load_structures(tmp_path / "a.csv")


def test_seeded_damage_gives_a_table_or_one_line(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "a.csv"
    for _ in range(200):
        content = bytearray(b'group,name,id\nribs,"rib, left",1\norgans,spleen,2\n')
        for place in random.integers(0, len(content), 3):
            content[place] = random.choice(list(b'",;\n\0\xff 1'))
        path.write_bytes(content)
        try:
            assert all(isinstance(label, int) for ids in load_structures(path).values() for label in ids)
        except ContractError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable()


def test_the_real_table(data):
    structures = load_structures(data / "ct/chest/structures.csv")
    assert (structures["spleen"], len(structures["ribs"]) >= 24) == ((1,), True)
