"""Rows of numbers, as people and spreadsheets save them."""

import csv
import math
import re
import reprlib
from dataclasses import dataclass, field

import numpy as np

from dpt._arguments import Floats
from dpt.contracts import ContractError

# A spreadsheet's error, such as #N/A or #DIV/0!, must not hide its row as a comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")
_BRACKETED = re.compile(r"\(\s*[0-9][0-9.]*\s*\)")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([ed][-+]?[0-9]+)?", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_BLANKS = str.maketrans({"[": " ", "]": " ", "(": " ", ")": " ", "\ufeff": " ", "\N{MINUS SIGN}": "-"})
_ROW_START = re.compile(r"""^[ \t"(\[,;]*[-+.]*[0-9]""", re.MULTILINE)
_LONGEST_LINE = 10_000


@dataclass
class Block:
    """The rows under one line of words, with their line numbers."""

    heading: str
    rows: list[list[float]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    def table(self) -> Floats:
        for line, row in zip(self.lines, self.rows, strict=True):
            if len(row) != len(self.rows[0]):
                raise ContractError(
                    f"line {line} has {len(row)} numbers, but line {self.lines[0]} has {len(self.rows[0])}"
                )
        return np.array(self.rows, dtype=np.float64, ndmin=2)


def number(text: str, where: str) -> float:
    """Return one finite number, which may have a decimal comma unless that could be a thousands mark."""
    word = text.strip().translate(_BLANKS)
    if _GROUPED.fullmatch(word):
        raise ContractError(f"{where} is {word}, where the comma may mark thousands or decimals; use a point")
    return _parse_finite(word, where)


def _parse_finite(word: str, where: str) -> float:
    plain = word.replace(",", ".").lower()
    value = float(plain.replace("d", "e")) if len(plain) < 400 and _NUMBER.fullmatch(plain) else math.nan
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


def read_blocks(text: str) -> list[Block]:
    """Return the rows of numbers in a text, grouped under the lines of words before them."""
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
    blocks = [Block("")]
    for index, cells in lines:
        numeric = [
            bool(_NUMBER.fullmatch(c.replace(",", ".")) or _NOT_FINITE.fullmatch(c))
            for c in cells
            if len(c) < 400
        ]
        if 2 * sum(numeric) > len(cells) or (sum(numeric) and re.match(r"[-+.#0-9]", cells[0])):
            doubtful = [cell for cell in cells if "." in cell and _GROUPED.fullmatch(cell.replace(".", ","))]
            if decimal_commas and doubtful:
                raise ContractError(
                    f"line {index} holds {doubtful[0]} among decimal commas, so its point may mark "
                    "thousands; save the numbers without thousands marks"
                )
            parse = _parse_finite if decimal_commas else number
            blocks[-1].rows.append([parse(cell, f"line {index}") for cell in cells])
            blocks[-1].lines.append(index)
        else:
            blocks.append(Block(" ".join(cells).casefold().rstrip(":= ")))
    return [block for block in blocks if block.rows]


def one_table(blocks: list[Block]) -> Floats:
    """Return all rows as one array, whatever words stand between them."""
    if not blocks:
        raise ContractError("it holds no rows of numbers")
    rows = [row for block in blocks for row in block.rows]
    return Block("", rows, [line for block in blocks for line in block.lines]).table()
