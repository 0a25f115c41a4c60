"""The projector's public calls."""

import warp as wp

from dpt._arguments import MAX_ELEMENTS
from dpt._runtime.buffers import Buffer, flat
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.kernels.projection.rays import VOLUME_FAULT
from dpt.projection._workspace import ProjectionWorkspace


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
    """
    require_workspace(workspace, ProjectionWorkspace)
    spec, output = workspace.spec, workspace._per_ray("out_L", out_L)
    workspace._check_call(stream, workspace._scene_buffers(mu, pose), [output])
    active = ({"mu": mu} if spec.active_volume else {}) | ({"pose": pose} if spec.active_pose else {})
    workspace._check_tape(tape, active, output)
    if validate:
        workspace._require_scene_values(mu, pose)
    workspace._engine.project(mu, flat(pose), out_L, workspace._status(validate))
    workspace._finish(validate)

    def add_gradients() -> None:
        if validate:
            workspace._require_values("out_L.grad", out_L.grad)
        pose_grad = pose.grad if spec.active_pose else None
        mu_grad = mu.grad if spec.active_volume else None
        _vjp(workspace, mu, pose, out_L.grad, pose_grad, mu_grad, accumulate=True, validate=validate)

    workspace._record(tape, add_gradients, [mu, pose], active, out_L)


# endregion book:projection-public-operator


def projection_vjp(
    mu: wp.array,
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
) -> None:
    """Write the gradients of `sum(adj_L * L)`. No forward call is needed first.

    Args:
        mu: As for `project_optical_depth`.
        pose: As for `project_optical_depth`.
        adj_L: One cotangent a ray, of `workspace.dtype`.
        workspace: Its spec must make active each input whose gradient is asked for.
        out_pose: Six FP64 numbers a pose, for (tx, ty, tz, rx, ry, rz) in `pose @ exp(delta^)`.
        out_pose_matrix: Instead, twelve FP64 partials a pose, with R unconstrained.
        out_mu: Flat FP32: the transpose of the forward rule.
        stream: The workspace's stream, or None for the same.
        validate: As for `project_optical_depth`.
        accumulate: Add to the outputs instead of overwriting them.
    """
    require_workspace(workspace, ProjectionWorkspace)
    workspace._refuse_tape("projection_vjp")
    if out_pose is not None and out_pose_matrix is not None:
        raise ContractError("out_pose and out_pose_matrix were both given; at most one is allowed")
    outputs = []
    for name, array, numbers in (("out_pose", out_pose, 6), ("out_pose_matrix", out_pose_matrix, 12)):
        if array is not None:
            _require_active(name, "active_pose", workspace.spec.active_pose)
            outputs.append(workspace._per_pose(name, array, numbers, workspace._pose_count(pose)))
    if out_mu is not None:
        _require_active("out_mu", "active_volume", workspace.spec.active_volume)
        outputs.append(workspace._per_voxel("out_mu", out_mu))
    if not outputs:
        raise ContractError("no output was given; out_pose, out_pose_matrix or out_mu is needed")
    workspace._check_call(
        stream, [*workspace._scene_buffers(mu, pose), workspace._per_ray("adj_L", adj_L)], outputs
    )
    if validate:
        workspace._require_scene_values(mu, pose)
        workspace._require_values("adj_L", adj_L)
    pose_output = out_pose if out_pose is not None else out_pose_matrix
    _vjp(workspace, mu, pose, adj_L, pose_output, out_mu, accumulate=bool(accumulate), validate=validate)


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
) -> None:
    """Write each ray's derivatives for the local increment of its pose, times the ray's seed.

    Args:
        mu: As for `project_optical_depth`.
        pose: As for `project_optical_depth`.
        depth_seeds: One factor a ray, of `workspace.dtype`. Ones give the Jacobian itself.
        out_jacobian: FP64, (rays * 6,): `depth_seeds[p] * dL[p] / d delta[axis]` at `6 * p + axis`.
        workspace: Its spec must make the pose active.
        stream: The workspace's stream, or None for the same.
        validate: As for `project_optical_depth`.
        out_L: Also write the depths here, from the same traversal.
    """
    require_workspace(workspace, ProjectionWorkspace)
    workspace._refuse_tape("projection_pose_sensitivities")
    _require_active("out_jacobian", "active_pose", workspace.spec.active_pose)
    if 6 * workspace.rays > MAX_ELEMENTS:
        raise ContractError(
            f"out_jacobian would hold {6 * workspace.rays:,} numbers; the limit is {MAX_ELEMENTS:,}"
        )
    inputs = [*workspace._scene_buffers(mu, pose), workspace._per_ray("depth_seeds", depth_seeds)]
    outputs = [Buffer("out_jacobian", out_jacobian, wp.float64, [(6 * workspace.rays,)])]
    if out_L is not None:
        outputs.append(workspace._per_ray("out_L", out_L))
    workspace._check_call(stream, inputs, outputs)
    if validate:
        workspace._require_scene_values(mu, pose)
        workspace._require_values("depth_seeds", depth_seeds)
    workspace._engine.sensitivities(
        mu, flat(pose), depth_seeds, out_jacobian, out_L, workspace._status(validate)
    )
    workspace._finish(validate)


def _require_active(output: str, setting: str, active: bool) -> None:
    if not active:
        raise ContractError(
            f"{output} was given but the spec holds that input fixed; {setting}=True is needed"
        )


def _vjp(
    workspace: ProjectionWorkspace,
    mu: wp.array,
    pose: wp.array,
    seeds: wp.array,
    out_pose: wp.array | None,
    out_mu: wp.array | None,
    *,
    accumulate: bool,
    validate: bool,
) -> None:
    status = workspace._status(validate)
    if out_pose is not None:
        workspace._engine.pose_vjp(mu, flat(pose), seeds, flat(out_pose), accumulate, status)
    if out_mu is not None:
        if not accumulate:
            workspace._run.zero(out_mu)
        workspace._engine.add_volume_vjp(flat(pose), seeds, out_mu, status)
        # Overflow can happen in any add, so only the finished sums show it.
        workspace._scan(out_mu, status, VOLUME_FAULT)
    workspace._finish(validate)
