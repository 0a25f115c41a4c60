"""Filtered back projection of helices, laminography and stacked scans, on the exact chords through balls."""

import warnings
from functools import partial

import numpy as np
from measuring import alternate, parser, print_header
from scipy import ndimage

import dpt
from dpt.geometry import circular_views, helical_views
from dpt.volumes import GridSpec

MU = 0.02
# A pixel is 1 mm at the axis, so a detector of n rows is n mm high there.
SCANNER = {"source_to_isocentre_mm": 400, "source_to_detector_mm": 700, "spacing_mm": (1.75, 1.75)}
DETECTORS = {"flat": {}, "curved": {"detector_radius_mm": 700}}


def centred_grid(shape):
    return GridSpec(shape, (1, 1, 1), -np.subtract(shape[::-1], 1) / 2)


def draw_balls(random, radius, count):
    """Return (centre, radius, attenuation) of one large ball and of smaller ones inside it."""
    centres, radii = (
        random.uniform(-0.45, 0.45, (count, 3)) * radius,
        random.uniform(0.06, 0.2, count) * radius,
    )
    return [
        (np.zeros(3), radius, MU),
        *zip(centres, radii, random.choice([-0.5, 0.5], count) * MU, strict=True),
    ]


def chords(views, balls):
    images = np.zeros((len(views), *views[0].shape), np.float32)
    for image, view in zip(images, views, strict=True):
        starts, rays = view.rays(*np.ogrid[: view.shape[0], : view.shape[1]])
        rays = (rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.float32)
        for centre, radius, mu in balls:
            offset = (starts[0, 0] - centre).astype(np.float32)
            image += 2 * mu * np.sqrt(np.maximum(radius**2 - offset @ offset + (rays @ offset) ** 2, 0))
    return images


def distances(grid, centre):
    z, y, x = np.ogrid[tuple(map(slice, grid.shape))]
    return np.sqrt(
        sum(
            (index + first - at) ** 2
            for index, first, at in zip((x, y, z), grid.origin_mm, centre, strict=True)
        )
    )


def errors(volume, balls):
    """Return the errors inside the large ball, 3 voxels or more from every edge, as shares of its value."""
    gaps = [distances(volume.grid, centre) - radius for centre, radius, _ in balls]
    truth = sum(mu * (gap < 0) for gap, (_, _, mu) in zip(gaps, balls, strict=True))
    return np.ma.masked_array((volume.values - truth) / MU, (np.abs(gaps) < 3).any(axis=0) | (gaps[0] > 0))


def helix(pitch, rows, columns, length_mm, step_deg, **options):
    angles = np.arange(0, 360 * length_mm / (pitch * rows), step_deg)
    return helical_views(angles, rise_per_turn_mm=pitch * rows, shape=(rows, columns), **SCANNER, **options)


def measure_helices(random, device):
    grid, balls = centred_grid((80, 160, 160)), draw_balls(random, 75, 5)
    for name, options in DETECTORS.items():
        for pitch, rows in ((0.5, 32), (0.8, 32), (1.0, 32), (1.4, 32), (1.0, 256)):
            views = helix(pitch, rows, 176, 84 + 1.2 * rows, 1.5, **options)
            found = errors(dpt.reconstruct(chords(views, balls), views, grid, device=device), balls)
            # A band goes round with the source, so each quadrant's profile is looked at on its own.
            profiles = found.reshape(80, 2, 80, 2, 80).mean(axis=(2, 4)).reshape(80, 4)
            phases = np.exp(2j * np.pi * np.outer([1, 2], np.arange(80)) / (rows * pitch))
            bands = 2 * np.abs(phases @ (profiles - profiles.mean(axis=0)).filled(0)).max() / 80
            rms = np.sqrt(np.mean(found**2))
            print(f"Helix, {name}, {rows} rows, pitch {pitch}: RMS {rms:.2%}, bands {bands:.3%}")


def measure_laminography(random, device):
    views = circular_views(np.arange(0, 360, 1.5), shape=(96, 128), tilt_deg=30, **SCANNER)
    grid, places = (
        centred_grid((32, 96, 96)),
        np.array(np.meshgrid([-24, 0, 24], [-24, 0, 24], [0])).reshape(3, -1).T,
    )
    beads = [(place + random.uniform(-4, 4, 3), 2.5, MU) for place in places]
    values = np.maximum(dpt.reconstruct(chords(views, beads), views, grid, device=device).values - MU / 3, 0)
    found = [ndimage.center_of_mass(values * (distances(grid, centre) < 6))[::-1] for centre, _, _ in beads]
    misses = np.linalg.norm(np.add(found, grid.origin_mm) - [centre for centre, _, _ in beads], axis=1)
    print(f"Laminography at 30 degrees: the worst of {len(beads)} beads is {misses.max():.3f} voxel off")


def measure_stacks(random, device):
    def stack(errors_mm):
        places = np.outer([-1, 0, 1], (0, 0, 40)) + errors_mm
        circles = (
            circular_views(np.arange(0, 360, 1.5), shape=(64, 144), isocentre_mm=p, **SCANNER) for p in places
        )
        return [view for circle in circles for view in circle]

    grid, balls = centred_grid((96, 128, 128)), draw_balls(random, 60, 12)
    true = stack([(2, 0, 2), (0, 0, 0), (0, -2, -2)])
    clean = chords(true, balls)
    noisy = clean + random.normal(0, 0.02, clean.shape).astype(np.float32)
    with warnings.catch_warnings(action="ignore"):
        quiet, known, found = (
            dpt.reconstruct(depths, views, grid, device=device).values
            for depths, views in ((clean, true), (noisy, true), (noisy, stack(0)))
        )
    inside = distances(grid, (0, 0, 0)) < 64
    noise, seam = (np.ma.masked_array(v - known, ~inside).std(axis=(1, 2)) / MU for v in (quiet, found))
    print(f"Stacks 2 pixels off: seam {seam.max():.2%} RMS in the worst slice, noise {noise.min():.1%}")


def measure_speed(rows, slices, device):
    """Time a circle and helices on one detector. An update is one voxel in one view whose cone holds it."""
    scans = {"circle": (circular_views(np.arange(360), shape=(rows, 256), **SCANNER), rows)}
    for name, options in DETECTORS.items():
        for pitch in (0.5, 1.4):
            scans[f"{name} helix, pitch {pitch}"] = helix(pitch, rows, 256, slices, 1, **options), slices
    calls, updates = {}, {}
    for name, (views, height) in scans.items():
        depths, grid = np.full((len(views), rows, 256), 0, np.float32), centred_grid((height, 256, 256))
        ends = np.clip(
            [view.source_mm[2] + np.array([-rows, rows]) / 2 for view in views], -height / 2, height / 2
        )
        updates[name] = 256**2 * np.array([np.ptp(ends, axis=1).sum(), len(views) * height])
        calls[name] = partial(dpt.reconstruct, depths, views, grid, device=device)
    rates = {name: updates[name] / seconds for name, seconds in alternate(calls, 3).items()}
    for name, rate in rates.items():
        in_cone, in_grid = rate / rates["circle"]
        shares = f"{in_cone:.2f} of the circle's; {in_grid:.2f} by views times voxels"
        print(f"{rows} rows, {name}: {rate[0] / 1e9:.2f} G updates/s, {shares}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=("accuracy", "speed"))
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    print_header("Helices, laminography and stacks", arguments.device)
    if arguments.only != "speed":
        for measure in (measure_helices, measure_laminography, measure_stacks):
            measure(np.random.default_rng(arguments.seed), arguments.device)
    if arguments.only != "accuracy":
        measure_speed(64, 256, arguments.device)
        measure_speed(256, 384, arguments.device)
