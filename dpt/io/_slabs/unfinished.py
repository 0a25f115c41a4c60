"""A volume that is being written slab by slab, in the folder NAME.partial beside the file that it becomes.

The folder holds the draft, and `record.npz`, which is replaced after each slab. Its JSON `header` has
`format`, `version`, `job` (what must match for a run to resume), `plan`, `planes` (how many are done) and
`sums` (checksums of the draft's header and finished voxels), and `former` (whether release 0.1 began it). Its
other members are the volume's three middle slices so far. Nothing in it is pickled. The draft is FP32; whole
numbers and slices are made from it last.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dpt._whole_files import publish_outputs, whole_file
from dpt._whole_files.drafts import LOCK, replace_file, take_lock
from dpt.contracts import ContractError
from dpt.io._common.reading import PathLike
from dpt.io._slabs.export import ZARR, Export
from dpt.io._slabs.stores import Box, plane_box
from dpt.io._volumes.volume_headers import VolumeHeader
from dpt.volumes import GridSpec

_FORMAT = "dpt unfinished volume"
_VERSION = 1


def _add_bits(values: NDArray) -> int:
    """Return a checksum that adds up over parts in any order."""
    return int(np.asarray(values, np.float32).view(np.uint32).sum(dtype=np.uint64))


def count_held_bytes(grid: GridSpec) -> int:
    """Return the memory that writing takes: the middle slices, and a few planes on their way to the disk."""
    areas = [grid.voxels // size for size in grid.shape]
    return 4 * (sum(areas) + 4 * max(areas))


class UnfinishedVolume:
    """A context in which slabs are added in order. Its folder outlives an error if it holds finished slabs.

    Attributes:
        planes: How many are done, counted across the slabs' axis.
        plan: The numbers that the run gave to `start`, the first of which is that axis; None before.
        middle_slices: Across z, y and x.
    """

    def __init__(
        self,
        output: Export | PathLike,
        grid: GridSpec,
        units: str,
        job: Mapping[str, object],
        find_difference: Callable[[Mapping[str, Any]], str | None] | None = None,
    ) -> None:
        """`grid` is from `Export.place`. By default, a saved job that differs in any entry is another run."""
        self._export = export = output if isinstance(output, Export) else Export(output)
        self._target, self._grid, self._job, self._find_difference = export.path, grid, job, find_difference
        self._own_job = {"units": units, "placement": export.placement}
        self._header = VolumeHeader(grid, units, np.dtype("<f4"), comment=export.comment)
        real = Path(os.path.realpath(export.path))
        self.folder = real.with_name(f"{real.name}.partial")
        self._store = export.open_store(self.folder, self._header)
        self._record, self._lock = self.folder / "record.npz", ExitStack()
        self._voxel_sum, self._is_former = 0, False
        self.planes = 0
        self.plan: list[int] | None = None
        self.middle_slices: list[NDArray] = []

    def __enter__(self) -> Self:
        # Windows removes a lock's file with the lock.
        is_own = (self.folder / LOCK).exists() or (self._record.exists() and self._store.draft.exists())
        is_empty = self.folder.is_dir() and not any(self.folder.iterdir())
        if os.path.lexists(self.folder) and not is_own and not is_empty:
            raise ContractError(f"{self.folder} is in the way of the draft; move it, or choose another name")
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as failure:
            if take_lock(self.folder, failure) is False:
                raise ContractError(f"another run is writing {self._target}; wait for it, or end it")
            # Without its draft, a record is left over from a run that was killed as it ended.
            if self._record.exists() and self._store.draft.exists():
                self._read_record()
            self._lock = failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.planes:
            self._empty_folder()
        self._lock.close()
        if not self.planes:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _empty_folder(self) -> None:
        """Remove all but the lock, which marks the folder as dpt's even if this is cut short."""
        self._record.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != LOCK:
                path.unlink()

    def _compare(self, saved: Mapping[str, Any]) -> str | None:
        """Return the name of the first entry in which a saved job differs from this one."""
        wanted = {**self._own_job, **self._job}
        names = self._own_job if self._find_difference else {**wanted, **saved}
        differing = (name for name in names if saved.get(name) != wanted.get(name))
        return next(differing, None) or (self._find_difference(saved) if self._find_difference else None)

    def _read_record(self) -> None:
        remedy = "remove that folder to start again, or choose another name"
        try:
            with self._record.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["version"] > _VERSION:
                    raise ContractError(
                        f"{self.folder} is of version {header['version']}, and this dpt reads up to version "
                        f"{_VERSION}; upgrade dpt"
                    )
                if name := self._compare(header["job"]):
                    raise ContractError(f"{self.folder} holds a run that differs in its {name}; {remedy}")
                self._check_draft(header, [archive[axis] for axis in "zyx"])
        except (ContractError, MemoryError, PermissionError):
            raise
        # Zarr's decoders have their own errors.
        except Exception as error:
            raise ContractError(f"{self.folder} is damaged or incomplete; {remedy}") from error
        self.plan, self.planes = list(map(int, header["plan"])), int(header["planes"])

    def _check_draft(self, header: Mapping[str, Any], recorded_slices: list[NDArray]) -> None:
        """Read back the finished slabs. A record of release 0.1 has no checksums, but it has the slices."""
        frame, axis, done = self._store.check_frame(), header["plan"][0], header["planes"]
        across = axis if self._export.kind == ZARR else 0
        self._clear_slices()
        for index in range(done if across == axis else self._grid.shape[across]):
            box = list(plane_box(self._grid, across, index))
            box[axis] = box[axis] if across == axis else slice(0, done)
            self._note(tuple(box), self._store.read(tuple(box)))
        self._is_former = header.get("former", "sums" not in header)
        sums, is_same = [frame, self._voxel_sum], partial(np.array_equal, equal_nan=True)
        if header.get("sums", sums) != sums or not all(map(is_same, self.middle_slices, recorded_slices)):
            raise ValueError("the draft is not what was written")

    def _clear_slices(self) -> None:
        shape = self._grid.shape
        self.middle_slices = [np.zeros(shape[:axis] + shape[axis + 1 :], np.float32) for axis in range(3)]

    def _note(self, box: Box, values: NDArray) -> None:
        self._voxel_sum = (self._voxel_sum + _add_bits(values)) % 2**64
        for axis, (part, size) in enumerate(zip(box, self._grid.shape, strict=True)):
            if part.start <= size // 2 < part.stop:
                middle = values.take(size // 2 - part.start, axis)
                self.middle_slices[axis][box[:axis] + box[axis + 1 :]] = middle

    def discard_former(self) -> bool:
        """Start again if release 0.1 began the draft, and return whether it did."""
        if was_former := self._is_former:
            self.planes, self._voxel_sum, self._is_former = 0, 0, False
        return was_former

    def require_room(self) -> None:
        """Refuse a volume that the disk cannot hold, counting what is written already."""
        if not self.planes:
            self._empty_folder()
        done = self.planes / self._grid.shape[self.plan[0]] if self.plan else 0
        copies = self._export.copies + self._is_former - done
        needed = 4 * self._grid.voxels * copies + count_held_bytes(self._grid)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise ContractError(
                f"writing {self._target} needs about {needed / 1e9:.3g} GB of disk, but the limit is the "
                f"{free / 1e9:.3g} GB that are free; free some space, use another disk, or use larger voxels"
            )

    def start(self, plan: Sequence[int]) -> None:
        """Make the draft, unless the run resumes."""
        self.plan = list(plan)
        if not self.planes:
            self._store.create(plan[0])
            self._clear_slices()

    def add(self, box: Box, values: NDArray) -> None:
        """Write the next slab, and record it."""
        assert self.plan is not None and box[self.plan[0]].start == self.planes
        self._store.write(box, values, durably=True)
        self._note(box, values)
        planes = box[self.plan[0]].stop
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "job": {**self._own_job, **self._job},
            "plan": self.plan,
            "planes": planes,
            "former": self._is_former,
            "sums": [self._store.check_frame(), self._voxel_sum],
        }
        z, y, x = self.middle_slices
        with whole_file(self._record) as draft:
            np.savez(draft, header=np.frombuffer(json.dumps(header).encode(), np.uint8), z=z, y=y, x=x)
        self.planes = planes

    def publish(self, revise: Callable[[Box, NDArray], None] | None = None) -> None:
        """Put the volume, which is too dear to hold back, in its place, with the run's files so far.

        Args:
            revise: If release 0.1 began the draft, this edits the values of each plane on their way out.
        """

        def read(box: Box) -> NDArray:
            values = self._store.read(box)
            if revise and self._is_former:
                revise(box, values)
                self._note(box, values)
            return values

        assert self.plan is not None
        if self._export.converts or (revise and self._is_former):
            shutil.rmtree(folder := self.folder / "converted", ignore_errors=True)
            folder.mkdir()
            axis = self.plan[0] if self._export.kind == ZARR else 0
            finished = self._export.write(folder, self._header, read, axis=axis, is_streamed=True)
        else:
            finished = self._store.finish(is_streamed=True)
        # The draft goes next, so what was made from it must be on the disk.
        for path in filter(Path.is_file, [finished, *finished.glob("slice_*")]):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        self._export.check_target()
        replace_file(finished, self._target)
        self.planes = 0
        publish_outputs()
