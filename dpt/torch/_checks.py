"""The value checks of the torch projector.

Kernels look for faults as they run, and the status is read once. Only after a fault are the values copied
to the host, to name its cause.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from dpt.contracts import ContractError
from dpt.geometry._se3 import RIGID_TOLERANCE, rigid_matrices

# A product of a few rotations in bfloat16 stays within this of a rotation. TF32 and float16 are closer.
_LOW_PRECISION_ERROR = 0.05

# The tensor that was last found finite in each storage. An entry goes with its storage, so an address that
# is reused is not mistaken for it.
_scanned: WeakKeyDictionary[torch.UntypedStorage, tuple[object, ...]] = WeakKeyDictionary()


def _state(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor._version, tensor.data_ptr(), tensor.shape, tensor.stride()


def needs_scan(tensor: torch.Tensor) -> bool:
    """Return False for a tensor that was found finite, and that torch has not written since.

    Only this verdict is remembered, never values. A write that torch does not count, such as one through
    `.data` or NumPy, still reaches the kernels, which report any result that it makes not finite.
    """
    # Inference tensors do not count their writes.
    return tensor.is_inference() or _scanned.get(tensor.untyped_storage()) != _state(tensor)


def remember_scan(tensor: torch.Tensor) -> None:
    if not tensor.is_inference():
        _scanned[tensor.untyped_storage()] = _state(tensor)


def require_finite(name: str, tensor: torch.Tensor) -> None:
    faulty = ~tensor.isfinite()
    if faulty.any():
        index = tuple(int(i) for i in np.unravel_index(int(faulty.flatten().byte().argmax()), tensor.shape))
        where = ", ".join(map(str, index))
        raise ContractError(f"{name}[{where}] is {tensor[index].item():g}; finite values are needed")


def require_rigid(pose: torch.Tensor) -> None:
    """Refuse matrices (..., 4, 4) that are not rigid, and say so if low precision is the likely cause."""
    matrices = pose.double().numpy(force=True)
    try:
        rigid_matrices("pose", matrices)
    except ContractError as error:
        rotations = matrices[..., :3, :3]
        with np.errstate(all="ignore"):
            worst = np.abs(rotations.swapaxes(-1, -2) @ rotations - np.eye(3)).max()
        if not RIGID_TOLERANCE < worst < _LOW_PRECISION_ERROR:
            raise
        raise ContractError(
            f"{error}. Half precision, autocast and TF32 cause errors of this size, and move the object by "
            "as large a share of its distance. Use dpt.torch.se3_exp, and multiply poses in FP64, which "
            "autocast and TF32 leave alone: (a.double() @ b.double()).float()"
        ) from None
