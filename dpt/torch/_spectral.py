"""The spectral operator as a differentiable torch function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from dpt import spectral
from dpt._arguments import flag, instance_of
from dpt.contracts import ContractError
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_tensor
from dpt.torch._operations import Operation, add_tangents, batch_items, keep_outer_tangents, save_inputs

_SECOND_ORDER = (
    "expected_signal has no second derivatives; take its Jacobian with torch.func.jacfwd or jacrev"
)
_workspaces: WorkspaceCache[spectral.SpectralWorkspace] = WorkspaceCache()


def _get_workspace(
    paths: Tensor, table: Sequence[float], detector: str, numerics: str, signed: bool
) -> spectral.SpectralWorkspace:
    """A custom op takes no objects, so `table` brings the spec's energies and then each material's row."""
    precision = "float64" if paths.dtype == torch.float64 else "float32"

    def prepare(device: wp.Device, stream: wp.Stream | None) -> spectral.SpectralWorkspace:
        energies, *materials = np.reshape(table, (paths.shape[-2] + 1, -1))
        spec = spectral.SpectralSpec(
            energies,
            materials,
            detector=detector,
            active_photons=True,
            precision=precision,
            numerics=numerics,
            signed=signed,
        )
        return spectral.prepare_spectral(paths.shape[-1], spec, device=device, stream=stream)

    key = (paths.shape[-2:], precision, tuple(table), detector, numerics, signed)
    return _workspaces.get(key, paths.device, prepare)


class Signal(Operation):
    """From paths (..., M, pixels) and photons (..., E) to the signal (..., pixels)."""

    op_name = "expected_signal"

    @staticmethod
    def allocate(paths: Tensor, *_: Any) -> Tensor:
        return paths.new_empty((*paths.shape[:-2], paths.shape[-1]))

    @staticmethod
    def compute(
        paths: Tensor,
        photons: Tensor,
        table: Sequence[float],
        detector: str,
        numerics: str,
        signed: bool,
        validate: bool,
    ) -> Tensor:
        workspace, signals = _get_workspace(paths, table, detector, numerics, signed), Signal.allocate(paths)
        for item in batch_items(paths.shape[:-2], paths, photons, signals):
            *inputs, signal = map(borrow, item)
            spectral.expected_signal(
                *inputs, workspace=workspace, out_signal=signal, validate=can_check(validate, paths)
            )
        return signals

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_inputs(ctx, inputs[:2], inputs[2:-1])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        gradients = [
            SignalVjp.call(of_paths, seeds, *ctx.saved_tensors, *ctx.options)
            if needed and seeds is not None
            else None
            for of_paths, needed in zip((True, False), ctx.needs_input_grad, strict=False)
        ]
        return *gradients, *[None] * 5

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (paths, photons), (d_paths, d_photons) = ctx.saved_tensors, tangents[:2]
        along_paths = None
        if d_paths is not None:
            # Each pixel depends on its own paths alone, so seeds of one give the whole Jacobian.
            jacobian = SignalVjp.call(True, torch.ones_like(paths[..., 0, :]), paths, photons, *ctx.options)
            with keep_outer_tangents():
                along_paths = (jacobian * d_paths).sum(-2)
        along_photons = None if d_photons is None else Signal.call(paths, d_photons, *ctx.options, False)
        return add_tangents(along_paths, along_photons)


class SignalVjp(Operation):
    op_name = "spectral_vjp"

    @staticmethod
    def allocate(of_paths: bool, seeds: Tensor, paths: Tensor, photons: Tensor, *_: Any) -> Tensor:
        return paths.new_empty(paths.shape if of_paths else photons.shape)

    @staticmethod
    def compute(
        of_paths: bool,
        seeds: Tensor,
        paths: Tensor,
        photons: Tensor,
        table: Sequence[float],
        detector: str,
        numerics: str,
        signed: bool,
    ) -> Tensor:
        workspace = _get_workspace(paths, table, detector, numerics, signed)
        gradients = SignalVjp.allocate(of_paths, seeds, paths, photons)
        for item in batch_items(paths.shape[:-2], paths, photons, seeds, gradients):
            *inputs, cotangent, gradient = map(borrow, item)
            spectral.spectral_vjp(
                *inputs,
                adj_signal=cotangent,
                workspace=workspace,
                out_paths=gradient if of_paths else None,
                out_photons=None if of_paths else gradient,
                # Gradients that overflow must flow on, so that loss scaling can skip the step.
                validate=False,
            )
        return gradients

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed to refuse."""

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise RuntimeError(_SECOND_ORDER)

    jvp = backward


@torch.compiler.allow_in_graph
def _signal(*arguments: Any) -> Tensor:
    return Signal.call(*arguments)


def expected_signal(
    paths: Tensor, photons: Tensor, spec: spectral.SpectralSpec, *, validate: bool = True
) -> Tensor:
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
    instance_of("spec", spec, spectral.SpectralSpec)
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
