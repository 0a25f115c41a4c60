"""Poses as dpt's JSON, ITK transforms and plain matrices.

A pose takes the volume to the world. An ITK transform is made for resampling and runs the other way, so it
holds the inverse.
"""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array
from dpt._whole_files import check_ending, whole_file
from dpt.contracts import ContractError
from dpt.geometry._se3 import rigid_matrices
from dpt.io._common.formats import HDF5, read_start
from dpt.io._common.npy_files import map_npy
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.own_json import is_json, parse_record, record_text
from dpt.io._common.reading import PathLike, existing_path, read_text, reading, suffix
from dpt.io._geometry.itk_transforms import parse_itk_text, read_itk_hdf5

_ITK_HEADER = "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"


def _check_rigid(pose: ArrayLike) -> Floats:
    matrices = rigid_matrices("pose", pose)
    if matrices.ndim > 3:
        raise ContractError(f"pose has shape {matrices.shape}; (4, 4) or (poses, 4, 4) is needed")
    return matrices


def _read_matrix(path: Path) -> ArrayLike:
    if suffix(path) == ".npy":
        return np.array(map_npy(path))
    if suffix(path) in HDF5:
        return np.linalg.inv(_check_rigid(read_itk_hdf5(path)))
    if suffix(path) == ".mat" and b"Transform" in (start := read_start(path)) and b"\0" in start[:20]:
        raise ContractError(
            "it is ITK's binary .mat, a format that dpt does not read; save it as .tfm or .h5"
        )
    text = read_text(path, most_bytes=16 * 2**20)
    if is_json(path, text):
        return finite_array('its "matrix"', parse_record(text, "pose").get("matrix", "missing"))
    if suffix(path) == ".tfm" or "Insight Transform File" in text:
        return np.linalg.inv(_check_rigid(parse_itk_text(text)))
    if (table := one_table(read_blocks(text))).shape not in ((3, 4), (4, 4)):
        raise ContractError(f"it holds {len(table)} x {table.shape[1]} numbers; 4 x 4 or 3 x 4 are needed")
    return np.vstack([table, np.eye(4)[len(table) :]])


def load_pose(path: PathLike) -> Floats:
    """Read a pose from dpt's .json, an ITK transform (.tfm, .h5), or a matrix as text or .npy.

    Returns:
        The 4x4 matrix from the volume's frame to the world, in mm, or (poses, 4, 4) if several were saved.
    """
    with reading(source := existing_path(path), "a pose"):
        return _check_rigid(_read_matrix(source))


def save_pose(pose: ArrayLike, path: PathLike) -> None:
    """Write a 4x4 pose as dpt's .json, or as an ITK .tfm that moves the volume to its pose in 3D Slicer.

    A .json file also takes a stack, (poses, 4, 4).
    """
    matrices = _check_rigid(pose)
    if check_ending(path, (".json", ".tfm"), "a pose") == ".json":
        text = record_text("pose", matrix=matrices.tolist())
    elif matrices.size > 16:
        raise ContractError(f"cannot write {len(matrices)} poses to {path}, which holds one; use .json")
    else:
        inverse = np.linalg.inv(matrices.reshape(4, 4))
        numbers = " ".join(map(repr, [*inverse[:3, :3].ravel().tolist(), *inverse[:3, 3].tolist()]))
        text = f"{_ITK_HEADER}Parameters: {numbers}\nFixedParameters: 0 0 0\n"
    with whole_file(path) as draft:
        draft.write_text(text, encoding="ascii", newline="\n")
