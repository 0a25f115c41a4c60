"""A water cylinder cups when its scan is read as one energy, and is flat when fitted with the spectrum."""

import numpy as np
import warp as wp
from scipy.optimize import Bounds, minimize

import dpt
from dpt.geometry import circular_views, pack_pose
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth
from dpt.spectral import SpectralSpec, expected_signal, prepare_spectral
from dpt.volumes import GridSpec


def slice_of(size):
    """Return a grid 256 mm across, and each voxel's distance from the axis."""
    step = 256 / size
    across = step * (np.arange(size) - (size - 1) / 2)
    grid = GridSpec((1, size, size), (step, step, step), (across[0], across[0], 0))
    return grid, np.hypot(across, across[:, None])[None]


# The scan is made on a finer grid than the reconstruction, so the fit does not just undo its own sums.
fine, radius = slice_of(512)
cylinder = dpt.Volume(np.where(radius < 100, 0, -1000), fine, "hu")
views = circular_views(np.arange(0, 180, 1.5), shape=(1, 128), spacing_mm=(2, 2), parallel=True)
spectrum = dpt.Spectrum.from_tube(80, photons=1e7, bin_kev=2)
measured = dpt.simulate(cylinder, views, spectrum, seed=0)

grid, radius = slice_of(64)
cupped = dpt.reconstruct(dpt.counts_to_depths(measured, spectrum.open_beam()), views, grid).values

rule = ProjectionSpec(1, active_pose=False, active_volume=True, integration="joseph", numerics="fast")
projector = prepare_projection(grid, views, rule)
detector = prepare_spectral(measured.size, SpectralSpec(spectrum.energies_kev, ["water"], numerics="fast"))
pose = wp.array(pack_pose(np.eye(4)), dtype=wp.float64)
photons = wp.array(spectrum.photons, dtype=wp.float32)
density = wp.zeros(grid.voxels, requires_grad=True)
paths, signal = (wp.zeros(measured.size, requires_grad=True) for _ in range(2))


def misfit_and_gradient(values):
    density.assign(values.astype(np.float32))
    # region book:spectral-tape
    with wp.Tape() as tape:
        project_optical_depth(density, pose, workspace=projector, out_L=paths, tape=tape)
        expected_signal(paths, photons, workspace=detector, out_signal=signal, tape=tape)
    residuals = np.log(signal.numpy() / measured.ravel())
    tape.backward(grads={signal: wp.array(residuals / signal.numpy(), dtype=wp.float32)})
    # endregion book:spectral-tape
    gradient = density.grad.numpy().astype(np.float64)
    tape.zero()
    return np.square(residuals, dtype=np.float64).sum() / 2, gradient


start = np.zeros(grid.voxels)
fit = minimize(misfit_and_gradient, start, jac=True, bounds=Bounds(0, 3), options={"maxiter": 60})
fitted = fit.x.reshape(grid.shape)

centre, rim = radius < 25, (radius > 80) & (radius < 90)
before, after = (1 - image[centre].mean() / image[rim].mean() for image in (cupped, fitted))
print(f"The centre is {before:.1%} below the rim by back projection, and {after:.1%} through the spectrum.")
print(f"Its fitted density is {fitted[centre].mean():.3f} g/cm^3.")
assert before > 0.04
assert abs(after) < 0.005
assert abs(fitted[centre].mean() - 1) < 0.005
