"""The simd projector's kernels. Their work is done in kernels/simd/projection.h."""

from functools import cache

import warp as wp

from dpt.kernels.projection.rays import Scene
from dpt.kernels.simd import simd_options

HEADERS = ("quads.h", "rays.h", "bricks.h", "samples.h", "rules.h", "traversal.h", "projection.h")
_RULES = {"midpoint": "Midpoint", "cell_gauss": "CellGauss", "joseph": "Joseph"}
_TILE_ROWS, _TILE_RAYS = 16, 512


def tiles_per_view(rows: int, columns: int) -> int:
    """Count the tiles as `Tiling` in traversal.h cuts them."""
    width = min(columns, _TILE_RAYS // min(rows, _TILE_ROWS))
    height = min(rows, _TILE_RAYS // width)
    return -(-rows // height) * -(-columns // width)


def _call(function: str, rule: str, real: type, arguments: str) -> str:
    specialised = f"dpt::{function}<dpt::{_RULES[rule]}, wp::{real.__name__}>"
    return f"return {specialised}(ticket, dpt::Scene(scene, pose), {arguments});"


@cache
def depth_kernel(rule: str, real: type) -> wp.Kernel:
    @wp.func_native(_call("project_tiles", rule, real, "mu.data, {depths32, depths64}"))
    def project_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        depths32: wp.array[wp.float32],
        depths64: wp.array[wp.float64],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options(*HEADERS))
    def simd_depths(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not project_tiles(ticket, scene, pose, mu, out_depths32, out_depths64):
            out_status[0] = 1

    return simd_depths


@cache
def pose_kernel(rule: str, real: type) -> wp.Kernel:
    """Writes `out_jacobian`, and the depths if given; or without it, twelve partials a tile."""
    arguments = "mu.data, {seeds32, seeds64}, {depths32, depths64}, jacobian.data, partials.data"

    @wp.func_native(_call("differentiate_tiles", rule, real, arguments))
    def differentiate_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        depths32: wp.array[wp.float32],
        depths64: wp.array[wp.float64],
        jacobian: wp.array[wp.float64],
        partials: wp.array2d[wp.float64],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options(*HEADERS))
    def simd_pose_derivatives(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_jacobian: wp.array[wp.float64],
        out_partials: wp.array2d[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not differentiate_tiles(
            ticket, scene, pose, mu, seeds32, seeds64, out_depths32, out_depths64, out_jacobian, out_partials
        ):
            out_status[1] = 1

    return simd_pose_derivatives


@cache
def volume_kernel(rule: str, real: type) -> wp.Kernel:
    """Adds the rays whose major axis is `major` into `out_mu`, in `jobs` runs of slabs."""

    @wp.func_native(_call("scatter_tiles", rule, real, "{seeds32, seeds64}, major, jobs, out_mu.data"))
    def scatter_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        major: int,
        jobs: int,
        out_mu: wp.array[wp.float32],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options(*HEADERS))
    def simd_volume_vjp(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        major: int,
        jobs: int,
        out_mu: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not scatter_tiles(ticket, scene, pose, seeds32, seeds64, major, jobs, out_mu):
            out_status[2] = 1

    return simd_volume_vjp
