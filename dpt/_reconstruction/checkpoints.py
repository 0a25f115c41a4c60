"""Checkpoints: a NumPy .npz archive with a JSON header. Nothing in it is pickled.

The header holds `format`, `version`, `job` (what must match for a run to resume), `iteration`, `coarsening`
(absent or 0 if what lies outside the grid is taken to be empty) and `regularisation` (the factor in use; dpt
0.1 wrote none). The other members are the solver's state. They are flat and whole, so any number of processes
can resume.
"""

import json
import logging
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._reconstruction.identity import Job
from dpt._solvers.group import ProcessGroup
from dpt._solvers.solver import Solver
from dpt._whole_files import check_writable, whole_file
from dpt.contracts import ContractError, InputNotice, warn

_FORMAT = "dpt reconstruction checkpoint"
_VERSION = 1
# Solving goes on for this many times the last write's duration before the next write.
_WORK_PER_WRITE = 30
_SHORTEST_INTERVAL_S = 1.0


class Checkpoint:
    """One run's file. Only the first process touches it, so the others need no shared disk.

    Attributes:
        coarsening: The run's `Plan.coarsening`: at first the file's, or None if there is no file yet.
        regularisation: The run's factor, likewise.
        done: The iterations that the file has behind it.
        holds_state: False if only the file's volume is of use, as a first estimate.
    """

    def __init__(
        self, path: str | os.PathLike[str], job: Job, iterations: int | None, group: ProcessGroup
    ) -> None:
        self._path, self._job, self._group = Path(path), job, group
        self._is_first = group.rank == 0
        self._due = 0.0
        saved = np.zeros(5)
        with group.fail_together(f"use the checkpoint {path}"):
            if self._is_first and check_writable(path).exists():
                saved[:] = 1, *self._read_header(iterations)
        exists, done, coarsening, regularisation, is_partial = group.sum_on_host(saved).tolist()
        self.done, self.holds_state = round(done), not is_partial
        self.coarsening: int | None = round(coarsening) if exists else None
        self.regularisation: float | None = regularisation if exists else None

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

    def _read_header(self, iterations: int | None) -> tuple[int, int, float, bool]:
        """Return the iteration, the coarsening, the factor and whether only the volume serves."""
        with self._open() as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != _FORMAT:
                raise ValueError
            if header["version"] > _VERSION:
                raise ContractError(
                    f"{self._path} is a checkpoint of version {header['version']}, and this dpt reads up to "
                    f"version {_VERSION}; upgrade dpt"
                )
            saved, scan, done = header["job"], self._job.scan, int(header["iteration"])
            factor = float(header.get("regularisation", saved["regularisation"]))
            settings = int(header.get("coarsening", 0)), factor
            difference = self._job.find_difference(saved)
            # Dead pixels and a changing beam are read in another way now, so no digest can be compared.
            is_read_anew = scan.mask is not None or getattr(scan.open_beam, "ndim", 2) == 3
            if difference in ("images", "weights") and is_read_anew and "regularisation" not in header:
                notice = InputNotice(
                    f"{self._path} is from dpt 0.1, which read this scan in another way, so its volume "
                    "serves as the start of all the iterations"
                )
                warn(notice)
                return 0, *settings, True
            if difference:
                raise ContractError(
                    f"{self._path} is the checkpoint of a run that differs in its {difference}; "
                    "remove it to start again, or name another file"
                )
            if done > (iterations or done):
                raise ContractError(f"{self._path} is at iteration {done}, beyond the {iterations} asked for")
            # Momentum's volume is the state of dpt 0.1's method for total variation.
            return done, *settings, "ahead" in archive

    def read(self, name: str, size: int, dtype: type = np.float32) -> NDArray:
        """Return an array of the file to every process."""
        values: NDArray = np.zeros(size, dtype)
        with self._group.fail_together(f"read the checkpoint {self._path}"):
            if self._is_first:
                with self._open() as archive:
                    values = np.ascontiguousarray(archive[name].reshape(size), values.dtype)
        return self._group.sum_on_host(values)

    def resume(self, solver: Solver) -> None:
        """Give the solver the state in the file, if there is one."""
        if self.done and self.holds_state:
            for name, (size, dtype) in solver.state.items():
                solver.restore_state(name, self.read(name, size, dtype))
        if self._is_first and (self.done or not self.holds_state):
            logging.getLogger("dpt").info("Resuming from %s, after iteration %d.", self._path, self.done)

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
                self._write(done, state)
        end = time.monotonic()
        self._due = end + max(_WORK_PER_WRITE * (end - start), _SHORTEST_INTERVAL_S)

    def _write(self, done: int, state: Iterator[tuple[str, NDArray]]) -> None:
        header = {"format": _FORMAT, "version": _VERSION, "job": self._job, "iteration": done}
        text = json.dumps(header | {"coarsening": self.coarsening, "regularisation": self.regularisation})
        with whole_file(self._path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, values in chain([("header", np.frombuffer(text.encode(), np.uint8))], state):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)
