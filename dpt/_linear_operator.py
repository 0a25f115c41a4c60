"""The projector as a SciPy linear operator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray
from scipy.sparse.linalg import LinearOperator

from dpt._runtime.buffers import to_device
from dpt._runtime.devices import DeviceLike
from dpt._solvers.projector import Projector
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import as_views
from dpt.volumes import GridSpec


def linear_operator(
    grid: GridSpec,
    views: View | Sequence[View],
    *,
    pose: ArrayLike | None = None,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str = "fast",
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> LinearOperator:
    """Return the projector as a `scipy.sparse.linalg.LinearOperator`, prepared once.

    `A @ mu.ravel()` gives the depths (V, rows, columns), flattened, of attenuation (nz, ny, nx) in 1/mm.
    `A.T` is its exact transpose. Values are stored in FP32, so tolerances below 1e-6 gain nothing; an FP64
    vector comes back as FP64.

    Args:
        grid: Where the voxels are.
        views: One view, or a sequence of views of one shape.
        pose: A 4x4 matrix from the object frame to the world, or one per view. The default is the identity.
        integration: "joseph", "cell_gauss" or "midpoint".
        samples_per_ray: For the midpoint rule.
        numerics: "fast" or "exact".
        device: A Warp device or its name. The default is CUDA when present, else the CPU.
        backend: The default is the fastest on that device.
    """
    listed = as_views("views", views)
    poses = rigid_matrices("pose", np.eye(4) if pose is None else pose)
    if poses.shape[:-2] not in ((), (len(listed),)):
        raise ContractError(f"pose has shape {poses.shape}; (4, 4) or ({len(listed)}, 4, 4) is needed")
    rule = {"samples_per_ray": samples_per_ray, "integration": integration, "numerics": numerics}
    projector = Projector(grid, listed, device, backend, **rule)
    projector.aim(pose=poses)
    # A workspace serves one call at a time.
    workspace, lock = projector.workspace, threading.Lock()

    def multiply(operator: Callable[[wp.array], wp.array], vector: NDArray) -> NDArray:
        if vector.dtype.kind not in "biuf":
            raise ContractError(f"the vector has dtype {vector.dtype}; real numbers are needed")
        given = to_device(np.asarray(vector, np.float32), workspace.device)
        with lock:
            workspace._require_values("vector", given)
            workspace.clear_status()
            result = operator(given)
            workspace.check_status()
            return workspace._run.download(result).astype(np.result_type(vector, np.float32), copy=False)

    return LinearOperator(
        (projector.rays, grid.voxels),
        matvec=partial(multiply, projector.apply),
        rmatvec=partial(multiply, projector.transpose),
        dtype=np.float32,
    )
