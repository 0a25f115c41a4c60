"""The transmission operator and its VJP, over caller-owned buffers."""

from __future__ import annotations

import math
from functools import partial
from numbers import Real

import warp as wp

from dpt._runtime.buffers import Buffer
from dpt._runtime.signal_calls import Input, SignalCall
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.transmission._workspace import TransmissionWorkspace


def _bind(L: wp.array, open_beam: wp.array | float, workspace: TransmissionWorkspace) -> SignalCall:
    require_workspace(workspace, TransmissionWorkspace)
    spec, engine, dtype = workspace.spec, workspace._engine, workspace.dtype
    rays = workspace.views * workspace.pixels
    if isinstance(open_beam, wp.array):
        attenuate = partial(engine.attenuate, L, open_beam, 1.0)
        beam = Buffer("open_beam", open_beam, dtype, [(1,), (workspace.pixels,)])
        others = [Input(beam, signed=False, active=spec.active_beam, vjp=partial(engine.beam_vjp, L))]
    elif isinstance(open_beam, bool) or not isinstance(open_beam, Real):
        raise ContractError(f"open_beam is a {type(open_beam).__name__}; a number or a wp.array is needed")
    elif not 0 <= float(open_beam) < math.inf:
        raise ContractError(f"open_beam is {open_beam}; a finite number that is not negative is needed")
    elif spec.active_beam:
        raise ContractError("open_beam is a number, which has no gradient; active_beam=True needs a wp.array")
    else:
        attenuate, others = partial(engine.attenuate, L, workspace._unit_beam, float(open_beam)), []
    depths = Input(Buffer("L", L, dtype, [(rays,)]), spec.signed, spec.active_depth, attenuate)
    return SignalCall(workspace, [depths, *others], partial(attenuate, None), dtype, rays)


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
    _bind(L, open_beam, workspace).write_signal(out_signal, stream, tape, validate)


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
    call = _bind(L, open_beam, workspace)
    workspace._refuse_tape("transmission_vjp")
    if out_L is not None and not workspace.spec.active_depth:
        raise ContractError("out_L was given but the spec holds L fixed; active_depth=True is needed")
    if out_open_beam is not None and not workspace.spec.active_beam:
        raise ContractError("out_open_beam was given but the spec holds the beam fixed; set active_beam=True")
    if out_L is None and out_open_beam is None:
        raise ContractError("no gradient was asked for; out_L or out_open_beam is needed")
    call.write_cotangents(adj_signal, [out_L, out_open_beam], stream, validate, accumulate)
