"""The projector's public calls, for views."""

from __future__ import annotations

import warp as wp

from dpt._arguments import MAX_ELEMENTS
from dpt._runtime.buffers import Buffer, flat
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.projection._workspace import ProjectionWorkspace, require_volume


# region book:projection-public-operator
def project_optical_depth(
    mu: wp.array,
    pose: wp.array,
    *,
    workspace: ProjectionWorkspace,
    out_L: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
    views: wp.array | None = None,
) -> None:
    """Write the optical depth of every ray.

    Args:
        mu: Attenuation in 1/mm, flat FP32, x fastest.
        pose: FP64, R row-major and then t in mm: (12,) for all views, or (V * 12,) or (V, 12).
        workspace: From `prepare_projection`.
        out_L: (V * rows * columns,) of `workspace.dtype`, view after view.
        stream: The workspace's stream, or None for the same.
        tape: Record one step that adds into the `.grad` of the active inputs.
        validate: Check the values before and the depths after. Otherwise faults wait for
            `workspace.check_status()`, and the call neither synchronises nor copies.
        views: FP64 (V, 12) or flat, as `pack_views` gives, in place of the prepared views' numbers.
    """
    require_workspace(workspace, ProjectionWorkspace)
    spec, output = workspace.spec, workspace._per_ray("out_L", out_L)
    workspace._begin(stream, require_volume(mu), pose, views, [], [output])
    inputs = {
        "mu": (mu, spec.active_volume),
        "pose": (pose, spec.active_pose),
        "views": (views, spec.active_views),
    }
    active = {name: array for name, (array, is_active) in inputs.items() if is_active and array is not None}
    if tape is not None and spec.active_views and views is None:
        raise ContractError("the spec makes the views active, so a tape needs them as views=")
    workspace._check_tape(tape, active, output)
    if validate:
        workspace._require_values_of(mu, pose, views, [])
    workspace._engine.project(mu, flat(pose), out_L, workspace._status(validate))
    workspace._finish(validate)

    def add_gradients() -> None:
        if validate:
            workspace._require_values("out_L.grad", out_L.grad)
        by_mu, by_pose, by_views = (active[name].grad if name in active else None for name in inputs)
        _vjp(workspace, mu, pose, out_L.grad, by_pose, by_views, by_mu, accumulate=True, validate=validate)

    workspace._record(tape, add_gradients, [mu, pose, *([] if views is None else [views])], active, out_L)


# endregion book:projection-public-operator


def projection_vjp(
    mu: wp.array | None,
    pose: wp.array,
    *,
    adj_L: wp.array,
    workspace: ProjectionWorkspace,
    out_pose: wp.array | None = None,
    out_pose_matrix: wp.array | None = None,
    out_mu: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
    views: wp.array | None = None,
    out_views: wp.array | None = None,
) -> None:
    """Write the gradients of `sum(adj_L * L)`. No forward call is needed first.

    Args:
        mu: As for `project_optical_depth`. `out_mu` does not depend on it, so for that alone it may be None.
        pose: As for `project_optical_depth`.
        adj_L: One cotangent per ray, of `workspace.dtype`.
        workspace: Its spec must make active each input whose gradient is asked for.
        out_pose: Six FP64 numbers per pose, for (tx, ty, tz, rx, ry, rz) in `pose @ exp(delta^)`.
        out_pose_matrix: Instead, twelve FP64 partials per pose, with R unconstrained.
        out_mu: Flat FP32: the transpose of the forward rule.
        stream: The workspace's stream, or None for the same.
        validate: As for `project_optical_depth`.
        accumulate: Add to the outputs instead of overwriting them.
        views: As for `project_optical_depth`.
        out_views: Twelve unconstrained FP64 partials per view.
    """
    require_workspace(workspace, ProjectionWorkspace)
    workspace._refuse_tape("projection_vjp")
    if out_pose is not None and out_pose_matrix is not None:
        raise ContractError("out_pose and out_pose_matrix were both given; at most one is allowed")
    outputs = []
    for name, array, numbers in (("out_pose", out_pose, 6), ("out_pose_matrix", out_pose_matrix, 12)):
        if array is not None:
            workspace._require_active(name, "active_pose")
            outputs.append(workspace._per_pose(name, array, numbers, pose))
    if out_views is not None:
        workspace._require_active("out_views", "active_views")
        outputs.append(workspace._per_view("out_views", out_views))
    if outputs:
        require_volume(mu)
    if out_mu is not None:
        workspace._require_active("out_mu", "active_volume")
        outputs.append(workspace._per_voxel("out_mu", out_mu))
    if not outputs:
        raise ContractError("no output was given; out_pose, out_pose_matrix, out_views or out_mu is needed")
    inputs = [workspace._per_ray("adj_L", adj_L)]
    workspace._begin(stream, mu, pose, views, inputs, outputs)
    if validate:
        workspace._require_values_of(mu, pose, views, inputs)
    by_pose = out_pose if out_pose is not None else out_pose_matrix
    _vjp(
        workspace, mu, pose, adj_L, by_pose, out_views, out_mu, accumulate=bool(accumulate), validate=validate
    )


def projection_pose_sensitivities(
    mu: wp.array,
    pose: wp.array,
    depth_seeds: wp.array,
    *,
    out_jacobian: wp.array,
    workspace: ProjectionWorkspace,
    stream: wp.Stream | None = None,
    validate: bool = True,
    out_L: wp.array | None = None,
    views: wp.array | None = None,
) -> None:
    """Write each ray's derivatives for the local increment of its pose, times the ray's seed.

    Args:
        mu: As for `project_optical_depth`.
        pose: As for `project_optical_depth`.
        depth_seeds: One factor per ray, of `workspace.dtype`. Ones give the Jacobian itself.
        out_jacobian: FP64, (rays * 6,): `depth_seeds[p] * dL[p] / d delta[axis]` at `6 * p + axis`.
        workspace: Its spec must make the pose active.
        stream: The workspace's stream, or None for the same.
        validate: As for `project_optical_depth`.
        out_L: Also write the depths here, from the same traversal.
        views: As for `project_optical_depth`.
    """
    require_workspace(workspace, ProjectionWorkspace)
    workspace._refuse_tape("projection_pose_sensitivities")
    workspace._require_active("out_jacobian", "active_pose")
    if 6 * workspace.rays > MAX_ELEMENTS:
        raise ContractError(
            f"out_jacobian would hold {6 * workspace.rays:,} numbers; the limit is {MAX_ELEMENTS:,}"
        )
    inputs = [workspace._per_ray("depth_seeds", depth_seeds)]
    outputs = [Buffer("out_jacobian", out_jacobian, wp.float64, [(6 * workspace.rays,)])]
    if out_L is not None:
        outputs.append(workspace._per_ray("out_L", out_L))
    workspace._begin(stream, require_volume(mu), pose, views, inputs, outputs)
    if validate:
        workspace._require_values_of(mu, pose, views, inputs)
    workspace._engine.sensitivities(
        mu, flat(pose), depth_seeds, out_jacobian, out_L, workspace._status(validate)
    )
    workspace._finish(validate)


def projection_jvp(
    mu: wp.array,
    pose: wp.array,
    *,
    workspace: ProjectionWorkspace,
    out_L: wp.array,
    views: wp.array | None = None,
    d_pose: wp.array | None = None,
    d_views: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Write the derivative of every depth along a change of the pose, the views, or both.

    The depths are linear in mu, so their derivative along a change of mu is the projection of that change.

    Args:
        mu: As for `project_optical_depth`.
        pose: As for `project_optical_depth`.
        workspace: Its spec must make active each input whose change is given.
        out_L: One derivative per ray, of `workspace.dtype`.
        views: As for `project_optical_depth`.
        d_pose: The change of the pose's numbers, FP64, shaped like it.
        d_views: The change of the views' numbers, FP64, twelve per view.
        stream: The workspace's stream, or None for the same.
        validate: As for `project_optical_depth`.
    """
    require_workspace(workspace, ProjectionWorkspace)
    workspace._refuse_tape("projection_jvp")
    inputs = []
    if d_pose is not None:
        workspace._require_active("d_pose", "active_pose")
        inputs.append(workspace._per_pose("d_pose", d_pose, 12, pose))
    if d_views is not None:
        workspace._require_active("d_views", "active_views")
        inputs.append(workspace._per_view("d_views", d_views))
    if not inputs:
        raise ContractError("no change was given; d_pose or d_views is needed")
    workspace._begin(stream, require_volume(mu), pose, views, inputs, [workspace._per_ray("out_L", out_L)])
    if validate:
        workspace._require_values_of(mu, pose, views, inputs)
    status = workspace._status(validate)
    workspace._engine.jvp(mu, flat(pose), _flat_if_given(d_pose), _flat_if_given(d_views), out_L, status)
    workspace._finish(validate)


def _flat_if_given(array: wp.array | None) -> wp.array | None:
    return None if array is None else flat(array)


def _vjp(
    workspace: ProjectionWorkspace,
    mu: wp.array | None,
    pose: wp.array,
    seeds: wp.array,
    out_pose: wp.array | None,
    out_views: wp.array | None,
    out_mu: wp.array | None,
    *,
    accumulate: bool,
    validate: bool,
) -> None:
    status = workspace._status(validate)
    if mu is not None and (out_pose is not None or out_views is not None):
        outputs = _flat_if_given(out_pose), _flat_if_given(out_views)
        workspace._engine.camera_vjp(mu, flat(pose), seeds, *outputs, accumulate, status)
    if out_mu is not None:
        workspace._volume_vjp(pose, seeds, out_mu, accumulate, status)
    workspace._finish(validate)
