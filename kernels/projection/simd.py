"""The simd projector's kernels. Their work is done in kernels/simd/projection.h."""

from functools import cache

import warp as wp

from dpt.kernels.densities import VoxelMap
from dpt.kernels.projection.rays import DEPTH_FAULT, PARALLEL, POSE_FAULT, SHORTEST, TIE, VOLUME_FAULT, Scene
from dpt.kernels.simd import simd_options

_HEADERS = (
    *("quads.h", "rays.h", "voxel_map.h", "bricks.h", "filling.h", "columns.h"),
    *("samples.h", "rules.h", "traversal.h", "projection.h"),
)
_RULES = {"midpoint": "Midpoint", "cell_gauss": "CellGauss", "joseph": "Joseph"}
# Measured: larger tiles push their bricks out of the second cache, and smaller ones copy more margin.
_TILE_ROWS, _TILE_RAYS = 16, 512


def tile_shape(rows: int, columns: int) -> tuple[int, int]:
    """Return the rows and columns of the tiles that a view is cut into."""
    width = min(columns, _TILE_RAYS // min(rows, _TILE_ROWS))
    return min(rows, _TILE_RAYS // width), width


def _options() -> dict[str, object]:
    tolerances = {"TIE": float(TIE), "PARALLEL": float(PARALLEL), "SHORTEST": float(SHORTEST)}
    return simd_options(*_HEADERS, TILE_RAYS=_TILE_RAYS, **tolerances)


def _call(function: str, rule: str, real: type, arguments: str) -> str:
    specialised = f"dpt::{function}<dpt::{_RULES[rule]}, wp::{real.__name__}>"
    return f"return {specialised}(ticket, dpt::Scene(scene, pose), tile, {arguments});"


@cache
def depth_kernel(rule: str, real: type) -> wp.Kernel:
    """Projects `mapping` of the voxels, which are given in FP32 or in int16."""
    arguments = "{fp32.data, int16.data, dpt::VoxelMap(mapping)}, {depths32, depths64}"

    @wp.func_native(_call("project_tiles", rule, real, arguments))
    def project_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
        pose: wp.array[wp.float64],
        fp32: wp.array[wp.float32],
        int16: wp.array[wp.int16],
        mapping: VoxelMap,
        depths32: wp.array[wp.float32],
        depths64: wp.array[wp.float64],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_options())
    def simd_depths(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
        pose: wp.array[wp.float64],
        fp32: wp.array[wp.float32],
        int16: wp.array[wp.int16],
        mapping: VoxelMap,
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not project_tiles(ticket, scene, tile, pose, fp32, int16, mapping, out_depths32, out_depths64):
            out_status[DEPTH_FAULT] = 1

    return simd_depths


@cache
def pose_kernel(rule: str, real: type) -> wp.Kernel:
    """Writes `out_jacobian`, and the depths if given; or without it, twelve partials per tile."""
    arguments = "mu.data, {seeds32, seeds64}, {depths32, depths64}, jacobian.data, partials.data"

    @wp.func_native(_call("differentiate_tiles", rule, real, arguments))
    def differentiate_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        depths32: wp.array[wp.float32],
        depths64: wp.array[wp.float64],
        jacobian: wp.array[wp.float64],
        partials: wp.array2d[wp.float64],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_options())
    def simd_pose_derivatives(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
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
            ticket,
            scene,
            tile,
            pose,
            mu,
            seeds32,
            seeds64,
            out_depths32,
            out_depths64,
            out_jacobian,
            out_partials,
        ):
            out_status[POSE_FAULT] = 1

    return simd_pose_derivatives


@cache
def volume_kernel(rule: str, real: type, sums: type) -> wp.Kernel:
    """Adds the rays whose major axis is `major` into `out_mu`, in `jobs` runs of slabs."""

    @wp.func_native(_call("scatter_tiles", rule, real, "{seeds32, seeds64}, major, jobs, out_mu.data"))
    def scatter_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        major: int,
        jobs: int,
        out_mu: wp.array[sums],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_options())
    def simd_volume_vjp(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        tile: wp.vec2i,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        major: int,
        jobs: int,
        out_mu: wp.array[sums],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not scatter_tiles(ticket, scene, tile, pose, seeds32, seeds64, major, jobs, out_mu):
            out_status[VOLUME_FAULT] = 1

    return simd_volume_vjp
