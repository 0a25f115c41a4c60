"""A volume that is being written slab by slab, in the folder NAME.partial beside the file that it becomes.

The folder holds the draft, and `record.npz`, which is replaced after each slab. Its JSON `header` has
`format`, `version`, `job` (what must match for a run to resume), `plan` and `planes` (how many are done).
Its other members are the volume's three middle slices so far. Nothing in it is pickled.
"""

import json
import os
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from dpt._whole_files import check_ending, publish_outputs, whole_file
from dpt.contracts import ContractError
from dpt.io._common.reading import PathLike
from dpt.io._slabs.ome_zarr import ZarrStore
from dpt.io._slabs.stores import RAW_FORMATS, RawStore, SlabStore
from dpt.volumes import GridSpec

_FORMAT = "dpt unfinished volume"
_VERSION = 1
_LOCK = "dpt.lock"


def choose_store(path: PathLike) -> type[SlabStore]:
    """Return the store for a file name, or refuse a path that cannot be written."""
    store = ZarrStore if check_ending(path, (*RAW_FORMATS, ".zarr"), "a volume") == ".zarr" else RawStore
    store.check_target(Path(path))
    return store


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

    def __init__(self, path: PathLike, grid: GridSpec, units: str, job: Mapping[str, object]) -> None:
        self._target, self._grid, self._job = Path(path), grid, {"units": units, **job}
        real = Path(os.path.realpath(path))
        self.folder = real.with_name(f"{real.name}.partial")
        self._store = choose_store(path)(self._target, self.folder, grid, units, np.float32)
        self._record, self._lock = self.folder / "record.npz", FileLock(self.folder / _LOCK, timeout=0)
        self.planes = 0
        self.plan: list[int] | None = None
        self.middle_slices: list[NDArray] = []

    def __enter__(self) -> Self:
        # Windows removes a lock's file with the lock.
        is_own = (self.folder / _LOCK).exists() or (self._record.exists() and self._store.draft.exists())
        if (
            os.path.lexists(self.folder)
            and not is_own
            and (self.folder.is_file() or any(self.folder.iterdir()))
        ):
            raise ContractError(f"{self.folder} is in the way of the draft; move it, or choose another name")
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as failure:
            try:
                failure.enter_context(self._lock)
            except Timeout:
                raise ContractError(
                    f"another run is writing {self._target}; wait for it, or end it"
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.
            # Without its draft, a record is left over from a run that was killed as it ended.
            if self._record.exists() and self._store.draft.exists():
                self._read_record()
            failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.planes:
            self._empty_folder()
        self._lock.release()
        if not self.planes:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _empty_folder(self) -> None:
        """Remove all but the lock, which marks the folder as dpt's even if this is cut short."""
        self._record.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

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
                for name in {**self._job, **header["job"]}:
                    if header["job"].get(name) != self._job.get(name):
                        raise ContractError(f"{self.folder} holds a run that differs in its {name}; {remedy}")
                self.middle_slices = [archive[axis] for axis in "zyx"]
                self.plan, self.planes = list(map(int, header["plan"])), int(header["planes"])
        except ContractError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
            raise ContractError(f"{self._record} is damaged; {remedy}") from None

    def require_room(self) -> None:
        """Refuse a volume that the disk cannot hold, counting what is written already."""
        if not self.planes:
            self._empty_folder()
        done = self.planes / self._grid.shape[self.plan[0]] if self.plan else 0
        needed = 4 * self._grid.voxels * (self._store.copies - done) + count_held_bytes(self._grid)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise ContractError(
                f"writing {self._target} needs about {needed / 1e9:.3g} GB of disk, but the limit is the "
                f"{free / 1e9:.3g} GB that are free; free some space, use another disk, or use larger voxels"
            )

    def start(self, plan: Sequence[int]) -> None:
        """Make the draft, unless the run resumes."""
        self.plan, shape = list(plan), self._grid.shape
        if not self.planes:
            self._store.create(plan[0])
            self.middle_slices = [np.zeros(shape[:axis] + shape[axis + 1 :], np.float32) for axis in range(3)]

    def add(self, box: tuple[slice, ...], values: NDArray) -> None:
        """Write the next slab, and record it."""
        assert self.plan is not None and box[self.plan[0]].start == self.planes
        self._store.write(box, values)
        for axis, (part, size) in enumerate(zip(box, self._grid.shape, strict=True)):
            if part.start <= size // 2 < part.stop:
                self.middle_slices[axis][box[:axis] + box[axis + 1 :]] = values.take(
                    size // 2 - part.start, axis
                )
        planes = box[self.plan[0]].stop
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "job": self._job,
            "plan": self.plan,
            "planes": planes,
        }
        z, y, x = self.middle_slices
        with whole_file(self._record) as draft:
            np.savez(draft, header=np.frombuffer(json.dumps(header).encode(), np.uint8), z=z, y=y, x=x)
        self.planes = planes

    def publish(self) -> None:
        """Put the volume, which is too dear to hold back, in its place, with the run's files so far."""
        self._store.publish()
        publish_outputs()
        self.planes = 0
