"""Counts beyond the limits are refused before the text is parsed, or memory is taken for them."""

import gzip

import numpy as np
import pytest
import tifffile
from support.command_line import fail

RTK = '<RTKThreeDCircularGeometry version="3">'
# Each would fail later with another message, if it were parsed.
TEXTS = {
    "views.json": ('{"format": "dpt-views", "views": [' + '{"beam": 1},' * 200_001, "200,001 views"),
    "deep.json": ('{"format": "dpt-views", "views": ' + "[" * 10**5, "65 levels of nesting"),
    "views.xml": (RTK + "<Projection></Projection>" * 200_001, "200,001 views"),
    "deep.xml": (RTK + "<a>" * 10**5, "65 levels of nesting"),
    "views.txt": ("1 2 3 4 5 6 7 8 9 1 2 3\n" * 200_001 + "1 2", "200,002 views"),
    "beam.spk": ("1 2\n" * 10**6 + "1", "1,000,001 energies"),
    "side.mha": (
        "NDims = 3\nDimSize = 1 1 300000\nElementDataFile = LOCAL\n",
        "300,000 pixels or voxels along",
    ),
    "layers.nrrd": (
        "NRRD0004\ntype: uchar\nsizes: 999999999 9 9 9\nkinds: list space space space\nSegment0_Name:=a\n"
        "encoding: raw\n\n1",
        "the limit is 2,147,483,647",
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_count_past_its_limit_is_named(capsys, tmp_path, name):
    text, words = TEXTS[name]
    (tmp_path / name).write_text(text)
    assert words in fail(capsys, "info", tmp_path / name)


def test_an_ome_description_cannot_claim_a_billion_planes(capsys, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", np.zeros((2, 5, 5), "u1"), metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="2"', 'SizeZ="1000000000"').encode())
    assert "the limit is 200,000" in fail(capsys, "info", path)


def test_a_stream_is_not_expanded_without_end_to_find_its_last_bytes(capsys, tmp_path):
    header = b"NRRD0004\ntype: uchar\nsizes: 2 2 2\nencoding: gzip\nbyte skip: -1\n\n"
    (path := tmp_path / "a.nrrd").write_bytes(header + gzip.compress(bytes(2**24)))
    assert "precede its voxels" in fail(capsys, "info", path)
