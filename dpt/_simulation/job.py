"""From a CT volume and a spectrum to images."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_number, whole_number
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import DeviceLike
from dpt._simulation.detector import record
from dpt._spectrum import Spectrum, detector_response
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View, pack_pose
from dpt.geometry._placement import poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.projection import ProjectionSpec, ProjectionWorkspace, prepare_projection, project_optical_depth
from dpt.spectral import SpectralSpec, prepare_spectral
from dpt.spectral._densities import Decomposition, LabelMaterials
from dpt.volumes import Volume


def _project_materials(parts: Decomposition, pose: wp.array, projector: ProjectionWorkspace) -> wp.array:
    """Return every material's paths. One buffer holds each density in turn."""
    rays = projector.rays
    paths = wp.empty(len(parts.materials) * rays, dtype=wp.float32, device=projector.device)
    density = np.empty(projector.grid.voxels, np.float32)
    for index in range(len(parts.materials)):
        parts.write(index, density)
        # The densities were checked as they were made, and a second pass would cost as much as the rays.
        project_optical_depth(
            to_device(density, projector.device),
            pose,
            workspace=projector,
            out_L=paths[index * rays : (index + 1) * rays],
            validate=False,
        )
        projector.check_status()
    return paths


def simulate(
    volume: Volume,
    views: View | Sequence[View],
    spectrum: Spectrum,
    *,
    pose: ArrayLike | None = None,
    detector: str = "integrating",
    seed: int | None = None,
    blur_mm: float = 0.0,
    labels: Volume | None = None,
    materials: LabelMaterials | None = None,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str = "fast",
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> NDArray[np.float32]:
    """Return what a detector records of a CT volume in a beam of many energies. Needs the extra `spectral`.

    The volume is split as by `dpt.spectral.basis_densities`. Every pixel gets the same open beam and
    absorbs all that reaches it. Scatter is not modelled. The last five options are those of `dpt.render`.

    Args:
        volume: In HU.
        views: One view, or a sequence of views of one shape.
        spectrum: The photons per pixel in the open beam, from 0.5 to 800 keV.
        pose: The 4x4 matrix from the volume's frame to the world, or (V, 4, 4). The default is the identity.
        detector: "integrating" sums the photons' energies in keV; "counting" counts them.
        seed: Draws quantum noise, the same for any number of threads. None gives the expected signal.
        blur_mm: The standard deviation of a Gaussian blur on the detector. It smooths the noise of an
            integrating detector, and leaves that of a counting one independent from pixel to pixel.
        labels: A label map on any grid in the volume's frame.
        materials: The `dpt.spectral.Material`, or its name, that fills each label's voxels.

    Returns:
        (rows, columns) for one view, or (V, rows, columns) for a sequence, in keV or photons. Divided by
        `spectrum.open_beam(detector)`, it is the transmission.
    """
    listed = as_views("views", views)
    poses = poses_for_views(pose, len(listed))
    if not isinstance(spectrum, Spectrum):
        raise ContractError(f"spectrum is a {type(spectrum).__name__}; a dpt.Spectrum is needed")
    detector_response(spectrum.energies_kev, detector)
    seed = None if seed is None else whole_number("seed", seed, least=0, most=2**64 - 1)
    if finite_number("blur_mm", blur_mm) < 0:
        raise ContractError(f"blur_mm is {blur_mm:g}; 0 or more is needed")
    rule = ProjectionSpec(samples_per_ray, active_pose=False, integration=integration, numerics=numerics)
    parts = Decomposition(volume, labels, materials)
    present = spectrum.photons > 0
    spec = SpectralSpec(
        spectrum.energies_kev[present], parts.materials, detector="counting", numerics=numerics
    )
    projector = prepare_projection(volume.grid, listed, rule, device=device, backend=backend)
    counter = prepare_spectral(projector.rays, spec, device=projector.device, backend=backend)
    paths = _project_materials(parts, to_device(pack_pose(poses), projector.device), projector)
    empty = ~paths.numpy().reshape(len(parts.materials), len(listed), -1).any(axis=(0, 2))
    warn_of_misses(volume.grid, listed, poses, empty)
    images = record(
        paths, spectrum.photons[present], listed, counter, detector=detector, seed=seed, blur_mm=blur_mm
    )
    return images[0] if isinstance(views, View) else images
