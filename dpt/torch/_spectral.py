"""The spectral operator as a differentiable torch function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from dpt import spectral
from dpt._arguments import flag
from dpt.contracts import ContractError
from dpt.spectral._workspace import require_spec
from dpt.torch._bridge import WorkspaceCache, can_check, refuse_forward_mode, require_tensor, shared_flat

_workspaces: WorkspaceCache[spectral.SpectralWorkspace] = WorkspaceCache()


def _workspace(
    paths: torch.Tensor, table: Sequence[float], detector: str, numerics: str, signed: bool
) -> spectral.SpectralWorkspace:
    """A custom op takes no objects, so `table` brings the spec's energies and then each material's row."""
    precision = "float64" if paths.dtype == torch.float64 else "float32"

    def prepare(device: wp.Device, stream: wp.Stream | None) -> spectral.SpectralWorkspace:
        energies, *materials = np.reshape(table, (len(paths) + 1, -1))
        spec = spectral.SpectralSpec(
            energies,
            materials,
            detector=detector,
            active_photons=True,
            precision=precision,
            numerics=numerics,
            signed=signed,
        )
        return spectral.prepare_spectral(paths.shape[1], spec, device=device, stream=stream)

    key = (paths.shape, precision, tuple(table), detector, numerics, signed)
    return _workspaces.get(key, paths.device, prepare)


@torch.library.custom_op("dpt::expected_signal", mutates_args=())
def _signal(
    paths: torch.Tensor,
    photons: torch.Tensor,
    table: Sequence[float],
    detector: str,
    numerics: str,
    signed: bool,
    validate: bool,
) -> torch.Tensor:
    workspace = _workspace(paths, table, detector, numerics, signed)
    signal = paths.new_empty(paths.shape[1])
    spectral.expected_signal(
        shared_flat(paths),
        shared_flat(photons),
        workspace=workspace,
        out_signal=shared_flat(signal),
        validate=can_check(validate, paths),
    )
    return signal


@torch.library.custom_op("dpt::spectral_vjp", mutates_args=())
def _cotangent(
    of_paths: bool,
    seeds: torch.Tensor,
    paths: torch.Tensor,
    photons: torch.Tensor,
    table: Sequence[float],
    detector: str,
    numerics: str,
    signed: bool,
) -> torch.Tensor:
    gradient = paths.new_empty(paths.shape if of_paths else photons.shape)
    spectral.spectral_vjp(
        shared_flat(paths),
        shared_flat(photons),
        adj_signal=shared_flat(seeds),
        workspace=_workspace(paths, table, detector, numerics, signed),
        out_paths=shared_flat(gradient) if of_paths else None,
        out_photons=None if of_paths else shared_flat(gradient),
        # Gradients that overflow must flow on, so that loss scaling can skip the step.
        validate=False,
    )
    return gradient


@_signal.register_fake
def _signal_shape(paths: torch.Tensor, *_: object) -> torch.Tensor:
    return paths.new_empty(paths.shape[1])


@_cotangent.register_fake
def _cotangent_shape(
    of_paths: bool, seeds: torch.Tensor, paths: torch.Tensor, photons: torch.Tensor, *_: object
) -> torch.Tensor:
    return paths.new_empty(paths.shape if of_paths else photons.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    refuse_forward_mode("expected_signal", seeds)
    gradients = (
        _cotangent(of_paths, seeds, *ctx.saved_tensors, *ctx.options[:-1]) if needed else None
        for of_paths, needed in zip((True, False), ctx.needs_input_grad, strict=False)
    )
    return *gradients, *(None for _ in ctx.options)


_signal.register_autograd(_backward, setup_context=_save_inputs)


def expected_signal(
    paths: torch.Tensor, photons: torch.Tensor, spec: spectral.SpectralSpec, *, validate: bool = True
) -> torch.Tensor:
    """Return the mean signal of a spectrum behind several materials, with gradients to both inputs.

    Args:
        paths: (M, ...), the projection of each material's density, in mm g/cm^3.
        photons: (E,), the photons per pixel in the open beam.
        spec: The energies, materials, detector, numerics and sign. The tensors decide the rest: FP64
            paths are computed in FP64 and others in FP32, and `requires_grad` makes an input active.
        validate: Whether to check the inputs and the signal, which on a GPU synchronises. Gradients are
            never checked.

    Returns:
        The shape of `paths` without its first axis, in keV for an integrating detector, else in photons.
    """
    require_tensor("paths", paths)
    require_tensor("photons", photons)
    require_spec(spec)
    refuse_forward_mode("expected_signal", paths, photons)
    materials, energies = len(spec.mass_attenuation), len(spec.energies_kev)
    if paths.shape[:1] != (materials,) or not paths.numel():
        raise ContractError(f"paths has shape {tuple(paths.shape)}; ({materials}, pixels...) is needed")
    if photons.shape != (energies,):
        raise ContractError(f"photons has shape {tuple(photons.shape)}; shape ({energies},) is needed")
    dtype = torch.float64 if paths.dtype == torch.float64 else torch.float32
    table = [value for row in (spec.energies_kev, *spec.mass_attenuation) for value in row]
    options = (spec.detector, spec.numerics, spec.signed, flag("validate", validate))
    signal = _signal(paths.reshape(materials, -1).to(dtype), photons.to(paths.device, dtype), table, *options)
    return signal.reshape(paths.shape[1:])
