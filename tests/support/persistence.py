"""Inputs for the H0 tests, and the operators on NumPy arrays."""

import numpy as np
import warp as wp

from dpt.persistence import grid_h0_pairs, h0_edges, prepare_grid_h0, prepare_h0

KINDS = ("smooth", "ties", "infinities", "constant")


def random_values(kind, shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    if kind == "smooth":
        return random.normal(size=shape).astype(dtype)
    levels = {
        "ties": [-1.0, -0.0, 0.0, 1.0, 2.0],
        "infinities": [-np.inf, 1.0, 2.0] + [np.inf] * 5,
        "constant": [np.inf],
    }
    return random.choice(levels[kind], shape).astype(dtype)


def symmetric(kind, batch, points, dtype=np.float32, seed=0):
    values = random_values(kind, (batch, points, points), dtype, seed)
    return np.where(np.tri(points, dtype=bool), values, values.mT)


def dense_call(matrices, backend=None, device="cpu"):
    """Return the distances and the keywords for `h0_edges`, with the output filled with -7."""
    batch, points, _ = matrices.shape
    workspace = prepare_h0(batch, points, precision=matrices.dtype.name, backend=backend, device=device)
    out_edges = wp.full((batch, max(points - 1, 0), 2), -7, dtype=wp.int32, device=device)
    distances = wp.array(matrices, dtype=workspace.dtype, device=device)
    return distances, {"workspace": workspace, "out_edges": out_edges}


def edges_of(matrices, backend=None, device="cpu", validate=True):
    distances, call = dense_call(matrices, backend, device)
    h0_edges(distances, validate=validate, **call)
    return call["out_edges"].numpy()


def grid_call(values, backend=None, device="cpu", **options):
    """Return the values and the keywords for `grid_h0_pairs`, with the outputs filled with -7."""
    workspace = prepare_grid_h0(
        values.shape, precision=values.dtype.name, backend=backend, device=device, **options
    )
    return wp.array(values, dtype=workspace.dtype, device=device), {
        "workspace": workspace,
        "out_pairs": wp.full((workspace.max_bars, 2), -7, dtype=wp.int32, device=device),
        "out_count": wp.full(1, -7, dtype=wp.int32, device=device),
    }


def pairs_of(values, backend=None, device="cpu", **options):
    grid, call = grid_call(values, backend, device, **options)
    grid_h0_pairs(grid, **call)
    pairs, count = call["out_pairs"].numpy(), call["out_count"].numpy()[0]
    assert (pairs[count:] == -7).all()
    return pairs[:count]
