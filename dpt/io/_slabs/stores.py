"""Files that take a volume's slabs in any order, and keep them when the process is killed."""

import os
import warnings
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt._whole_files import check_writable, replace_file, whole_file
from dpt.contracts import Notice
from dpt.io._common.reading import suffix
from dpt.io._volumes.volume_headers import is_sheared
from dpt.volumes import GridSpec

# Each writes all of a file but its little-endian voxels, and returns where they start.
RAW_FORMATS = {
    **dict.fromkeys((".nii", ".nii.gz"), "nifti:start_nifti"),
    ".nrrd": "nrrd:start_nrrd",
    ".mha": "metaimage:start_metaimage",
    **dict.fromkeys((".tif", ".tiff"), "tiff_volumes:start_tiff"),
}
_SHEAR_NOTICES = {
    ".nii": "NIfTI's sform holds but its qform cannot; programs built on ITK may refuse the file",
    ".tif": "TIFF cannot hold; dpt reads the shear back, but other programs will show the volume distorted",
}
_COPY_BYTES = 1 << 23
# So many of a file's first bytes are zeros until it is finished, so that no program takes it for a volume.
_SIGNATURE_BYTES = 4


class SlabStore(ABC):
    """The draft of the volume `target`, inside a folder of its own.

    Attributes:
        copies: The most disk space that it takes, as a multiple of the voxels' bytes.
    """

    copies: float

    def __init__(self, target: Path, folder: Path, grid: GridSpec, units: str, dtype: DTypeLike) -> None:
        self.draft, self._target, self._grid, self._units = folder / "unfinished", target, grid, units
        self._dtype = np.dtype(dtype).newbyteorder("<")

    @staticmethod
    def check_target(target: Path) -> None:
        check_writable(target)

    @abstractmethod
    def create(self, axis: int) -> None:
        """Start an empty draft, for slabs across one axis of (z, y, x)."""

    @abstractmethod
    def write(self, box: tuple[slice, ...], values: NDArray) -> None:
        """Put a slab on the disk. Writing it again, after a write that was cut short, mends it."""

    @abstractmethod
    def publish(self) -> None:
        """Make the draft, which holds every slab, the target."""


class RawStore(SlabStore):
    """A format in which plain voxels follow a header. Gzip cannot be written out of order, so it is last."""

    def __init__(self, target: Path, folder: Path, grid: GridSpec, units: str, dtype: DTypeLike) -> None:
        super().__init__(target, folder, grid, units, dtype)
        self._ending = suffix(target)
        self.copies = 2 if self._ending == ".nii.gz" else 1

    def create(self, axis: int) -> None:
        if is_sheared(self._grid.affine) and (fault := _SHEAR_NOTICES.get(self._ending[:4])):
            warnings.warn(
                Notice(f"the grid is sheared, which {fault} (NRRD has no such limit)"), stacklevel=3
            )
        start_file = resolve_name(f"dpt.io._volumes.{RAW_FORMATS[self._ending]}")
        offset = start_file(self.draft, self._grid, self._units, self._dtype)
        with self.draft.open("rb+") as file:
            # What the draft cannot say of itself is kept beside it.
            with whole_file(self.draft.with_name("start")) as start:
                start.write_bytes(file.read(_SIGNATURE_BYTES) + offset.to_bytes(8))
            file.seek(0)
            file.write(bytes(_SIGNATURE_BYTES))
            file.truncate(max(file.seek(0, os.SEEK_END), offset + self._dtype.itemsize * self._grid.voxels))

    def _read_start(self) -> tuple[bytes, int]:
        start = self.draft.with_name("start").read_bytes()
        return start[:_SIGNATURE_BYTES], int.from_bytes(start[_SIGNATURE_BYTES:])

    def write(self, box: tuple[slice, ...], values: NDArray, *, durably: bool = True) -> None:
        (planes, rows, columns), (_, ny, nx), offset = box, self._grid.shape, self._read_start()[1]
        with self.draft.open("rb+") as file:
            for z, part in enumerate(values, planes.start):
                position = offset + self._dtype.itemsize * (z * ny + rows.start) * nx
                whole_rows = part
                if part.shape[1] < nx:
                    whole_rows = np.empty((len(part), nx), self._dtype)
                    file.seek(position)
                    file.readinto(whole_rows.data)
                    whole_rows[:, columns] = part
                file.seek(position)
                file.write(np.ascontiguousarray(whole_rows, self._dtype).data)
            file.flush()
            if durably:
                os.fsync(file.fileno())

    def finish(self, *, compresses: bool, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> Path:
        """Return the finished file. Only .nii.gz and NRRD can be compressed."""
        (signature, offset), packed = self._read_start(), self.draft.with_name("packed")
        with self.draft.open("rb+") as plain:
            plain.write(signature)
            if not compresses:
                return self.draft
            compressor = zlib.compressobj(1, wbits=31, strategy=strategy)
            plain.seek(0)
            with packed.open("wb") as file:
                if self._ending == ".nrrd":
                    file.write(plain.read(offset).replace(b"encoding: raw", b"encoding: gzip"))
                while block := plain.read(_COPY_BYTES):
                    file.write(compressor.compress(block))
                file.write(compressor.flush())
        return packed

    def publish(self) -> None:
        check_writable(self._target)
        # Measured voxels hardly repeat, so run lengths pack them as well as a search does, and faster.
        finished = self.finish(compresses=self._ending == ".nii.gz", strategy=zlib.Z_RLE)
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
        replace_file(finished, self._target)
