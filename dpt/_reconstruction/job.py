"""`dpt.reconstruct`."""

import warnings
from collections.abc import Iterable
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from dpt._reconstruction.boxes import cut_slabs
from dpt._reconstruction.options import Keywords
from dpt._reconstruction.options import Progress as Progress
from dpt._reconstruction.planning import Reconstruction
from dpt._reconstruction.processes import join_group
from dpt._scan import Scan
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.volumes import GridSpec, Volume


def check_reconstruction(scan: Scan, grid: GridSpec, *, method: str, **keywords: Unpack[Keywords]) -> None:
    """Refuse what `reconstruct_to_file` would, in this process alone, before the scan is worked on."""
    if method != "fdk":
        keywords["region_of_interest"] = False
    with join_group({**keywords, "distributed": False}) as group, warnings.catch_warnings(action="ignore"):
        job = Reconstruction(scan, None, grid, method, keywords, group)
        if job.find_shortage_for_whole():
            job.plan_slabs(group, 0)


def reconstruct(
    depths: Scan | ArrayLike | None,
    views: View | Iterable[View] | GridSpec | None = None,
    grid: GridSpec | None = None,
    *,
    method: str = "fdk",
    **keywords: Unpack[Keywords],
) -> Volume:
    """Turn projections into a volume of attenuation in 1/mm.

    Args:
        depths: A scan, or optical depths, (V, rows, columns). None takes them from `counts`. They may stay on
            disk, as a memory map or an array of h5py or zarr; "fdk" reads only the rows needed.
        views: One for each image. A scan brings its own, and the grid may then take this place.
        grid: Where the voxels are. By default it holds the field of view, at the detector's resolution.
        method: "fdk" is filtered back projection, for a circular orbit with a cone, fan or parallel beam.
            The others serve any trajectory: "cgls" is least squares; "sart" is ordered-subset SART; "tv" is
            least squares with total variation; "poisson" is the likelihood of `counts` with total
            variation. The last three keep the volume non-negative.
        filter: For "fdk": "ramp" (the default), "shepp-logan", "cosine", "hamming" or "hann".
        iterations: Passes over all views. By default 20 for "cgls" and 10 for "sart"; "tv" and "poisson" stop
            when they have converged, or after 100.
        subsets: For "sart", "tv" and "poisson", the steps in a pass. By default it follows the number of
            views.
        regularisation: For "tv" and "poisson", a factor on the weight of total variation that the noise in
            the images suggests; 0 leaves it out. By default, the factor that best predicts held-out views.
        counts: Raw counts less the dark field, (V, rows, columns). Negative counts are read as 0.
        open_beam: The counts with nothing in the beam: a number, or an array that broadcasts to `counts`.
        callback: Called after each iteration with a `Progress`. Returning True ends the run there. "fdk"
            counts views, has no misfit, and cannot be ended.
        checkpoint: A file that is kept up to date. If it exists, the run resumes from it, to the result
            that an unbroken run gives. A finished run can be taken further with more `iterations`.
        distributed: Share the views among the processes of torch.distributed's default group, which is
            started if need be. Every process makes the same call and gets the whole volume.
        device: By default CUDA when present, else the CPU.
        backend: Force one back end.
        weights: For the iterative methods, each ray's weight in the data term; they broadcast against the
            depths. A weight of 0 leaves a ray out, whatever its value, and so does a mask on the images.
        support: For the iterative methods, a boolean array on the grid, outside which the volume is 0.
        bounds: For the iterative methods, (lowest, highest) in 1/mm; either may be None. They take the place
            of non-negativity.
        initial: For the iterative methods, the volume to start from: a `Volume` on the grid, or its values.
        region_of_interest: For the iterative methods, whether the rays cross matter outside the grid, which
            a coarse pass then accounts for. By default the images decide.
        memory: The most that the process may hold, in bytes or as a text such as "4G". By default, what
            is free. `reconstruct_to_file` serves a result that does not fit.

    Raises:
        ContractError: For images that are not finite or do not match the views, a trajectory that "fdk"
            cannot serve, an option that the method lacks, or a job too large for the memory.
    """
    with join_group(keywords) as group:
        job = Reconstruction(depths, views, grid, method, keywords, group)
        shortage = job.find_shortage_for_whole()
        if shortage is None:
            return Volume(job.compute_whole(), job.grid, "per_mm")
        if not job.method.is_exact_in_boxes:
            raise shortage
        # The host may hold a volume that is too large for the GPU, or for one kernel call.
        try:
            plan = job.plan_slabs(group, 4 * job.grid.voxels)
        except ContractError:
            raise shortage from None
        values = np.empty(job.grid.shape, np.float32)
        slabs = cut_slabs(job.grid.shape, plan.axis, plan.thickness)
        for turn, box in enumerate(slabs):
            values[box] = job.compute(box, group, (turn, len(slabs)))
    return Volume(values, job.grid, "per_mm")
