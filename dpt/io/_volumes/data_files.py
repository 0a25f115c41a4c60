"""Text headers, and the files of voxels that they describe."""

import re
from collections.abc import Sequence
from pathlib import Path

from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.reading import decode_text

_LONGEST_HEADER = 2**22


def split_header(path: Path, last_line: bytes) -> tuple[list[str], int]:
    """Return the lines of a text header and its length in bytes.

    The header ends with the first match of the pattern `last_line`, or else with the file.
    """
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEADER + 1)
    end = re.search(last_line, start)
    if end is None and len(start) > _LONGEST_HEADER:
        raise ContractError(f"its header does not end within {_LONGEST_HEADER:,} bytes")
    length = end.end() if end else len(start)
    return decode_text(start[:length]).split("\n"), length


def find_companion(header: Path, name: str) -> Path:
    """Return the file that a detached header names, allowing for Windows' slashes and any letter case."""
    named = header.parent / name.strip().strip('"').replace("\\", "/")
    if not named.is_file() and named.parent.is_dir():
        alike = [path for path in named.parent.iterdir() if path.name.casefold() == named.name.casefold()]
        named = alike[0] if len(alike) == 1 else named
    if not named.is_file():
        raise ContractError(f"its data file {named} is missing")
    record_input(named)
    return named


def find_data_files(header: Path, entry: str, following: Sequence[str], count: int) -> list[Path]:
    """Return the files of a detached header, whose `count` voxels they share equally.

    NRRD and MetaImage both take one name, "LIST" with names on the `following` lines, or a pattern with its
    first number, last number and step.
    """
    numbered = re.fullmatch(r"(.*%0?\d?d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?", entry)
    if numbered:
        first, last, step = map(int, numbered.groups()[1:])
        files = [
            find_companion(header, numbered[1] % n)
            for n in range(first, last + (1 if step > 0 else -1), step)
        ]
    elif re.fullmatch(r"LIST(\s+\dD?)?", entry):
        files = [find_companion(header, name) for name in following if name.strip()]
    else:
        files = [find_companion(header, entry)]
    if not files or count % len(files):
        raise ContractError(f"it names {len(files)} data files, which cannot share {count:,} voxels equally")
    return files
