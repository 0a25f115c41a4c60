"""The transmission operator and its VJP, over caller-owned buffers."""

import math
from numbers import Real

import warp as wp

from dpt._arguments import flag
from dpt._runtime.buffers import Buffer
from dpt._runtime.outputs import Output
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.transmission._workspace import TransmissionWorkspace


def _per_ray(name: str, array: wp.array, workspace: TransmissionWorkspace) -> Buffer:
    return Buffer(name, array, workspace.dtype, [(workspace.views * workspace.pixels,)])


def _inputs(L: wp.array, open_beam: wp.array | float, workspace: TransmissionWorkspace) -> list[Buffer]:
    require_workspace(workspace, TransmissionWorkspace)
    depths = _per_ray("L", L, workspace)
    if isinstance(open_beam, wp.array):
        return [depths, Buffer("open_beam", open_beam, workspace.dtype, [(1,), (workspace.pixels,)])]
    if isinstance(open_beam, bool) or not isinstance(open_beam, Real):
        raise ContractError(f"open_beam is a {type(open_beam).__name__}; a number or a wp.array is needed")
    if not 0 <= float(open_beam) < math.inf:
        raise ContractError(f"open_beam is {open_beam}; a finite number that is not negative is needed")
    if workspace.spec.active_beam:
        raise ContractError("open_beam is a number, which has no gradient; active_beam=True needs a wp.array")
    return [depths]


def _require_values(L: wp.array, open_beam: wp.array | float, workspace: TransmissionWorkspace) -> None:
    workspace._require_values("L", L, signed=workspace.spec.signed)
    if isinstance(open_beam, wp.array):
        workspace._require_values("open_beam", open_beam, signed=False)


def _backward(
    L: wp.array,
    open_beam: wp.array | float,
    seeds: Buffer,
    workspace: TransmissionWorkspace,
    out_L: wp.array | None,
    out_open_beam: wp.array | None,
    validate: bool,
    accumulate: bool,
) -> None:
    if validate:
        workspace._require_values(seeds.name, seeds.array)
    status = workspace._status(validate)
    if out_L is not None:
        workspace._attenuate(L, open_beam, seeds.array, Output(out_L, status, accumulate))
    if out_open_beam is not None:
        workspace._engine.beam_vjp(L, seeds.array, Output(out_open_beam, status, accumulate))
    workspace._finish(validate)


def transmit(
    L: wp.array,
    open_beam: wp.array | float,
    *,
    workspace: TransmissionWorkspace,
    out_signal: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write `open_beam * exp(-L)`. It is the open beam itself at L = 0, and falls to 0 when opaque.

    Args:
        L: Optical depths, (views * pixels,).
        open_beam: The signal with nothing in the beam, in any unit: a number, or an array of shape (1,)
            or (pixels,).
        workspace: From `prepare_transmission`.
        out_signal: (views * pixels,), in the unit of `open_beam`.
        stream: None, or the workspace's stream.
        tape: Records one step that adds into the `.grad` of the active inputs.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    inputs = _inputs(L, open_beam, workspace)
    output = _per_ray("out_signal", out_signal, workspace)
    workspace._check_call(stream, inputs, [output])
    wanted = {"L": workspace.spec.active_depth, "open_beam": workspace.spec.active_beam}
    active = {buffer.name: buffer.array for buffer in inputs if wanted[buffer.name]}
    workspace._check_tape(tape, active, output)
    if flag("validate", validate):
        _require_values(L, open_beam, workspace)
    workspace._attenuate(L, open_beam, None, Output(out_signal, workspace._status(validate)))
    workspace._finish(validate)

    def vjp() -> None:
        seeds = _per_ray("out_signal.grad", out_signal.grad, workspace)
        out_L, out_beam = (active[name].grad if name in active else None for name in wanted)
        _backward(L, open_beam, seeds, workspace, out_L, out_beam, validate, accumulate=True)

    workspace._record(tape, vjp, [buffer.array for buffer in inputs], active, out_signal)


def transmission_vjp(
    L: wp.array,
    open_beam: wp.array | float,
    *,
    adj_signal: wp.array,
    workspace: TransmissionWorkspace,
    out_L: wp.array | None = None,
    out_open_beam: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the cotangents of `transmit`'s inputs. The other arguments are those of `transmit`.

    Args:
        adj_signal: The cotangent of the signal, (views * pixels,).
        out_L: `-adj_signal * signal`, which the projector takes as `adj_L` or `depth_seeds`.
        out_open_beam: Shaped like `open_beam`; each value is summed, in a fixed order, over its rays.
        accumulate: Whether to add to the outputs.
    """
    inputs = _inputs(L, open_beam, workspace)
    workspace._refuse_tape("transmission_vjp")
    outputs = []
    if out_L is not None:
        if not workspace.spec.active_depth:
            raise ContractError("out_L was given but the spec holds L fixed; active_depth=True is needed")
        outputs.append(_per_ray("out_L", out_L, workspace))
    if out_open_beam is not None:
        if not workspace.spec.active_beam:
            raise ContractError(
                "out_open_beam was given but the spec holds the beam fixed; active_beam=True is needed"
            )
        outputs.append(Buffer("out_open_beam", out_open_beam, workspace.dtype, [inputs[1].array.shape]))
    if not outputs:
        raise ContractError("no gradient was asked for; out_L or out_open_beam is needed")
    seeds = _per_ray("adj_signal", adj_signal, workspace)
    workspace._check_call(stream, [*inputs, seeds], outputs)
    accumulate = flag("accumulate", accumulate)
    if flag("validate", validate):
        _require_values(L, open_beam, workspace)
    _backward(L, open_beam, seeds, workspace, out_L, out_open_beam, validate, accumulate)
