"""The results of a sequence as one table, with the angles of joints."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration.result import Registration
from dpt.contracts import ContractError
from dpt.geometry._mesh import Mesh
from dpt.volumes import Volume


def middle_mm(volume: Volume | Mesh) -> Floats:
    """Return the centre of the voxels that are not background, or of a mesh's box, in its own frame."""
    if isinstance(volume, Mesh):
        return (volume.vertices_mm.min(axis=0) + volume.vertices_mm.max(axis=0)) / 2
    filled = volume.values > max(volume.values.min(), -1000)
    if not filled.any():
        return volume.grid.centre_mm
    counts = (filled.sum(axis=axes) for axes in ((0, 1), (0, 2), (1, 2)))
    middle = [np.average(np.arange(len(along)), weights=along) for along in counts]
    return volume.grid.affine[:3] @ [*middle, 1]


def _angle_columns(name: str, rotations: Floats, trusted: NDArray[np.bool_]) -> dict[str, NDArray]:
    """Return Cardan angles about x, then the new y, then the new z, with no jumps between trusted frames."""
    with warnings.catch_warnings():
        # At a quarter turn about y the other two angles are one, and SciPy's choice is as good as any.
        warnings.filterwarnings("ignore", "Gimbal lock")
        angles = Rotation.from_matrix(rotations).as_euler("XYZ", degrees=True)
    angles[trusted] = np.unwrap(angles[trusted], period=360, axis=0)
    return {f"{name}.r{axis}_deg": column for axis, column in zip("xyz", angles.T, strict=True)}


def pose_table(
    results: Iterable[Registration | Sequence[Registration]],
    bodies: Mapping[str, Volume | Mesh],
    *,
    joints: Iterable[tuple[str, str]] = (),
) -> dict[str, NDArray]:
    """Return columns with a row for each frame, as `pandas.DataFrame` and `dpt.plot.poses` take them.

    Args:
        results: What `register_sequence` yields.
        bodies: The volumes or meshes by name, in the order in which they were registered.
        joints: Pairs of names, (parent, child).

    Returns:
        "frame", and for each body NAME.trusted; NAME.x_mm to .z_mm, its centre in the world; NAME.rx_deg to
        .rz_deg, Cardan angles in the order x, y, z; NAME.across_mm and NAME.depth_mm. For each joint,
        PARENT/CHILD.trusted and the child's angles in the parent's axes, which are 0 as scanned.
    """
    rows = [[frame] if isinstance(frame, Registration) else list(frame) for frame in results]
    if not rows:
        raise ContractError("results is empty; at least one frame is needed")
    if not isinstance(bodies, Mapping) or not all(isinstance(one, Volume | Mesh) for one in bodies.values()):
        raise ContractError("bodies is not a mapping of names to volumes; {'femur': volume} is needed, say")
    if counts := {len(row) for row in rows} - {len(bodies)}:
        raise ContractError(f"a frame has {counts.pop()} results, but bodies names {len(bodies)}")
    table: dict[str, NDArray] = {"frame": np.arange(len(rows))}
    rotations = {}
    for (name, volume), own in zip(bodies.items(), zip(*rows, strict=True), strict=True):
        poses = np.array([result.pose for result in own])
        table[f"{name}.trusted"] = trusted = np.array([result.trusted for result in own])
        centres, rotations[name] = poses[:, :3] @ [*middle_mm(volume), 1], poses[:, :3, :3]
        table |= {f"{name}.{axis}_mm": column for axis, column in zip("xyz", centres.T, strict=True)}
        table |= _angle_columns(name, rotations[name], trusted)
        table[f"{name}.across_mm"] = np.array([result.across_mm for result in own])
        table[f"{name}.depth_mm"] = np.array([result.depth_mm for result in own])
    for joint in joints:
        if isinstance(joint, str) or len(set(joint) & set(bodies)) != 2 or len(joint) != 2:
            raise ContractError(f"joints holds {joint!r}; a pair from {', '.join(bodies)} is needed")
        parent, child = joint
        table[f"{parent}/{child}.trusted"] = trusted = table[f"{parent}.trusted"] & table[f"{child}.trusted"]
        table |= _angle_columns(
            f"{parent}/{child}", rotations[parent].swapaxes(1, 2) @ rotations[child], trusted
        )
    return table
