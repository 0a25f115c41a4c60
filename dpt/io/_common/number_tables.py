"""Rows of numbers, as people and spreadsheets save them."""

import csv
import math
import re
import reprlib
from typing import NamedTuple

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError

# A spreadsheet's error, such as #N/A or #DIV/0!, must not hide its row as a comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")
_BRACKETED = re.compile(r"\(\s*[0-9][0-9.]*\s*\)")
_NUMBER = re.compile(
    r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)([ed][-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE
)
_PLAIN = str.maketrans(",d", ".e")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_BLANKS = str.maketrans({"[": " ", "]": " ", "(": " ", ")": " ", "\ufeff": " ", "\N{MINUS SIGN}": "-"})
_ROW_START = re.compile(r"""^[ \t"(\[,;]*[-+.]*[0-9]""", re.MULTILINE)
_LONGEST_LINE = 10_000


class Row(NamedTuple):
    """The numbers of one line, and the last line of words above it."""

    line: int
    heading: str
    numbers: list[float]


def number(text: str, where: str, *, decimal_commas: bool = False) -> float:
    """Return one finite number. A comma that could mark thousands is refused, without `decimal_commas`."""
    word = text.strip().translate(_BLANKS)
    if _GROUPED.fullmatch(word) and not decimal_commas:
        raise ContractError(f"{where} is {word}, where the comma may mark thousands or decimals; use a point")
    value = float(word.lower().translate(_PLAIN)) if len(word) < 400 and _NUMBER.fullmatch(word) else math.nan
    if not math.isfinite(value):
        raise ContractError(f"{where} holds {reprlib.repr(word)}; a finite number is needed")
    return value


def strip_comment(line: str) -> str:
    return _COMMENT.split(line, maxsplit=1)[0]


def _split_cells(line: str) -> list[str]:
    """Split a line, keeping a comma only where something else separates the numbers."""
    if '"' in line:
        separator = next(
            (mark for mark in ";\t|" if mark in line), "," if re.search(r'",|,\s*"', line) else " "
        )
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = re.split(r"\s*[;|]\s*|\s+", line.rstrip(";, \t"))
        if len(cells) == 1 or not all(re.fullmatch(r"[^,]*|[^,.]*[0-9],[0-9][^,.]*", cell) for cell in cells):
            cells = re.split(r"\s*[,;|]\s*|\s+", line)
    cells = [cell.strip() for cell in cells]
    filled = [index for index, cell in enumerate(cells) if cell]
    return cells[filled[0] : filled[-1] + 1] if filled else []


def count_rows(text: str) -> int:
    """Return how many lines begin with a number, far sooner than `read_blocks` reads them."""
    return sum(1 for _ in _ROW_START.finditer(text))


def read_blocks(text: str) -> list[Row]:
    """Return the rows of numbers in a text, each with the heading that it stands under."""
    lines: list[tuple[int, list[str]]] = []
    for index, raw in enumerate(text.split("\n"), 1):
        bare = strip_comment(raw)
        line = bare.translate(_BLANKS).strip()
        if len(line) > _LONGEST_LINE:
            raise ContractError(f"line {index} has {len(line):,} characters; a table of numbers is needed")
        if (found := _BRACKETED.search(bare)) and not re.search("[a-df-z]", bare, re.IGNORECASE):
            raise ContractError(f"line {index} holds {found[0]:.30}; if that is negative, use a minus sign")
        if cells := _split_cells(line):
            lines.append((index, cells))
    # One comma that cannot mark thousands shows what all of them mean.
    decimal_commas = any("," in c and not _GROUPED.fullmatch(c) for _, cells in lines for c in cells)
    rows, heading = [], ""
    for index, cells in lines:
        numeric = sum(len(cell) < 400 and bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if 2 * numeric <= len(cells) and not (numeric and re.match(r"[-+.#0-9]", cells[0])):
            heading = " ".join(cells).casefold().rstrip(":= ")
            continue
        doubtful = [cell for cell in cells if "." in cell and _GROUPED.fullmatch(cell.replace(".", ","))]
        if decimal_commas and doubtful:
            raise ContractError(
                f"line {index} holds {doubtful[0]} among decimal commas, so its point may mark thousands; "
                "save the numbers without thousands marks"
            )
        numbers = [number(cell, f"line {index}", decimal_commas=decimal_commas) for cell in cells]
        rows.append(Row(index, heading, numbers))
    return rows


def one_table(rows: list[Row]) -> Floats:
    """Return rows as one array, whatever words stand between them."""
    if not rows:
        raise ContractError("it holds no rows of numbers")
    first, width = rows[0].line, len(rows[0].numbers)
    for line, _, numbers in rows:
        if len(numbers) != width:
            raise ContractError(f"line {line} has {len(numbers)} numbers, but line {first} has {width}")
    return np.array([row.numbers for row in rows])
