"""FDK of scans that stay on disk, into a file, under a limit on memory; and RTK's streamed FDK beside it.

Each run has a process of its own, whose peak resident memory is reported. The scan is of a ball on the axis,
so all its views are alike, and the result can be checked.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
from measuring import parser, print_header

import dpt
from dpt.geometry import DetectorGeometry, circular_views
from dpt.io import open_scan
from dpt.volumes import GridSpec

MU, RADIUS_MM, FIELD_MM = 0.02, 100, 256
DISTANCES = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
HEADINGS = ("Run", "Voxels", "Views", "Time, 10⁹ updates/s", "CPU time, 10⁹ updates/s", "Peak memory")


def pitch_mm(side):
    return 1.5 * FIELD_MM / side


def make_views(side, count):
    angles = np.arange(count) * 360 / count
    return circular_views(angles, shape=(side, side), spacing_mm=(pitch_mm(side),) * 2, **DISTANCES)


def make_grid(side):
    return GridSpec((side,) * 3, (FIELD_MM / side,) * 3, (-FIELD_MM / side * (side - 1) / 2,) * 3)


def make_image(side):
    starts, rays = make_views(side, 1)[0].rays(*np.indices((side, side)))
    missed_by = np.sum(np.cross(starts, rays) ** 2, axis=-1) / np.sum(rays**2, axis=-1)
    return (2 * MU * np.sqrt(np.maximum(RADIUS_MM**2 - missed_by, 0))).astype("<f4")


def write_scan(path, side, count):
    pitch, image = pitch_mm(side), make_image(side).tobytes()
    corner = -pitch * (side - 1) / 2
    with path.open("wb") as file:
        file.write(
            f"ObjectType = Image\nNDims = 3\nOffset = {corner} {corner} 0\n"
            f"ElementSpacing = {pitch} {pitch} 1\n"
            f"DimSize = {side} {side} {count}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n".encode()
        )
        for _ in range(count):
            file.write(image)


def read_clocks():
    """Return the wall's time, and the CPU time of all threads."""
    return np.array([time.perf_counter(), time.process_time()])


def warm_up(device):
    dpt.reconstruct(np.zeros((8, 16, 16)), make_views(16, 8), device=device)


def in_memory(folder, side, count, device):
    """Timed from the first batch's end to the last's, which leaves out the allocation and the final check."""
    depths, stamps = np.tile(make_image(side), (count, 1, 1)), []

    def stamp(progress):
        stamps.append((progress.done, *read_clocks()))

    volume = dpt.reconstruct(depths, make_views(side, count), make_grid(side), device=device, callback=stamp)
    views, *seconds = np.subtract(stamps[-1], stamps[0])
    return np.array(seconds) * count / views, volume.values[(side // 2,) * 3]


def dpt_streamed(folder, side, count, device, memory):
    warm_up(device)
    start, angles = read_clocks(), (0, 360 / count)
    facts = {"pixels": "depth", "spacing_mm": pitch_mm(side), "scan_angles_deg": angles, **DISTANCES}
    with open_scan(folder / "scan.mha", **facts) as scan:
        saved = dpt.reconstruct_to_file(
            scan.depths, scan.views, make_grid(side), path=folder / "dpt.mha", memory=memory, device=device
        )
    return read_clocks() - start, saved.middle_slices[0][side // 2, side // 2]


def rtk_streamed(folder, side, count, divisions):
    """What `rtkfdk --lowmem --divisions N` does, on an orbit about y."""
    from peers import load_rtk, rtk_geometry

    itk, rtk = load_rtk()
    kind, grid = itk.Image[itk.F, 3], make_grid(side)
    turn = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
    views = [
        DetectorGeometry(*(turn @ x for x in (v.source_mm, v.origin_mm, v.u, v.v)), v.spacing_mm, v.shape)
        for v in make_views(side, count)
    ]
    reader = itk.ImageFileReader[kind].New(FileName=str(folder / "scan.mha"))
    blank = rtk.ConstantImageSource[kind].New(Origin=grid.origin_mm, Spacing=grid.spacing_mm, Size=grid.shape)
    stage = rtk.FDKConeBeamReconstructionFilter[kind].New(Geometry=rtk_geometry(views))
    stage.SetInput(0, blank.GetOutput())
    stage.SetInput(1, reader.GetOutput())
    writer = itk.ImageFileWriter[kind].New(Input=stage.GetOutput(), FileName=str(folder / "rtk.mha"))
    writer.SetNumberOfStreamDivisions(divisions)
    start = read_clocks()
    writer.Update()
    return read_clocks() - start, dpt.load_volume(folder / "rtk.mha").values[(side // 2,) * 3]


def with_peak(run, *arguments):
    results = run(*arguments)
    return *results, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def print_row(*cells):
    print("", *cells, "", sep=" | ", flush=True)


def start_table(*headings):
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def report(name, run, folder, side, count, *arguments):
    """Print one run's row, and return its voxel updates per second of each clock."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, middle, peak = pool.apply(with_peak, (run, folder, side, count, *arguments))
    assert abs(middle / MU - 1) < 0.01, middle
    rates = side**3 * count / seconds
    cells = (f"{one:.1f} s, {rate / 1e9:.2f}" for one, rate in zip(seconds, rates, strict=True))
    print_row(name, f"{side}³", count, *cells, f"{peak / 1e9:.2f} GB")
    return rates


def run_command(*words):
    """Return the seconds and the peak bytes of a command, from the start of Python."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "dpt", *map(str, words)], stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, words
    return f"{time.perf_counter() - start:.1f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def folder_of_images(folder, arguments, side=2000, count=600):
    """One TIFF of counts, linked under the name of every view.

    The counts are FP32, since rounding that is the same in every view would draw rings at the axis.
    """
    (scan := folder / "scan").mkdir()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        # A child's peak memory starts at its parent's, so the image is made elsewhere.
        image = pool.apply(make_image, (side,))
    tifffile.imwrite(folder / "view.tif", 6e4 * np.exp(-image))
    for view in range(count):
        (scan / f"view_{view:04}.tif").hardlink_to(folder / "view.tif")
    near, far = DISTANCES.values()
    flags = ["--scan-angles", 0, 360 / count, "--pixel-size", pitch_mm(side), "--flat", 60000]
    flags += ["--source-to-isocentre", near, "--source-to-detector", far]
    start_table(f"{count} views of {side}x{side}", "Time", "Peak memory", "Worst voxel inside the ball")
    print_row("dpt info", *run_command("info", scan, *flags), "")
    output = folder / "slice.nrrd"
    costs = run_command("reconstruct", scan, *flags, "--slice", "-o", output, "--device", arguments.device)
    volume = dpt.load_volume(output)
    y, x = np.indices(volume.grid.shape[1:]) * volume.grid.spacing_mm[0] + volume.grid.origin_mm[0]
    error = np.abs(volume.values[0][np.hypot(x, y) < RADIUS_MM - 1] / MU - 1).max()
    print_row("dpt reconstruct --slice", *costs, f"{error:.2%}")


def peer(folder, arguments):
    write_scan(folder / "scan.mha", 256, 90)
    start_table(*HEADINGS)
    ours = report("dpt, streamed", dpt_streamed, folder, 256, 90, arguments.device, "450M")
    theirs = report("RTK, streamed in 4 divisions", rtk_streamed, folder, 256, 90, 4)
    print_row("dpt over RTK", "", "", *(f"{ratio:.1f}x" for ratio in ours / theirs), "")


def large(folder, arguments):
    """The run in memory takes fewer views, as its rate is that of any whole batch."""
    side, count, memory = arguments.side, arguments.views, arguments.memory
    write_scan(folder / "scan.mha", side, count)
    start_table(*HEADINGS)
    ours = report(
        f"dpt, streamed under {memory}", dpt_streamed, folder, side, count, arguments.device, memory
    )
    whole = report("dpt, in memory", in_memory, folder, side, min(count, 128), arguments.device)
    print_row("streamed over in memory", "", "", *(f"{ratio:.2f}x" for ratio in ours / whole), "")


def main():
    parts = {part.__name__: part for part in (folder_of_images, peer, large)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--side", type=int, default=1024, help="of the large scan's images and volume")
    options.add_argument("--views", type=int, default=900)
    options.add_argument("--memory", default="2G")
    options.add_argument("--scratch", type=Path, help="a folder with room for the scan and the volume")
    arguments = options.parse_args()
    print_header("Large scans", arguments.device, "itk-rtk")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            parts[part](Path(folder), arguments)


if __name__ == "__main__":
    main()
