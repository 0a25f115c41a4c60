"""Reading the voxels that follow a header, without trusting the size that it claims.

Memory grows only as bytes arrive, and expansion stops once the header's count is passed. So neither a header
that overstates nor a stream that expands without end can use more than an honest file would.
"""

import bz2
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.reading import decode_text

_CHUNK = 2**22
_LONGEST_HEADER = 2**22
# An editor or a transfer may add a line end.
_HARMLESS_SURPLUS = 2


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    while not stream.eof:
        packed = stream.unconsumed_tail or file.read(_CHUNK)
        chunk = stream.decompress(packed, _CHUNK)
        if not packed and not chunk:
            raise EOFError
        yield chunk


def _chunks(file: BinaryIO, encoding: str) -> Iterator[bytes]:
    if encoding == "zlib":
        return _inflated(file)
    stream: BinaryIO | io.BufferedIOBase = file
    if encoding == "gzip":
        stream = gzip.GzipFile(fileobj=file)
    elif encoding == "bzip2":
        stream = bz2.BZ2File(file)
    return iter(lambda: stream.read(_CHUNK), b"")


def _truncated(found: int, needed: int, what: str = "bytes of voxels") -> ContractError:
    return ContractError(f"it is truncated: the header describes {needed:,} {what}, and {found:,} follow")


def _from_text(file: BinaryIO, dtype: np.dtype, count: int) -> NDArray:
    words = decode_text(file.read()).replace(",", " ").split()
    if len(words) < count:
        raise _truncated(len(words), count, "values")
    if len(words) > count:
        raise ContractError(f"it holds {len(words):,} values, but the header describes {count:,}")
    return np.array(words, dtype=dtype.newbyteorder("="))


def read_voxels(
    file: BinaryIO, dtype: np.dtype, count: int, encoding: str, notices: list[str], *, skip: int = 0
) -> NDArray:
    """Return `count` values from the file's position, flat and in this machine's byte order.

    `encoding` is "raw", "text", "gzip", "bzip2" or "zlib". `skip` bytes are dropped after decompression;
    -1 means that the voxels end the file.
    """
    needed = count * dtype.itemsize
    if skip < -1 or (skip == -1 and encoding == "text"):
        raise ContractError(f"it skips {skip} bytes before the voxels; 0 or more is needed")
    if encoding == "text":
        file.seek(skip, io.SEEK_CUR)
        return _from_text(file, dtype, count)
    if encoding == "raw":
        start = file.tell() + max(skip, 0)
        end = file.seek(0, io.SEEK_END)
        if end - start < needed:
            raise _truncated(max(end - start, 0), needed)
        file.seek(end - needed if skip == -1 else start)
        skip = 0
    content, to_drop = bytearray(), max(skip, 0)
    try:
        # Reading on to the stream's end is what checks its checksum.
        for chunk in _chunks(file, encoding):
            content += memoryview(chunk)[to_drop:]
            to_drop = max(to_drop - len(chunk), 0)
            if skip == -1:
                del content[:-needed]
            elif len(content) > needed + _CHUNK:
                break
    except EOFError:
        raise ContractError("it is truncated: the compressed data stop before their end") from None
    if len(content) < needed:
        raise _truncated(len(content), needed)
    surplus = "more bytes follow the voxels than the header describes; check its sizes and type"
    if len(content) > needed + _HARMLESS_SURPLUS and surplus not in notices:
        notices.append(surplus)
    values = np.frombuffer(content, dtype, count)
    return values if dtype.isnative else values.byteswap(inplace=True).view(dtype.newbyteorder("="))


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


def companion(header: Path, name: str) -> Path:
    """Return the file that a detached header names, allowing for Windows' slashes and blindness to case."""
    named = header.parent / name.strip().strip('"').replace("\\", "/")
    if named.is_file():
        return named
    if named.parent.is_dir():
        alike = [path for path in named.parent.iterdir() if path.name.casefold() == named.name.casefold()]
        if len(alike) == 1 and alike[0].is_file():
            return alike[0]
    raise ContractError(f"its data file {named} is missing")


def data_files(header: Path, entry: str, following: Sequence[str], count: int) -> list[Path]:
    """Return the files of a detached header, whose `count` voxels they share equally.

    NRRD and MetaImage both take one name, "LIST" with names on the `following` lines, or a pattern with its
    first number, last number and step.
    """
    numbered = re.fullmatch(r"(.*%0?\d?d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?", entry)
    if numbered:
        first, last, step = map(int, numbered.groups()[1:])
        files = [
            companion(header, numbered[1] % n) for n in range(first, last + (1 if step > 0 else -1), step)
        ]
    elif re.fullmatch(r"LIST(\s+\dD?)?", entry):
        files = [companion(header, name) for name in following if name.strip()]
    else:
        files = [companion(header, entry)]
    if not files or count % len(files):
        raise ContractError(f"it names {len(files)} data files, which cannot share {count:,} voxels equally")
    return files


def read_parts(
    files: Sequence[Path],
    dtype: np.dtype,
    shape: tuple[int, ...],
    encoding: str,
    notices: list[str],
    *,
    start: int = 0,
    lines: int = 0,
    skip: int = 0,
) -> NDArray:
    """Return the voxels of one file or several, each after `start` bytes, `lines` lines and `skip` bytes."""
    parts = []
    for path in files:
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(lines):
                if not file.readline():
                    break
            parts.append(
                read_voxels(file, dtype, math.prod(shape) // len(files), encoding, notices, skip=skip)
            )
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(shape)
