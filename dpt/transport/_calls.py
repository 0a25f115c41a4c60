"""The transport operator and its VJP, over caller-owned buffers."""

import warp as wp

from dpt._arguments import instance_of
from dpt._runtime.buffers import Buffer
from dpt.transport._workspace import TransportWorkspace, checked_histories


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
    views = len(instance_of("workspace", workspace, TransportWorkspace).views)
    also = [
        workspace._like_result("out_standard_error", out_standard_error, optional=True),
        Buffer("out_energies", out_energies, wp.float32, [(3 * views,)], optional=True),
    ]
    count = checked_histories(histories)
    workspace._apply([densities], out_signal, stream, tape, validate, also, histories=count, seed=seed)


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
    instance_of("workspace", workspace, TransportWorkspace)._refuse_tape("scatter_vjp")
    count, outs = checked_histories(histories), {"out_densities": out_densities}
    workspace._pull_back(
        [densities], adj_signal, outs, stream, validate, accumulate, histories=count, seed=seed
    )
