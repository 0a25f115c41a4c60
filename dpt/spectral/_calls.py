"""The spectral operator and its VJP, over caller-owned buffers."""

import warp as wp

from dpt._arguments import flag
from dpt._runtime.buffers import Buffer
from dpt._runtime.outputs import Output
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.spectral._workspace import SpectralWorkspace


def _inputs(paths: wp.array, photons: wp.array, workspace: SpectralWorkspace) -> list[Buffer]:
    require_workspace(workspace, SpectralWorkspace)
    energies, materials = len(workspace.spec.energies_kev), len(workspace.spec.mass_attenuation)
    return [
        Buffer("paths", paths, workspace.dtype, [(materials * workspace.pixels,)]),
        Buffer("photons", photons, workspace.dtype, [(energies,)]),
    ]


def _is_active(buffer: Buffer, workspace: SpectralWorkspace) -> bool:
    return workspace.spec.active_paths if buffer.name == "paths" else workspace.spec.active_photons


def _require_values(inputs: list[Buffer], workspace: SpectralWorkspace) -> None:
    for buffer in inputs:
        workspace._require_values(buffer.name, buffer.array, signed=workspace.spec.signed)


def _backward(
    inputs: list[Buffer],
    seeds: Buffer,
    gradients: list[wp.array | None],
    workspace: SpectralWorkspace,
    validate: bool,
    accumulate: bool,
) -> None:
    paths, photons = (buffer.array for buffer in inputs)
    out_paths, out_photons = gradients
    if validate:
        workspace._require_values(seeds.name, seeds.array)
    status = workspace._status(validate)
    if out_paths is not None:
        workspace._engine.detect(paths, photons, seeds.array, Output(out_paths, status, accumulate))
    if out_photons is not None:
        workspace._engine.photon_vjp(paths, seeds.array, Output(out_photons, status, accumulate))
    workspace._finish(validate)


def expected_signal(
    paths: wp.array,
    photons: wp.array,
    *,
    workspace: SpectralWorkspace,
    out_signal: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write the mean signal of each pixel: the sum over energies of `photons * response * exp(-depth)`.

    An energy's depth is the sum over materials of mass attenuation times path. The response is the energy
    in keV for an integrating detector, and 1 for a counting one. Scatter is not modelled.

    Args:
        paths: (M * pixels,), material after material: the projections of their densities, in mm g/cm^3.
            The slice for one material can be the projector's `out_L`, also on a tape.
        photons: (E,), the photons per pixel in the open beam.
        workspace: From `prepare_spectral`.
        out_signal: (pixels,), in keV or photons.
        stream: None, or the workspace's stream.
        tape: Records one step that adds into the `.grad` of the active inputs.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    inputs = _inputs(paths, photons, workspace)
    output = Buffer("out_signal", out_signal, workspace.dtype, [(workspace.pixels,)])
    workspace._check_call(stream, inputs, [output])
    active = {buffer.name: buffer.array for buffer in inputs if _is_active(buffer, workspace)}
    workspace._check_tape(tape, active, output)
    if flag("validate", validate):
        _require_values(inputs, workspace)
    workspace._engine.detect(paths, photons, None, Output(out_signal, workspace._status(validate)))
    workspace._finish(validate)

    def vjp() -> None:
        seeds = output._replace(name="out_signal.grad", array=out_signal.grad)
        gradients = [buffer.array.grad if buffer.name in active else None for buffer in inputs]
        _backward(inputs, seeds, gradients, workspace, validate, accumulate=True)

    workspace._record(tape, vjp, [paths, photons], active, out_signal)


def spectral_vjp(
    paths: wp.array,
    photons: wp.array,
    *,
    adj_signal: wp.array,
    workspace: SpectralWorkspace,
    out_paths: wp.array | None = None,
    out_photons: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the cotangents of `expected_signal`'s inputs. The other arguments are those of that call.

    Args:
        adj_signal: The cotangent of the signal, (pixels,).
        out_paths: (M * pixels,). The slice for one material is the projector's `adj_L`.
        out_photons: (E,), summed over the pixels in a fixed order.
        accumulate: Whether to add to the outputs.
    """
    inputs = _inputs(paths, photons, workspace)
    workspace._refuse_tape("spectral_vjp")
    gradients = [out_paths, out_photons]
    outputs = []
    for buffer, gradient in zip(inputs, gradients, strict=True):
        if gradient is None:
            continue
        if not _is_active(buffer, workspace):
            name = buffer.name
            raise ContractError(f"out_{name} was given but the spec holds them fixed; set active_{name}=True")
        outputs.append(buffer._replace(name=f"out_{buffer.name}", array=gradient))
    if not outputs:
        raise ContractError("no gradient was asked for; out_paths or out_photons is needed")
    seeds = Buffer("adj_signal", adj_signal, workspace.dtype, [(workspace.pixels,)])
    workspace._check_call(stream, [*inputs, seeds], outputs)
    accumulate = flag("accumulate", accumulate)
    if flag("validate", validate):
        _require_values(inputs, workspace)
    _backward(inputs, seeds, gradients, workspace, validate, accumulate)
