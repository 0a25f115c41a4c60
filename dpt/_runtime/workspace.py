"""What every workspace has: a device, a back end, scratch, a status, and at most one tape recording."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._runtime.buffers import Buffer, byte_size, check_buffers, flat
from dpt._runtime.devices import active_tape
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.backends import Backend, Choice
from dpt.contracts import ContractError, NumericalError
from dpt.kernels.values import scan_kernel

# The values that are read twice while they are in the cache.
_SCAN_CHUNK = 1 << 18


def _all_in_range(values: NDArray, least: float) -> bool:
    """NumPy's extremes are NaN if any value is, and are found without the GIL."""
    starts, faults = iter(range(0, values.size, _SCAN_CHUNK)), []

    def scan_chunks(thread: int) -> None:
        for start in starts:
            chunk = values[start : start + _SCAN_CHUNK]
            if not (-math.inf < chunk.min() >= least and chunk.max() < math.inf):
                faults.append(start)

    run_on_threads(scan_chunks, max(1, min(get_num_threads(), values.size // _SCAN_CHUNK)))
    return not faults


class Workspace:
    """The base of all workspaces. One workspace serves one call at a time.

    Attributes:
        device: Where the buffers must be.
        stream: The CUDA stream that all calls run on; None on the CPU.
        choice: The back end, and why earlier offers were declined.
        scratch_bytes: The device memory that the workspace holds.
    """

    # What each slot of the status means. Kernels store 1 in a slot, which needs no atomics.
    _FAULTS: tuple[str, ...] = ("an output is not finite",)

    def __init__(self, device: wp.Device, stream: wp.Stream | None, choice: Choice) -> None:
        self._run = Launcher(device, stream)
        self.device = device
        self.stream = self._run.stream
        self.choice = choice
        self.scratch_bytes = 0
        self._collected = self._scratch(len(self._FAULTS), wp.int32)
        # Checked calls have their own status, so they neither report nor erase an unchecked call's faults.
        self._immediate = self._scratch(len(self._FAULTS), wp.int32)
        self._recording: tuple[wp.Tape, Callable[[], None]] | None = None

    @property
    def backend(self) -> Backend:
        """The back end that runs this workspace's calls."""
        return self.choice.backend

    def clear_status(self) -> None:
        """Forget the faults of unchecked calls. Does not synchronise."""
        self._run.zero(self._collected)

    def check_status(self) -> None:
        """Wait for the device, then raise `NumericalError` for the faults collected, and forget them."""
        self._raise_faults(self._collected)

    def discard_recording(self, tape: wp.Tape) -> None:
        """Free the workspace from a recording that will not be run backward. Call `tape.reset()` first."""
        if self._recording is None:
            return
        owner, step = self._recording
        if tape is not owner:
            raise ContractError("tape is not the one that holds this workspace's recording")
        if any(launch is step for launch in tape.launches):
            raise ContractError("tape still holds this workspace's step; call tape.reset() first")
        self._recording = None

    def _scratch(self, shape: int | tuple[int, ...], dtype: type) -> wp.array:
        array = self._run.zeros(shape, dtype)
        self.scratch_bytes += byte_size(array)
        return array

    def _constant(self, values: ArrayLike, dtype: type) -> wp.array:
        """Return scratch that holds `values`, whose first axis counts the elements."""
        array = self._scratch(np.shape(values)[0], dtype)
        self._run.upload(array, values)
        return array

    def _move_to(self, stream: wp.Stream) -> None:
        """Run later calls on another stream of the device. The caller orders the two streams."""
        self.stream = self._run.stream = stream

    def _check_call(
        self, stream: wp.Stream | None, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> None:
        """Make the checks that every call makes, whether it validates or not."""
        if self._recording is not None:
            raise ContractError(
                "workspace has an outstanding recording; run tape.backward(), or tape.reset() and "
                "workspace.discard_recording(tape), or use another workspace"
            )
        if stream is not None and not self._is_own(stream):
            needed = "None on the CPU" if self.stream is None else "the one given to prepare"
            raise ContractError(f"stream is not the workspace's stream; it must be {needed}")
        check_buffers(self.device, inputs, outputs)

    def _is_own(self, stream: wp.Stream) -> bool:
        if self.stream is None or not isinstance(stream, wp.Stream):
            return False
        return stream.device == self.device and stream.cuda_stream == self.stream.cuda_stream

    def _status(self, validate: bool) -> wp.array:
        """Return the status for a call's kernels. A checked call ends with `_finish`."""
        return self._immediate if validate else self._collected

    def _finish(self, validate: bool) -> None:
        if validate:
            self._raise_faults(self._immediate)

    def _take(self, status: wp.array) -> list[int]:
        slots = [slot for slot, value in enumerate(self._run.download(status).tolist()) if value]
        if slots:
            self._run.zero(status)
        return slots

    def _raise_faults(self, status: wp.array) -> None:
        if slots := self._take(status):
            faults = "; ".join(self._FAULTS[slot] for slot in slots)
            raise NumericalError(f"{faults}; discard the outputs")

    def _scan(self, array: wp.array, status: wp.array, slot: int = 0, least: float = -math.inf) -> None:
        """Set `status[slot]` if a float array holds a value that is not finite or is below `least`."""
        values = flat(array)
        if self.device.is_cuda:
            self._run.each(scan_kernel(values.dtype), values.size, values, least, slot, status)
        elif not _all_in_range(np.asarray(values), least):
            np.asarray(status)[slot] = 1

    def _require_values(self, name: str, array: wp.array, *, signed: bool = True) -> None:
        """Raise `ContractError` for the first value that is not finite or, unless `signed`, is negative."""
        least = -math.inf if signed else 0.0
        self._scan(array, self._immediate, 0, least)
        if self._take(self._immediate):
            values = self._run.download(array).ravel()
            index = int(np.argmax(~np.isfinite(values) | (values < least)))
            needed = "finite values" if signed else "finite values that are not negative"
            raise ContractError(f"{name}[{index}] is {values[index]:g}; {needed} are needed")

    def _refuse_tape(self, call: str) -> None:
        """For calls that have no tape step."""
        if active_tape() is not None:
            raise ContractError(f"{call} cannot be recorded; call it outside the `with wp.Tape()` block")
