"""The steps that transmission, spectra and deformation share: checks, the tape step and the VJP."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import warp as wp

from dpt._arguments import flag
from dpt._runtime.buffers import Buffer
from dpt._runtime.workspace import Workspace


class Output(NamedTuple):
    """A buffer, the status for its faults, and whether to add to it. Kernels take them in this order."""

    values: wp.array
    status: wp.array
    accumulate: bool = False


class Input(NamedTuple):
    """An array that the signal depends on. `vjp` takes the signal's cotangent, and writes this one's."""

    buffer: Buffer
    signed: bool
    active: bool
    vjp: Callable[[wp.array, Output], None]


class SignalCall(NamedTuple):
    """An operator bound to its inputs. `forward` writes the signal, whose type, size and name follow it."""

    workspace: Workspace
    inputs: Sequence[Input]
    forward: Callable[[Output], None]
    dtype: type
    size: int
    name: str = "signal"

    def write_signal(
        self, out_signal: wp.array, stream: wp.Stream | None, tape: wp.Tape | None, validate: bool
    ) -> None:
        workspace, buffers = self.workspace, [each.buffer for each in self.inputs]
        output = Buffer(f"out_{self.name}", out_signal, self.dtype, [(self.size,)])
        workspace._check_call(stream, buffers, [output])
        active = {each.buffer.name: each.buffer.array for each in self.inputs if each.active}
        workspace._check_tape(tape, active, output)
        self._check_inputs(validate)
        self.forward(Output(out_signal, workspace._status(validate)))
        workspace._finish(validate)

        def vjp() -> None:
            gradients = [(each, each.buffer.array.grad) for each in self.inputs if each.active]
            self._backward(f"{output.name}.grad", out_signal.grad, gradients, validate, accumulate=True)

        workspace._record(tape, vjp, [buffer.array for buffer in buffers], active, out_signal)

    def write_cotangents(
        self,
        adj_signal: wp.array,
        outputs: Sequence[wp.array | None],
        stream: wp.Stream | None,
        validate: bool,
        accumulate: bool,
    ) -> None:
        """`outputs` are in the order of the inputs, with None where no cotangent is wanted."""
        gradients = [(self.inputs[index], out) for index, out in enumerate(outputs) if out is not None]
        seeds = Buffer(f"adj_{self.name}", adj_signal, self.dtype, [(self.size,)])
        written = [
            # An input that is not an array has no shape, and is refused before the outputs are looked at.
            Buffer(f"out_{each.buffer.name}", out, self.dtype, [getattr(each.buffer.array, "shape", ())])
            for each, out in gradients
        ]
        self.workspace._check_call(stream, [*(each.buffer for each in self.inputs), seeds], written)
        accumulate = flag("accumulate", accumulate)
        self._check_inputs(validate)
        self._backward(seeds.name, adj_signal, gradients, validate, accumulate)

    def _check_inputs(self, validate: bool) -> None:
        if flag("validate", validate):
            for each in self.inputs:
                self.workspace._require_values(each.buffer.name, each.buffer.array, signed=each.signed)

    def _backward(
        self,
        name: str,
        seeds: wp.array,
        gradients: list[tuple[Input, wp.array]],
        validate: bool,
        accumulate: bool,
    ) -> None:
        if validate:
            self.workspace._require_values(name, seeds)
        for each, out in gradients:
            # An input loses its `.grad` if `requires_grad` is cleared after the recording.
            if out is not None:
                each.vjp(seeds, Output(out, self.workspace._status(validate), accumulate))
        self.workspace._finish(validate)
