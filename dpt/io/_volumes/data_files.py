"""Text headers, and the files of voxels that they describe."""

import bz2
import gzip
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.reading import decode_text
from dpt.io._common.shapes import HARMLESS_SURPLUS, check_byte_count

_LONGEST_HEADER = _CHUNK = 2**22
_LIST = re.compile(r"(?m)^( *(?i:(?:element)?data ?file) *[:=] *LIST)(?: +\dD?)? *$")
_STREAMS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open}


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


class TextHeader:
    """The fields of NRRD or MetaImage, whose names match whatever their case and spaces. Some have several.

    The header ends with the first match of the pattern `last_line`, or else with the file.
    """

    def __init__(self, path: Path, separator: str, last_line: bytes) -> None:
        with path.open("rb") as file:
            start = file.read(_LONGEST_HEADER + 1)
        self.path, self.length = path, end.end() if (end := re.search(last_line, start)) else len(start)
        if self.length > _LONGEST_HEADER:
            raise ContractError(f"its header does not end within {_LONGEST_HEADER:,} bytes")
        head, *rest = _LIST.split(decode_text(start[: self.length]), maxsplit=1)
        self.lines, self._listed = "".join([head, *rest[:1]]).split("\n"), "".join(rest[1:]).split("\n")
        self._fields: dict[str, set[str]] = defaultdict(set)
        for name, _, value in (line.partition(separator) for line in self.lines):
            # NRRD's `key:=value` pairs are no fields.
            if value.strip() and not value.startswith("="):
                self._fields["".join(name.lower().split())].add(value.strip())

    def text(self, *names: str) -> str:
        values = next(filter(None, (self._fields[name.lower().replace(" ", "")] for name in names)), {""})
        if len(values) > 1:
            raise ContractError(f"its {names[0]} is set more than once, to different values")
        return min(values)

    def words(self, *names: str) -> list[str]:
        return re.findall(r'[^\s,()"]+', self.text(*names))

    def numbers(self, count: int, *names: str, default: Any = None) -> Floats:
        """Return `count` numbers, which may be NaN. Without a `default`, the field must be there."""
        if not (words := self.words(*names)) and default is not None:
            return np.broadcast_to(np.asarray(default, np.float64), count)
        if len(words) != count or not all(re.fullmatch(r"(?i)[-+.\de]+|nan", word) for word in words):
            found = self.text(*names) or "missing"
            raise ContractError(f"its {names[0]} is {found:.60}; {count} number(s) are needed")
        return np.array(words, np.float64)

    def number(self, name: str, default: float) -> float:
        return float(self.numbers(1, name, default=default)[0])

    def find_data(self, entry: str) -> tuple[list[Path], int]:
        """Return the files of voxels, and where they start in each. With no `entry` they follow the header.

        It is one name, "LIST" with names below it, or a pattern with its first number, last number and step.
        """
        names: Iterable[str] = filter(str.strip, self._listed) if entry == "LIST" else [entry]
        if numbered := re.fullmatch(r"(.*%0?\d?d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?", entry):
            first, last, step = map(int, numbered.groups()[1:])
            names = (numbered[1] % n for n in range(first, last + (1 if step > 0 else -1), step))
        return ([find_companion(self.path, one) for one in names], 0) if entry else ([self.path], self.length)


@dataclass(frozen=True)
class Voxels:
    """Where the values of (nz, ny, nx) `shape` are, in files that share them equally.

    In each, the `encoding` ("raw", "text", "gzip", "bzip2" or "zlib") begins after `start` bytes and so many
    `lines`. The values follow `skip` decoded bytes, or with -1 they are the last.
    """

    files: Sequence[Path]
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str
    start: int = 0
    skip: int = 0
    lines: int = 0

    def _read_file(self, path: Path, shape: tuple[int, ...], step: int) -> NDArray:
        count, plane = math.prod(shape), math.prod(shape[1:]) * self.dtype.itemsize
        needed, skip = shape[0] * plane, self.skip
        # No stream is expanded far beyond what the header describes.
        most = (_LONGEST_HEADER if skip < 0 else skip) + needed + HARMLESS_SURPLUS + 1
        with path.open("rb") as file:
            start = file.seek(file.seek(self.start) + sum(map(len, islice(file, self.lines))))
            if self.encoding == "raw":
                start = max(path.stat().st_size - needed, start) if skip < 0 else start + skip
                check_byte_count(path.stat().st_size - start, needed)
                return np.memmap(path, self.dtype, "r", start, shape)[::step]
            Limit.VOXELS.check(count // step if self.encoding in _STREAMS else count, "it")
            if self.encoding == "text":
                words = decode_text(file.read()[max(skip, 0) :]).replace(",", " ").split()
                if len(words) != count:
                    raise ContractError(f"it holds {len(words):,} values, but the header describes {count:,}")
                return np.array(words, self.dtype).reshape(shape)[::step]
            if self.encoding == "zlib":
                whole = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(file.read(), most)
                check_byte_count(len(whole), needed)
                return np.frombuffer(whole, self.dtype, count).reshape(shape)[::step]
            skip = max(_STREAMS[self.encoding](file).seek(most) - needed, 0) if skip < 0 else skip
            if self.skip < 0 and skip > _LONGEST_HEADER:
                raise ContractError(f"over {_LONGEST_HEADER:,} bytes precede its voxels; check its sizes")
            file.seek(start)
            stream, content = _STREAMS[self.encoding](file), bytearray()
            for offset in range(skip, skip + needed, step * plane):
                stream.seek(offset)
                for left in range(plane, 0, -_CHUNK):
                    content += stream.read(min(left, _CHUNK))
            check_byte_count(stream.seek(most) - skip, needed)
        return np.frombuffer(content, self.dtype).reshape(-1, *shape[1:])

    def read(self, step: int) -> NDArray:
        """Return every `step`th plane, in the file's byte order. Those of one raw file are mapped."""
        if len(self.files) == 1:
            return self._read_file(self.files[0], self.shape, step)
        count = Limit.VOXELS.check(math.prod(self.shape), "it")
        if not self.files or count % len(self.files):
            raise ContractError(f"its {len(self.files)} data files cannot share {count:,} voxels equally")
        # Each part is copied at once, since a map holds its file open and a process may open only so many.
        parts = [np.array(self._read_file(file, (1, count // len(self.files)), 1)) for file in self.files]
        return np.concatenate(parts).reshape(self.shape)[::step]
