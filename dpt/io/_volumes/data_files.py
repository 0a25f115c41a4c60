"""Text headers, and the files of voxels that they describe."""

import bz2
import gzip
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.reading import decode_text
from dpt.io._common.shapes import HARMLESS_SURPLUS, check_byte_count

_LONGEST_HEADER = _CHUNK = 2**22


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


def _decompress(file: BinaryIO, encoding: str, most: int) -> bytearray:
    """Return a stream's bytes, stopping soon after `most` of them."""
    content = bytearray()
    if encoding == "zlib":
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        content += stream.decompress(file.read(), most)
        if len(content) < most and not stream.eof:
            raise EOFError("the compressed data stop before their end")
    else:
        members = gzip.open(file) if encoding == "gzip" else bz2.open(file)  # noqa: SIM115
        while len(content) < most and (chunk := members.read(_CHUNK)):
            content += chunk
    return content


def read_voxels(
    path: Path, start: int, skip: int, encoding: str, dtype: np.dtype, count: int, notices: list[str]
) -> NDArray:
    """Return the `count` values that are encoded from byte `start` on. Raw ones are mapped, not read.

    `encoding` is "raw", "text", "gzip", "bzip2" or "zlib". The values follow `skip` decoded bytes, or with
    -1 they are the last.
    """
    needed = count * dtype.itemsize
    with path.open("rb") as file:
        file.seek(start)
        if encoding == "text":
            words = decode_text(file.read()[max(skip, 0) :]).replace(",", " ").split()
            if len(words) != count:
                raise ContractError(f"it holds {len(words):,} values, but the header describes {count:,}")
            return np.array(words, dtype)
        most = (_LONGEST_HEADER if skip < 0 else skip) + needed + HARMLESS_SURPLUS + 1
        content = None if encoding == "raw" else _decompress(file, encoding, most)
    if skip < 0 and content is not None and len(content) >= most:
        raise ContractError(f"over {_LONGEST_HEADER:,} bytes precede its voxels; check its sizes and type")
    size = path.stat().st_size - start if content is None else len(content)
    skip = max(size - needed, 0) if skip < 0 else skip
    check_byte_count(size - skip, needed, notices)
    if content is None:
        return np.memmap(path, dtype, "r", start + skip, (count,))
    return np.frombuffer(content, dtype, count, skip)


def join_parts(parts: Iterable[NDArray]) -> NDArray:
    """Return the values of `read_voxels` as one array in memory, in this machine's byte order."""
    # Each part is copied at once, since a map holds its file open and a process may open only so many.
    copies = [np.require(part, part.dtype.newbyteorder("="), ("W", "A")).view(np.ndarray) for part in parts]
    return copies[0] if len(copies) == 1 else np.concatenate(copies)
