"""Poses as dpt's JSON, ITK transforms and plain matrices.

A pose takes the volume to the world. An ITK transform is made for resampling and runs the other way, so it
holds the inverse.
"""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array
from dpt._whole_files import whole_file
from dpt.contracts import ContractError
from dpt.geometry._se3 import rigid_matrices
from dpt.io._common.formats import HDF5
from dpt.io._common.npy_files import read_npy
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.own_json import is_json, parse_record, record_text
from dpt.io._common.reading import PathLike, existing_path, read_text, reading, suffix

_ITK_HEADER = "#Insight Transform File V1.0"


def _checked(pose: ArrayLike) -> Floats:
    matrices = rigid_matrices("pose", pose)
    if matrices.ndim > 3:
        raise ContractError(f"pose has shape {matrices.shape}; (4, 4) or (poses, 4, 4) is needed")
    return matrices


def _from_itk(content: bytes, extension: str) -> ArrayLike:
    import SimpleITK as sitk

    # ITK tells formats by lower-case extensions, and on Windows opens only plain names.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"pose{extension}")
        copy.write_bytes(content)
        try:
            transform = sitk.ReadTransform(str(copy))
        except RuntimeError as error:
            raise ContractError(
                "its parameters are damaged, or its kind is not one that ITK knows"
            ) from error
    if transform.GetDimension() != 3 or not transform.IsLinear():
        raise ContractError("its transform is not linear and 3D; a rigid one is needed")
    points = np.array([transform.TransformPoint(point) for point in np.eye(4, 3).tolist()])
    inverse = np.eye(4)
    inverse[:3] = np.column_stack([(points[:3] - points[3]).T, points[3]])
    return np.linalg.inv(_checked(inverse))


def _from_itk_text(text: str) -> ArrayLike:
    lines = [line.strip() for line in text.split("\n")]
    entries = [line for line in lines if line and not line.startswith("#")]
    kinds = [line for line in entries if line.startswith("Transform")]
    if len(kinds) > 1 and "Composite" not in kinds[0]:
        raise ContractError(f"it holds {len(kinds)} separate transforms; one is needed")
    # ITK's own parser is lenient, so it is given only lines and numbers that were checked.
    lists = [line.partition(":") for line in entries if line not in kinds]
    expected = ["Parameters", "FixedParameters"] * sum("Composite" not in kind for kind in kinds)
    if not expected or [name.strip() for name, _, _ in lists] != expected:
        raise ContractError("each transform needs the lines Transform:, Parameters: and FixedParameters:")
    for name, colon, numbers in lists:
        clean = " ".join(map(repr, one_table(read_blocks(numbers))[0].tolist())) if numbers.strip() else ""
        entries[entries.index(name + colon + numbers)] = f"{name.strip()}: {clean}"
    return _from_itk("\n".join([_ITK_HEADER, *entries, ""]).encode(), ".tfm")


def _read(path: Path) -> ArrayLike:
    if suffix(path) == ".npy":
        return read_npy(path, [])
    if suffix(path) in HDF5:
        import h5py

        with h5py.File(path, "r") as file:
            if "TransformGroup" not in file or path.stat().st_size > 2**20:
                raise ContractError("it does not hold a linear ITK transform")
        return _from_itk(path.read_bytes(), ".h5")
    text = read_text(path, most_bytes=16 * 2**20)
    if is_json(path, text):
        return finite_array('its "matrix"', parse_record(text, "pose").get("matrix", "missing"))
    if suffix(path) == ".tfm" or "Insight Transform File" in text:
        return _from_itk_text(text)
    table = one_table(read_blocks(text))
    if table.shape == (3, 4):
        return np.vstack([table, (0, 0, 0, 1)])
    if table.shape != (4, 4):
        raise ContractError(
            f"it holds {table.shape[0]} x {table.shape[1]} numbers; 4 x 4 or 3 x 4 are needed"
        )
    return table


def load_pose(path: PathLike) -> Floats:
    """Read a pose from dpt's .json, an ITK transform (.tfm, .h5), or a matrix as text or .npy.

    Returns:
        The 4x4 matrix from the volume's frame to the world, in mm, or (poses, 4, 4) if several were saved.
    """
    found = existing_path(path)
    with reading(found, "a pose"):
        return _checked(_read(found))


def save_pose(pose: ArrayLike, path: PathLike) -> None:
    """Write a 4x4 pose as dpt's .json, or as an ITK .tfm that moves the volume to its pose in 3D Slicer.

    A .json file also takes a stack, (poses, 4, 4).
    """
    matrices = _checked(pose)
    if suffix(path) == ".json":
        text = record_text("pose", matrix=matrices.tolist())
    elif suffix(path) != ".tfm":
        raise ContractError(f"cannot write a pose to {path}; a name ending in .json or .tfm is needed")
    elif matrices.size > 16:
        raise ContractError(f"cannot write {len(matrices)} poses to {path}, which holds one; use .json")
    else:
        inverse = np.linalg.inv(matrices.reshape(4, 4))
        numbers = " ".join(map(repr, [*inverse[:3, :3].ravel().tolist(), *inverse[:3, 3].tolist()]))
        text = (
            f"{_ITK_HEADER}\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
            f"Parameters: {numbers}\nFixedParameters: 0 0 0\n"
        )
    with whole_file(path) as draft:
        draft.write_text(text, encoding="ascii", newline="\n")
