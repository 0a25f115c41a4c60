"""The transport operator as a differentiable torch function."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

import torch
import warp as wp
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
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_tensor
from dpt.torch._operations import Operation, batch_items, save_inputs
from dpt.torch._scenes import describe_scene, parse_scene, require_grid
from dpt.transport._calls import warn_of_empty_voxels
from dpt.transport._workspace import checked_histories
from dpt.volumes import GridSpec

_FIRST_ORDER_ONLY = "scatter_signal has a backward pass only: no forward mode, and no second derivatives"
_workspaces: WorkspaceCache[transport.TransportWorkspace] = WorkspaceCache()


def _get_workspace(device: torch.device, scene: str, beam: str) -> transport.TransportWorkspace:
    """A custom op takes no objects, so `beam` brings the spec, the poses and the collimator as text."""

    def prepare(device: wp.Device, stream: wp.Stream | None) -> transport.TransportWorkspace:
        (grid, views, *_), (options, poses, field) = parse_scene(scene), json.loads(beam)
        spectrum = Spectrum(options.pop("energies_kev"), options.pop("photons"))
        materials = [Material(dict(one["composition"]), 1.0) for one in options.pop("materials")]
        spec = transport.TransportSpec(spectrum, materials, **options | {"active_densities": True})
        collimator = field and transport.Collimator(*field)
        return transport.prepare_transport(
            grid, views, spec, pose=poses, collimator=collimator, device=device, stream=stream
        )

    return _workspaces.get((scene, beam), device, prepare)


class ScatterSignal(Operation):
    """From densities (..., M * voxels) to the signal (..., size)."""

    op_name = "scatter_signal"

    @staticmethod
    def allocate(densities: Tensor, size: int, *_: Any) -> Tensor:
        return densities.new_empty((*densities.shape[:-1], size))

    @staticmethod
    def compute(
        densities: Tensor,
        size: int,
        scene: str,
        beam: str,
        histories: int,
        seed: int,
        active: bool,
        validate: bool,
    ) -> Tensor:
        workspace, signals = (
            _get_workspace(densities.device, scene, beam),
            ScatterSignal.allocate(densities, size),
        )
        validate = can_check(validate, densities)
        for item in batch_items(densities.shape[:-1], densities, signals):
            values, signal = map(borrow, item)
            transport.scatter_signal(
                values,
                workspace=workspace,
                histories=histories,
                out_signal=signal,
                seed=seed,
                validate=validate,
            )
            if validate and active:
                warn_of_empty_voxels(values, workspace)
        return signals

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_inputs(ctx, inputs[:1], inputs[2:-2])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        return None if seeds is None else ScatterVjp.call(seeds, *ctx.saved_tensors, *ctx.options), *[
            None
        ] * 7

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ContractError(_FIRST_ORDER_ONLY)


class ScatterVjp(Operation):
    op_name = "scatter_vjp"

    @staticmethod
    def allocate(seeds: Tensor, densities: Tensor, *_: Any) -> Tensor:
        return densities.new_empty(densities.shape)

    @staticmethod
    def compute(seeds: Tensor, densities: Tensor, scene: str, beam: str, histories: int, seed: int) -> Tensor:
        workspace, gradients = (
            _get_workspace(densities.device, scene, beam),
            ScatterVjp.allocate(seeds, densities),
        )
        for item in batch_items(densities.shape[:-1], densities, seeds, gradients):
            values, cotangent, gradient = map(borrow, item)
            transport.scatter_vjp(
                values,
                adj_signal=cotangent,
                workspace=workspace,
                histories=histories,
                out_densities=gradient,
                seed=seed,
                # Gradients that overflow must flow on, so that loss scaling can skip the step.
                validate=False,
            )
        return gradients

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed to refuse."""

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise ContractError(_FIRST_ORDER_ONLY)

    jvp = backward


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
    require_grid(grid)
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
        densities.reshape(-1).float(),
        torch.Size(shape).numel(),
        describe_scene(grid, listed, "joseph", 1, None, None),
        json.dumps([asdict(spec), poses.tolist(), collimator and astuple(collimator)]),
        checked_histories(histories),
        whole_number("seed", seed, least=0, most=2**63 - 1),
        densities.requires_grad and torch.is_grad_enabled(),
        flag("validate", validate),
    )
    return signal.reshape(shape).to(densities.dtype if densities.dtype == torch.float64 else torch.float32)
