"""Point clouds against persist0, mlpack and fast_hdbscan for H0, and torch-topological for H1."""

import os
import subprocess
import sys

import measuring
import numpy as np
import persist0
import torch
import warp as wp

import dpt
from dpt.persistence import h0_point_edges, h0_points, prepare_h0_points
from dpt.torch import h0_point_persistence, h1_point_persistence

# Run in a new process, whose peak is its own. VmHWM is Linux's count of the peak resident memory.
PEAK_MEMORY = """
import re, numpy as np
from dpt.persistence import h0_points
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
h0_points(np.ones((1, 99, 3), np.float32), method="boruvka", device="cpu")
before = peak()
h0_points(np.random.default_rng(0).standard_normal((1, 200_000, 3), np.float32), device="cpu")
print(f"200,000 x 3: the process peaks at {peak():.0f} MB; the points and the call add {peak() - before:.0f}")
"""


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def report(title, seconds):
    *peers, ours = seconds.items()
    figures = "; ".join(f"{name} {1e3 * time:.2f} ms ({time / ours[1]:.1f}x)" for name, time in peers)
    print(f"{title}: {ours[0]} {1e3 * ours[1]:.2f} ms; {figures}", flush=True)


def against_matrices(shape, device, rounds):
    points = torch.from_numpy(gaussian(*shape)).to(device).requires_grad_()
    deaths = {
        "cdist and persist0": lambda: persist0.h0_persistence(torch.cdist(points, points))[1],
        "h0_point_persistence": lambda: h0_point_persistence(points)[1],
    }
    torch.testing.assert_close(*(call() for call in deaths.values()), rtol=1e-4, atol=0)
    with torch.no_grad():
        report(f"{shape}, forward", measuring.alternate(deaths, rounds))
    steps = {
        name: lambda call=call: torch.autograd.grad(call().sum(), points) for name, call in deaths.items()
    }
    report(f"{shape}, with gradients", measuring.alternate(steps, rounds))


def against_loops(shape, rounds):
    from torch_topological.nn import VietorisRipsComplex

    points, peer = torch.from_numpy(gaussian(*shape)), VietorisRipsComplex(dim=1)
    calls = {
        "torch-topological": lambda: peer(points),
        "h1_point_persistence": lambda: h1_point_persistence(points),
    }
    for (_, loops), (_, births, deaths) in zip(*(call() for call in calls.values()), strict=True):
        torch.testing.assert_close(loops.diagram.diff().sum(), (deaths - births).sum(), rtol=1e-3, atol=0)
    report(f"{shape}, loops", measuring.alternate(calls, rounds))


def against_trees(title, cloud, device):
    import fast_hdbscan.hdbscan
    import mlpack

    def hdbscan_tree():
        # With one sample, the mutual reachability distance is the Euclidean one.
        return fast_hdbscan.hdbscan.compute_minimum_spanning_tree(cloud, min_samples=1)[0]

    calls = {
        "mlpack": lambda: mlpack.emst(input_=cloud.astype(np.float64))["output"],
        "fast_hdbscan": hdbscan_tree,
        "h0_points": lambda: h0_points(cloud[None], device=device)[0],
    }
    total = np.linalg.norm(np.subtract(*cloud[calls["h0_points"]().T], dtype=float), axis=1).sum()
    for peer in ("mlpack", "fast_hdbscan"):
        np.testing.assert_allclose(calls[peer]()[:, 2].sum(), total, rtol=1e-5)
    report(title, measuring.alternate(calls, rounds=3))


def on_one_thread(call):
    dpt.set_num_threads(1)
    call()
    dpt.set_num_threads(None)


def scaling(device):
    clouds = {points: gaussian(1, points, 3) for points in (20_000, 200_000, 2_000_000)}
    seconds = measuring.alternate(
        {n: lambda c=c: h0_points(c, device=device) for n, c in clouds.items()}, rounds=3
    )
    for points, time in seconds.items():
        growth = f", {time / seconds[points // 10]:.1f} times as long" if points // 10 in seconds else ""
        print(f"{points:,} x 3: {1e3 * time:.1f} ms{growth}", flush=True)
    for cloud in (clouds[200_000], gaussian(1, 8000, 128)):
        calls = {
            "one thread": lambda cloud=cloud: on_one_thread(lambda: h0_points(cloud, device=device)),
            "all threads": lambda cloud=cloud: h0_points(cloud, device=device),
        }
        report(cloud.shape, measuring.alternate(calls, rounds=3))
    if sys.platform == "linux":
        subprocess.run([sys.executable, "-c", PEAK_MEMORY], check=True)


def operator(clouds, device, **options):
    workspace = prepare_h0_points(*clouds.shape, device=device, **options)
    points = wp.array(clouds, dtype=wp.float32, device=device)
    edges = wp.empty((len(clouds), clouds.shape[1] - 1, 2), dtype=wp.int32, device=device)
    return lambda: h0_point_edges(points, workspace=workspace, out_edges=edges)


def methods(device, backend, most_points):
    """Print Borůvka's time over Prim's, doubling the points until Borůvka's is clearly the shorter."""
    for dimensions in (2, 3, 4, 6, 8, 10):
        points, ratios = 512, {}
        while points <= most_points and min(ratios.values(), default=1) > 0.9:
            clouds = gaussian(1, points, dimensions)
            calls = {m: operator(clouds, device, method=m, backend=backend) for m in ("boruvka", "prim")}
            seconds = measuring.alternate(calls, rounds=3 if points < 20_000 else 1)
            ratios[points] = seconds["boruvka"] / seconds["prim"]
            points *= 2
        print(
            f"d = {dimensions}:", ", ".join(f"{n:,}: {ratio:.2f}" for n, ratio in ratios.items()), flush=True
        )


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument(
        "--only", choices=("matrices", "loops", "trees", "scaling", "methods"), help="run one part"
    )
    parser.add_argument("--backend", help="the back end whose methods are compared")
    parser.add_argument(
        "--most-points", type=int, default=65536, help="where the comparison of methods stops"
    )
    options = parser.parse_args()
    parts = [options.only] if options.only else ["matrices", "loops", "trees", "scaling", "methods"]
    os.environ["RAYON_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = str(dpt.get_num_threads())
    peers = ("mlpack", "fast_hdbscan") if "trees" in parts else ()
    measuring.print_header("H0 persistence of points", options.device, "torch", "persist0-tda", *peers)
    if "matrices" in parts:
        against_matrices((16, 1024, 16), options.device, rounds=15)
        against_matrices((64, 64, 16), options.device, rounds=300)
        against_matrices((1, 4096, 128), options.device, rounds=5)
    if "loops" in parts:
        for shape in ((64, 64, 16), (8, 256, 16), (1, 1000, 2)):
            against_loops(shape, rounds=5)
    if "trees" in parts:
        against_trees("200,000 x 3, Gaussian", gaussian(200_000, 3), options.device)
    if "scaling" in parts:
        scaling(options.device)
    if "methods" in parts:
        methods(options.device, options.backend, options.most_points)


if __name__ == "__main__":
    main()
