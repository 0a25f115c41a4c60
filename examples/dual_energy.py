"""Separate the water and the bone in a chest from two radiographs, taken with two spectra."""

import numpy as np
import warp as wp

import dpt
from dpt.geometry import carm_view
from dpt.spectral import SpectralSpec, basis_densities, expected_signal, prepare_spectral, spectral_vjp

chest = dpt.io.load_demo_ct()
view = carm_view(isocentre_mm=chest.grid.centre_mm, shape=(128, 128), spacing_mm=(3, 3))
spectra = [
    dpt.Spectrum.from_tube(70, photons=1e9),
    dpt.Spectrum.from_tube(140, filters={"Al": 2.5, "Sn": 0.5}, photons=1e9),
]
images = [dpt.simulate(chest, view, spectrum, seed=seed).ravel() for seed, spectrum in enumerate(spectra)]

# Noise can make a path slightly negative, so the specs are signed.
specs = [SpectralSpec(spectrum.energies_kev, ["water", "bone"], signed=True) for spectrum in spectra]
workspaces = [prepare_spectral(view.pixels, spec) for spec in specs]
weights = [wp.array(spectrum.photons, dtype=wp.float32) for spectrum in spectra]
paths, slopes = wp.zeros(2 * view.pixels), wp.zeros(2 * view.pixels)
signal, ones = wp.zeros(view.pixels), wp.ones(view.pixels)

# region book:spectral-newton
estimate = np.zeros((2, view.pixels), np.float32)
residuals, jacobians = np.empty((view.pixels, 2, 1)), np.empty((view.pixels, 2, 2))
for _ in range(6):
    paths.assign(estimate.ravel())
    for row, (workspace, photons, image) in enumerate(zip(workspaces, weights, images, strict=True)):
        expected_signal(paths, photons, workspace=workspace, out_signal=signal)
        # Pixels do not interact, so seeds of one give every pixel's own derivatives.
        spectral_vjp(paths, photons, adj_signal=ones, workspace=workspace, out_paths=slopes)
        residuals[:, row, 0] = np.log(signal.numpy() / image)
        jacobians[:, row] = (slopes.numpy().reshape(2, -1) / signal.numpy()).T
    estimate -= np.linalg.solve(jacobians, residuals)[..., 0].T
# endregion book:spectral-newton

for name, density, found in zip(("water", "bone"), basis_densities(chest)[1], estimate, strict=True):
    truth = dpt.render(dpt.Volume(density, chest.grid, "per_mm"), view).ravel()
    error = np.sqrt(np.mean((found - truth) ** 2))
    print(f"{name}: paths up to {truth.max():.0f} mm g/cm^3, found with an RMS error of {error:.2f}")
    assert error < 0.005 * truth.max()
