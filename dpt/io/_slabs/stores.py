"""Files that take a volume's slabs in any order, and keep them when the process is killed."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from dpt._whole_files import whole_file
from dpt.io._volumes.volume_headers import VolumeHeader
from dpt.volumes import GridSpec

Box = tuple[slice, ...]

# Each writes all of a file but its little-endian voxels, and returns where they start.
RAW_FORMATS = {
    **dict.fromkeys((".nii", ".nii.gz"), "nifti:start_nifti"),
    ".nrrd": "nrrd:start_nrrd",
    ".mha": "metaimage:start_metaimage",
    **dict.fromkeys((".tif", ".tiff"), "tiff_volumes:start_tiff"),
}
_COPY_BYTES = 1 << 23
# So many of a file's first bytes are zeros until it is finished, so that no program takes it for a volume.
_SIGNATURE_BYTES = 4


class RawStore:
    """The draft, in a folder of its own, of a format in which plain voxels follow a header."""

    def __init__(self, folder: Path, header: VolumeHeader, ending: str) -> None:
        self.draft, self._header, self._ending = folder / "unfinished", header, ending

    def create(self, axis: int) -> None:
        """Start an empty draft, for slabs across one axis of (z, y, x)."""
        start_file = resolve_name(f"dpt.io._volumes.{RAW_FORMATS[self._ending]}")
        offset = start_file(self.draft, self._header)
        with self.draft.open("rb+") as file:
            # What the draft cannot say of itself is kept beside it.
            with whole_file(self.draft.with_name("start")) as start:
                start.write_bytes(file.read(_SIGNATURE_BYTES) + offset.to_bytes(8))
            file.seek(0)
            file.write(bytes(_SIGNATURE_BYTES))
            file.truncate(max(file.seek(0, os.SEEK_END), offset + self._count_bytes()))

    def _count_bytes(self) -> int:
        return self._header.dtype.itemsize * self._header.grid.voxels

    def _read_start(self) -> tuple[bytes, int]:
        start = self.draft.with_name("start").read_bytes()
        return start[:_SIGNATURE_BYTES], int.from_bytes(start[_SIGNATURE_BYTES:])

    def _visit_rows(self, file: BinaryIO, box: Box) -> Iterator[NDArray]:
        """Go to the box's first row in each of its planes, and yield room for those rows, whole."""
        (planes, rows, _), (_, ny, nx), offset = box, self._header.grid.shape, self._read_start()[1]
        whole_rows = np.empty((rows.stop - rows.start, nx), self._header.dtype)
        for z in range(planes.start, planes.stop):
            file.seek(offset + whole_rows.itemsize * (z * ny + rows.start) * nx)
            yield whole_rows

    def write(self, box: Box, values: NDArray, *, durably: bool = False) -> None:
        """Put a slab on the disk. Writing it again, after a write that was cut short, mends it."""
        with self.draft.open("rb+") as file:
            for part, whole_rows in zip(values, self._visit_rows(file, box), strict=True):
                if part.shape != whole_rows.shape:
                    file.seek(-file.readinto(whole_rows.data), os.SEEK_CUR)
                    whole_rows[:, box[2]], part = part, whole_rows
                file.write(np.ascontiguousarray(part, whole_rows.dtype).data)
            file.flush()
            if durably:
                os.fsync(file.fileno())

    def read(self, box: Box) -> NDArray:
        values = np.empty([part.stop - part.start for part in box], self._header.dtype)
        with self.draft.open("rb") as file:
            for part, whole_rows in zip(values, self._visit_rows(file, box), strict=True):
                file.readinto(whole_rows.data)
                part[...] = whole_rows[:, box[2]]
        return values

    def check_frame(self) -> int:
        """Return a checksum of all that the draft needs besides its voxels."""
        signature, offset = self._read_start()
        with self.draft.open("rb") as file:
            head = file.read(offset)[_SIGNATURE_BYTES:]
            if file.seek(0, os.SEEK_END) < offset + self._count_bytes():
                raise EOFError
            file.seek(offset + self._count_bytes())
            return zlib.crc32(signature + head + file.read())

    def finish(self, *, is_streamed: bool) -> Path:
        """Return the finished file. Gzip cannot be written out of order, so it is applied last."""
        (signature, offset), packed = self._read_start(), self.draft.with_name("packed")
        with self.draft.open("rb+") as plain:
            plain.write(signature)
            if self._ending not in ((".nii.gz",) if is_streamed else (".nii.gz", ".nrrd")):
                return self.draft
            # Measured voxels hardly repeat, so run lengths pack them as well as a search does, and faster.
            strategy = zlib.Z_RLE if is_streamed else zlib.Z_DEFAULT_STRATEGY
            compressor = zlib.compressobj(1, wbits=31, strategy=strategy)
            plain.seek(0)
            with packed.open("wb") as file:
                if self._ending == ".nrrd":
                    file.write(plain.read(offset).replace(b"encoding: raw", b"encoding: gzip"))
                while block := plain.read(_COPY_BYTES):
                    file.write(compressor.compress(block))
                file.write(compressor.flush())
        return packed


def plane_box(grid: GridSpec, axis: int, index: int) -> Box:
    whole = [slice(0, size) for size in grid.shape]
    return (*whole[:axis], slice(index, index + 1), *whole[axis + 1 :])
