"""The transport operator and its VJP, over caller-owned buffers."""

import math
import warnings

import warp as wp

from dpt._runtime.buffers import Buffer
from dpt._runtime.signal_calls import Input, Output, SignalCall
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError, ResultNotice
from dpt.transport._engines import Results
from dpt.transport._workspace import TransportWorkspace, checked_histories, make_keys


def warn_of_empty_voxels(densities: wp.array, workspace: TransportWorkspace) -> None:
    if not workspace._run.download(densities).reshape(-1, workspace.grid.voxels).any(axis=0).all():
        # The filters show a warning from one place once, and this is the place for every call.
        warnings.warn(
            ResultNotice(
                "some voxels are empty; no photon collides there, so their gradient lacks the scatter that "
                "matter would add. Give those that may fill a small density, or hold them fixed"
            ),
            stacklevel=1,
        )


def _bind(
    densities: wp.array,
    workspace: TransportWorkspace,
    histories: int,
    seed: int,
    validate: bool,
    out_standard_error: wp.array | None = None,
    out_energies: wp.array | None = None,
) -> SignalCall:
    engine, count = workspace._engine, checked_histories(histories)
    keys, gradient_keys = (make_keys(seed, len(workspace.views), gradient) for gradient in (False, True))

    def forward(out: Output) -> None:
        engine.load(densities, out.status)
        for view, key in enumerate(keys):
            engine.begin(densities, view)
            engine.follow(densities, view, key, range(count))
            engine.store(view, count, Results(out.values, out_standard_error, out_energies), out.status)

    def vjp(cotangent: wp.array, out: Output) -> None:
        if validate:
            warn_of_empty_voxels(densities, workspace)
        engine.load(densities, out.status)
        engine.differentiate(densities, gradient_keys, count, cotangent, out)

    size = len(workspace.spec.materials) * workspace.grid.voxels
    buffer = Buffer("densities", densities, wp.float32, [(size,)])
    inputs = [Input(buffer, False, workspace.spec.active_densities, vjp)]
    return SignalCall(workspace, inputs, forward, wp.float32, math.prod(workspace.shape))


def scatter_signal(
    densities: wp.array,
    *,
    workspace: TransportWorkspace,
    histories: int,
    out_signal: wp.array,
    out_standard_error: wp.array | None = None,
    out_energies: wp.array | None = None,
    seed: int = 0,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write an unbiased estimate of the signal of all the photons that have scattered at least once.

    Args:
        densities: (M * voxels,) in g/cm^3, material after material.
        workspace: From `prepare_transport`.
        histories: The photons followed for each view.
        out_signal: Flat, of `workspace.shape`. It is each pixel's whole signal, in keV or photons.
        out_standard_error: Like the signal. It is 0 in a pixel that no photon has reached.
        out_energies: (V * 3,), the keV of an emitted photon, on average, that the volume absorbs, that leave
            it unscattered, and that leave it scattered.
        seed: The same one gives the same bits, whatever the number of threads.
        stream: None, or the workspace's stream.
        tape: Records one step that adds `scatter_vjp` of the signal alone into `densities.grad`.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    require_workspace(workspace, TransportWorkspace)
    call = _bind(densities, workspace, histories, seed, validate, out_standard_error, out_energies)
    outputs = [Buffer("out_signal", out_signal, wp.float32, [(call.size,)])]
    if out_standard_error is not None:
        outputs.append(Buffer("out_standard_error", out_standard_error, wp.float32, [(call.size,)]))
    if out_energies is not None:
        outputs.append(Buffer("out_energies", out_energies, wp.float32, [(3 * len(workspace.views),)]))
    workspace._check_call(stream, [call.inputs[0].buffer], outputs)
    call.write_signal(out_signal, stream, tape, validate)


def scatter_vjp(
    densities: wp.array,
    *,
    adj_signal: wp.array,
    workspace: TransportWorkspace,
    histories: int,
    out_densities: wp.array,
    seed: int = 0,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write an unbiased estimate of the gradient of the *expected* signal, by replaying histories.

    It is not the derivative of one seed's image, which changes in steps. Its histories are independent of
    the signal's for the same seed, so a squared loss gets an unbiased gradient too. In a voxel that holds
    nothing at all it lacks the scatter that matter would add, and a checked call warns of that. The other
    arguments are those of `scatter_signal`.

    Args:
        adj_signal: The cotangent of the signal.
        out_densities: Like the densities.
        accumulate: Whether to add to the output.
    """
    require_workspace(workspace, TransportWorkspace)
    workspace._refuse_tape("scatter_vjp")
    if not workspace.spec.active_densities:
        raise ContractError("the spec holds the densities fixed; active_densities=True is needed")
    call = _bind(densities, workspace, histories, seed, validate)
    if out_densities is None:
        raise ContractError("no gradient was asked for; out_densities is needed")
    call.write_cotangents(adj_signal, [out_densities], stream, validate, accumulate)
