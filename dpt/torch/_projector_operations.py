"""The projector's operations, whose derivatives are made of each other.

With A(g) the projector for a geometry g, which is a pose and beams as in `_tracers`:

    Project       A(g) mu
    ProjectLabels A(g) mu, and A(g) of the mask of each label
    Transpose     A(g)^T depths
    GeometryVjp   the gradient in g of <seeds, A(g) mu>
    GeometryJvp   the derivative of A(g) mu along a tangent of g

Each takes a volume in FP32 or depths, and then the fields of a `Setting`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpt._limits import Limit
from dpt._runtime.buffers import Output
from dpt.backends import Formula
from dpt.projection._labels import channel_table
from dpt.torch._bridge import borrow, can_check, refuse_capture, require_determinism
from dpt.torch._checks import needs_scan, remember_scan
from dpt.torch._operations import NotOffered, Operation, add_tangents, refuse_gradient
from dpt.torch._scenes import parse_scene
from dpt.torch._tracers import Setting, get_tracer

_SETTING = "Tensor? pose, Tensor? beams, str scene, SymInt[] shape, ScalarType dtype"
_SECOND_ORDER = (
    "dpt's projector has no second derivatives in a pose, a camera or a ray; "
    "for a Gauss-Newton step, take the Jacobian with torch.func.jacfwd"
)
_MOVING_TRANSPOSE = (
    "dpt's projector does not offer the derivative of the adjoint, or of a volume gradient, along a change "
    "of pose, camera or ray; differentiate in the volume first, and then in the geometry with backward()"
)


Flags = Sequence[bool]
Tensors = Sequence[Any]


def _with_setting(function: Callable[..., Any]) -> Any:
    """Make a static method whose `setting` stands for five arguments, since an op takes no objects."""
    at = list(inspect.signature(function).parameters).index("setting")
    return staticmethod(lambda *flat: function(*flat[:at], Setting._make(flat[at : at + 5]), *flat[at + 5 :]))


def _guard(mu: Tensor, setting: Setting) -> list[Any]:
    """Return the volume and the setting for a derivative in the geometry, which has no gradient to either."""
    geometry = (refuse_gradient(tensor, _SECOND_ORDER) for tensor in (setting.pose, setting.beams))
    return [refuse_gradient(mu, _MOVING_TRANSPOSE), *geometry, *setting[2:]]


def _geometry_vjp(mu: Tensor, setting: Setting, seeds: Tensor, wanted: Flags) -> Tensors:
    gradients = GeometryVjp.call(*_guard(mu, setting), seeds, *wanted) if any(wanted) else (None, None)
    return [gradient if asked else None for gradient, asked in zip(gradients, wanted, strict=True)]


def _geometry_jvp(mu: Tensor | None, setting: Setting, tangents: Tensors) -> Tensor | None:
    if mu is None or all(tangent is None for tangent in tangents):
        return None
    return GeometryJvp.call(*_guard(mu, setting), *tangents)


def _refuse_geometry(tangents: Tensors, message: str) -> None:
    if tangents[1] is not None or tangents[2] is not None:
        raise NotOffered(message)


class _Linear(Operation):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        Operation.setup_context(ctx, inputs, output)
        # The first argument's own gradient does not need it, so an unrolled network need not keep it.
        if not any(ctx.needs_input_grad[1:3]):
            ctx.save_for_backward(None, *inputs[1:3], *[None] * (len(inputs) - 3))


class Project(_Linear):
    op_name, schema = "project", f"(Tensor mu, {_SETTING}, bool validate) -> Tensor"

    @_with_setting
    def allocate(mu: Tensor, setting: Setting, *_: Any) -> Tensor:
        return mu.new_empty((*mu.shape[:-3], *setting.shape), dtype=setting.dtype)

    @_with_setting
    def compute(mu: Tensor, setting: Setting, validate: bool) -> Tensor:
        tracer, depths = get_tracer(setting, mu.device), Project.allocate(mu, *setting)
        checked = can_check(validate, mu)
        scanning = checked and needs_scan(mu)
        for inputs, out in tracer.each(mu.shape[:-3], mu, setting.pose, setting.beams, depths):
            if scanning:
                tracer.scan(inputs[0])
            tracer.engine.forward(inputs, Output(out, tracer.status))
        if checked:
            tracer.check("mu", mu, setting, depths)
        if scanning:
            remember_scan(mu)
        return depths

    @_with_setting
    def pull_back(needed: Flags, seeds: Tensor, mu: Tensor, setting: Setting, *_: Any) -> Tensors:
        # Unchecked, because torch expects gradients that are not finite to flow on, as loss scaling needs.
        by_mu = Transpose.call(seeds, *setting, False) if needed[0] else None
        return [by_mu, *_geometry_vjp(mu, setting, seeds, needed[1:3])]

    @_with_setting
    def push_forward(tangents: Tensors, mu: Tensor, setting: Setting, *_: Any) -> Tensor:
        along_mu = None if tangents[0] is None else Project.call(tangents[0], *setting, False)
        return add_tangents(along_mu, _geometry_jvp(mu, setting, tangents[1:3]))


class ProjectLabels(_Linear):
    """Derivatives of the lengths make one label's mask at a time."""

    op_name = "project_labels"
    schema = f"(Tensor mu, {_SETTING}, Tensor labels, SymInt[] ids, bool validate) -> (Tensor, Tensor)"

    @_with_setting
    def allocate(mu: Tensor, setting: Setting, labels: Tensor, ids: Sequence[int], *_: Any) -> Tensors:
        depths = Project.allocate(mu, *setting)
        return depths, mu.new_empty((*depths.shape[:-2], len(ids), *depths.shape[-2:]))

    @_with_setting
    def compute(mu: Tensor, setting: Setting, labels: Tensor, ids: Sequence[int], validate: bool) -> Tensors:
        refuse_capture("with_labels", mu)
        tracer, channels = get_tracer(setting, mu.device), torch.from_numpy(channel_table(ids)).to(mu.device)
        Limit.ELEMENTS.check(len(ids) * tracer.workspace.rays, "the stack of label images", "split it")
        depths, lengths = ProjectLabels.allocate(mu, *setting, labels, ids)
        tensors = mu, setting.pose, setting.beams, depths, labels, lengths
        for inputs, out, numbers, images in tracer.each(mu.shape[:-3], *tensors):
            arrays = {"labels": numbers, "channels": borrow(channels), "out_lengths": images}
            tracer.engine.forward(inputs, Output(out, tracer.status), **arrays)
        if validate:
            tracer.check("mu", mu, setting, depths)
        return depths, lengths

    @_with_setting
    def pull_back(
        needed: Flags, seeds: Any, by_lengths: Any, mu: Tensor, setting: Setting, *rest: Any
    ) -> Tensors:
        terms = [] if seeds is None else [Project.pull_back(needed, seeds, mu, *setting)]
        labels, ids, _ = rest
        for channel, one in enumerate(ids if by_lengths is not None and any(needed[1:3]) else ()):
            weights = by_lengths.select(-3, channel).to(setting.dtype)
            terms.append([None, *_geometry_vjp((labels == one).float(), setting, weights, needed[1:3])])
        return [add_tangents(*parts) for parts in zip(*terms, strict=True)]

    @_with_setting
    def push_forward(tangents: Tensors, mu: Tensor, setting: Setting, *rest: Any) -> Tensors:
        depths, (labels, ids, _) = Project.push_forward(tangents, mu, *setting), rest
        changes = [_geometry_jvp((labels == one).float(), setting, tangents[1:3]) for one in ids]
        lengths = torch.stack([torch.zeros_like(depths) if each is None else each for each in changes], -3)
        return depths, lengths.float()


class Transpose(_Linear):
    op_name, schema = "project_transpose", f"(Tensor depths, {_SETTING}, bool validate) -> Tensor"

    @_with_setting
    def allocate(depths: Tensor, setting: Setting, *_: Any) -> Tensor:
        batch = depths.shape[: depths.ndim - len(setting.shape)]
        return depths.new_empty((*batch, *parse_scene(setting.scene).grid.shape), dtype=torch.float32)

    @_with_setting
    def compute(depths: Tensor, setting: Setting, validate: bool) -> Tensor:
        tracer, volumes = get_tracer(setting, depths.device), Transpose.allocate(depths, *setting)
        formula = Formula.PROJECTION_VOLUME_VJP if tracer.views else Formula.RAY_VOLUME_VJP
        require_determinism("dpt's volume gradient", tracer.workspace, formula)
        checked, tensors = can_check(validate, depths), (None, setting.pose, setting.beams, depths, volumes)
        for inputs, seeds, out in tracer.each(volumes.shape[:-3], *tensors):
            if checked:
                tracer.scan(seeds)
            tracer.vjp(inputs, seeds, out, None, None)
        if checked:
            tracer.check("depths", depths, setting, volumes)
        return volumes

    @_with_setting
    def pull_back(needed: Flags, seeds: Tensor, depths: Tensor, setting: Setting, *_: Any) -> Tensors:
        by_depths = Project.call(seeds, *setting, False) if needed[0] else None
        return [by_depths, *_geometry_vjp(seeds, setting, depths, needed[1:3])]

    @_with_setting
    def push_forward(tangents: Tensors, depths: Tensor, setting: Setting, *_: Any) -> Tensor:
        _refuse_geometry(tangents, _MOVING_TRANSPOSE)
        return Transpose.call(tangents[0], *setting, False)


class GeometryVjp(Operation):
    """A gradient that is not wanted is empty."""

    op_name = "project_geometry_vjp"
    schema = f"(Tensor mu, {_SETTING}, Tensor seeds, bool for_pose, bool for_beams) -> (Tensor, Tensor)"

    @_with_setting
    def allocate(mu: Tensor, setting: Setting, seeds: Tensor, *wanted: bool) -> Tensors:
        pairs: Any = zip((setting.pose, setting.beams), wanted, strict=True)
        return tuple(
            x.new_empty(x.shape) if asked else mu.new_empty((*mu.shape[:-3], 0)) for x, asked in pairs
        )

    @_with_setting
    def compute(mu: Tensor, setting: Setting, seeds: Tensor, *wanted: bool) -> Tensors:
        tracer, gradients = get_tracer(setting, mu.device), GeometryVjp.allocate(mu, *setting, seeds, *wanted)
        outs = [gradient if gradient.numel() else None for gradient in gradients]
        for inputs, given, *arrays in tracer.each(
            mu.shape[:-3], mu, setting.pose, setting.beams, seeds, *outs
        ):
            tracer.vjp(inputs, given, None, *arrays)
        return gradients

    @_with_setting
    def pull_back(
        needed: Flags, by_pose: Any, by_beams: Any, mu: Tensor, setting: Setting, *rest: Any
    ) -> Tensors:
        _, for_pose, for_beams = rest
        tangents = by_pose if for_pose else None, by_beams if for_beams else None
        return [*[None] * 6, _geometry_jvp(mu, setting, tangents) if needed[6] else None]

    @_with_setting
    def push_forward(
        tangents: Tensors, mu: Tensor, setting: Setting, seeds: Tensor, *wanted: bool
    ) -> Tensors:
        _refuse_geometry(tangents, _SECOND_ORDER)
        terms = [
            _geometry_vjp(volume, setting, weights, wanted)
            for volume, weights in ((tangents[0], seeds), (mu, tangents[6]))
            if volume is not None and weights is not None
        ]
        sums = (add_tangents(*parts) for parts in zip(*terms, strict=True))
        return tuple(mu.new_empty((*mu.shape[:-3], 0)) if total is None else total for total in sums)


class GeometryJvp(Operation):
    op_name, allocate = "project_geometry_jvp", staticmethod(Project.allocate)
    schema = f"(Tensor mu, {_SETTING}, Tensor? d_pose, Tensor? d_beams) -> Tensor"

    @_with_setting
    def compute(mu: Tensor, setting: Setting, d_pose: Any, d_beams: Any) -> Tensor:
        tracer, changes = get_tracer(setting, mu.device), Project.allocate(mu, *setting)
        if not tracer.views:
            # Each depth depends on its own ray alone, so seeds of one give the whole Jacobian.
            jacobian = GeometryVjp.compute(mu, *setting, changes.fill_(1), False, True)[1]
            return changes.copy_((jacobian * d_beams).sum(-1))
        for item in tracer.each(mu.shape[:-3], mu, setting.pose, setting.beams, changes, d_pose, d_beams):
            tracer.jvp(*item)
        return changes

    @_with_setting
    def pull_back(needed: Flags, seeds: Tensor, mu: Tensor, setting: Setting, *_: Any) -> Tensors:
        return [*[None] * 6, *_geometry_vjp(mu, setting, seeds, needed[6:])]

    @_with_setting
    def push_forward(tangents: Tensors, mu: Tensor, setting: Setting, *direction: Any) -> Tensor:
        _refuse_geometry(tangents, _SECOND_ORDER)
        along_mu = _geometry_jvp(tangents[0], setting, direction)
        return add_tangents(along_mu, _geometry_jvp(mu, setting, tangents[6:]))
