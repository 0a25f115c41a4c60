"""Reconstruction against RTK: speed on the scan workload, quality on the walnut, and peak memory."""

import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
import workloads
from measuring import parser, print_header
from peers import load_rtk, rtk_geometry, rtk_projections, rtk_volume

import dpt
from dpt.geometry import DetectorGeometry
from dpt.io import load_demo_scan, load_scan
from dpt.volumes import GridSpec


class RtkScan:
    """A scan about z, in the frame that RTK's FDK needs and is quickest in: about y, on an upright grid."""

    def __init__(self, depths, views, grid):
        first = views[0]
        up = np.sign(first.v[2])
        hand = np.sign(np.cross(first.u, first.v) @ np.subtract(first.source_mm, first.origin_mm))
        turn = np.array([[1, 0, 0], [0, 0, up], [0, -up * hand, 0]])
        self._depths = depths
        self._views = [
            DetectorGeometry(*(turn @ x for x in (v.source_mm, v.origin_mm, v.u, v.v)), v.spacing_mm, v.shape)
            for v in views
        ]
        (nz, ny, nx), spacing = grid.shape, np.abs(turn) @ grid.spacing_mm
        self._grid = GridSpec((ny, nz, nx), spacing, (grid.corners_mm @ turn.T).min(axis=0) + spacing / 2)
        self._flips = np.s_[:: int(up), :: int(-up * hand)]

    def stage(self, name, start=None):
        itk, rtk = load_rtk()
        values = np.zeros(self._grid.shape, "f4") if start is None else start[self._flips].swapaxes(0, 1)
        volume, projections = rtk_volume(values, self._grid), rtk_projections(self._views, self._depths)
        stage = getattr(rtk, f"{name}ConeBeamReconstructionFilter")[itk.Image[itk.F, 3]].New()
        stage.SetGeometry(rtk_geometry(self._views))
        if name == "FDK":
            stage.SetInput(0, volume)
            stage.SetInput(1, projections)
            return stage
        stage.SetInputVolume(volume)
        stage.SetInputProjectionStack(projections)
        stage.SetForwardProjectionFilter(stage.ForwardProjectionType_FP_JOSEPH)
        stage.SetBackProjectionFilter(stage.BackProjectionType_BP_JOSEPH)
        stage.SetDisableDisplacedDetectorFilter(True)
        return stage

    def result(self, stage):
        stage.Update()
        return np.asarray(load_rtk()[0].array_from_image(stage.GetOutput())).swapaxes(0, 1)[self._flips]

    def fdk(self):
        return self.result(self.stage("FDK"))


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def scan_workload(device):
    mu, grid, views = workloads.scan()
    return dpt.render(dpt.Volume(mu, grid, "per_mm"), views, device=device), views, grid


def cgls(arguments, iterations=3):
    """An iteration is timed from one report of progress to the next, which leaves out the set-up."""
    depths, views, grid = scan_workload(arguments.device)
    stamps = {"dpt": [], "RTK": []}
    ours = dpt.reconstruct(
        *(depths, views, grid),
        method="cgls",
        iterations=iterations,
        callback=lambda _: stamps["dpt"].append(time.perf_counter()),
        device=arguments.device,
    )
    peer = RtkScan(depths, views, grid)
    stage = peer.stage("ConjugateGradient")
    stage.SetNumberOfIterations(iterations)
    stage.AddObserver(load_rtk()[0].IterationEvent(), lambda: stamps["RTK"].append(time.perf_counter()))
    agreement = correlation(ours.values, peer.result(stage))
    assert agreement > 0.99 and len(stamps["RTK"]) == iterations, (agreement, stamps)
    dpt_s, rtk_s = (np.median(np.diff(times)) for times in stamps.values())
    print(f"CGLS: dpt {dpt_s:.2f} s, RTK {rtk_s:.2f} s, {rtk_s / dpt_s:.1f}x; correlation {agreement:.6f}")


def walnut_scan(data):
    """Return depths and views that go once round."""
    if data is None:
        print("No --data folder: using the embedded walnut.")
    scan = load_demo_scan() if data is None else load_scan(data / "scans" / "walnut_cone.npz")
    return scan.depths[:240], scan.views[:240]


def walnut(arguments):
    depths, views = walnut_scan(arguments.data)
    ours = dpt.reconstruct(depths, views, device=arguments.device)
    agreement = correlation(ours.values, RtkScan(depths, views, ours.grid).fdk())
    print(f"Walnut, FDK on {ours.grid.shape}: correlation with RTK {agreement:.6f}")


def rtk_regularised(peer, weight, seconds):
    """Run rounds of conjugate gradients, positivity and TV until `seconds` are used up, or more."""
    values, start, rounds = None, time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        stage = peer.stage("RegularizedConjugateGradient", values)
        stage.SetMainLoop_iterations(1)
        stage.SetCG_iterations(4)
        stage.SetPerformPositivity(True)
        stage.SetPerformTVSpatialDenoising(True)
        stage.SetPerformWaveletsSpatialDenoising(False)
        stage.SetPerformSoftThresholdOnImage(False)
        stage.SetTV_iterations(10)
        stage.SetGammaTV(weight)
        values, rounds = peer.result(stage), rounds + 1
    return values, rounds


def sparse(arguments):
    depths, views = walnut_scan(arguments.data)
    used = np.arange(len(views)) % (len(views) // 30) == 0
    given = depths[used], [view for view, is_used in zip(views, used, strict=True) if is_used]
    others = [view for view, is_used in zip(views, used, strict=True) if not is_used]

    def report(name, values, seconds):
        predicted = workloads.Projector(values, grid, others, arguments.device, signed=True).image()
        error = np.sqrt(np.mean((predicted - depths[~used]) ** 2, dtype=np.float64))
        print(f"| {name} | {seconds:.1f} s | {error:.4f} |", flush=True)

    grid = dpt.reconstruct(*given, device=arguments.device).grid
    print(f"\n| From 30 views | Time | RMS error in the {len(others)} others |\n|---|---|---|")
    for method in ("fdk", "cgls", "sart", "tv"):
        start = time.perf_counter()
        volume = dpt.reconstruct(*given, grid, method=method, device=arguments.device)
        seconds = time.perf_counter() - start
        report(method, volume.values, seconds)
    for weight in arguments.rtk_weights:
        start = time.perf_counter()
        values, rounds = rtk_regularised(RtkScan(*given, grid), weight, seconds)
        report(f"RTK, TV weight {weight:g}, {rounds} rounds", values, time.perf_counter() - start)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_multiple(method, side, count, device):
    """In a new process: the growth of its peak resident memory, over the size of volume plus projections."""

    def run(side, count):
        grid = GridSpec((side,) * 3, (256 / side,) * 3)
        depths = np.full((count, side, side), 0.5, np.float32)
        options = {} if method == "fdk" else {"iterations": 1, "region_of_interest": False}
        if method == "poisson":
            depths, options = None, {**options, "counts": depths, "open_beam": 1.0}
        views = workloads.orbit(grid, count, side, 256 * 1.6)
        dpt.reconstruct(depths, views, grid, method=method, device=device, **options)

    run(16, 10)
    before = resident_bytes("VmRSS")
    run(side, count)
    return resident_bytes("VmHWM") - before, 4 * (side**3 + count * side**2)


def memory(arguments):
    print(
        "\n| Method | Voxels | Views | Peak host memory | Of volume plus projections |\n|---|---|---|---|---|"
    )
    small = [(method, 256, 90) for method in ("fdk", "cgls", "sart", "tv", "poisson")]
    for method, side, count in (*small, ("fdk", 512, 360), ("cgls", 512, 90), ("tv", 512, 90)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, data = pool.apply(peak_multiple, (method, side, count, arguments.device))
        print(f"| {method} | {side}³ | {count} | {peak / 1e9:.2f} GB | {peak / data:.2f} |", flush=True)


def main():
    parts = {part.__name__: part for part in (cgls, walnut, sparse, memory)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--rtk-weights", nargs="*", type=float, default=[3e-4], metavar="WEIGHT")
    arguments = options.parse_args()
    print_header("Reconstruction", arguments.device, "itk-rtk")
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
