"""Rigid motions. A twist is (tx, ty, tz, rx, ry, rz), in mm and radians."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array, positive_tuple
from dpt.contracts import ContractError

# Admits rotations that were computed in FP32.
RIGID_TOLERANCE = 1e-5


def cross_matrix(vector: ArrayLike) -> Floats:
    """Return the 3x3 matrix of `vector x`."""
    x, y, z = np.asarray(vector, dtype=np.float64)
    return np.array([[0.0, -z, y], [z, 0.0, -x], [-y, x, 0.0]])


def check_rotations(name: str, rotations: Floats) -> None:
    """Refuse finite matrices (..., 3, 3) that scale, shear or mirror."""
    stack = rotations.reshape(-1, 3, 3)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(stack.transpose(0, 2, 1) @ stack - np.eye(3)).max(axis=(1, 2))
    worst = int(np.argmax(errors))
    if not errors[worst] <= RIGID_TOLERANCE:
        which = f"{name}[{worst}]" if len(stack) > 1 else name
        raise ContractError(
            f"{which} is not rigid: R^T R differs from the identity by {errors[worst]:.3g}; "
            f"a rotation within {RIGID_TOLERANCE:g} is needed"
        )
    if (np.linalg.det(stack) < 0).any():
        raise ContractError(f"{name} is not rigid: R is a reflection; a rotation is needed")


def rigid_matrices(name: str, pose: ArrayLike) -> Floats:
    """Return checked rigid transforms, (..., 4, 4)."""
    matrices = finite_array(name, pose)
    if matrices.shape[-2:] != (4, 4) or matrices.size == 0:
        raise ContractError(f"{name} has shape {matrices.shape}; 4x4 matrices are needed")
    if np.abs(matrices[..., 3, :] - (0, 0, 0, 1)).max() > RIGID_TOLERANCE:
        raise ContractError(f"{name} does not end in the row (0, 0, 0, 1); is it transposed?")
    check_rotations(name, matrices[..., :3, :3])
    return matrices


def pack_pose(pose: ArrayLike) -> Floats:
    """Turn rigid matrices (..., 4, 4) into what operators take: (..., 12), R row-major and then t."""
    matrices = rigid_matrices("pose", pose)
    rotations = matrices[..., :3, :3].reshape(*matrices.shape[:-2], 9)
    return np.concatenate([rotations, matrices[..., :3, 3]], axis=-1)


def _exp_and_left_jacobian(rotation_vector: Floats) -> tuple[Floats, Floats]:
    """Return exp(r^), and SO(3)'s left Jacobian, which takes a twist's translation to the pose's."""
    angle = float(np.linalg.norm(rotation_vector))
    cross = cross_matrix(rotation_vector)
    first = np.sinc(angle / np.pi)
    second = np.sinc(angle / (2 * np.pi)) ** 2 / 2
    # The closed form cancels near zero.
    third = (1 - first) / angle**2 if angle > 1e-2 else 1 / 6 - angle**2 / 120 + angle**4 / 5040
    square = cross @ cross
    return np.eye(3) + first * cross + second * square, np.eye(3) + second * cross + third * square


def se3_exp(twist: ArrayLike) -> Floats:
    """Return the 4x4 pose `exp(twist^)` of (tx, ty, tz, rx, ry, rz), in mm and radians."""
    numbers = finite_array("twist", twist, (6,))
    pose = np.eye(4)
    pose[:3, :3], jacobian = _exp_and_left_jacobian(numbers[3:])
    pose[:3, 3] = jacobian @ numbers[:3]
    return pose


def se3_log(pose: ArrayLike) -> Floats:
    """Return the twist (6,) of a 4x4 pose, turning by at most pi. At pi either axis may come back."""
    # Importing SciPy's rotations takes longer than a small render.
    from scipy.spatial.transform import Rotation

    matrix = rigid_matrices("pose", finite_array("pose", pose, (4, 4)))
    rotation_vector = Rotation.from_matrix(matrix[:3, :3]).as_rotvec()
    jacobian = _exp_and_left_jacobian(rotation_vector)[1]
    return np.concatenate([np.linalg.solve(jacobian, matrix[:3, 3]), rotation_vector])


def _right_jacobian(twist: Floats) -> Floats:
    """Return J with exp(twist + d) = exp(twist) exp(J d): (1 - exp(-ad)) / ad, a block of an exponential."""
    from scipy.linalg import expm

    turn = cross_matrix(twist[3:])
    adjoint = np.block([[turn, cross_matrix(twist[:3])], [np.zeros((3, 3)), turn]])
    return expm(np.block([[-adjoint, np.eye(6)], [np.zeros((6, 12))]]))[:6, 6:]


def chart_gradient(
    local_gradient: ArrayLike,
    xi: ArrayLike,
    *,
    centre_mm: ArrayLike = (0.0, 0.0, 0.0),
    scales: ArrayLike = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0),
) -> Floats:
    """Convert a gradient for the local increment into the gradient with respect to chart coordinates.

    The chart is `pose(xi) = anchor @ C @ se3_exp(scales * xi) @ inv(C)`, where C moves by `centre_mm`.
    The result does not depend on the anchor.

    Args:
        local_gradient: (..., 6), taken at `pose(xi)`, as `projection_vjp` writes to `out_pose`.
        xi: (6,) chart coordinates.
        centre_mm: The centre of rotation, in the object frame.
        scales: The mm or radians that one unit of each coordinate stands for.
    """
    gradient = finite_array("local_gradient", local_gradient)
    if gradient.shape[-1:] != (6,):
        raise ContractError(f"local_gradient has shape {gradient.shape}; (..., 6) is needed")
    units = np.array(positive_tuple("scales", scales, 6))
    recentre = np.eye(6)
    recentre[:3, 3:] = cross_matrix(finite_array("centre_mm", centre_mm, (3,)))
    return gradient @ recentre @ _right_jacobian(units * finite_array("xi", xi, (6,))) * units
