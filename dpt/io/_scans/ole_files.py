"""Microsoft's compound files, in which Zeiss keeps scans. olefile finds streams, and reads them whole."""

from __future__ import annotations

from array import array
from pathlib import Path
from typing import Any

import numpy as np
import olefile
from numpy.typing import DTypeLike, NDArray

from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.io._common.reading import reading
from dpt.io._images.image_stacks import read_exactly, stack_rows


class _GrowingTable(array):
    """olefile lengthens its table of sectors with `+`, whose copies take minutes in a file of gigabytes."""

    def __add__(self, more: array) -> _GrowingTable:
        self.extend(more)
        return self


class _OleFile(olefile.OleFileIO):
    fat: array

    def loadfat_sect(self, sect: Any) -> Any:
        if not isinstance(self.fat, _GrowingTable):
            self.fat = _GrowingTable(self.fat.typecode, self.fat)
        return super().loadfat_sect(sect)


class CompoundFile:
    """The streams of a file, by their paths, whatever the case."""

    def __init__(self, path: Path) -> None:
        if not olefile.isOleFile(str(path)):
            raise ContractError("it is not an OLE compound file, as Zeiss's files are; is it damaged?")
        self._path = path
        try:
            self._file = _OleFile(str(path))
        except olefile.olefile.OleFileError as error:
            raise ContractError(f"it is truncated or damaged ({error})") from error
        self._entries: dict[str, Any] = {}
        self._list_streams("", self._file.root)
        self._next_sectors = np.frombuffer(self._file.fat, np.uint32)
        follows = np.arange(1, len(self._next_sectors) + 1, dtype=np.uint32)
        self._run_ends = np.flatnonzero(self._next_sectors != follows)

    def _list_streams(self, prefix: str, storage: Any) -> None:
        for entry in storage.kids:
            self._entries[prefix + entry.name.casefold()] = entry
            self._list_streams(f"{prefix}{entry.name.casefold()}/", entry)

    def close(self) -> None:
        self._file.close()

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._entries

    def read_numbers(self, name: str, dtype: DTypeLike) -> NDArray:
        """Return a stream as an array, which is empty if there is no such stream."""
        content = self._file.openstream(name).read() if name in self else b""
        return np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize)

    def _find_runs(self, name: str, length: int) -> list[tuple[int, int, int]]:
        """Return the unbroken runs of a stream's first bytes, as (start in it, start in the file, length)."""
        size, sector = self._file.sectorsize, self._entries[name.casefold()].isectStart
        runs, done = [], 0
        while done < length:
            if not self._run_ends.size or sector > self._run_ends[-1]:
                raise ContractError(f"it is truncated, inside {name}")
            last = int(self._run_ends[np.searchsorted(self._run_ends, sector)])
            run = min((last - sector + 1) * size, length - done)
            # The header takes the place of one sector.
            runs.append((done, (sector + 1) * size, run))
            done, sector = done + run, int(self._next_sectors[last])
        if max(start + run for _, start, run in runs) > self._path.stat().st_size:
            raise ContractError(f"it is truncated, inside {name}")
        return runs

    def stack_images(self, names: list[str], size: tuple[int, ...], dtype: np.dtype) -> Images:
        """Return streams that each hold one image of `size` (rows, columns)."""
        row_bytes, path = size[1] * dtype.itemsize, self._path.absolute()
        length = size[0] * row_bytes
        for name in names:
            if name not in self:
                raise ContractError(f"its image {name} is missing; the file is truncated or damaged")
            if (stored := self._entries[name.casefold()].size) != length:
                raise ContractError(f"{name} has {stored:,} bytes, but an image of {size} has {length:,}")
        # Short streams are packed together inside another one.
        if length < self._file.minisectorcutoff:
            return np.stack([self.read_numbers(name, dtype).reshape(size) for name in names])
        layouts = [np.array(self._find_runs(name, length)) for name in names]

        def read(indices: range, rows: slice) -> NDArray:
            first, last = rows.start * row_bytes, rows.stop * row_bytes
            content = np.empty((len(indices), last - first), np.uint8)
            with reading(self._path, "a scan"), path.open("rb") as file:
                for index, target in zip(indices, content, strict=True):
                    for start, offset, run in layouts[index].tolist():
                        low, high = max(start, first), min(start + run, last)
                        if low < high:
                            read_exactly(file, offset + low - start, target[low - first : high - first])
            return content.view(dtype).reshape(len(indices), -1, size[1])

        return stack_rows((len(names), *size), dtype, read)
