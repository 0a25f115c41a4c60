"""The names of a label map's ids, and choosing structures by them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import product

from numpy.typing import ArrayLike

from dpt.contracts import ContractError
from dpt.io._common.formats import NRRD
from dpt.io._common.reading import PathLike, one_line, read_text, reading, suffix, warn_of
from dpt.io._volumes.segments import Segment
from dpt.io._volumes.volume_files import read_volume
from dpt.volumes import Volume, require_volume

# For ids, names and groups; each in order of preference, for a table that has several.
_HEADINGS = (
    ("id", "labelid", "labelvalue", "value", "label", "index", "idx", "number"),
    ("structure", "structurename", "name", "labelname", "organ", "label"),
    ("group", "category"),
)
_ID = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?")
_Rows = list[tuple[int, list[str]]]


def _normalise_name(name: str) -> str:
    """Return the form in which names are compared: "Rib left 1" and "rib_left_1" are one name."""
    return "_".join(one_line(unicodedata.normalize("NFKC", name)).casefold().replace("_", " ").split())


def _split_rows(text: str, delimiter: str) -> _Rows:
    """Return the rows that are neither empty nor comments, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _find_table(text: str) -> tuple[_Rows, int, list[int]]:
    """Return the rows, the column of ids, and those of names: the structures', then any groups'."""
    splits = [_split_rows(text, delimiter) for delimiter in ",;\t| "]
    for rows in splits:
        for index, (_, cells) in enumerate(rows[:50]):
            words = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
            ids, names, groups = ([words.index(one) for one in some if one in words] for some in _HEADINGS)
            for name, label in product(names, ids):
                if name != label:
                    return [row for row in rows[index + 1 :] if row[1] != cells], label, [name, *groups[:1]]
    # With no headings, only two columns are unambiguous. ITK-SNAP's tables have eight, the name last.
    for rows, (width, label, name) in product(splits, ((2, 0, 1), (2, 1, 0), (8, 0, 7))):
        if rows and all(len(cells) == width and _ID.fullmatch(cells[label]) for _, cells in rows):
            return rows, label, [name]
    raise ContractError("it needs the headings 'id' and 'name' (or 'structure'), or just those two columns")


def _read_table(path: PathLike) -> Iterator[Segment]:
    with reading(path, "a table of structures"):
        rows, ids, columns = _find_table(read_text(path, most_bytes=2**24))
        for line, cells in rows:
            label, *names = ("".join(cells[column : column + 1]) for column in (ids, *columns))
            if not (whole := _ID.fullmatch(label)) or not names[0]:
                raise ContractError(
                    f"line {line} has the id {label!r} and the name {names[0]!r}; a whole number and a name "
                    "are needed"
                )
            yield from ((name, [int(whole[1])]) for name in names if name)


def _index_by_name(entries: Iterable[Segment]) -> dict[str, tuple[int, ...]]:
    structures: dict[str, tuple[int, ...]] = {}
    for name, ids in entries:
        key = _normalise_name(name)
        structures[key] = tuple(dict.fromkeys((*structures.get(key, ()), *ids)))
    return structures


def load_structures(path: PathLike) -> dict[str, tuple[int, ...]]:
    """Read the names of a label map's ids, for `Volume.select`.

    Args:
        path: A CSV table with columns headed "id" and "name" (or "structure"), an ITK-SNAP label
            description, or a 3D Slicer segmentation (.seg.nrrd). A column headed "group" adds each group's
            name, with the ids of all its members.

    Returns:
        The ids of each name. Names are in lower case, with underscores for spaces.
    """
    entries = read_volume(path)[2] if suffix(path) in NRRD else _read_table(path)
    if not (structures := _index_by_name(entries)):
        raise ContractError(f"{path}: it names no structures")
    return structures


def _match_ids(word: str, structures: dict[str, tuple[int, ...]], source: PathLike) -> list[int]:
    """Return the ids of a number, a range, a name or a pattern, or of several with commas between them."""
    key = _normalise_name(word)
    if numbers := re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})|[0-9]{1,18}", key):
        return list(range(int(numbers[1] or key), int(numbers[2] or key) + 1))
    # A name may hold a comma or a bracket of its own.
    if key in structures:
        return list(structures[key])
    if "," in word:
        parts = filter(str.strip, word.split(","))
        return [label for part in parts for label in _match_ids(part, structures, source)]
    if not structures:
        raise ContractError(
            f"{source} does not name its structures, so {word!r} is unknown; give ids, or a table as `names`"
        )
    if matches := [name for name in structures if fnmatchcase(name, key)]:
        return [label for name in matches for label in structures[name]]
    close = get_close_matches(key, structures) or list(structures)[:3]
    raise ContractError(f"{source} names no structure {word!r}; it has, for example, {', '.join(close)}")


def select_structures(
    volume: Volume,
    labels: PathLike,
    keep: str | int | Iterable[str | int],
    *,
    names: PathLike | None = None,
    spacing_mm: ArrayLike | None = None,
) -> Volume:
    """Return a copy of a volume in which everything but the chosen structures is air.

    Args:
        volume: The CT.
        labels: The file of a label map, on any grid in the same patient frame. The segments of a 3D Slicer
            segmentation (.seg.nrrd) may overlap.
        keep: One or more ids, ranges ("25-50"), names ("left lung") or patterns ("rib_*").
        names: A table of names, as for `load_structures`. By default, the names in the label map's file.
        spacing_mm: The label map's voxel size, as for `load_volume`.
    """
    require_volume(volume)
    label_map, _, segments = read_volume(labels, spacing_mm=spacing_mm)
    warn_of(labels, label_map.notices)
    structures = _index_by_name(segments) if names is None else load_structures(names)
    ids: list[int] = []
    for item in keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]:
        ids += _match_ids(item, structures, names or labels) if isinstance(item, str) else [item]
    # A segment's own id stands for all of it, the parts that others overlap included.
    ids += [label for _, (own, *overlaps) in segments if own in ids for label in overlaps]
    return volume.select(label_map, ids)
