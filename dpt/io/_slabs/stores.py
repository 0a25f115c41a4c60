"""Files that take a volume's FP32 slabs in any order, and keep them when the process is killed."""

import io
import os
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from dpt._whole_files import check_writable, replace_file, whole_file
from dpt.volumes import GridSpec

_VOXEL = np.dtype("<f4")
_COPY_BYTES = 1 << 23
# So many of a file's first bytes are zeros until it is finished, so that no program takes it for a volume.
_SIGNATURE_BYTES = 4


class SlabStore(ABC):
    """The draft of one volume, inside a folder of its own.

    Attributes:
        copies: The most disk space that it takes, as a multiple of the voxels' bytes.
    """

    copies: ClassVar[float] = 1.0

    def __init__(self, folder: Path, grid: GridSpec, units: str) -> None:
        self.draft, self._grid, self._units = folder / "unfinished", grid, units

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
    def publish(self, target: Path) -> None:
        """Make the draft, which holds every slab, the file `target`."""


class RawStore(SlabStore):
    """A format in which plain voxels follow a header."""

    @abstractmethod
    def _lay_out(self) -> int:
        """Write all of the draft but its voxels, and return where they start."""

    def create(self, axis: int) -> None:
        offset = self._lay_out()
        with self.draft.open("rb+") as file:
            # What the draft cannot say of itself is kept beside it.
            with whole_file(self.draft.with_name("start")) as start:
                start.write_bytes(file.read(_SIGNATURE_BYTES) + offset.to_bytes(8))
            file.seek(0)
            file.write(bytes(_SIGNATURE_BYTES))
            file.truncate(max(file.seek(0, os.SEEK_END), offset + _VOXEL.itemsize * self._grid.voxels))

    def _read_start(self) -> tuple[bytes, int]:
        start = self.draft.with_name("start").read_bytes()
        return start[:_SIGNATURE_BYTES], int.from_bytes(start[_SIGNATURE_BYTES:])

    def write(self, box: tuple[slice, ...], values: NDArray) -> None:
        (planes, rows, columns), (_, ny, nx), offset = box, self._grid.shape, self._read_start()[1]
        with self.draft.open("rb+") as file:
            for z, part in enumerate(values, planes.start):
                position = offset + _VOXEL.itemsize * (z * ny + rows.start) * nx
                whole_rows = part
                if part.shape[1] < nx:
                    whole_rows = np.empty((len(part), nx), _VOXEL)
                    file.seek(position)
                    file.readinto(whole_rows.data)
                    whole_rows[:, columns] = part
                file.seek(position)
                file.write(np.ascontiguousarray(whole_rows, _VOXEL).data)
            file.flush()
            os.fsync(file.fileno())

    def _finish(self) -> Path:
        with self.draft.open("rb+") as file:
            file.write(self._read_start()[0])
        return self.draft

    def publish(self, target: Path) -> None:
        check_writable(target)
        finished = self._finish()
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
        replace_file(finished, target)


class NiftiStore(RawStore):
    def _lay_out(self) -> int:
        from dpt.io._volumes.nifti import make_nifti_header

        header, stream = make_nifti_header(self._grid, self._units, _VOXEL).as_byteswapped("<"), io.BytesIO()
        header.set_slope_inter(1, 0)
        header.write_to(stream)
        return self.draft.write_bytes(stream.getvalue().ljust(header.get_data_offset(), b"\0"))


class CompressedNiftiStore(NiftiStore):
    """Gzip cannot be written out of order, so the finished draft is compressed."""

    copies = 2.0

    def _finish(self) -> Path:
        # Measured voxels hardly repeat, so run lengths pack them as well as a search does, and faster.
        compressor = zlib.compressobj(1, wbits=31, strategy=zlib.Z_RLE)
        packed = self.draft.with_name("packed")
        with self.draft.open("rb") as plain, packed.open("wb") as file:
            plain.seek(_SIGNATURE_BYTES)
            file.write(compressor.compress(self._read_start()[0]))
            while block := plain.read(_COPY_BYTES):
                file.write(compressor.compress(block))
            file.write(compressor.flush())
        return packed


class NrrdStore(RawStore):
    def _lay_out(self) -> int:
        import nrrd

        from dpt.io._volumes.nrrd import make_nrrd_header

        # pynrrd writes no header without its voxels, and dates the ones that it writes.
        fields = make_nrrd_header(self._grid, self._units)
        lines = [
            "NRRD0005",
            "type: float",
            "dimension: 3",
            f"space: {fields['space']}",
            f"sizes: {nrrd.format_number_list(np.array(self._grid.shape[::-1]))}",
            f"space directions: {nrrd.format_matrix(fields['space directions'])}",
            f"space origin: {nrrd.format_vector(fields['space origin'])}",
            "space units: " + " ".join(f'"{unit}"' for unit in fields["space units"]),
            f"kinds: {' '.join(fields['kinds'])}",
            f"sample units: {fields['sample units']}",
            "endian: little",
            "encoding: raw",
        ]
        return self.draft.write_bytes(("\n".join(lines) + "\n\n").encode())


class MetaImageStore(RawStore):
    def _lay_out(self) -> int:
        from dpt.io._volumes.metaimage import make_metaimage_header

        return self.draft.write_bytes(make_metaimage_header(self._grid, self._units, np.dtype(np.float32)))


class TiffStore(RawStore):
    def _lay_out(self) -> int:
        import tifffile

        from dpt.io._volumes.tiff_volumes import make_tiff_options

        options = make_tiff_options(self._grid, self._units)
        place = tifffile.imwrite(
            self.draft, shape=self._grid.shape, dtype=_VOXEL, byteorder="<", returnoffset=True, **options
        )
        assert place is not None
        return place[0]
