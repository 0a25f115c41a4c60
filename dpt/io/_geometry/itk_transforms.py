"""ITK's linear 3D transforms as 4x4 matrices, from its text and HDF5 files."""

import re
from functools import reduce
from itertools import starmap
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array
from dpt.contracts import ContractError
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.reading import warn_of

# A transform's kind, such as "Euler3DTransform_double_3_3", its parameters and its fixed parameters.
_Entry = tuple[str, ArrayLike, ArrayLike]

# The parts of each kind's parameters, in order, with their lengths.
_AFFINE, _VERSOR = {"matrix": 9, "shift": 3}, {"versor": 3, "shift": 3}
_LAYOUTS = {
    "IdentityTransform": {},
    "TranslationTransform": {"shift": 3},
    "AffineTransform": _AFFINE,
    "MatrixOffsetTransformBase": _AFFINE,
    "ScalableAffineTransform": _AFFINE,
    "FixedCenterOfRotationAffineTransform": _AFFINE,
    "CenteredAffineTransform": {"matrix": 9, "centre": 3, "shift": 3},
    "Euler3DTransform": {"angles": 3, "shift": 3},
    "CenteredEuler3DTransform": {"angles": 3, "centre": 3, "shift": 3},
    "QuaternionRigidTransform": {"quaternion": 4, "shift": 3},
    "VersorTransform": {"versor": 3},
    "VersorRigid3DTransform": _VERSOR,
    "Similarity3DTransform": _VERSOR | {"scale": 1},
    "ScaleTransform": {"scale": 3},
    "ScaleLogarithmicTransform": {"log scale": 3},
    "ScaleVersor3DTransform": _VERSOR | {"added scale": 3},
    "ScaleSkewVersor3DTransform": _VERSOR | {"added scale": 3, "added skew": 6},
    "ComposeScaleSkewVersor3DTransform": _VERSOR | {"scale": 3, "skew": 3},
}


def _build_linear_part(parts: dict[str, Floats], fixed: Floats) -> Floats:
    from scipy.spatial.transform import Rotation

    matrix = parts.get("matrix", np.eye(3)).reshape(3, 3)
    if "angles" in parts:
        # A fourth fixed parameter is ITK's ComputeZYX.
        order, axes = ("ZYX", [2, 1, 0]) if fixed[3:].any() else ("ZXY", [2, 0, 1])
        matrix = Rotation.from_euler(order, parts["angles"][axes]).as_matrix()
    elif "versor" in parts:
        scalar = np.sqrt(max(1 - float(parts["versor"] @ parts["versor"]), 0))
        matrix = Rotation.from_quat([*parts["versor"], scalar]).as_matrix()
    elif "quaternion" in parts:
        matrix = Rotation.from_quat(parts["quaternion"]).as_matrix()
    skew, added = np.eye(3), np.diag(parts.get("added scale", np.ones(3)) - 1)
    skew[np.triu_indices(3, 1)] = parts.get("skew", 0)
    added[~np.eye(3, dtype=bool)] = parts.get("added skew", 0)
    return (matrix * parts.get("scale", np.exp(parts.get("log scale", 0)))) @ skew + added


def _to_matrix(kind: str, parameters: ArrayLike, fixed_parameters: ArrayLike) -> Floats:
    name = re.fullmatch(r"(\w+?)_(?:double|float)_3_3", kind)
    if name is None or name[1] not in _LAYOUTS:
        raise ContractError(
            f"its kind, {kind:.60}, is not a linear 3D transform that ITK knows; a rigid one is needed"
        )
    layout = _LAYOUTS[name[1]]
    numbers, ends = finite_array("its parameters", parameters), np.cumsum([0, *layout.values()])
    fixed = finite_array("its fixed parameters", fixed_parameters)
    if numbers.size != ends[-1] or 0 < fixed.size < 3:
        raise ContractError(
            f"its {name[1]} has {numbers.size} parameters and {fixed.size} fixed ones; {ends[-1]} parameters "
            "and a centre of 3 are needed"
        )
    parts = dict(zip(layout, np.split(numbers, ends[1:]), strict=False))
    centre = parts.get("centre", fixed[:3] if fixed.size else np.zeros(3))
    matrix = np.eye(4)
    matrix[:3, :3] = _build_linear_part(parts, fixed)
    matrix[:3, 3] = centre - matrix[:3, :3] @ centre + parts.get("shift", 0)
    return matrix


def _compose(entries: list[_Entry]) -> Floats:
    """A composite transform applies its last member first."""
    return reduce(np.matmul, starmap(_to_matrix, entries), np.eye(4))


def parse_itk_text(text: str) -> Floats:
    """Return the matrix of a .tfm or .txt file, which takes points of the fixed image to the moving one."""
    lines = [line.partition(":") for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    names, values = [name.strip() for name, _, _ in lines], [value.strip() for _, _, value in lines]
    if values and values[0].startswith("Composite"):
        names, values = names[1:], values[1:]
    elif names.count("Transform") > 1:
        raise ContractError(f"it holds {names.count('Transform')} separate transforms; one is needed")
    if not names or names != ["Transform", "Parameters", "FixedParameters"] * (len(names) // 3):
        raise ContractError("each transform needs the lines Transform:, Parameters: and FixedParameters:")

    def parse(numbers: str) -> ArrayLike:
        return one_table(read_blocks(numbers))[0] if numbers else []

    return _compose(
        [(values[n], parse(values[n + 1]), parse(values[n + 2])) for n in range(0, len(names), 3)]
    )


def read_itk_hdf5(path: Path) -> Floats:
    """Return the matrix of a .h5 file, as `parse_itk_text` does."""
    import h5py

    entries: list[_Entry] = []
    with h5py.File(path, "r") as file:
        if "TransformGroup" not in file or path.stat().st_size > 2**20:
            raise ContractError("it does not hold a linear ITK transform")
        for index in range(len(file["TransformGroup"])):
            # Old versions of ITK misspell the names as "Tranform".
            group = file[f"TransformGroup/{index}"]
            items = {name.replace("Tranform", "Transform"): np.ravel(item) for name, item in group.items()}
            kind = items["TransformType"][0].decode()
            entries.append(
                (kind, items.get("TransformParameters", []), items.get("TransformFixedParameters", []))
            )
    if entries[0][0].startswith("Composite"):
        return _compose(entries[1:])
    if len(entries) > 1:
        warn_of(path, [f"it holds {len(entries)} separate transforms; the first was used"])
    return _compose(entries[:1])
