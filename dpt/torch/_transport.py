"""The transport operator as a differentiable torch function."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dpt import transport
from dpt._arguments import flag, instance_of, whole_number
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import poses_for_views
from dpt.geometry._views import as_views
from dpt.spectral import Material
from dpt.torch._bridge import can_check, require_tensor, result_type
from dpt.torch._scenes import describe_scene, parse_scene
from dpt.torch._workspace_operations import WorkspaceOperation
from dpt.transport._workspace import checked_histories, warn_of_empty_voxels
from dpt.volumes import GridSpec


class ScatterSignal(WorkspaceOperation):
    """From densities (..., M, voxels) to (..., size). `beam` is the spec, poses and collimator as text."""

    op_name, axes, options = "scatter_signal", 2, ("histories", "seed", None)
    schema = (
        "(Tensor densities, SymInt size, str scene, str beam, SymInt histories, SymInt seed, bool active, "
        "bool validate) -> Tensor"
    )
    refusal = "scatter_signal has a backward pass only: no forward mode, and no second derivatives"

    @staticmethod
    def allocate(densities: Tensor, size: int, *_: Any) -> Tensor:
        return densities.new_empty((*densities.shape[:-2], size))

    @staticmethod
    def prepare(*settings: Any, **where: Any) -> transport.TransportWorkspace:
        (grid, views, *_), (options, poses, field) = parse_scene(settings[-2]), json.loads(settings[-1])
        spectrum = Spectrum(options.pop("energies_kev"), options.pop("photons"))
        materials = [Material(dict(one["composition"]), 1.0) for one in options.pop("materials")]
        spec = transport.TransportSpec(spectrum, materials, **options | {"active_densities": True})
        collimator = field and transport.Collimator(*field)
        return transport.prepare_transport(grid, views, spec, pose=poses, collimator=collimator, **where)

    @classmethod
    def compute(cls, *arguments: Any) -> Tensor:
        signals, (densities, *_, active, validate) = super().compute(*arguments), arguments
        if active and can_check(validate, densities) and not densities.any(-2).all():
            warn_of_empty_voxels()
        return signals


@torch.compiler.disable
def scatter_signal(
    densities: Tensor,
    grid: GridSpec,
    views: View | Sequence[View],
    spec: transport.TransportSpec,
    *,
    histories: int,
    pose: ArrayLike | None = None,
    collimator: transport.Collimator | None = None,
    seed: int = 0,
    validate: bool = True,
) -> Tensor:
    """Return a Monte Carlo estimate of the scatter, with a gradient to the densities and to nothing else.

    The gradient estimates that of the expected signal, from histories that are independent of the signal's.
    Change `seed` at every step of a fit, or it will fit one seed's noise. The arguments are those of
    `dpt.transport`.

    Args:
        densities: (M, nz, ny, nx) in g/cm^3, none negative. They are read in FP32.
        validate: Whether to check the densities and the signal, which on a GPU synchronises.

    Returns:
        (rows, columns) for one view or (V, rows, columns), with an axis of 3 before the rows if by kind.
    """
    require_tensor("densities", densities)
    instance_of("grid", grid, GridSpec)
    listed = as_views("views", views)
    instance_of("spec", spec, transport.TransportSpec)
    if collimator is not None:
        instance_of("collimator", collimator, transport.Collimator, "dpt.transport.Collimator")
    if densities.shape != (needed := (len(spec.materials), *grid.shape)):
        raise ContractError(f"densities has shape {tuple(densities.shape)}; shape {needed} is needed")
    if isinstance(pose, Tensor) and pose.requires_grad:
        raise ContractError("pose requires a gradient, but scatter has none to it; pass pose.detach()")
    poses = poses_for_views(pose.cpu() if isinstance(pose, Tensor) else pose, len(listed))
    shape = (len(listed),) * (not isinstance(views, View)) + (3,) * spec.by_kind + listed[0].shape
    signal = ScatterSignal.call(
        densities.flatten(1).float(),
        torch.Size(shape).numel(),
        describe_scene(grid, listed, "joseph", 1, None, None),
        json.dumps([asdict(spec), poses.tolist(), collimator and astuple(collimator)]),
        checked_histories(histories),
        whole_number("seed", seed, least=0, most=2**63 - 1),
        densities.requires_grad and torch.is_grad_enabled(),
        flag("validate", validate),
    )
    return signal.reshape(shape).to(result_type(densities))
