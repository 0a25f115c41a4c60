"""Filtered back projection: a parallel beam against algotom, a cone beam against RTK, and ordinary scans."""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import workloads
from measuring import alternate, parser, print_header
from reconstruction import RtkScan, correlation
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import circular_views, pack_views, unpack_views
from dpt.volumes import GridSpec

SIDE, VIEWS, SLICES = 2048, 1500, 16
# Rods along the axis: x, y and radius as shares of the field's radius, and the attenuation added in 1/mm.
RODS = [(0, 0, 0.9, 1e-3), (0.3, 0.2, 0.25, 5e-4), (-0.5, 0.1, 0.1, -6e-4), (0.1, -0.6, 0.03, 1e-3)]


def centred_grid(shape, spacing_mm=1.0):
    return GridSpec(shape, (spacing_mm,) * 3, -spacing_mm * (np.array(shape[::-1]) - 1) / 2)


def rod_scan(slices):
    """Return exact depths, views and a grid, for pixels and voxels of 1 mm."""
    angles = np.arange(VIEWS) * 180 / VIEWS
    views = circular_views(angles, shape=(slices, SIDE), spacing_mm=(1, 1), parallel=True)
    across, columns = np.array([view.u[:2] for view in views]), np.arange(SIDE) - (SIDE - 1) / 2
    sinogram = sum(
        2
        * mu
        * np.sqrt(np.maximum((radius * SIDE / 2) ** 2 - (columns - (across @ [[x], [y]]) * SIDE / 2) ** 2, 0))
        for x, y, radius, mu in RODS
    )
    return np.repeat(np.float32(sinogram)[:, None], slices, 1), views, centred_grid((slices, SIDE, SIDE))


def rod_errors(image):
    """Return the RMS error over the field of view, and from 3 pixels off the edges, as shares of the body."""
    y, x = (index - (SIDE - 1) / 2 for index in np.ogrid[:SIDE, :SIDE])
    gaps = [np.hypot(x - a * SIDE / 2, y - b * SIDE / 2) - radius * SIDE / 2 for a, b, radius, _ in RODS]
    truth = sum(np.clip(0.5 - gap, 0, 1) * rod[3] for gap, rod in zip(gaps, RODS, strict=True))
    errors, seen = (image - truth) / RODS[0][3], np.hypot(x, y) < 0.98 * SIDE / 2
    return [np.sqrt(np.mean(errors[where] ** 2)) for where in (seen, seen & (np.abs(gaps).min(0) > 3))]


def save_data_exchange(path, depths):
    with h5py.File(path, "w") as file:
        file["exchange/data"] = np.uint16(np.round(100 + 50000 * np.exp(-depths)))
        file["exchange/data_white"] = np.full((4, *depths.shape[1:]), 50100, np.uint16)
        file["exchange/data_dark"] = np.full((4, *depths.shape[1:]), 100, np.uint16)
        file["exchange/theta"] = np.arange(VIEWS) * 180 / VIEWS


def parallel(arguments):
    """algotom is slow, so it gets one slice for each thread. The direct method gets all of them."""
    from algotom.rec.reconstruction import dfi_reconstruction

    scan, threads, images = rod_scan(SLICES), dpt.get_num_threads(), {}

    def ours(name, backend):
        images[name] = dpt.reconstruct(*scan, device=arguments.device, backend=backend).values[0].copy()

    def algotom():
        options = {"angles": np.arange(VIEWS) * np.pi / VIEWS, "filter_name": None, "apply_log": False}
        slices = dfi_reconstruction(scan[0][:, :threads], (SIDE - 1) / 2, ncore=threads, **options)
        images["algotom"] = slices[::-1, 0]

    calls = {"dpt": lambda: ours("dpt", None), "direct": lambda: ours("direct", "simd"), "algotom": algotom}
    seconds = alternate(calls, rounds=arguments.rounds)
    each = {name: time / (threads if name == "algotom" else SLICES) for name, time in seconds.items()}
    print(
        "\n| Method | A slice | Times algotom's rate | RMS error | Away from edges |\n|---|---|---|---|---|"
    )
    for name, time in each.items():
        errors = " | ".join(f"{error:.3%}" for error in rod_errors(images[name]))
        print(f"| {name} | {time:.3f} s | {each['algotom'] / time:.1f} | {errors} |")


def files(arguments):
    """From 16-bit counts in HDF5 to a TIFF, beside the same scan from NumPy to NumPy."""
    # pip compiles what it installs, but a checkout under PYTHONDONTWRITEBYTECODE is compiled at every start.
    compileall.compile_dir(dpt.__path__[0], quiet=1)
    scan = rod_scan(arguments.slices)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "scan.h5", Path(folder) / "volume.tif"
        save_data_exchange(source, scan[0])

        def from_python():
            result.unlink(missing_ok=True)
            with dpt.io.open_scan(source, spacing_mm=(1, 1)) as opened:
                dpt.reconstruct_to_file(
                    opened.depths, opened.views, scan[2], path=result, device=arguments.device
                )

        def from_the_command():
            result.unlink(missing_ok=True)
            command = ["reconstruct", source, "-o", result, "--pixel-size", "1", "--device", arguments.device]
            subprocess.run([sys.executable, "-m", "dpt", *command], check=True, capture_output=True)

        calls = {
            "In memory": lambda: dpt.reconstruct(*scan, device=arguments.device),
            "reconstruct_to_file": from_python,
            "dpt reconstruct": from_the_command,
        }
        seconds = alternate(calls, rounds=arguments.rounds)
    print(f"\n| {arguments.slices} slices | A slice | Share of the rate in memory |\n|---|---|---|")
    for name, time in seconds.items():
        print(f"| {name} | {time / arguments.slices:.3f} s | {seconds['In memory'] / time:.2f} |")


def smooth_depths(views):
    rows, columns = np.ogrid[-1 : 1 : views[0].shape[0] * 1j, -1 : 1 : views[0].shape[1] * 1j]
    shifts = 0.2 * np.sin(np.linspace(0, 2 * np.pi, len(views), endpoint=False))
    return np.array([np.float32(np.exp(-20 * (rows**2 + (columns - shift) ** 2))) for shift in shifts])


def compare_cone(side, count, every, arguments):
    """RTK gets only some of the views, so the two are compared by their updates a second."""
    grid = centred_grid((side,) * 3, 256 / side)
    views, volumes = workloads.orbit(grid, count, side, 256 * 1.6), {}
    depths = smooth_depths(views)
    few, seen = (depths[::every], views[::every], grid), (slice(side // 4, -side // 4),) * 3
    peer = RtkScan(*few)
    calls = {
        "dpt": lambda: dpt.reconstruct(depths, views, grid, device=arguments.device),
        "RTK": lambda: volumes.update(RTK=peer.fdk()),
    }
    ours, theirs = alternate(calls, rounds=arguments.rounds).values()
    agreement = correlation(dpt.reconstruct(*few, device=arguments.device).values[seen], volumes["RTK"][seen])
    assert agreement > 0.999, agreement
    times = f"{ours:.2f} s, {count} views | {theirs:.1f} s, {count // every} views"
    rates = f"{count * side**3 / ours:.1e} | {every * theirs / ours:.1f}"
    print(f"| {side}³ | {times} | {rates} | {agreement:.6f} |", flush=True)


def cone(arguments):
    print(
        "\n| Voxels | dpt | RTK | dpt's updates a second | Times RTK's | Correlation |\n" + "|---" * 6 + "|"
    )
    for side in arguments.sides:
        compare_cone(side, *((90, 1) if side <= 256 else (360, 6)), arguments)


def turn_detectors(views, roll_deg, tilt_deg):
    turned = []
    for view in views:
        numbers = pack_views(view).reshape(4, 3)
        middle = numbers[1] + (np.subtract(view.shape[::-1], 1) / 2) @ numbers[2:]
        turn = Rotation.from_rotvec(
            roll_deg * np.cross(view.u, view.v) + np.multiply(tilt_deg, view.u), degrees=True
        )
        numbers[1], numbers[2:] = middle + turn.apply(numbers[1] - middle), turn.apply(numbers[2:])
        turned += unpack_views(numbers.ravel(), view)
    return turned


def scans(arguments):
    """Whole calls on 360 views: (voxels, detector, pixels a voxel, roll and tilt in degrees)."""
    cases = {
        "A pixel a voxel": ((200, 300, 300), (200, 300), 1, 0, 0),
        "Half a pixel a voxel": ((200, 300, 300), (100, 150), 0.5, 0, 0),
        "Two pixels a voxel": ((150, 200, 200), (300, 400), 2, 0, 0),
        "Rolled by 0.5°": ((200, 300, 300), (200, 300), 1, 0.5, 0),
        "Rolled by 3°, tilted by 1°": ((200, 300, 300), (200, 300), 1, 3, 1),
        "16 rows": ((16, 700, 700), (16, 700), 1, 0, 0),
        "One row": ((1, 1500, 1500), (1, 1500), 1, 0, 0),
    }
    print("\n| Scan | Voxels | Time | Updates a second |\n|---|---|---|---|")
    for name, (shape, detector, spacing, *turn) in cases.items():
        distances = {"source_to_isocentre_mm": 3 * detector[1], "source_to_detector_mm": 6 * detector[1]}
        views = circular_views(np.arange(360) + 0.3, shape=detector, spacing_mm=(2, 2), **distances)
        scan = smooth_depths(views), turn_detectors(views, *turn), centred_grid(shape, spacing)
        call = {name: lambda scan=scan: dpt.reconstruct(*scan, device=arguments.device)}
        seconds, size = alternate(call, rounds=arguments.rounds)[name], "x".join(map(str, shape[::-1]))
        print(f"| {name} | {size} | {seconds:.2f} s | {360 * scan[2].voxels / seconds:.1e} |", flush=True)


def main():
    parts = {part.__name__: part for part in (parallel, files, cone, scans)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--sides", nargs="+", type=int, default=[256, 512], help="of the cone beam's cubes")
    options.add_argument("--slices", type=int, default=SLICES, help="of the scan that goes from file to file")
    arguments = options.parse_args()
    print_header("Back projection", arguments.device, "algotom", "itk-rtk")
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
