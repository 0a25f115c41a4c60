"""The projector's public calls, for views."""

from __future__ import annotations

import warp as wp

from dpt._arguments import instance_of
from dpt._limits import Limit
from dpt._runtime.buffers import Buffer
from dpt.contracts import ContractError
from dpt.projection._workspace import ProjectionWorkspace, require_volume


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
    instance_of("workspace", workspace, ProjectionWorkspace)
    workspace._apply((require_volume(mu), views, pose), out_L, stream, tape, validate)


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
    instance_of("workspace", workspace, ProjectionWorkspace)._refuse_tape("projection_vjp")
    if out_pose is not None and out_pose_matrix is not None:
        raise ContractError("out_pose and out_pose_matrix were both given; at most one is allowed")
    if any(out is not None for out in (out_pose, out_pose_matrix, out_views)):
        require_volume(mu)
    by_pose = {"out_pose": out_pose} if out_pose_matrix is None else {"out_pose_matrix": out_pose_matrix}
    outs = {"out_mu": out_mu, "out_views": out_views, **by_pose}
    workspace._pull_back((mu, views, pose), adj_L, outs, stream, validate, accumulate)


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
    instance_of("workspace", workspace, ProjectionWorkspace)._refuse_tape("projection_pose_sensitivities")
    numbers, inputs = (
        Limit.ELEMENTS.check(6 * workspace.rays, "out_jacobian"),
        (require_volume(mu), views, pose),
    )
    seeds = workspace._like_result("depth_seeds", depth_seeds)
    depths = workspace._like_result("out_L", out_L, optional=True)
    jacobian = Buffer("out_jacobian", out_jacobian, wp.float64, [(numbers,)], "active_pose")
    status = workspace._begin(workspace._describe(inputs), [seeds], [jacobian, depths], stream, validate)
    workspace._engine.differentiate(inputs, status, seeds=depth_seeds, out_values=out_L, out_six=out_jacobian)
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
    instance_of("workspace", workspace, ProjectionWorkspace)._refuse_tape("projection_jvp")
    if d_pose is None and d_views is None:
        raise ContractError("no change was given; d_pose or d_views is needed")
    inputs = require_volume(mu), views, pose
    given = workspace._describe(inputs)
    changes = workspace._like(given[1], "d_views", d_views), workspace._like(given[2], "d_pose", d_pose)
    status = workspace._begin(given, changes, [workspace._like_result("out_L", out_L)], stream, validate)
    workspace._engine.differentiate(inputs, status, d_pose=d_pose, d_views=d_views, out_values=out_L)
    workspace._finish(validate)
