"""The iterative methods on random ellipsoids, whose rays' chords are exact: speed, weight and error bars.

slice    `poisson` on 512² from 360 views, to within 1% of its minimum, against svmbir
cube     `poisson` on 256³ from 120 views. It also runs on earlier releases, for comparison
weight   the error with the weight that held-out views choose, over that with the best weight
measure  how often a region's true mean lies within two stated sigmas
slabs    each method in slabs, against the whole grid
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import alternate, parser, print_header

import dpt
from dpt.geometry import circular_views
from dpt.volumes import GridSpec

WIDTH_MM, BODY_PER_MM = 200.0, 0.02


def make_balls(seed, flat):
    """Return the centre, the radius and the added attenuation of a body and of its inserts."""
    random, balls = np.random.default_rng(seed), [(np.zeros(3), 85.0, BODY_PER_MM)]
    while len(balls) < 9:
        centre, radius = random.uniform(-45, 45, 3) * (1, 1, not flat), random.uniform(5, 18)
        if all(np.linalg.norm(centre - other) > radius + reach + 2 for other, reach, _ in balls[1:]):
            balls.append((centre, radius, BODY_PER_MM * random.choice([-0.6, -0.2, 0.1, 0.3, 1.0])))
    return balls


def measure_distances(grid, centre):
    z, y, x = (
        (np.arange(size) * step + first - middle).astype(np.float32) ** 2
        for size, step, first, middle in zip(
            grid.shape, grid.spacing_mm[::-1], grid.origin_mm[::-1], centre[::-1], strict=True
        )
    )
    return np.sqrt(z[:, None, None] + y[:, None] + x)


def make_scan(side, count, photons, seed, *, flat=True):
    """Return the arguments of `reconstruct`, the true volume and the balls. A pixel averages two rays."""
    step, balls, rows = WIDTH_MM / side, make_balls(seed, flat), 1 if flat else side
    grid = GridSpec((rows, side, side), (step,) * 3, -step * (np.array([side, side, rows]) - 1) / 2)
    cone = {"source_to_isocentre_mm": 800, "source_to_detector_mm": 1200, "spacing_mm": (1.5 * step,) * 2}
    beam = {"parallel": True, "spacing_mm": (step, step)} if flat else cone
    views = circular_views(np.arange(count) * (180 if flat else 360) / count, shape=(rows, side), **beam)
    depths, pixels = np.zeros((count, rows, side), np.float32), np.indices((rows, side))
    for image, view in zip(depths, views, strict=True):
        for offset in (-0.25, 0.25):
            starts, rays = view.rays(pixels[0], pixels[1] + offset)
            rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
            squares, along = np.sum(starts**2, axis=-1), np.sum(starts * rays, axis=-1)
            for centre, radius, added in balls:
                missed_by = squares - 2 * starts @ centre + centre @ centre - (along - rays @ centre) ** 2
                image += added * np.sqrt(np.maximum(radius**2 - missed_by, 0))
    truth = sum(
        added * np.clip((radius - measure_distances(grid, centre)) / step + 0.5, 0, 1)
        for centre, radius, added in balls
    )
    counts = np.random.default_rng(seed).poisson(photons * np.exp(-depths)).astype(np.float32)
    return (
        {"depths": None, "views": views, "grid": grid, "counts": counts, "open_beam": photons},
        truth,
        balls,
    )


def distance(values, reference):
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))


def against_svmbir(device):
    import svmbir

    scan, truth, _ = make_scan(512, 360, 1e4, seed=1)
    solve = partial(dpt.reconstruct, **scan, method="poisson", regularisation=2, device=device)
    minimum, gaps = solve(iterations=100).values, []
    converged = solve(callback=lambda progress: gaps.append(distance(progress.volume().values, minimum)))
    passes = 1 + next(index for index, gap in enumerate(gaps) if gap < 0.01)
    depths, step = np.log(1e4 / np.maximum(scan["counts"], 0.5)), WIDTH_MM / 512
    settings = {"weight_type": "transmission", "num_threads": dpt.get_num_threads(), "verbose": 0}
    peer = partial(svmbir.recon, depths, np.radians(np.arange(360) / 2), **settings)
    # Its axes are another way round.
    theirs = peer()[0] / step
    error = min(
        distance(np.rot90(each, turns), truth[0]) for each in (theirs, theirs.T) for turns in range(4)
    )
    chosen = partial(solve, regularisation=None)
    calls = {"1%": partial(solve, iterations=passes), "converged": solve, "chosen": chosen, "svmbir": peer}
    seconds = alternate(calls, rounds=3)
    print(f"svmbir: {seconds['svmbir']:.2f} s, error {error:.2%}")
    rows = {
        "1%": (f"within 1% of the minimum, {passes} passes", solve(iterations=passes)),
        "converged": (f"until converged, {len(gaps)} passes, {gaps[-1]:.2%} from the minimum", converged),
        "chosen": ("with the weight chosen", chosen()),
    }
    for name, (label, volume) in rows.items():
        speed = seconds["svmbir"] / seconds[name]
        print(f"dpt {label}: {seconds[name]:.2f} s, {speed:.1f}x, error {distance(volume.values, truth):.2%}")


def cube(device):
    scan, truth, _ = make_scan(256, 120, 1e4, seed=1, flat=False)
    small = make_scan(16, 10, 1e4, seed=2, flat=False)[0]
    dpt.reconstruct(**small, method="poisson", regularisation=1, device=device)
    for factor in (1, None)[: 1 + hasattr(dpt, "measure")]:
        passes, start = [], time.perf_counter()
        volume = dpt.reconstruct(
            **scan, method="poisson", regularisation=factor, device=device, callback=passes.append
        )
        seconds, error = time.perf_counter() - start, distance(volume.values, truth)
        print(
            f"regularisation={factor}: {seconds:.1f} s, {len(passes)} passes, error {error:.2%}", flush=True
        )


def weight(device):
    cases = [(192, 144, 1e3), (192, 144, 1e4), (192, 144, 1e5), (192, 45, 1e4), (256, 360, 300)]
    for seed, (side, count, photons) in enumerate([*cases, (160, 30, 1e3), (56, 60, 1e3), (56, 60, 1e4)], 40):
        scan, truth, _ = make_scan(side, count, photons, seed, flat=side > 64)
        for method in ("tv", "poisson"):
            solve = partial(dpt.reconstruct, **scan, method=method, device=device)
            errors = {
                f: distance(solve(regularisation=f).values, truth) for f in 2 ** np.arange(-0.5, 3.6, 0.5)
            }
            least, best = min(errors.values()), min(errors, key=errors.get)
            chosen = distance(solve().values, truth)
            print(
                f"{truth.shape} from {count} views of {photons:g} photons, {method}: best factor {best:.2g}; "
                f"error over its error: chosen {chosen / least:.3f}, factor 1 {errors[1] / least:.2f}",
                flush=True,
            )


def error_bars(device):
    from dpt._scan import as_scan

    for count, photons in ((180, 1e4), (180, 300), (45, 1e5), (45, 1e4), (45, 1e3)):
        errors, sigmas, plain = [], [], []
        for seed in range(50, 62):
            given, truth, balls = make_scan(128, count, photons, seed)
            grid = given.pop("grid")
            scan = as_scan(**given)
            volume = dpt.reconstruct(scan, grid, method="poisson", device=device)
            regions = np.array([measure_distances(grid, centre) < radius - 2 for centre, radius, _ in balls])
            found, means = (
                dpt.measure(scan, volume, regions, device=device),
                [truth[r].mean() for r in regions],
            )
            errors += [*(found.mean - means)]
            sigmas += [*found.standard_error]
            plain += [
                volume.values[region].mean() - mean for region, mean in zip(regions, means, strict=True)
            ]
        errors, sigmas, plain = np.abs([errors, sigmas, plain])
        within, ratio = np.mean(errors < 2 * sigmas), np.linalg.norm(sigmas) / np.linalg.norm(errors)
        print(
            f"{count} views of {photons:g} photons, {len(errors)} regions: {within:.0%} within two sigmas, "
            f"which are {ratio:.2f}x the RMS error; of the plain means, {np.mean(plain < 2 * sigmas):.0%}",
            flush=True,
        )


# A grid that needs slabs is large, so it gets a coarser pass, and its weight is chosen on a sample.
@mock.patch.multiple("dpt._reconstruction.iterative.method", choose_coarsening=lambda *_: 2, _SAMPLE_VOXELS=0)
def slabs(device):
    from dpt._reconstruction.memory import Budget

    scan = make_scan(56, 60, 1e4, seed=30, flat=False)[0]
    for method in ("cgls", "sart", "tv", "poisson"):
        needed, differences = [], []

        def note(_, needs, share=1.0, needed=needed):
            needed.append(needs.on_device)

        with mock.patch.object(Budget, "find_shortage", note):
            whole = dpt.reconstruct(**scan, method=method, device=device).values
        for share in (0.85, 0.7):
            most = share * max(needed)

            def refuse(_, needs, share_of_free=1.0, most=most):
                return "needs more" if needs.on_device > most else None

            with mock.patch.object(Budget, "find_shortage", refuse), tempfile.TemporaryDirectory() as folder:
                saved = dpt.reconstruct_to_file(
                    **scan, method=method, device=device, path=Path(folder) / "a.nii"
                )
                differences.append(
                    f"{distance(dpt.load_volume(saved.path).values, whole):.2%} in {share:.0%}"
                )
        print(f"{method}: {' and '.join(differences)} of the memory", flush=True)


if __name__ == "__main__":
    parts = {"slice": against_svmbir, "cube": cube, "weight": weight, "measure": error_bars, "slabs": slabs}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    arguments = options.parse_args()
    print_header("Iterative methods", arguments.device, "svmbir")
    for part in arguments.parts or parts:
        print(f"\n## {part}")
        parts[part](arguments.device)
