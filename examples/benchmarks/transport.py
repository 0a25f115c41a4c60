"""Photon transport: histories beside Geant4's, the chest's scatter, and with --accuracy the long checks."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import workloads

import dpt
from dpt.geometry import carm_view
from dpt.spectral import Material
from dpt.transport import TransportSpec, prepare_transport, scatter_signal, scatter_vjp
from dpt.volumes import GridSpec

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import scatter as cases

HISTORIES, PEER_HISTORIES = 4_000_000, 200_000


@contextmanager
def start_geant4(config):
    """Build and start the peer. Yields a call that follows photons, and returns their seconds and signal."""

    def ask(option):
        return subprocess.run([config, option], capture_output=True, text=True, check=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "peer", Path(__file__).with_name("transport_peer.cc")
        libraries = Path(ask("--prefix").strip()) / "lib"
        linking = [*shlex.split(ask("--libs")), f"-Wl,-rpath,{libraries}"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *shlex.split(ask("--cflags")), source, "-o", program, *linking], check=True)
        with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def follow(photons):
                print(photons, file=peer.stdin, flush=True)
                answer = next((line for line in peer.stdout if line.startswith("ran ")), None)
                if answer is None:
                    sys.exit("Geant4 stopped. If it lacks its data, activate its environment.")
                return [float(word) for word in answer.split()[1:]]

            print(f"Geant4 {ask('--version').strip()}")
            yield follow


class Slab:
    """The published slab in voxels of 2 mm, optionally with a gold ball of 10 mm and two steel rods in it."""

    def __init__(self, device, method="analogue", metal=False, backend=None):
        grid = GridSpec((100, 195, 195), (2, 2, 2), (-194, -194, 1551))
        materials, densities = [Material(cases.TISSUE, 1.03)], np.full((1, *grid.shape), 1.03, np.float32)
        if metal:
            z, y, x = np.ogrid[-99:100:2, -194:195:2, -194:195:2]
            ball = x**2 + y**2 + (z + 60) ** 2 < 5**2
            rods = ((np.abs(x) - 40) ** 2 + (z + 20) ** 2 < 3**2) & (np.abs(y) < 150)
            materials += ["Au", "Fe"]
            densities = np.stack([1.03 * ~(ball | rods), 19.3 * ball, 7.9 * rods])
        spec = TransportSpec(dpt.Spectrum([56.4], [1]), materials, method=method)
        workspace = prepare_transport(grid, cases.PLANE, spec, device=device, backend=backend)
        self.densities, self.gradient = (cases.on_device(densities, workspace) for _ in range(2))
        self.signal = cases.on_device(np.ones(workspace.shape), workspace)
        self.options = {"workspace": workspace, "validate": False}

    def forward(self, histories):
        scatter_signal(self.densities, out_signal=self.signal, histories=histories, **self.options)

    def vjp(self, histories):
        outputs = {"adj_signal": self.signal, "out_densities": self.gradient}
        scatter_vjp(self.densities, histories=histories, **outputs, **self.options)


def on_threads(threads, call, histories):
    def run():
        dpt.set_num_threads(threads)
        call(histories)
        dpt.set_num_threads(None)

    return run, histories


def compare_histories(device, follow_in_geant4):
    slab, metal, forced = Slab(device), Slab(device, metal=True), Slab(device, "forced")
    calls = {
        "Analogue, 1 thread": on_threads(1, slab.forward, HISTORIES),
        "Analogue, 2 threads": on_threads(2, slab.forward, HISTORIES),
        "Analogue with gold and steel, 1 thread": on_threads(1, metal.forward, HISTORIES),
        "Analogue VJP, 1 thread": on_threads(1, slab.vjp, HISTORIES // 2),
        "Forced, 1 thread": on_threads(1, forced.forward, HISTORIES // 8),
        "Forced VJP, 1 thread": on_threads(1, forced.vjp, HISTORIES // 16),
    }
    if device == "cpu":
        portable = Slab(device, backend="portable")
        calls["Analogue, portable back end, 1 thread"] = on_threads(1, portable.forward, HISTORIES // 8)
    if follow_in_geant4:
        slab.forward(HISTORIES)
        ours, theirs = slab.signal.numpy().mean(), follow_in_geant4(4 * PEER_HISTORIES)[1]
        print(f"Scatter on the plane for each photon: dpt {ours:.4f} keV, Geant4 {theirs:.4f} keV.")
        assert abs(ours / theirs - 1) < 0.03
        calls["Geant4, 1 thread"] = partial(follow_in_geant4, PEER_HISTORIES), PEER_HISTORIES
    seconds = measuring.alternate({name: call for name, (call, _) in calls.items()})
    each = {name: seconds[name] / histories for name, (_, histories) in calls.items()}
    print("\n| The published slab | µs a history | Times Geant4's rate |\n|---|---|---|")
    for name, taken in each.items():
        print(f"| {name} | {1e6 * taken:.3f} | {each.get('Geant4, 1 thread', np.nan) / taken:.1f} |")
    print(
        f"\nTwo threads are {each['Analogue, 1 thread'] / each['Analogue, 2 threads']:.2f}x as fast as one."
    )


def chest_views(chest, side=512):
    detector = {"isocentre_mm": chest.grid.centre_mm, "shape": (side, side), "spacing_mm": (400 / side,) * 2}
    return {"PA": carm_view(0, **detector), "Lateral": carm_view(90, **detector)}


def in_cells(image, cells):
    return image.reshape(cells, len(image) // cells, cells, -1).mean(axis=(1, 3))


def compare_chest(chest, device, long_histories):
    """The long run takes the CT as it is. It is compared in 16x16 cells, and in 64x64 less its own noise."""
    simulate = partial(dpt.simulate_scatter, chest, spectrum=dpt.Spectrum.from_tube(120), device=device)
    for name, view in chest_views(chest).items():
        results, seconds = [], []
        for seed in range(6):
            start = time.perf_counter()
            results.append(simulate(view, seed=seed))
            seconds.append(time.perf_counter() - start)
        stated = np.mean([rms(one.standard_error) / one.signal.mean() for one in results])
        print(f"\nThe chest, {name}: {statistics.median(seconds[1:]):.2f} s a view, ", end="")
        print(
            f"{np.mean([one.histories for one in results]):,.0f} histories, a stated error of {stated:.2%}."
        )
        start = time.perf_counter()
        long = simulate(view.bin(8), method="analogue", histories=long_histories, seed=99)
        taken, noise, mean = time.perf_counter() - start, rms(long.standard_error), long.signal.mean()
        print(f"The long run took {taken:.0f} s, and its noise in 16x16 cells is {noise / 4 / mean:.2%}.")
        coarse = [rms(in_cells(one.signal, 16) - in_cells(long.signal, 16)) for one in results]
        fine = [
            np.sqrt(max(rms(in_cells(one.signal, 64) - long.signal) ** 2 - noise**2, 0)) for one in results
        ]
        for cells, gaps in (("16x16", coarse), ("64x64, less its noise", fine)):
            print(
                f"From it in {cells}: {np.mean(gaps) / mean:.2%}, {max(gaps) / mean:.2%} at worst.",
                flush=True,
            )


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


def compare_published(device):
    # The report's tube has 2.861 mm of aluminium. SpekPy needs 3.45 to reach its half-value layer, 5.01 mm.
    tube = dpt.Spectrum.from_tube(120, filters={"Al": 3.45}, anode_angle_deg=11)
    print("\n| Percent from AAPM Report 195, case 2 | -180, -180 | 0, -180 | -90, -90 | 0, -90 | 0, 0 |")
    print("|---|---|---|---|---|---|")
    for method, histories in (("forced", 2_400_000), ("analogue", 240_000_000)):
        kinds = cases.published_case(method, histories, device=device)
        rows = {
            "all": kinds.sum(axis=0),
            **dict(zip(("compton", "rayleigh", "multiple"), kinds, strict=True)),
        }
        rows["120 kVp"] = cases.published_case(method, histories // 4, tube, device=device).sum(axis=0)
        for name, found in rows.items():
            errors = " | ".join(f"{error:+.1f}" for error in 100 * (found / cases.PUBLISHED[name] - 1))
            print(f"| {method}, {name} | {errors} |", flush=True)


def compare_gradients():
    print("\n| Gradient | Largest standard error | Largest gap, in standard errors |\n|---|---|---|")
    for method, histories in (("forced", 1_000_000), ("analogue", 5_000_000)):
        for name, compare in (
            ("single", cases.compare_single_scatter),
            ("all orders", partial(cases.compare_all_orders, step=0.5)),
        ):
            found, expected, error = compare(method, histories)
            gap = np.abs((found - expected) / error).max()
            print(f"| {method}, {name} | {np.abs(error / expected).max():.1%} | {gap:.1f} |", flush=True)


def main():
    options = measuring.parser(__doc__)
    options.add_argument(
        "--parts", nargs="+", default=["slab", "chest"], choices=["slab", "chest", "accuracy"]
    )
    options.add_argument("--long", type=int, default=80_000_000, help="the long run's histories")
    arguments = options.parse_args()
    measuring.print_header("Photon transport", arguments.device, "xraylib")
    if "slab" in arguments.parts:
        if config := shutil.which("geant4-config"):
            with start_geant4(config) as peer:
                compare_histories(arguments.device, peer)
        else:
            print("geant4-config is not on PATH, so Geant4 is left out. conda-forge has it, as geant4.")
            compare_histories(arguments.device, None)
    if "chest" in arguments.parts:
        compare_chest(workloads.chest_in_hu(arguments.data), arguments.device, arguments.long)
    if "accuracy" in arguments.parts:
        compare_published(arguments.device)
        compare_gradients()


if __name__ == "__main__":
    main()
