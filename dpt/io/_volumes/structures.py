"""Tables that name the ids of a label map."""

import csv
import io
import re
import unicodedata

from dpt.contracts import ContractError
from dpt.io._common.reading import PathLike, one_line, read_text, reading

# In order of preference, for a table that has several.
_ID_HEADINGS = ("id", "labelid", "labelvalue", "value", "label", "index", "idx", "number")
_NAME_HEADINGS = ("structure", "structurename", "name", "labelname", "organ", "label")
_GROUP_HEADINGS = ("group", "category")

_Rows = list[tuple[int, list[str]]]
_Columns = tuple[int, int, int | None]


def structure_key(name: str) -> str:
    """Return the form in which names are compared: "Rib left 1" and "rib_left_1" are one name."""
    return "_".join(one_line(unicodedata.normalize("NFKC", name)).casefold().replace("_", " ").split())


def _label_id(text: str) -> int | None:
    whole = re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?", text)
    return int(whole[1]) if whole else None


def _rows(text: str, delimiter: str) -> _Rows:
    """Return the rows that say something, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _headed(cells: list[str]) -> _Columns | None:
    words = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]

    def find(headings: tuple[str, ...]) -> list[int]:
        return [words.index(heading) for heading in headings if heading in words]

    pairs = ((ids, names) for names in find(_NAME_HEADINGS) for ids in find(_ID_HEADINGS) if ids != names)
    pair = next(pairs, None)
    return None if pair is None else (*pair, next(iter(find(_GROUP_HEADINGS)), None))


def _table(text: str) -> tuple[_Rows, _Columns]:
    readings = [_rows(text, delimiter) for delimiter in ",;\t| "]
    for rows in readings:
        for index, (_, cells) in enumerate(rows[:50]):
            if columns := _headed(cells):
                return [row for row in rows[index + 1 :] if row[1] != cells], columns
    for rows in readings:
        # With no headings, only two columns leave no doubt. ITK-SNAP's tables have eight, the name last.
        for width, ids, names in ((2, 0, 1), (2, 1, 0), (8, 0, 7)):
            if rows and all(len(cells) == width and _label_id(cells[ids]) is not None for _, cells in rows):
                return rows, (ids, names, None)
    raise ContractError("it needs the headings 'id' and 'name' (or 'structure'), or just those two columns")


def load_structures(path: PathLike) -> dict[str, tuple[int, ...]]:
    """Read the names of a label map's ids, for `Volume.select`.

    Args:
        path: A CSV table with columns headed "id" and "name" (or "structure"), or an ITK-SNAP label
            description. A column headed "group" adds each group's name, with the ids of all its members.

    Returns:
        The ids of each name. Names are in lower case, with underscores for spaces.
    """
    text = read_text(path, most_bytes=2**24)
    structures: dict[str, dict[int, None]] = {}
    with reading(path, "a table of structures"):
        rows, (ids, names, groups) = _table(text)
        for line, cells in rows:
            cells = cells + [""] * max(ids, names, groups or 0)
            label = _label_id(cells[ids])
            if label is None or not cells[names]:
                raise ContractError(
                    f"line {line} has the id {cells[ids]!r} and the name {cells[names]!r}; a whole number "
                    "and a name are needed"
                )
            for name in filter(None, (cells[names], "" if groups is None else cells[groups])):
                structures.setdefault(structure_key(name), {})[label] = None
        if not structures:
            raise ContractError("it names no structures")
    return {name: tuple(labels) for name, labels in structures.items()}
