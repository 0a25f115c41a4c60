"""The projector's operations, whose derivatives are made of each other.

With A(g) the projector for a geometry g, which is a pose and beams as in `_tracers`:

    Project       A(g) mu
    ProjectLabels A(g) mu, and A(g) of the mask of each label
    Transpose     A(g)^T depths
    GeometryVjp   the gradient in g of <seeds, A(g) mu>
    GeometryJvp   the derivative of A(g) mu along a tangent of g

`shape` is that of the depths after the batch axes, and `dtype` is their type. Volumes are FP32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpt._limits import Limit
from dpt.contracts import NumericalError
from dpt.projection._labels import channel_table
from dpt.torch._bridge import can_check, refuse_capture
from dpt.torch._checks import needs_scan, remember_scan, require_finite
from dpt.torch._operations import Operation, add_tangents, batch_items, refuse_gradient, save_inputs
from dpt.torch._scenes import parse_scene
from dpt.torch._tracers import Tracer, get_tracer

_SECOND_ORDER = (
    "dpt's projector has no second derivatives in a pose, a camera or a ray; "
    "for a Gauss-Newton step, take the Jacobian with torch.func.jacfwd"
)
_MOVING_TRANSPOSE = (
    "dpt's projector does not offer the derivative of the adjoint, or of a volume gradient, along a change "
    "of pose, camera or ray; differentiate in the volume first, and then in the geometry with backward()"
)


def _check(
    tracer: Tracer, name: str, values: Tensor, pose: Tensor | None, beams: Tensor | None, result: Tensor
) -> None:
    """Wait once for the faults that the kernels recorded, and name their cause."""
    if tracer.take_faults(pose, beams):
        require_finite(name, values)
        # An earlier unchecked call may have left the fault, so the result has the last word.
        if not result.isfinite().all():
            raise NumericalError(f"the result is not finite; {name} is too large for {result.dtype}")


def _geometry_vjp(
    mu: Tensor, seeds: Tensor, geometry: Sequence[Any], options: Sequence[Any], wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    if not any(wanted):
        return None, None
    refused = [refuse_gradient(tensor, _SECOND_ORDER) for tensor in geometry]
    gradients = GeometryVjp.call(refuse_gradient(mu, _MOVING_TRANSPOSE), seeds, *refused, *options, *wanted)
    return [gradient if asked else None for gradient, asked in zip(gradients, wanted, strict=True)]


def _geometry_jvp(
    mu: Tensor, geometry: Sequence[Any], tangents: Sequence[Tensor | None], options: Sequence[Any]
) -> Tensor | None:
    if all(tangent is None for tangent in tangents):
        return None
    refused = [refuse_gradient(tensor, _SECOND_ORDER) for tensor in geometry]
    return GeometryJvp.call(refuse_gradient(mu, _MOVING_TRANSPOSE), *refused, *tangents, *options)


def _refuse_tangents(tangents: Sequence[Tensor | None], message: str) -> None:
    if any(tangent is not None for tangent in tangents):
        raise RuntimeError(message)


class Project(Operation):
    op_name = "project"

    @staticmethod
    def allocate(mu: Tensor, *arguments: Any) -> Tensor:
        shape, dtype = arguments[3:5]
        return mu.new_empty((*mu.shape[:-3], *shape), dtype=dtype)

    @staticmethod
    def compute(
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        scene: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        validate: bool,
    ) -> Tensor:
        tracer = get_tracer(scene, shape, dtype, pose, beams, mu.device)
        depths = Project.allocate(mu, pose, beams, scene, shape, dtype)
        checked = can_check(validate, mu)
        scanning = checked and needs_scan(mu)
        for item in batch_items(mu.shape[:-3], mu, pose, beams, depths):
            if scanning:
                tracer.scan(item[0])
            tracer.project(*item)
        if checked:
            _check(tracer, "mu", mu, pose, beams, depths)
        if scanning:
            remember_scan(mu)
        return depths

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        mu, pose, beams = inputs[:3]
        save_inputs(ctx, (mu, pose, beams), inputs[3:6])
        # The volume's own gradient does not need the volume, so an unrolled network need not keep it.
        if not any(ctx.needs_input_grad[1:3]):
            ctx.save_for_backward(None, pose, beams)

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        if seeds is None:
            return (None,) * 7
        mu, *geometry = ctx.saved_tensors
        # Unchecked, because torch expects gradients that are not finite to flow on, as loss scaling needs.
        by_mu = Transpose.call(seeds, *geometry, *ctx.options, False) if ctx.needs_input_grad[0] else None
        return by_mu, *_geometry_vjp(mu, seeds, geometry, ctx.options, ctx.needs_input_grad[1:3]), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        mu, *geometry = ctx.saved_tensors
        along_mu = None if tangents[0] is None else Project.call(tangents[0], *geometry, *ctx.options, False)
        return add_tangents(along_mu, _geometry_jvp(mu, geometry, tangents[1:3], ctx.options))


class ProjectLabels(Operation):
    """Derivatives of the lengths make one label's mask at a time."""

    op_name = "project_labels"

    @staticmethod
    def allocate(mu: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        depths, count = Project.allocate(mu, *arguments), len(arguments[7])
        return depths, mu.new_empty((*depths.shape[:-2], count, *depths.shape[-2:]))

    @staticmethod
    def compute(
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        scene: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        validate: bool,
        labels: Tensor,
        ids: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        refuse_capture("with_labels", mu)
        tracer = get_tracer(scene, shape, dtype, pose, beams, mu.device)
        Limit.ELEMENTS.check(len(ids) * tracer.workspace.rays, "the stack of label images", "split it")
        depths, lengths = ProjectLabels.allocate(mu, pose, beams, scene, shape, dtype, validate, labels, ids)
        channels = torch.from_numpy(channel_table(ids)).to(mu.device)
        for *item, numbers, out in batch_items(mu.shape[:-3], mu, pose, beams, depths, labels, lengths):
            tracer.project(*item, numbers, channels, out)
        if validate:
            _check(tracer, "mu", mu, pose, beams, depths)
        return depths, lengths

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_inputs(ctx, inputs[:3], inputs[3:6])
        ctx.labels, ctx.ids = inputs[7:]

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Tensor | None, ...]:
        by_mu, *by_geometry = Project.backward(ctx, seeds[0])[:3]
        geometry, wanted = ctx.saved_tensors[1:], ctx.needs_input_grad[1:3]
        for channel, one in enumerate(ctx.ids if seeds[1] is not None and any(wanted) else ()):
            weights = seeds[1].select(-3, channel).to(ctx.options[2])
            terms = _geometry_vjp((ctx.labels == one).float(), weights, geometry, ctx.options, wanted)
            by_geometry = [
                new if old is None or new is None else old + new
                for old, new in zip(by_geometry, terms, strict=True)
            ]
        return by_mu, *by_geometry, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        depths, geometry = Project.jvp(ctx, *tangents), ctx.saved_tensors[1:]
        changes = [
            _geometry_jvp((ctx.labels == one).float(), geometry, tangents[1:3], ctx.options)
            for one in ctx.ids
        ]
        return depths, torch.stack(
            [torch.zeros_like(depths) if each is None else each for each in changes], -3
        ).float()


class Transpose(Operation):
    op_name = "project_transpose"

    @staticmethod
    def allocate(depths: Tensor, *arguments: Any) -> Tensor:
        scene, shape = arguments[2:4]
        batch = depths.shape[: depths.ndim - len(shape)]
        return depths.new_empty((*batch, *parse_scene(scene).grid.shape), dtype=torch.float32)

    @staticmethod
    def compute(
        depths: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        scene: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        validate: bool,
    ) -> Tensor:
        tracer = get_tracer(scene, shape, dtype, pose, beams, depths.device)
        volumes = Transpose.allocate(depths, pose, beams, scene, shape)
        checked = can_check(validate, depths)
        for item in batch_items(volumes.shape[:-3], depths, pose, beams, volumes):
            if checked:
                tracer.scan(item[0])
            tracer.transpose(*item)
        if checked:
            _check(tracer, "depths", depths, pose, beams, volumes)
        return volumes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        depths, pose, beams = inputs[:3]
        save_inputs(ctx, (depths if any(ctx.needs_input_grad[1:3]) else None, pose, beams), inputs[3:6])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        if seeds is None:
            return (None,) * 7
        depths, *geometry = ctx.saved_tensors
        by_depths = Project.call(seeds, *geometry, *ctx.options, False) if ctx.needs_input_grad[0] else None
        by_geometry = _geometry_vjp(seeds, depths, geometry, ctx.options, ctx.needs_input_grad[1:3])
        return by_depths, *by_geometry, *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _refuse_tangents(tangents[1:3], _MOVING_TRANSPOSE)
        return Transpose.call(tangents[0], *ctx.saved_tensors[1:], *ctx.options, False)


class GeometryVjp(Operation):
    op_name = "project_geometry_vjp"

    @staticmethod
    def allocate(mu: Tensor, seeds: Tensor, pose: Any, beams: Any, *options: Any) -> tuple[Tensor, Tensor]:
        for_pose, for_beams = options[3:]
        return (
            pose.new_empty(pose.shape) if for_pose else mu.new_empty((*mu.shape[:-3], 0)),
            beams.new_empty(beams.shape) if for_beams else mu.new_empty((*mu.shape[:-3], 0)),
        )

    @staticmethod
    def compute(
        mu: Tensor,
        seeds: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        scene: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        for_pose: bool,
        for_beams: bool,
    ) -> tuple[Tensor, Tensor]:
        tracer = get_tracer(scene, shape, dtype, pose, beams, mu.device)
        by_pose, by_beams = GeometryVjp.allocate(
            mu, seeds, pose, beams, scene, shape, dtype, for_pose, for_beams
        )
        outputs = by_pose if for_pose else None, by_beams if for_beams else None
        for item in batch_items(mu.shape[:-3], mu, seeds, pose, beams, *outputs):
            tracer.geometry_vjp(*item)
        return by_pose, by_beams

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_inputs(ctx, inputs[:4], inputs[4:7])
        ctx.wanted = inputs[7:]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        # The volume and the geometry came through `refuse_gradient`.
        mu, _, *geometry = ctx.saved_tensors
        tangents = [given if asked else None for given, asked in zip(cotangents, ctx.wanted, strict=True)]
        by_seeds = _geometry_jvp(mu, geometry, tangents, ctx.options) if ctx.needs_input_grad[1] else None
        return None, by_seeds, *[None] * 7

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        _refuse_tangents(tangents[2:4], _SECOND_ORDER)
        mu, seeds, *geometry = ctx.saved_tensors
        terms = [
            _geometry_vjp(volume, weights, geometry, ctx.options, ctx.wanted)
            for volume, weights in ((tangents[0], seeds), (mu, tangents[1]))
            if volume is not None and weights is not None
        ]
        unwanted = mu.new_empty((*mu.shape[:-3], 0))
        return tuple(
            add_tangents(*parts) if asked else unwanted
            for asked, *parts in zip(ctx.wanted, *terms, strict=True)
        )


class GeometryJvp(Operation):
    op_name = "project_geometry_jvp"

    @staticmethod
    def allocate(mu: Tensor, *arguments: Any) -> Tensor:
        shape, dtype = arguments[5:]
        return mu.new_empty((*mu.shape[:-3], *shape), dtype=dtype)

    @staticmethod
    def compute(
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        d_pose: Tensor | None,
        d_beams: Tensor | None,
        scene: str,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        tracer = get_tracer(scene, shape, dtype, pose, beams, mu.device)
        changes = GeometryJvp.allocate(mu, pose, beams, d_pose, d_beams, scene, shape, dtype)
        for item in batch_items(mu.shape[:-3], mu, pose, beams, d_pose, d_beams, changes):
            tracer.geometry_jvp(*item)
        return changes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_inputs(ctx, inputs[:5], inputs[5:])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        # The volume and the geometry came through `refuse_gradient`.
        mu, pose, beams, *_ = ctx.saved_tensors
        wanted = (False, False) if seeds is None else ctx.needs_input_grad[3:5]
        return *[None] * 3, *_geometry_vjp(mu, seeds, (pose, beams), ctx.options, wanted), *[None] * 3

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _refuse_tangents(tangents[1:3], _SECOND_ORDER)
        mu, pose, beams, *direction = ctx.saved_tensors
        along_mu = (
            None if tangents[0] is None else _geometry_jvp(tangents[0], (pose, beams), direction, ctx.options)
        )
        return add_tangents(along_mu, _geometry_jvp(mu, (pose, beams), tangents[3:5], ctx.options))
