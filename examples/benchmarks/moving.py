"""`dpt.reconstruct_moving` on a one-minute scan of a chest that breathes irregularly.

The motion is no spline and has no low rank: the organs slide inside the ribs, and each place lags by its own
time. The images are marched through the moving CT by the kernel below, and have photon noise.
"""

import pickle
import time
from pathlib import Path

import numpy as np
import warp as wp
from measuring import parser, print_header
from registration_scenes import load_chest
from scipy import ndimage

import dpt

LOWER_LOBES, ORGANS = (11, 14), [*range(1, 25), *range(51, 69)]
RADIUS_MM, PHOTONS, SECONDS, TICKS, STEP_MM = 11, 1e5, 60, 50, 1.5
TISSUE = 0.02
KINDS = ("breathing", "shrunk", "still", "few breaths", "other anatomy")


@wp.kernel(enable_backward=False)
def march(
    values: wp.array3d[float],
    motion: wp.array3d[wp.vec4],
    signal: wp.array[float],
    tick: int,
    to_voxels: wp.mat33,
    source: wp.vec3,
    steps: wp.array[wp.vec3],
    depths: wp.array[float],
):
    ray, total = wp.tid(), float(0)
    for index in range(int(500.0 / STEP_MM)):
        p = source + steps[ray] * (750.0 / STEP_MM + float(index))
        last = wp.vec3(float(values.shape[2] - 1), float(values.shape[1] - 1), float(values.shape[0] - 1))
        if wp.min(p) >= 0.0 and wp.min(last - p) > 0.0:
            m = motion[int(p[2]), int(p[1]) // 2, int(p[0]) // 2]
            now, later = signal[tick - int(m[3])], signal[tick - 2 * int(m[3])]
            p += to_voxels * wp.vec3(m[0] * later, m[1] * later, m[2] * now)
            p = wp.min(wp.max(p, wp.vec3(0.0)), last - wp.vec3(0.001))
            i, j, k = int(p[0]), int(p[1]), int(p[2])
            x, y, z = p[0] - float(i), p[1] - float(j), p[2] - float(k)
            for up in range(2):
                near = wp.lerp(values[k + up, j, i], values[k + up, j, i + 1], x)
                far = wp.lerp(values[k + up, j + 1, i], values[k + up, j + 1, i + 1], x)
                total += wp.lerp(near, far, y) * wp.where(up == 1, z, 1.0 - z)
    depths[ray] = total * STEP_MM


def make_signal(rng, period):
    """Return the depth of breath in mm at each tick: 10 to 20 mm a breath, on a drifting baseline."""
    times, count = np.arange((SECONDS + 4) * TICKS) / TICKS, 40
    phase = np.interp(times, np.cumsum(period * rng.uniform(0.7, 1.3, count)) - 2 * period, np.arange(count))
    drift = 1.5 * np.sin(times / 9 + rng.uniform(0, 6))
    return rng.uniform(10, 20, count)[phase.astype(int)] * np.sin(np.pi * phase) ** 4 + drift


def make_case(data, kind, seed, count):
    """Return the depths, the views, the prior, the tumour's centre in it, its path, and the signal."""
    (chest, labels), rng = load_chest(data), np.random.default_rng(seed)
    grid, labels = chest.grid, labels[:, ::2, ::2]
    to_voxels, pitch = np.linalg.inv(grid.affine[:3, :3]), np.multiply(grid.spacing_mm[::-1], (1, 2, 2))
    places = np.float32(
        np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) @ grid.affine[:3, :3].T + grid.origin_mm
    )
    coarse = places[:, ::2, ::2]
    centre = rng.choice(coarse[ndimage.distance_transform_edt(np.isin(labels, LOWER_LOBES), pitch) > 18])
    inside = ndimage.gaussian_filter(np.float32(np.isin(labels, ORGANS)), 12 / pitch) > 0.35
    height = (coarse[..., 2].max() - coarse[..., 2]) / np.ptp(coarse[..., 2])
    forward = (coarse[..., 1].max() - coarse[..., 1]) / np.ptp(coarse[..., 1])
    down = ndimage.gaussian_filter(np.float32(inside), 5 / pitch) * np.minimum(1.6 * height, 1)
    sideways = -0.1 * down * np.tanh((coarse[..., 0] - grid.centre_mm[0]) / 60)
    motion = np.stack([sideways, 0.35 * forward, down, TICKS * 0.4 * forward], -1)
    signal = make_signal(rng, 25 if kind == "few breaths" else 4) * (kind != "still")
    ticks = np.linspace(2 * TICKS, (2 + SECONDS) * TICKS, count).astype(int)

    def with_tumour(radius):
        share = np.clip(0.5 + (radius - np.linalg.norm(places - centre, axis=-1)) / 1.5, 0, 1)
        return np.float32(chest.attenuation() * (1 - share) + TISSUE * share)

    prior = with_tumour(RADIUS_MM)
    patient = with_tumour(RADIUS_MM * (2 / 3) ** (1 / 3)) if kind == "shrunk" else prior
    isocentre = (*grid.centre_mm[:2], centre[2] + 10)
    distances = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
    views = dpt.geometry.circular_views(
        np.arange(count) * 360 / count,
        shape=(112, 192),
        spacing_mm=(3, 3),
        isocentre_mm=isocentre,
        **distances,
    )
    arrays = [
        wp.array(a, kind, device="cpu") for a, kind in ((patient, float), (motion, wp.vec4), (signal, float))
    ]
    depths, out = [], wp.empty(112 * 192, float, device="cpu")
    for view, tick in zip(views, ticks, strict=True):
        rays = view.rays(*np.indices(view.shape))[1].reshape(-1, 3)
        steps = wp.array(
            STEP_MM * rays / np.linalg.norm(rays, axis=1)[:, None] @ to_voxels.T, wp.vec3, device="cpu"
        )
        source = wp.vec3(*to_voxels @ np.subtract(view.source_mm, grid.origin_mm))
        wp.launch(
            march, out.size, [*arrays, int(tick), wp.mat33(to_voxels), source, steps, out], device="cpu"
        )
        depths.append(
            -np.log(rng.poisson(PHOTONS * np.exp(-out.numpy())).clip(1) / PHOTONS).reshape(view.shape)
        )
    path = np.tile(centre, (count, 1)).astype(float)
    for _ in range(20):
        indices = ((path - grid.origin_mm) @ to_voxels.T / (2, 2, 1) - 0.5).T[::-1]
        *shift, lag = (ndimage.map_coordinates(motion[..., k], indices, order=1) for k in range(4))
        path = centre - np.transpose(shift) * signal[ticks[:, None] - lag.astype(int)[:, None] * [2, 2, 1]]
    return (
        np.float32(depths),
        views,
        dpt.Volume(prior, grid, "per_mm"),
        centre,
        path,
        signal[ticks - int(lag.mean())],
    )


def load_case(data, kind, seed, count, cache):
    if kind == "other anatomy":
        depths, views, prior, *truth = load_case(data, "breathing", seed, count, cache)
        return depths, views, dpt.Volume(prior.values[:, :, ::-1].copy(), prior.grid, "per_mm"), *truth
    file = cache and cache / f"{kind}_{seed}_{count}.pickle"
    if file and file.exists():
        return pickle.loads(file.read_bytes())
    case = make_case(data, kind, seed, count)
    if file:
        file.write_bytes(pickle.dumps(case))
    return case


def measure_tumour(volume, near):
    """Return the centre and the volume of what is denser than half of tissue and lung, round a point."""
    offsets = np.moveaxis(np.mgrid[-15:15.1:0.5, -15:15.1:0.5, -15:15.1:0.5], 0, -1)
    points = near + offsets[np.linalg.norm(offsets, axis=-1) < RADIUS_MM + 3]
    indices = (points - volume.grid.origin_mm) @ np.linalg.inv(volume.grid.affine[:3, :3]).T
    is_dense = ndimage.map_coordinates(volume.values, indices.T[::-1], order=1) > 0.6 * TISSUE
    return points[is_dense].mean(0), is_dense.sum() / 8


def report(case, kind, has_prior, voxel_mm, **options):
    depths, views, prior, centre, path, signal = case
    grid, began = dpt.grid_for(views, voxel_mm=voxel_mm), time.perf_counter()
    result = dpt.reconstruct_moving(depths, views, grid, prior=prior if has_prior else None, **options)
    seconds = time.perf_counter() - began
    found, size = measure_tumour(result.volume(), path.mean(0))
    points = np.array(
        [result.map_points([centre if has_prior else found], view)[0] for view in range(len(views))]
    )
    errors = [np.sqrt(np.square(each - path).sum(1).mean()) for each in (path.mean(0), points)]
    true_size = 4 / 3 * np.pi * RADIUS_MM**3 * (2 / 3 if kind == "shrunk" else 1)
    agreement = (
        f"{np.corrcoef(signal, result.breathing)[0, 1]:.4f}"
        if result.breathing.any() and signal.any()
        else ""
    )
    cells = (
        kind,
        "yes" if has_prior else "no",
        agreement,
        *(f"{e:.2f} mm" for e in errors),
        f"{size / true_size:.2f}",
    )
    print(f"| {' | '.join(cells)} | {seconds:.0f} s | {result.trusted}: {result.reason} |", flush=True)
    return result


if __name__ == "__main__":
    options = parser(__doc__.splitlines()[0])
    options.add_argument("--seed", type=int, default=100)
    options.add_argument("--views", type=int, default=300)
    options.add_argument("--voxel", type=float, default=2.0, help="in mm")
    options.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options.add_argument("--priors", nargs="+", choices=("yes", "no"), default=("yes", "no"))
    options.add_argument("--cache", type=Path, help="a folder that keeps the cases between runs")
    arguments = options.parse_args()
    if arguments.data is None:
        raise SystemExit("This benchmark needs the labelled chest CT: pass --data.")
    print_header("A breathing chest", arguments.device)
    print(
        "| Scan | Prior | Signal | Tumour, if still | Tumour | Its volume | Time | Trusted |\n"
        + "|---" * 8
        + "|"
    )
    for kind in arguments.kinds:
        case = load_case(arguments.data, kind, arguments.seed, arguments.views, arguments.cache)
        for prior in arguments.priors:
            report(case, kind, prior == "yes", arguments.voxel, device=arguments.device)
