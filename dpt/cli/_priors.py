"""What the flags tell an iterative method: weights, support, bounds and a start."""

import argparse
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import dpt
from dpt._reconstruction.boxes import resample
from dpt._reconstruction.priors import contradicts_scan
from dpt._scan import Scan
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume, looks_like_hu


def read_priors(arguments: argparse.Namespace) -> list[Volume | None]:
    """Return the volumes of --support and --initial, for `place_priors` once the grid is known."""
    return [path and _read_volume(path) for path in (arguments.support, arguments.initial)]


def place_priors(
    volumes: list[Volume | None], arguments: argparse.Namespace, scan: Scan, grid: GridSpec
) -> dict[str, Any]:
    """Return keywords for `dpt.reconstruct`, with the volumes as arrays on the grid."""
    support, initial = volumes
    placed = {"bounds": arguments.bounds, "weights": arguments.weights and scan.weights}
    if support:
        inside = (support.values > 0).view(np.uint8)
        placed["support"] = _put_on_grid(arguments.support, inside, support.grid, scan, grid, order=0) > 0
    if initial:
        values = initial.values.astype(np.float32, copy=False)
        if initial.units == "hu" or (initial.units == "unknown" and looks_like_hu(values)):
            water = {} if arguments.water_per_mm is None else {"water_per_mm": arguments.water_per_mm}
            values = initial.attenuation(**water)
        placed["initial"] = _put_on_grid(arguments.initial, values, initial.grid, scan, grid, order=1)
    return placed


def _read_volume(path: str) -> Volume:
    try:
        return dpt.load_volume(path)
    except dpt.io.MissingArgumentError as request:
        if "spacing_mm" not in request.missing:
            raise
    # Such a file has no position either, so it is taken voxel for voxel.
    return dpt.load_volume(path, spacing_mm=1)


def _put_on_grid(
    path: str, values: NDArray, source: GridSpec, scan: Scan, grid: GridSpec, *, order: Literal[0, 1]
) -> NDArray:
    # Programs that keep no position put the first voxel at the origin.
    if not any(source.origin_mm):
        if values.shape != grid.shape:
            theirs, ours = (" x ".join(map(str, shape[::-1])) for shape in (values.shape, grid.shape))
            raise ContractError(
                f"{path} states no position, so it needs the grid's {ours} voxels, but has {theirs}"
            )
        return values
    # Headers round their numbers, which must not blur a volume that is on the grid already.
    if (
        values.shape == grid.shape
        and np.abs(source.corners_mm - grid.corners_mm).max() < min(grid.spacing_mm) / 100
    ):
        return values
    placed = resample(values, source, grid, order=order, mode="grid-constant")
    if values.any() and (
        not placed.any() or contradicts_scan(values, source, scan, grid, is_support=not order)
    ):
        here, there = (each.centre_mm.round(1).tolist() for each in (grid, source))
        raise ContractError(
            f"{path} does not lie where the scan shows the object. The grid's centre is at {here} mm and the "
            f"file's at {there} mm; both must be in one frame"
        )
    return placed
