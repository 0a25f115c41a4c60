"""The spectral operator as a differentiable torch function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpt import spectral
from dpt._arguments import flag, instance_of
from dpt.contracts import ContractError
from dpt.torch._bridge import require_tensor, result_type
from dpt.torch._operations import add_tangents, in_graph, keep_outer_tangents
from dpt.torch._workspace_operations import WorkspaceOperation


class Signal(WorkspaceOperation):
    """From paths (..., M, pixels) and photons (..., E). `table` is the energies, then each material's row."""

    op_name, axes = "expected_signal", 2
    schema = (
        "(Tensor paths, Tensor photons, float[] table, str detector, str numerics, bool signed, "
        "bool validate) -> Tensor"
    )
    refusal = "expected_signal has no second derivatives; take its Jacobian with torch.func.jacfwd or jacrev"

    @staticmethod
    def allocate(paths: Tensor, *_: Any) -> Tensor:
        return paths.new_empty((*paths.shape[:-2], paths.shape[-1]))

    @staticmethod
    def prepare(
        shapes: Any, precision: str, table: Any, *settings: Any, **where: Any
    ) -> spectral.SpectralWorkspace:
        energies, *materials = np.reshape(table, (-1, *shapes[1]))
        named = dict(zip(("detector", "numerics", "signed"), settings, strict=True))
        spec = spectral.SpectralSpec(energies, materials, active_photons=True, precision=precision, **named)
        return spectral.prepare_spectral(shapes[0][1], spec, **where)

    @classmethod
    def push_forward(cls, tangents: Sequence[Any], paths: Tensor, *arguments: Any) -> Tensor:
        (d_paths, d_photons), along_paths = tangents[:2], None
        if d_paths is not None:
            # Each pixel depends on its own paths alone, so seeds of one give the whole Jacobian.
            jacobian = cls.derivative.call(0, torch.ones_like(paths[..., 0, :]), paths, *arguments)
            with keep_outer_tangents():
                along_paths = (jacobian * d_paths).sum(-2)
        along_photons = None if d_photons is None else cls.call(paths, d_photons, *arguments[1:-1], False)
        return add_tangents(along_paths, along_photons)


_signal = in_graph(Signal)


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
    dtype = result_type(paths)
    table = [value for row in (spec.energies_kev, *spec.mass_attenuation) for value in row]
    options = (spec.detector, spec.numerics, spec.signed, flag("validate", validate))
    signal = _signal(paths.reshape(materials, -1).to(dtype), photons.to(paths.device, dtype), table, *options)
    return signal.reshape(paths.shape[1:])
