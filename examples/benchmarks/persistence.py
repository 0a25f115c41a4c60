"""H0 persistence against persist0 (distance matrices) and cripser (grids)."""

import os

import cripser
import measuring
import numpy as np
import persist0
import torch
import warp as wp
from scipy.spatial.distance import cdist

import dpt
from dpt.persistence import grid_h0, grid_h0_pairs, h0_batched, h0_edges, prepare_grid_h0, prepare_h0
from dpt.torch import h0_persistence

BATCH = 64


def dense(points, device):
    clouds = np.random.default_rng(points).normal(size=(BATCH, points, 16))
    matrices = np.stack([cdist(cloud, cloud).astype(np.float32) for cloud in clouds])
    workspace = prepare_h0(BATCH, points, device=device)
    distances = wp.array(matrices, device=device, copy=device != "cpu")
    edges = wp.empty((BATCH, points - 1, 2), dtype=wp.int32, device=device)
    calls = {
        "persist0": lambda: persist0.h0_batched(matrices),
        "unchecked": lambda: h0_edges(distances, workspace=workspace, out_edges=edges, validate=False),
        "checked": lambda: h0_edges(distances, workspace=workspace, out_edges=edges),
        "h0_batched checked": lambda: h0_batched(matrices),
    }
    calls["checked"]()
    np.testing.assert_array_equal(edges.numpy(), calls["persist0"]())
    np.testing.assert_array_equal(edges.numpy(), calls["h0_batched checked"]())
    report(f"B = {BATCH}, N = {points}", measuring.alternate(calls, rounds=8192 // points))

    tensor = torch.from_numpy(matrices).to(device)
    in_torch = {
        "persist0": lambda: persist0.h0_persistence(tensor),
        "h0_persistence checked": lambda: h0_persistence(tensor),
    }
    torch.testing.assert_close(*(call() for call in in_torch.values()), rtol=0, atol=0)
    report("  in torch", measuring.alternate(in_torch, rounds=8192 // points))


def grid(title, values, connectivity, device):
    # Both constructions give each voxel its value: as a vertex joins faces, as a cube joins corners too.
    peer = cripser.computePH if connectivity == "face" else cripser.computePH_T
    widened = values.astype(np.float64)
    _, operator = grid_operator(values, connectivity, device)
    calls = {
        "cripser": lambda: peer(widened, maxdim=0),
        "grid_h0_pairs checked": operator,
        "on one thread, as cripser is": lambda: on_one_thread(operator),
        "grid_h0": lambda: grid_h0(values, connectivity=connectivity, device=device),
    }
    ours, theirs = calls["grid_h0"](), calls["cripser"]()[:, 1:3]
    finite = theirs[theirs[:, 1] < np.finfo(np.float32).max]
    assert sorted(zip(ours.births[1:], ours.deaths[1:], strict=True)) == sorted(map(tuple, finite))
    report(f"{title}, {connectivity}, {len(ours.pairs):,} bars", measuring.alternate(calls, rounds=3))


def on_one_thread(call):
    dpt.set_num_threads(1)
    call()
    dpt.set_num_threads(None)


def grid_operator(values, connectivity, device):
    workspace = prepare_grid_h0(values.shape, connectivity=connectivity, device=device)
    on_device = wp.array(values, device=device)
    pairs = wp.empty((workspace.max_bars, 2), dtype=wp.int32, device=device)
    count = wp.empty(1, dtype=wp.int32, device=device)
    return workspace, lambda: grid_h0_pairs(on_device, workspace=workspace, out_pairs=pairs, out_count=count)


def large_grid(device):
    values = np.random.default_rng(0).standard_normal((256,) * 3, np.float32)
    workspace, operator = grid_operator(values, "face", device)
    seconds = measuring.alternate({"dpt": operator}, rounds=1)["dpt"]
    sizes = {"values": values.nbytes, "scratch": workspace.scratch_bytes, "out_pairs": 8 * workspace.max_bars}
    print(
        f"noise 256^3, face: {seconds:.2f} s;",
        ", ".join(f"{k} {n / 2**20:.1f} MiB" for k, n in sizes.items()),
    )


def report(title, seconds):
    (peer, baseline), *ours = seconds.items()
    figures = "; ".join(f"{name} {1e3 * time:.2f} ms ({baseline / time:.1f}x)" for name, time in ours)
    print(f"{title}: {peer} {1e3 * baseline:.2f} ms; {figures}", flush=True)


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("--only", choices=("dense", "grid"), help="run one half")
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(dpt.get_num_threads())
    measuring.print_header("H0 persistence", options.device, "persist0-tda", "cripser")
    if options.only != "grid":
        for points in (64, 256, 1024):
            dense(points, options.device)
    if options.only != "dense":
        volumes = {"noise 128^3": np.random.default_rng(0).standard_normal((128,) * 3, np.float32)}
        if options.data is not None:
            chest = dpt.load_volume(options.data / "ct/chest/ct.nii.gz").values
            volumes["chest 128^3"] = np.ascontiguousarray(chest[:128, ::4, ::4], np.float32)
        for title, values in volumes.items():
            for connectivity in ("face", "full"):
                grid(title, values, connectivity, options.device)
        large_grid(options.device)


if __name__ == "__main__":
    main()
