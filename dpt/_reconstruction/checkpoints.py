"""Checkpoints: a NumPy .npz archive with a JSON header. Nothing in it is pickled.

The header holds `format`, `version`, `job` (what must match for a run to resume), `iteration`, and
`coarsening` (absent or 0 if what lies outside the grid is taken to be empty). The other members are the
solver's state. They are flat and whole, so any number of processes can resume.
"""

import hashlib
import json
import logging
import math
import os
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Images, split_views
from dpt._solvers.group import ProcessGroup
from dpt._solvers.solver import Solver
from dpt._whole_files import check_writable, whole_file
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.volumes import GridSpec

_FORMAT = "dpt reconstruction checkpoint"
_VERSION = 1
# Solving goes on for this many times the last write's duration before the next write.
_WORK_PER_WRITE = 30
_SHORTEST_INTERVAL_S = 1.0

Job = Mapping[str, str | int | float]


def hash_images(*stacks: Images) -> str:
    digest = hashlib.sha256()
    for stack in stacks:
        for views in split_views(range(len(stack)), math.prod(stack.shape[1:])):
            digest.update(np.ascontiguousarray(stack[views], "<f4").data)
    return digest.hexdigest()


def _hash_lengths(rows: Sequence[Sequence[float]]) -> str:
    # Rounding to a millionth lets a run resume on a machine whose sines differ in the last bit.
    return hashlib.sha256(np.rint(np.array(rows) * 2**20).astype("<i8").tobytes()).hexdigest()


def hash_views(views: Sequence[View]) -> str:
    def numbers(view: View) -> list[float]:
        # The first number is 0 for a parallel beam, 1 for a flat detector, and more for a curved one.
        beam = (0 if view.parallel else 1 + view.curvature * 1e3, *view._beam)
        return [*beam, *view.origin_mm, *view.u, *view.v, *view.spacing_mm, *view.shape]

    return _hash_lengths([numbers(view) for view in views])


def hash_grid(grid: GridSpec) -> str:
    return _hash_lengths([[*grid.shape, *grid.spacing_mm, *grid.origin_mm, *grid.orientation]])


class Checkpoint:
    """One run's file. Only the first process touches it, so the others need no shared disk.

    Attributes:
        coarsening: The run's `Plan.coarsening`: at first the file's, or None if there is no file yet.
    """

    def __init__(self, path: str | os.PathLike[str], job: Job, iterations: int, group: ProcessGroup) -> None:
        self._path, self._job, self._group = Path(path), dict(job), group
        self._is_first = group.rank == 0
        self._due = 0.0
        saved = np.zeros(2)
        with group.fail_together(f"use the checkpoint {path}"):
            if self._is_first and check_writable(path).exists():
                saved[:] = self._read_header(iterations)
        self._saved_iteration, coarsening = map(round, group.sum_on_host(saved))
        self.coarsening = coarsening if self._saved_iteration else None

    @contextmanager
    def _open(self) -> Iterator[Mapping[str, NDArray]]:
        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                yield archive
        except ContractError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
            raise ContractError(
                f"{self._path} is damaged, or is not a checkpoint; remove it or name another file"
            ) from None

    def _read_header(self, iterations: int) -> tuple[int, int]:
        """Return the iteration and the coarsening, having checked that the file belongs to this run."""
        with self._open() as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != _FORMAT:
                raise ValueError
            if header["version"] > _VERSION:
                raise ContractError(
                    f"{self._path} is a checkpoint of version {header['version']}, and this dpt reads up to "
                    f"version {_VERSION}; upgrade dpt"
                )
            for name in {**self._job, **header["job"]}:
                if header["job"].get(name) != self._job.get(name):
                    raise ContractError(
                        f"{self._path} is the checkpoint of a run that differs in its {name}; "
                        "remove it to start again, or name another file"
                    )
            if header["iteration"] > iterations:
                raise ContractError(
                    f"{self._path} is at iteration {header['iteration']}, beyond the {iterations} asked for"
                )
            return int(header["iteration"]), int(header.get("coarsening", 0))

    def resume(self, solver: Solver) -> int:
        """Give the solver the state in the file, if there is one. Returns the iterations done."""
        group = self._group
        done = self._saved_iteration
        if not done:
            return 0
        for name, (size, dtype) in solver.state_layout().items():
            values: NDArray = np.zeros(size, dtype)
            with group.fail_together(f"read the checkpoint {self._path}"):
                if self._is_first:
                    with self._open() as archive:
                        values = np.ascontiguousarray(archive[name].reshape(size), values.dtype)
            solver.restore_state(name, group.sum_on_host(values))
        if self._is_first:
            logging.getLogger("dpt").info("Resuming from %s, after iteration %d.", self._path, done)
        return done

    def save(self, solver: Solver, done: int, *, always: bool) -> None:
        """Write the state, unless the last write was so recent that writing would slow the run."""
        start = time.monotonic()
        if not always and not self._group.total(self._is_first and start >= self._due):
            return
        state = solver.export_state()
        with self._group.fail_together(f"write the checkpoint {self._path}"), ExitStack() as cleanup:
            # Exporting may take sums, so every process runs through it, even after a failed write.
            cleanup.callback(lambda: all(state))
            if self._is_first:
                header = {"format": _FORMAT, "version": _VERSION, "job": self._job, "iteration": done}
                self._write({**header, "coarsening": self.coarsening}, state)
        end = time.monotonic()
        self._due = end + max(_WORK_PER_WRITE * (end - start), _SHORTEST_INTERVAL_S)

    def _write(self, header: Mapping[str, object], state: Iterator[tuple[str, NDArray]]) -> None:
        with whole_file(self._path) as draft, zipfile.ZipFile(draft, "w") as archive:

            def add(name: str, values: NDArray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)

            add("header", np.frombuffer(json.dumps(header).encode(), np.uint8))
            for name, values in state:
                add(name, values)
