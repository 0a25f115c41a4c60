"""The values that `correct_scan` gives for patients at 120 kVp: behind a bow-tie, and between metal hips.

The primary beam comes from exact chords through ellipsoids, with no use of dpt's projector.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from measuring import parser, print_header
from scipy import ndimage

import dpt
from dpt.contracts import Notice
from dpt.corrections import correct_scan
from dpt.geometry import circular_views, pack_views
from dpt.io import Scan
from dpt.spectral import Material
from dpt.transport import Collimator
from dpt.volumes import GridSpec

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.random_scans import LONG, sample, solid, trace

TUBE = dpt.Spectrum.from_tube(120, filters={"Al": 4}, bin_kev=5)
ENERGIES, SIGNAL = TUBE.energies_kev, TUBE.photons * TUBE.energies_kev
MEAN_KEV = SIGNAL @ ENERGIES / SIGNAL.sum()
DISTANCES = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
# Each solid adds so much of water and of bone, as shares of their usual densities.
CHEST = [
    solid((0, 0, 0), (165, 115, LONG), 1),
    *(solid((x, 5, 0), (45, 72, 130), -0.78) for x in (-92, 92)),
    solid((5, -35, 0), (38, 42, 70), 0.05),
    solid((0, 72, 0), (20, 18, LONG), -0.45, 0.45),
    *(
        solid((151 * np.cos(t), 103 * np.sin(t), 0), (6, 6, LONG), -0.6, 0.6)
        for t in np.arange(0.2, 6.2, 0.52)
    ),
]
PELVIS = [
    solid((0, 0, 0), (175, 115, LONG), 0.95),
    solid((0, 0, 0), (155, 98, LONG), 0.09),
    solid((0, -40, 0), (36, 30, LONG), -0.04),
    solid((0, 8, 0), (18, 14, LONG), 0.05),
    solid((0, 42, 0), (10, 9, LONG), -1.04),
    solid((0, 76, 0), (28, 11, LONG), -0.4, 0.4),
    *(solid((x, y, 0), (15, 12, LONG), -0.5, 0.5) for x in (-72, 72) for y in (-36, 38)),
]
HIPS = [solid((x, 0, 0), (17, 17, LONG), -1.04, 1) for x in (-92, 92)]


def per_mm(name, energies):
    return Material(name).mass_attenuation(energies) * Material(name).density_g_cm3 / 10


def transmit(views, parts, spectra):
    """Return the signal of (solids, second material) parts, for a spectrum of each column, (columns, E)."""
    vectors, depths = pack_views(views).reshape(-1, 4, 3), 0
    for solids, name in parts:
        table = np.float32([per_mm("water", ENERGIES), per_mm(name, ENERGIES)])
        depths += trace(solids, vectors, views[0].shape, False) @ table
    return (np.exp(-depths).mean(axis=3) * spectra).sum(axis=-1)


def in_hu(solids, grid):
    ratio = per_mm("bone", MEAN_KEV) / per_mm("water", MEAN_KEV)
    return 1000 * sample([np.vstack([one[:2], one[2] * (1, ratio, 0)]) for one in solids], grid) - 1000


def reconstruct_hu(scan, grid):
    return 1000 * dpt.reconstruct(scan, grid).values / per_mm("water", MEAN_KEV) - 1000


def centred_grid(shape, spacing):
    return GridSpec(shape, spacing, (1 - np.array(shape[::-1])) / 2 * spacing)


def chest():
    views = circular_views(np.arange(0, 360, 5.0), shape=(24, 96), spacing_mm=(6, 10), **DISTANCES)
    passed = np.exp(-np.outer(25 * np.linspace(-1, 1, 96) ** 2, per_mm("Al", ENERGIES)))
    signal, flat = transmit(views, [(CHEST, "bone")], SIGNAL * passed), passed @ SIGNAL
    body_grid = centred_grid((12, 64, 88), (4, 4, 35))
    body = dpt.Volume(in_hu(CHEST, body_grid), body_grid, "hu")
    # Each strip of the fan has its own spectrum. A few views' scatter is interpolated in angle.
    keys, scatter = [*range(0, 36, 4), 36], 0
    for strip in np.arange(96).reshape(8, 12):
        beam = dpt.Spectrum(ENERGIES, TUBE.photons * passed[strip].mean(axis=0))
        field = Collimator(72, 240, (6 * (strip.mean() - 47.5), 0))
        options = {"collimator": field, "method": "analogue", "histories": 1 << 19, "seed": int(strip[0])}
        scatter += dpt.simulate_scatter(body, [views[key] for key in keys], beam, **options).signal
    scatter = ndimage.gaussian_filter(scatter, (0, 3, 3), mode="nearest")
    half = ndimage.zoom(scatter, (37 / len(keys), 1, 1), order=1)
    signal += np.concatenate([half, half[-2:0:-1, :, ::-1]])
    # The open beam has a million photons a pixel in the middle, which are taken to count alike.
    scale = 1e6 / flat.max()
    signal, flat = (
        np.random.default_rng(0).poisson(scale * signal),
        np.tile(scale * flat, (24, 1)).astype("f4"),
    )
    scan = Scan(dpt.counts_to_depths(signal, flat), tuple(views), signal.astype("f4"), flat)
    grid, start = centred_grid((1, 90, 90), (4, 4, 4)), time.process_time()
    corrected = correct_scan(scan, spectrum=TUBE)
    print(f"Chest, in {time.process_time() - start:.0f} s of CPU time:\n{corrected}")
    truth, (y, x) = in_hu(CHEST, grid)[0], 4 * np.indices((90, 90)) - 178
    places = {"heart": (5, -35), "mediastinum": (0, 28), "front wall": (0, -88), "back": (42, 78)}
    for name, given in (("As measured", scan), ("Corrected", corrected)):
        errors = reconstruct_hu(given, grid)[0] - truth
        means = (
            f"{place} {errors[np.hypot(x - a, y - b) < 10].mean():+.0f}" for place, (a, b) in places.items()
        )
        print(f"{name}, error in HU: {', '.join(means)}")


def reduce_by_nmar(depths, views, grid):
    """Normalised metal artefact reduction: interpolate the depths over those of a prior of three classes."""
    water = per_mm("water", MEAN_KEV)

    def project(values):
        return dpt.render(dpt.Volume(np.float32(values), grid, "per_mm"), views)

    def interpolate(images):
        filled, columns = images.copy(), np.arange(images.shape[2])
        for line, is_behind in zip(
            filled.reshape(-1, len(columns)), shadow.reshape(-1, len(columns)), strict=True
        ):
            line[is_behind] = np.interp(columns[is_behind], columns[~is_behind], line[~is_behind])
        return filled

    shadow = project(ndimage.binary_dilation(dpt.reconstruct(depths, views, grid).values > 6 * water)) > 0
    first = ndimage.gaussian_filter(dpt.reconstruct(interpolate(depths), views, grid).values, 1)
    prior = project(np.select([first < water / 2, first < 1.3 * water], [0, water], first)) + 1e-3
    return Scan(np.float32(interpolate(depths / prior) * prior), tuple(views))


def hips():
    views = circular_views(np.arange(0, 360, 1.0), shape=(1, 256), spacing_mm=(2.3, 2.3), **DISTANCES)
    grid, lengths = centred_grid((1, 256, 256), (1.5,) * 3), np.linspace(0, 2000, 2000)
    truth = in_hu(PELVIS, grid)
    is_soft = ndimage.binary_erosion((np.abs(truth) < 100)[0] & (in_hu(HIPS, grid)[0] == -1000), iterations=3)
    of_water = -np.log(np.exp(-np.outer(lengths, per_mm("water", ENERGIES))) @ SIGNAL / SIGNAL.sum())
    for metal in ("Ti", "Co"):
        expected = 1e6 * transmit(views, [(PELVIS, "bone"), (HIPS, metal)], SIGNAL / SIGNAL.sum())
        depths = dpt.counts_to_depths(np.random.default_rng(0).poisson(expected), 1e6)
        linear = np.float32(np.interp(depths, of_water, lengths) * per_mm("water", MEAN_KEV))
        scans = {
            "linearised for water": Scan(linear, tuple(views)),
            "NMAR": reduce_by_nmar(linear, views, grid),
            "correct_scan": correct_scan(depths, views, spectrum=TUBE, skip="scatter"),
        }
        alone = 1e6 * transmit(views, [(PELVIS, "bone")], SIGNAL / SIGNAL.sum())
        alone = dpt.counts_to_depths(np.random.default_rng(0).poisson(alone), 1e6)
        scans["the same without metal"] = correct_scan(alone, views, spectrum=TUBE, only="hardening")
        errors = {name: (reconstruct_hu(scan, grid) - truth)[0][is_soft] for name, scan in scans.items()}
        sizes = (f"{name} {np.sqrt(np.mean(error**2)):.1f}" for name, error in errors.items())
        print(f"Two hips of {metal}, RMS error in soft tissue in HU: {', '.join(sizes)}", flush=True)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("cases", nargs="*", default=["chest", "hips"])
    arguments = options.parse_args()
    print_header("Patients' scans", "cpu")
    warnings.simplefilter("ignore", Notice)
    for case in arguments.cases:
        {"chest": chest, "hips": hips}[case]()
