"""The spectral operator and its VJP, over caller-owned buffers."""

from __future__ import annotations

from functools import partial

import warp as wp

from dpt._runtime.buffers import Buffer
from dpt._runtime.signal_calls import Input, SignalCall
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.spectral._workspace import SpectralWorkspace


def _bind(paths: wp.array, photons: wp.array, workspace: SpectralWorkspace) -> SignalCall:
    require_workspace(workspace, SpectralWorkspace)
    spec, engine, dtype, pixels = workspace.spec, workspace._engine, workspace.dtype, workspace.pixels
    per_material = Buffer("paths", paths, dtype, [(len(spec.mass_attenuation) * pixels,)])
    per_energy = Buffer("photons", photons, dtype, [(len(spec.energies_kev),)])
    detect = partial(engine.detect, paths, photons)
    inputs = [
        Input(per_material, spec.signed, spec.active_paths, detect),
        Input(per_energy, spec.signed, spec.active_photons, partial(engine.photon_vjp, paths)),
    ]
    return SignalCall(workspace, inputs, partial(detect, None), dtype, pixels)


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
    _bind(paths, photons, workspace).write_signal(out_signal, stream, tape, validate)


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
    call = _bind(paths, photons, workspace)
    workspace._refuse_tape("spectral_vjp")
    if out_paths is not None and not workspace.spec.active_paths:
        raise ContractError("out_paths was given but the spec holds them fixed; set active_paths=True")
    if out_photons is not None and not workspace.spec.active_photons:
        raise ContractError("out_photons was given but the spec holds them fixed; set active_photons=True")
    if out_paths is None and out_photons is None:
        raise ContractError("no gradient was asked for; out_paths or out_photons is needed")
    call.write_cotangents(adj_signal, [out_paths, out_photons], stream, validate, accumulate)
