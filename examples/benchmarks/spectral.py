"""What a two-material image with 60 energies costs, as a multiple of one plain render of the chest."""

import measuring
import numpy as np
import warp as wp
import workloads

import dpt
from dpt.projection import project_optical_depth
from dpt.spectral import SpectralSpec, basis_densities, expected_signal, prepare_spectral, spectral_vjp

ENERGIES = 60
TARGET = 2.5


def make_spectrum():
    tube = dpt.Spectrum.from_tube(120, bin_kev=1.9)
    spectrum = dpt.Spectrum(tube.energies_kev[-ENERGIES:], tube.photons[-ENERGIES:])
    assert spectrum.photons.size == ENERGIES
    return spectrum


class Spectral:
    """Unchecked calls on the densities of the materials, with the buffers ready."""

    def __init__(self, plain, materials, densities, spectrum):
        device, rays = plain.workspace.device, plain.workspace.rays
        spec = SpectralSpec(spectrum.energies_kev, materials, numerics="fast", active_photons=True)
        self.plain = plain
        self.workspace = prepare_spectral(rays, spec, device=device)
        self.densities = [
            wp.array(density.ravel(), device=device, copy=device.is_cuda) for density in densities
        ]
        self.photons = wp.array(spectrum.photons, dtype=wp.float32, device=device)
        self.paths, self.signal = (wp.zeros(count * rays, device=device) for count in (len(materials), 1))
        self.slices = [self.paths[index * rays : (index + 1) * rays] for index in range(len(materials))]
        self.gradients = {"out_paths": wp.zeros_like(self.paths), "out_photons": wp.zeros_like(self.photons)}

    def image(self):
        plain = self.plain
        for density, paths in zip(self.densities, self.slices, strict=True):
            project_optical_depth(density, plain.pose, workspace=plain.workspace, out_L=paths, validate=False)
        self.energies()

    def energies(self):
        expected_signal(
            self.paths, self.photons, workspace=self.workspace, out_signal=self.signal, validate=False
        )

    def vjp(self):
        options = {"workspace": self.workspace, "validate": False, **self.gradients}
        spectral_vjp(self.paths, self.photons, adj_signal=self.signal, **options)

    def check(self, job_image):
        """Compare both levels with a direct sum in FP64, and the paths with the plain render at 70 keV."""
        self.image()
        spec, paths = self.workspace.spec, self.paths.numpy().reshape(len(self.slices), -1)[:, ::17]
        weights = self.photons.numpy() * np.array(spec.energies_kev)
        direct = weights @ np.exp(-np.array(spec.mass_attenuation).T @ paths / 10)
        for image in (self.signal.numpy(), job_image.ravel()):
            np.testing.assert_allclose(image[::17], direct, rtol=1e-4)
        per_mm = [np.interp(70, spec.energies_kev, row) / 10 for row in spec.mass_attenuation]
        np.testing.assert_allclose(per_mm @ paths, self.plain.image().ravel()[::17], rtol=2e-3, atol=1e-4)
        assert direct.min() < 0.05 * direct.max()


def measure(chest, spectrum, side, device):
    views = workloads.orbit(chest.grid, 3, side)
    plain = workloads.Projector(chest.attenuation(), chest.grid, views, device, active_pose=False)
    spectral = Spectral(plain, *basis_densities(chest), spectrum)
    spectral.check(dpt.simulate(chest, views, spectrum, device=device))
    operators = {
        "one plain projection": plain.forward,
        "two projections and 60 energies": spectral.image,
        "60 energies alone": spectral.energies,
        "their VJP to paths and spectrum": spectral.vjp,
    }
    jobs = {
        "`dpt.render`": lambda: dpt.render(chest, views[0], device=device),
        "`dpt.simulate`": lambda: dpt.simulate(chest, views[0], spectrum, device=device),
        "`dpt.simulate` with noise": lambda: dpt.simulate(chest, views[0], spectrum, seed=0, device=device),
    }
    ratios = []
    for calls, images in ((operators, len(views)), (jobs, 1)):
        seconds = measuring.alternate(calls)
        base, compared = list(seconds.values())[:2]
        for name, time in seconds.items():
            print(f"| {side}x{side} | {name} | {1e3 * time / images:.1f} | {time / base:.2f} |", flush=True)
        ratios.append(compared / base)
    return ratios


def main():
    options = measuring.parser(__doc__)
    options.add_argument("--sides", type=int, nargs="+", default=[200, 1024], help="detector sizes in pixels")
    arguments = options.parse_args()
    measuring.print_header("Spectra", arguments.device, "spekpy", "xraydb")
    chest, spectrum = workloads.chest_in_hu(arguments.data), make_spectrum()
    print("\n| Detector | Call | ms per image | Times the plain call |\n|---|---|---|---|")
    worst = max(max(measure(chest, spectrum, side, arguments.device)) for side in arguments.sides)
    print(f"\nThe largest ratio without noise is {worst:.2f}; the target is at most {TARGET}.")


if __name__ == "__main__":
    main()
