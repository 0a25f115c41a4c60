from pathlib import Path

import pytest

from dpt.contracts import ContractError
from dpt.io._common.reading import (
    decode_text,
    files_in,
    natural_order,
    note,
    noting,
    read_text,
    reading,
    suffix,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(encoding, end):
    assert decode_text(f"tête{end}5 µm{end}".encode(encoding)) == "tête\n5 µm\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_named(tmp_path, encoding):
    (tmp_path / "a").write_bytes("tête\n5 µm\n".encode(encoding))
    with pytest.raises(ContractError, match="UTF-16 with no byte order mark"):
        read_text(tmp_path / "a")


def test_binary_and_long_files_are_not_text(tmp_path):
    (tmp_path / "a").write_bytes(b"abc\0\0def")
    with pytest.raises(ContractError, match="binary"):
        read_text(tmp_path / "a")
    with pytest.raises(ContractError, match="the limit is 4"):
        read_text(tmp_path / "a", most_bytes=4)


def test_names_are_ordered_as_numbers_whatever_their_case():
    names = ["1.tif", "2.tif", "10.tif", "p9.tif", "P10.tif", "p011.tif"]
    assert [path.name for path in natural_order(map(Path, reversed(names)))] == names


def test_suffixes_ignore_case_and_dots_in_the_name():
    assert [suffix(name) for name in ("a.b.NII.GZ", "1.2.TIF", "IM1")] == [".nii.gz", ".tif", ""]


def test_hidden_files_and_folders_are_not_listed(tmp_path):
    for name in ("b.TIF", "._b.TIF", "c.txt"):
        (tmp_path / name).touch()
    (tmp_path / "d.tif").mkdir()
    assert files_in(tmp_path, [".tif"]) == [tmp_path / "b.TIF"]


def test_a_failure_becomes_one_line_that_names_the_file_once():
    with pytest.raises(ContractError) as caught, reading("a.nii"), reading("a.nii", "NIfTI"):
        raise RuntimeError("bad\n\x1bmagic")
    assert str(caught.value) == "a.nii: cannot be read as NIfTI (bad magic)"


@pytest.mark.parametrize("text", ["1,±", "# °\n1 2", "a=5²", "½", "1 2 # µ", "×3 ÷"])  # noqa: RUF001
def test_a_tiny_text_with_one_symbol_is_not_misread(text):
    assert decode_text(text.encode()) == decode_text(text.encode("cp1252")) == text


def test_notices_go_to_the_innermost_collector_once_each():
    note("dropped")
    with noting() as outer:
        note("a", "b", "a")
        with noting() as inner:
            note("c")
        note("b", "d")
    assert (outer, inner) == (["a", "b", "d"], ["c"])
