"""From a CT volume and a spectrum to images."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_number, flag, instance_of, whole_number
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.reuse import borrow
from dpt._simulation.antiscatter import check_grid_transmission, check_scatter, pass_grid
from dpt._simulation.detector import make_noise_key, record
from dpt._simulation.instruments import Instrument, InstrumentSet, as_instruments
from dpt._simulation.scatter import Scatter, simulate_scatter
from dpt._spectrum import Spectrum, detector_response
from dpt.backends import Backend
from dpt.contracts import ContractError, GeometryNotice, warn
from dpt.geometry import View
from dpt.geometry._placement import move_virtual_detector, poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.kernels.densities import VoxelMap
from dpt.projection import ProjectionSpec
from dpt.projection._batches import Batch, Callback, VolumeProjector, split_into_batches
from dpt.spectral import Material, SpectralSpec, SpectralWorkspace, prepare_spectral
from dpt.spectral._densities import Decomposition, LabelMaterials
from dpt.transport import Collimator
from dpt.volumes import Volume

_FIELD_BESIDE_DETECTOR = (
    "the collimator's field lies beside the detector, so no primary photon is recorded; its centre is "
    "measured from the detector's middle, in mm"
)


def _project_materials(densities: Sequence[tuple[VolumeProjector, VoxelMap]], batch: Batch) -> wp.array:
    """Return the batch's paths in mm g/cm^3, material after material."""
    rays = batch.workspace.rays
    paths = allocate(len(densities) * rays, wp.float32, batch.workspace.device)
    for index, (projector, mapping) in enumerate(densities):
        projector.project(batch, mapping, paths[index * rays : (index + 1) * rays])
    batch.workspace.check_status()
    return paths


def _borrow_counter(
    batch: Batch, energies_kev: Floats, materials: tuple[Material, ...], backend: Backend | str | None
) -> AbstractContextManager[SpectralWorkspace]:
    """Lend the workspace of a counting detector, which holds the attenuation table."""
    rays, device, numerics = batch.workspace.rays, batch.workspace.device, batch.workspace.spec.numerics

    def prepare() -> SpectralWorkspace:
        spec = SpectralSpec(energies_kev, materials, detector="counting", numerics=numerics)
        return prepare_spectral(rays, spec, device=device, backend=backend)

    return borrow((energies_kev.tobytes(), materials, rays, numerics, str(backend)), device, prepare)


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
    instruments: Instrument | Iterable[Instrument] = (),
    scatter: bool | Scatter = False,
    collimator: Collimator | None = None,
    grid_transmission: ArrayLike = (1.0, 1.0),
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str = "fast",
    device: DeviceLike = None,
    backend: Backend | str | None = None,
    callback: Callback | None = None,
) -> NDArray[np.float32]:
    """Return what a detector records of a CT volume in a beam of many energies. Needs the extra `spectral`.

    The volume is split as by `dpt.spectral.basis_densities`. Every pixel gets the same open beam and
    absorbs all that reaches it. The last six options are those of `dpt.render`.

    Args:
        volume: In HU.
        views: One view, or a sequence of views of one shape.
        spectrum: The photons per pixel in the open beam, from 0.5 to 800 keV.
        pose: The 4x4 matrix from the volume's frame to the world, or (V, 4, 4). The default is the identity.
        detector: "integrating" sums the photons' energies in keV; "counting" counts them.
        seed: Draws quantum noise, whatever the number of threads. None gives the expected signal.
        blur_mm: The standard deviation of a Gaussian blur on the detector. It smooths the noise of an
            integrating detector, and leaves that of a counting one independent from pixel to pixel.
        labels: A label map on any grid in the volume's frame.
        materials: The `dpt.spectral.Material`, or its name, that fills each label's voxels.
        instruments: Each `dpt.Instrument` replaces what it fills. It may reach outside the grid. Where they
            overlap, the last one stays.
        scatter: True adds `dpt.simulate_scatter`'s default estimate, before the noise and the blur. It is
            the same whatever the `seed`. To choose its options or reuse it, pass that function's result for
            the same scene, spectrum, detector and collimator.
        collimator: A `dpt.transport.Collimator`. Outside its field there is only scatter.
        grid_transmission: The shares of the primary beam and of the scatter that an anti-scatter grid passes.

    Returns:
        (rows, columns) for one view, or (V, rows, columns) for a sequence, in keV or photons. Divided by
        `spectrum.open_beam(detector)`, and by a grid's share of the primary beam, it is the transmission.
    """
    listed = as_views("views", views)
    poses = poses_for_views(pose, len(listed))
    instance_of("spectrum", spectrum, Spectrum, "dpt.Spectrum")
    detector_response(spectrum.energies_kev, detector)
    seed = None if seed is None else whole_number("seed", seed, least=0, most=2**64 - 1)
    if finite_number("blur_mm", blur_mm) < 0:
        raise ContractError(f"blur_mm is {blur_mm:g}; 0 or more is needed")
    if collimator is not None:
        instance_of("collimator", collimator, Collimator, "dpt.transport.Collimator")
        if not any(collimator.open_share(view).any() for view in listed):
            warn(GeometryNotice(_FIELD_BESIDE_DETECTOR))
    primary_share, scatter_share = check_grid_transmission(grid_transmission)
    rule = ProjectionSpec(samples_per_ray, active_pose=False, integration=integration, numerics=numerics)
    parts = Decomposition(volume, labels, materials)
    instruments = as_instruments(instruments, len(listed))
    traced = move_virtual_detector(Volume(volume.values, volume.grid, "hu"), listed, poses)
    solids = InstrumentSet(instruments, traced, poses)
    densities = []
    for source in parts.sources:
        projector = VolumeProjector(source.values, parts.require_finite)
        densities += [(projector, mapping) for mapping in source.mappings]
    present = spectrum.photons > 0
    energies, photons = spectrum.energies_kev[present], primary_share * spectrum.photons[present]
    device = resolve_device(device, backend=backend)
    images = np.empty((len(listed), *listed[0].shape), np.float32)
    scattered = None
    if isinstance(scatter, Scatter):
        scattered = check_scatter(scatter, images.shape)
    elif flag("scatter", scatter):
        scattered = simulate_scatter(
            volume,
            listed,
            spectrum,
            pose=poses,
            detector=detector,
            labels=labels,
            materials=materials,
            instruments=instruments,
            collimator=collimator,
            device=device,
            backend=backend,
            callback=callback,
        )
        callback = None
    blank = np.empty(len(listed), bool)
    for batch in split_into_batches(volume.grid, traced, poses, rule, device, backend, callback):
        with _borrow_counter(batch, energies, parts.materials + solids.materials, backend) as counter:
            paths = _project_materials(densities, batch)
            rows = paths.numpy().reshape(len(densities), -1)
            blank[batch.views] = ~rows.reshape(len(rows), -1, listed[0].pixels).any(axis=(0, 2))
            if solids.materials:
                rows = solids.insert(rows, batch, densities)
                paths = to_device(rows, device)
                if scattered and not np.any(scattered.instruments):
                    solids.warn_of_shadows(rows, batch, photons @ energies / photons.sum(), collimator)
            key = None if seed is None else make_noise_key(seed, batch.views.start * listed[0].pixels)
            images[batch.views] = record(
                paths,
                photons,
                listed[batch.views],
                counter,
                detector=detector,
                key=key,
                blur_mm=blur_mm,
                collimator=collimator,
                scatter=scattered and pass_grid(scattered, batch.views, scatter_share),
            )
    solids.warn_of_unseen(volume.grid.centre_mm)
    if scatter is not True:
        warn_of_misses(volume.grid, traced, poses, blank)
    return images[0] if isinstance(views, View) else images
