import nrrd
import numpy as np
import pytest

import dpt
from dpt.contracts import ContractError
from dpt.io import load_structures, save_volume, select_structures
from dpt.volumes import GridSpec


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


ONES = dpt.Volume(np.ones((4, 5, 6), "f4"), GridSpec((4, 5, 6), (1, 1, 1)), "per_mm")
Z, Y, X = np.indices((4, 5, 6))
MASKS = {"Ribs": X < 2, "left lung": X > 3, "côte, 1 [a]": Y < 2, "ball": Z < 2}


def _segmentation(path, places, *, shared_layers=True):
    """Write the first masks as 3D Slicer does, each at its (layer, label value)."""
    layers = np.zeros((max(places)[0] + 1, 6, 5, 4), "u1")
    pairs = ""
    for number, ((name, mask), (layer, value)) in enumerate(zip(MASKS.items(), places, strict=False)):
        layers[layer][mask.T] = value
        pairs += f"Segment{number}_ID:=s{number}\nSegment{number}_Name:={name}\n"
        if shared_layers:
            pairs += f"Segment{number}_Layer:={layer}\nSegment{number}_LabelValue:={value}\n"
    header = {"space": "LPS", "space directions": np.eye(3), "kinds": ["domain"] * 3}
    if len(layers) > 1:
        header |= {"space directions": np.r_[[[np.nan] * 3], np.eye(3)], "kinds": ["list", *header["kinds"]]}
    nrrd.write(str(path), layers.squeeze(), header)
    path.write_bytes(path.read_bytes().replace(b"\n\n", f"\n{pairs}\n".encode(), 1))
    return path


@pytest.mark.parametrize(
    ("places", "shared_layers"),
    [
        ([(0, 1), (0, 5)], True),
        ([(0, 1), (0, 5), (1, 1), (2, 5)], True),
        ([(1, 1), (1, 2), (0, 2), (2, 1)], True),
        ([(0, 1), (1, 1), (2, 1), (3, 1)], False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_slicer_segment_is_kept_whole_by_name_or_id(tmp_path, places, shared_layers):
    path = _segmentation(tmp_path / "a.seg.nrrd", places, shared_layers=shared_layers)
    for (name, mask), ids in zip(MASKS.items(), load_structures(path).values(), strict=False):
        np.testing.assert_array_equal(select_structures(ONES, path, name).values, mask)
        np.testing.assert_array_equal(select_structures(ONES, path, ids[0]).values, mask)
    np.testing.assert_array_equal(select_structures(ONES, path, "RIBS,left*").values, (X < 2) | (X > 3))
    with pytest.raises(ContractError, match=r"no structure 'rips'.*ribs"):
        select_structures(ONES, path, "rips")


def test_overlapping_segments_load_as_one_label_map_with_a_notice(tmp_path):
    path = _segmentation(tmp_path / "a.seg.nrrd", [(0, 1), (0, 5), (1, 1), (2, 5)])
    with pytest.warns(UserWarning, match="segments overlap"):
        labels = dpt.load_volume(path)
    np.testing.assert_array_equal(ONES.select(labels, load_structures(path)["ball"]).values, Z < 2)


@pytest.mark.parametrize("keep", [[2, 3], "2-3", "2,3", "rib_*", ["Rib 1", np.int64(3)], "ribs"])
def test_structures_are_chosen_by_id_range_name_pattern_or_group(tmp_path, keep):
    save_volume(dpt.Volume(X, ONES.grid, "unknown"), tmp_path / "labels.nii")
    (tmp_path / "a.csv").write_text("id,name,group\n1,liver,\n2,rib_1,ribs\n3,rib_2,ribs\n")
    kept = select_structures(ONES, tmp_path / "labels.nii", keep, names=tmp_path / "a.csv")
    np.testing.assert_array_equal(kept.values, (X == 2) | (X == 3))
    with pytest.raises(ContractError, match="does not name its structures"):
        select_structures(ONES, tmp_path / "labels.nii", "liver")


def test_the_real_overlapping_segmentation_agrees_with_its_layers(data):
    path = data / "formats/SegmentationOverlapping.seg.nrrd"
    grid = dpt.load_volume(data / "formats/CTChest4.nrrd").grid
    ones, layers = dpt.Volume(np.ones(grid.shape), grid, "per_mm"), nrrd.read(str(path))[0]
    for name, layer, value in (("ribs", 0, 1), ("right lung", 0, 5), ("overlapping sphere", 1, 1)):
        np.testing.assert_array_equal(select_structures(ones, path, name).values, value == layers[layer].T)
