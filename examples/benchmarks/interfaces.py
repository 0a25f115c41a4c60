"""Every feature through each interface that users call, on small and large inputs, beside a peer or a bound.

Sizes and poses are drawn from `--seed`, so that none is a power of two or a case that was tuned for. A bound
is work that the feature cannot do without, in dpt's fastest form of it. The command's yardstick is always
Python's own time plus the start of a process that imports Warp, so that its row shows what files cost.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import scipy.fft
import torch
from measuring import alternate, parser, print_header
from peers import rtk_back_projector, rtk_projector
from reconstruction import RtkScan
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.distance import cdist

import dpt
import dpt.torch
from dpt.geometry import carm_view, circular_views, helical_views, se3_exp
from dpt.volumes import GridSpec

FEATURES = {}


def feature(function):
    """Register a function of `Inputs` that returns the input's description, the calls, and the yardstick."""
    FEATURES[function.__name__] = function
    return function


def centred(shape, spacing_mm):
    return GridSpec(shape, spacing_mm, -np.multiply(spacing_mm, np.subtract(shape[::-1], 1)) / 2)


def inhaled(ct, depth_mm):
    """The chest with the middle of its lungs moved so far towards the feet."""
    z, y, x = places = np.indices(ct.grid.shape, np.float32)
    nz, ny, nx = ct.grid.shape
    bump = np.sin(np.pi * z / nz) * (np.sin(np.pi * y / ny) * np.sin(np.pi * x / nx)) ** 2
    places[0] += depth_mm / ct.grid.spacing_mm[2] * bump
    return dpt.Volume(map_coordinates(ct.values, places, order=1, mode="nearest"), ct.grid, "hu")


def words(shape):
    return "x".join(map(str, shape))


class Inputs:
    """The inputs of one size, and a folder for the command's files."""

    def __init__(self, large, seed, folder):
        self.large, self.random, self.folder = large, np.random.default_rng(seed), folder

    def size(self, small, large):
        """Return sizes within a tenth of the small or the large ones."""
        wanted = np.array(large if self.large else small)
        return tuple(np.ceil(wanted * self.random.uniform(0.9, 1.1, wanted.shape)).astype(int).tolist())

    def ct(self, small=(60, 90, 90), large=(230, 420, 420)):
        """The demo's chest, resampled to another size."""
        demo, shape = dpt.io.load_demo_ct(), self.size(small, large)
        hu = torch.from_numpy(np.float32(demo.values))[None, None]
        values = torch.nn.functional.interpolate(hu, shape, mode="trilinear")[0, 0].round().short().numpy()
        spacing = np.multiply(demo.grid.spacing_mm, demo.grid.shape[::-1]) / shape[::-1]
        return dpt.Volume(values, centred(shape, spacing), "hu")

    def view(self, small=(110, 130), large=(900, 1100)):
        shape = self.size(small, large)
        angles = self.random.uniform((-180, -20), (180, 20))
        return carm_view(*angles, source_to_detector_mm=1200, shape=shape, spacing_mm=(520 / shape[1],) * 2)

    def scan(self, small=(40, 60, 90), large=(150, 220, 330), maker=circular_views, **beam):
        """Return noisy depths of a cylinder, the views and the grid. Sizes are (slices, width, views)."""
        slices, side, count = self.size(small, large)
        grid = centred((slices, side, side), (1, 1, 1))
        y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
        blobs = gaussian_filter(self.random.standard_normal(grid.shape, np.float32), side / 40) > 0
        volume = dpt.Volume(np.float32((1 + 0.5 * blobs) * (x * x + y * y < 0.7) / side), grid, "per_mm")
        turns = beam.pop("turns", 1)
        if not beam.get("parallel"):
            beam = {"source_to_isocentre_mm": 3 * side, "source_to_detector_mm": 4.5 * side} | beam
        detector = {
            "shape": (beam.pop("rows", slices), side),
            "spacing_mm": (1.5 - beam.get("parallel", 0) / 2,) * 2,
        }
        views = maker(np.arange(count * turns) * 360 / count, **detector, **beam)
        depths = dpt.render(volume, views)
        return depths + 0.01 * self.random.standard_normal(depths.shape, np.float32), views, grid

    def command(self, *arguments):
        line = [sys.executable, "-m", "dpt", *map(str, arguments)]
        return partial(subprocess.run, line, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def save_views(self, views):
        dpt.io.save_views(views, self.folder / "views.json")
        return "--geometry", "views.json"

    def render_command(self, ct, view, *flags):
        dpt.io.save_volume(ct, self.folder / "ct.nii")
        return self.command("render", "ct.nii", *self.save_views(view), "-o", "image.tif", *flags)

    def reconstruct_command(self, depths, views, grid, *flags):
        np.save(self.folder / "scan.npy", depths)
        scan = "scan.npy", *self.save_views(views), "--pixels", "depth"
        voxels = "--voxel-size", 1, "--size", *grid.shape[::-1], "--centre", 0, 0, 0
        return self.command("reconstruct", *scan, *voxels, "-o", "volume.nrrd", *flags)


def repeated(call, times):
    return lambda: [call() for _ in range(times)]


def describe(scan):
    return f"{words(scan[2].shape)} from {words(scan[0].shape)}"


@feature
def render(inputs):
    ct, view = inputs.ct(), inputs.view()
    mu, projector = ct.attenuation(), dpt.torch.Projector(ct.grid, view)
    calls = {
        "Python": partial(dpt.render, ct, view),
        "torch": partial(projector, torch.from_numpy(mu)),
        "command": inputs.render_command(ct, view),
    }
    return f"{words(mu.shape)} to {words(view.shape)}", calls, ("RTK", rtk_projector(mu, ct.grid, [view]))


@feature
def label_images(inputs):
    ct, view, ids = inputs.ct(), inputs.view(), list(range(1, 13))
    bands = np.uint8(
        np.digitize(ct.values, (100, 300))
        * (1 + np.arange(len(ct.values)) * 6 // len(ct.values))[:, None, None]
    )
    projector, mu = dpt.torch.Projector(ct.grid, view), torch.from_numpy(ct.attenuation())
    calls = {
        "Python": partial(dpt.render, ct, view, labels=dpt.Volume(bands, ct.grid, "unknown"), label_ids=ids),
        "torch": partial(projector.with_labels, mu, torch.from_numpy(bands), ids),
    }
    return (
        f"12 labels of {words(mu.shape)} to {words(view.shape)}",
        calls,
        ("the radiograph", partial(dpt.render, ct, view)),
    )


@feature
def pose_gradient(inputs):
    ct, view = inputs.ct(), inputs.view()
    projector, mu = dpt.torch.Projector(ct.grid, view), torch.from_numpy(ct.attenuation())
    twist = torch.zeros(6, requires_grad=True)
    calls = {"torch": lambda: projector(mu, dpt.torch.se3_exp(twist)).square().sum().backward()}
    return (
        f"{words(mu.shape)} to {words(view.shape)}",
        calls,
        ("2 radiographs", repeated(partial(projector, mu), 2)),
    )


@feature
def adjoint(inputs):
    depths, views, grid = scan = inputs.scan(large=(110, 190, 90))
    calls = {
        "Python": partial(dpt.linear_operator(grid, views).rmatvec, depths.ravel()),
        "torch": partial(dpt.torch.Projector(grid, views).adjoint, torch.from_numpy(depths)),
    }
    return describe(scan), calls, ("RTK", rtk_back_projector(depths, grid, views))


def _simulation(inputs, scatter):
    ct, view, tube = inputs.ct(), inputs.view(), dpt.Spectrum.from_tube(90)
    calls = {
        "Python": partial(dpt.simulate, ct, view, tube, seed=1, scatter=scatter),
        "command": inputs.render_command(ct, view, "--kvp", 90, "--photons", 1e4, *["--scatter"] * scatter),
    }
    bound = "2 radiographs", repeated(partial(dpt.render, ct, view), 2)
    if scatter:
        bound = "no scatter", partial(dpt.simulate, ct, view, tube, seed=1)
    return f"{words(ct.grid.shape)} to {words(view.shape)}", calls, bound


@feature
def simulate(inputs):
    return _simulation(inputs, False)


@feature
def scatter(inputs):
    return _simulation(inputs, True)


@feature
def register(inputs):
    ct, view = inputs.ct(), inputs.view((220, 260))
    image = dpt.render(ct, view, se3_exp(inputs.random.uniform(-1, 1, 6) * (8, 8, 8, 0.07, 0.07, 0.07)))
    dpt.io.save_volume(ct, inputs.folder / "ct.nii")
    dpt.io.save_radiograph(image, view, inputs.folder / "xray.tif")
    dpt.io.save_pose(np.eye(4), inputs.folder / "start.json")
    calls = {
        "Python": partial(dpt.register, ct, image, view, initial=np.eye(4)),
        "command": inputs.command("register", "ct.nii", "xray.tif", "--initial", "start.json", "-o", "fit"),
    }
    bound = "20 radiographs", repeated(partial(dpt.render, ct, view), 20)
    return f"{words(ct.grid.shape)} to {words(view.shape)}", calls, bound


@feature
def deformable(inputs):
    ct, shape = inputs.ct(large=(130, 250, 250)), inputs.size((110, 130), (400, 450))
    views = [carm_view(angle, shape=shape, spacing_mm=(520 / shape[1],) * 2) for angle in (10, 100)]
    images = dpt.render(inhaled(ct, 12), views)
    dpt.io.save_volume(ct, inputs.folder / "ct.nii")
    dpt.io.save_radiograph(images, views, inputs.folder / "xrays.tif")
    calls = {
        "Python": partial(dpt.register_deformable, ct, images, views),
        "command": inputs.command("register", "ct.nii", "xrays.tif", "--deformable", "-o", "fit"),
    }
    return (
        f"{words(ct.grid.shape)} to 2 of {words(shape)}",
        calls,
        ("rigid", partial(dpt.register, ct, images, views)),
    )


@feature
def moving(inputs):
    ct = inputs.ct((40, 60, 60), (70, 110, 110))
    count, *shape = inputs.size((120, 40, 80), (240, 70, 140))
    beam = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
    views = circular_views(
        np.arange(count) * 360 / count, shape=tuple(shape), spacing_mm=(760 / shape[1],) * 2, **beam
    )
    states = np.rint(4 + 4 * np.sin(np.linspace(0, 2 * np.pi * 9.3, count)))
    depths = np.empty((count, *shape), np.float32)
    for state in np.unique(states):
        taken = np.flatnonzero(states == state)
        depths[taken] = dpt.render(inhaled(ct, 2 * state), [views[index] for index in taken])
    scan = depths, views, ct.grid
    calls = {"Python": partial(dpt.reconstruct_moving, *scan)}
    return describe(scan), calls, ("`tv`", partial(dpt.reconstruct, *scan, method="tv", regularisation=1))


def _fbp(inputs, scan):
    return {
        "Python": partial(dpt.reconstruct, *scan),
        "torch": partial(dpt.torch.Projector(scan[2], scan[1]).fdk, torch.from_numpy(scan[0])),
        "command": inputs.reconstruct_command(*scan),
    }


@feature
def cone_fbp(inputs):
    scan = inputs.scan()
    return describe(scan), _fbp(inputs, scan), ("RTK", RtkScan(*scan).fdk)


@feature
def parallel_fbp(inputs):
    scan = inputs.scan((4, 150, 200), (10, 1100, 900), parallel=True)
    image = np.ones(scan[2].shape, np.float32)
    transforms = partial(scipy.fft.rfft, scan[0], workers=-1), partial(scipy.fft.rfft2, image, workers=-1)
    return (
        describe(scan),
        _fbp(inputs, scan),
        ("an FFT of the scan and the slices", lambda: [each() for each in transforms]),
    )


@feature
def helical_fbp(inputs):
    rows = 40 if inputs.large else 12
    scan = inputs.scan(maker=helical_views, rise_per_turn_mm=rows, rows=rows, turns=4)
    circle = circular_views(
        np.linspace(0, 360, len(scan[1]), endpoint=False),
        shape=scan[1][0].shape,
        spacing_mm=(1.5, 1.5),
        source_to_isocentre_mm=3 * scan[2].shape[1],
        source_to_detector_mm=4.5 * scan[2].shape[1],
    )
    bound = partial(dpt.reconstruct, scan[0], circle, centred((rows, *scan[2].shape[1:]), (1, 1, 1)))
    return describe(scan), _fbp(inputs, scan), ("the same images on a circle", bound)


def _iterative(inputs, method, passes=5):
    depths, views, grid = scan = inputs.scan(large=(60, 190, 180))
    options = {"regularisation": 1} if method in ("tv", "poisson") else {}
    if method == "poisson":
        options |= {"counts": 1e4 * np.exp(-depths), "open_beam": 1e4}
    calls = {"Python": partial(dpt.reconstruct, *scan, method=method, iterations=passes, **options)}
    if method == "cgls":
        calls["command"] = inputs.reconstruct_command(*scan, "--method", method, "--iterations", passes)
    operator, ones = dpt.linear_operator(grid, views), np.ones(grid.voxels, np.float32)
    bound = repeated(lambda: operator.rmatvec(operator.matvec(ones)), passes)
    return f"{passes} passes, {describe(scan)}", calls, (f"{passes} projections and adjoints", bound)


FEATURES |= {method: partial(_iterative, method=method) for method in ("cgls", "sart", "tv", "poisson")}


@feature
def measure(inputs):
    depths, views, grid = scan = inputs.scan(large=(20, 190, 180))
    z, y, x = np.indices(grid.shape) / np.reshape(grid.shape, (3, 1, 1, 1)) - 0.5
    regions = [(x - at) ** 2 + y**2 + z**2 < 0.01 for at in (-0.2, 0, 0.2)]
    solve = partial(dpt.reconstruct, *scan, method="tv", regularisation=1)
    loaded = dpt.io.Scan(depths, views)
    calls = {"Python": partial(dpt.measure, loaded, solve(), regions)}
    return f"3 regions, {describe(scan)}", calls, ("`tv`", solve)


@feature
def calibrate(inputs):
    scan = inputs.scan(large=(60, 330, 300))
    calls = {"Python": partial(dpt.calibrate, *scan[:2])}
    return words(scan[0].shape), calls, ("FBP", partial(dpt.reconstruct, *scan))


@feature
def correct(inputs):
    scan = inputs.scan(large=(60, 330, 300))
    calls = {
        "Python": lambda: dpt.reconstruct(dpt.corrections.correct_scan(*scan[:2]), scan[2]),
        "command": inputs.reconstruct_command(*scan, "--auto"),
    }
    return describe(scan), calls, ("FBP", partial(dpt.reconstruct, *scan))


@feature
def phase(inputs):
    count, *shape = inputs.size((30, 100, 120), (60, 900, 1100))
    depths = 0.1 * inputs.random.random((count, *shape), np.float32)
    views = circular_views(np.arange(count), shape=tuple(shape), spacing_mm=(2e-3, 2e-3), parallel=True)
    beam = {"delta_over_beta": 300, "energy_kev": 25, "distance_mm": 80}
    calls = {"Python": lambda: np.asarray(dpt.corrections.retrieve_phase(depths, views, **beam).depths)}
    pair = "an FFT and its inverse", lambda: scipy.fft.irfft2(scipy.fft.rfft2(depths, workers=-1), workers=-1)
    return words(depths.shape), calls, pair


@feature
def deform(inputs):
    shape = inputs.size((30, 40, 50), (150, 190, 210))
    grid, volume = centred(shape, (1, 1, 1)), torch.rand(shape, requires_grad=True)
    coefficients = torch.randn(*dpt.deformation.control_grid(grid, 14).shape, 3, requires_grad=True)
    places = torch.nn.functional.affine_grid(torch.eye(3, 4)[None], (1, 1, *shape), False).requires_grad_()
    peer = partial(torch.nn.functional.grid_sample, volume[None, None], places, align_corners=False)
    calls = {"torch": lambda: dpt.torch.deform(volume, coefficients, grid).square().sum().backward()}
    return (
        f"{words(shape)}, with gradients",
        calls,
        ("`grid_sample`", lambda: peer().square().sum().backward()),
    )


def _clouds(inputs, small, large):
    points = inputs.random.standard_normal((*inputs.size(small, large), 8), np.float32)
    return points, np.float32([cdist(cloud, cloud) for cloud in points])


@feature
def h0(inputs):
    import persist0

    matrices = _clouds(inputs, (20, 40), (20, 900))[1]
    calls = {
        "Python": partial(dpt.persistence.h0_batched, matrices),
        "torch": partial(dpt.torch.h0_persistence, torch.from_numpy(matrices)),
    }
    return words(matrices.shape), calls, ("persist0", partial(persist0.h0_batched, matrices))


@feature
def h0_points(inputs):
    import persist0

    points = torch.from_numpy(_clouds(inputs, (20, 40), (5, 2500))[0])
    calls = {
        "Python": partial(dpt.persistence.h0_points, points.numpy()),
        "torch": partial(dpt.torch.h0_point_persistence, points),
    }
    peer = "`cdist` and persist0", lambda: persist0.h0_batched(torch.cdist(points, points).numpy())
    return words(points.shape), calls, peer


@feature
def h1(inputs):
    from ripser import ripser

    matrices = _clouds(inputs, (8, 40), (4, 300))[1]
    calls = {
        "Python": lambda: [dpt.persistence.h1_edges(matrix) for matrix in matrices],
        "torch": partial(dpt.torch.h1_persistence, torch.from_numpy(matrices)),
    }
    return (
        words(matrices.shape),
        calls,
        ("ripser", lambda: [ripser(each, distance_matrix=True) for each in matrices]),
    )


@feature
def grid_h0(inputs):
    import cripser

    values = gaussian_filter(inputs.random.random(inputs.size((50, 60), (90, 110, 120)), np.float32), 1.5)
    calls = {
        "Python": partial(dpt.persistence.grid_h0, values),
        "torch": partial(dpt.torch.grid_h0_persistence, torch.from_numpy(values)),
    }
    return words(values.shape), calls, ("cripser", partial(cripser.computePH, np.float64(values), maxdim=0))


def time_calls(calls):
    """Return the median seconds of each call. They alternate for about two seconds after a warm-up."""
    seconds = {name: [] for name in calls}
    while len(seconds["yardstick"]) < 2 or sum(sum(times[1:]) for times in seconds.values()) < 2:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: np.median(times[1:]) for name, times in seconds.items()}


def show(value, scale=1e3):
    """Seconds in ms, or with a scale of 1 a ratio, to at least two digits."""
    return f"{scale * value:,.0f}" if scale * value >= 10 else f"{scale * value:#.2g}"


def main():
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    options.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    if arguments.device != "cpu":
        return print("The interfaces are timed on the CPU alone.")
    print_header("Interfaces", "cpu", "torch", "itk-rtk")
    warnings.simplefilter("ignore")
    torch.set_num_threads(dpt.get_num_threads())
    start = partial(subprocess.run, [sys.executable, "-c", "import warp; warp.init()"], capture_output=True)
    start_s = alternate({"start": start}, 1)["start"]
    print(f"A process that starts Warp takes {start_s:.2f} s.\n")
    print("| Feature | Input | Yardstick | Its time | Python | torch | Command |\n" + "|---" * 7 + "|")
    for name in arguments.only:
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                text, calls, (yardstick, call) = FEATURES[name](
                    Inputs(size == "large", arguments.seed, Path(folder))
                )
                seconds = time_calls(
                    {"yardstick": call} | {way: calls[way] for way in calls if way != "command"}
                )
                if "command" in calls:
                    # Python's calls have compiled the kernels, and the small input warms the imports.
                    seconds["command"] = min(repeat(calls["command"], number=1, repeat=1 + (size == "small")))
            bases = dict.fromkeys(("Python", "torch"), seconds["yardstick"])
            bases["command"] = start_s + seconds.get("Python", 0)
            cells = [
                f"{show(seconds[way])} ({show(seconds[way] / bases[way], 1)})" if way in seconds else ""
                for way in bases
            ]
            print(
                "|", " | ".join([name, text, yardstick, show(seconds["yardstick"]), *cells]), "|", flush=True
            )


if __name__ == "__main__":
    main()
