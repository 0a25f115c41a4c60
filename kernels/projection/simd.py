"""The simd projector's kernels. Their work is done in kernels/simd/projection.h."""

from functools import cache

import warp as wp

from dpt.kernels.densities import VoxelMap
from dpt.kernels.projection.rays import DEPTH_FAULT, PARALLEL, POSE_FAULT, SHORTEST, TIE, VOLUME_FAULT, Scene
from dpt.kernels.simd import simd_options

_HEADERS = (
    *("quads.h", "cameras.h", "tiles.h", "rays.h", "voxel_map.h", "bricks.h", "filling.h", "columns.h"),
    *("samples.h", "rules.h", "traversal.h", "projection.h"),
)
_RULES = {"midpoint": "Midpoint", "cell_gauss": "CellGauss", "joseph": "Joseph"}
# Measured: larger tiles push their bricks out of the second cache, and smaller ones copy more margin.
_TILE_ROWS, _TILE_RAYS = 16, 512
# Explicit rays are sorted in blocks of this many, which threads share out.
SORTED_RAYS = 2**18


@wp.struct
class Tiling:
    """How each view is cut into tiles. Explicit rays are cut into runs, in the order of `simd_sort_rays`."""

    rows: int
    columns: int
    order: wp.array[wp.uint64]


def choose_tile_shape(rows: int, columns: int, explicit: bool) -> tuple[int, int]:
    """Return the rows and columns of a tile."""
    if explicit:
        # A short list gets smaller tiles, so that every thread has some. They hold whole packets.
        return 1, min(64 * ((columns + 1023) // 1024), _TILE_RAYS)
    width = min(columns, _TILE_RAYS // min(rows, _TILE_ROWS))
    return min(rows, _TILE_RAYS // width), width


def _options() -> dict[str, object]:
    tolerances = {"TIE": float(TIE), "PARALLEL": float(PARALLEL), "SHORTEST": float(SHORTEST)}
    return simd_options(*_HEADERS, TILE_RAYS=_TILE_RAYS, **tolerances)


def _call(function: str, rule: str, real: type, arguments: str) -> str:
    specialised = f"dpt::{function}<dpt::{_RULES[rule]}, wp::{real.__name__}>"
    return f"const dpt::Scene s(scene, pose); return {specialised}(ticket, s, {{s, tiling}}, {arguments});"


@wp.func_native("dpt::sort_rays(ticket, dpt::Scene(scene, pose), (dpt::u64*)out_order.data);")
def _sort_rays(
    ticket: wp.array[wp.int64], scene: Scene, pose: wp.array[wp.float64], out_order: wp.array[wp.uint64]
) -> None: ...


@wp.kernel(module="unique", module_options=simd_options("cameras.h", "ray_order.h", SORTED_RAYS=SORTED_RAYS))
def simd_sort_rays(
    worker: int,
    ticket: wp.array[wp.int64],
    scene: Scene,
    pose: wp.array[wp.float64],
    out_order: wp.array[wp.uint64],
) -> None:
    _sort_rays(ticket, scene, pose, out_order)


@cache
def depth_kernel(rule: str, real: type) -> wp.Kernel:
    """Projects `mapping` of the voxels, which are given in FP32 or in int16."""
    arguments = "{fp32.data, int16.data, dpt::VoxelMap(mapping)}, {depths32, depths64}"

    @wp.func_native(_call("project_tiles", rule, real, arguments))
    def project_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tiling: Tiling,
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
        tiling: Tiling,
        pose: wp.array[wp.float64],
        fp32: wp.array[wp.float32],
        int16: wp.array[wp.int16],
        mapping: VoxelMap,
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not project_tiles(ticket, scene, tiling, pose, fp32, int16, mapping, out_depths32, out_depths64):
            out_status[DEPTH_FAULT] = 1

    return simd_depths


@cache
def derivative_kernel(rule: str, real: type) -> wp.Kernel:
    """Writes the outputs that are given. `Derivatives` in kernels/simd/projection.h describes them."""
    arrays = "{seeds32, seeds64}, d_pose, d_views, {values32, values64}, six.data, by_pose.data, by_view.data"

    @wp.func_native(_call("differentiate_tiles", rule, real, f"mu.data, {{{arrays}}}"))
    def differentiate_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tiling: Tiling,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        d_pose: wp.array[wp.float64],
        d_views: wp.array[wp.float64],
        values32: wp.array[wp.float32],
        values64: wp.array[wp.float64],
        six: wp.array[wp.float64],
        by_pose: wp.array2d[wp.float64],
        by_view: wp.array2d[wp.float64],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_options())
    def simd_derivatives(
        worker: int,
        ticket: wp.array[wp.int64],
        scene: Scene,
        tiling: Tiling,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        d_pose: wp.array[wp.float64],
        d_views: wp.array[wp.float64],
        out_values32: wp.array[wp.float32],
        out_values64: wp.array[wp.float64],
        out_six: wp.array[wp.float64],
        out_pose_sums: wp.array2d[wp.float64],
        out_view_sums: wp.array2d[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not differentiate_tiles(
            ticket,
            scene,
            tiling,
            pose,
            mu,
            seeds32,
            seeds64,
            d_pose,
            d_views,
            out_values32,
            out_values64,
            out_six,
            out_pose_sums,
            out_view_sums,
        ):
            out_status[POSE_FAULT] = 1

    return simd_derivatives


@cache
def volume_kernel(rule: str, real: type, sums: type) -> wp.Kernel:
    """Adds the rays whose major axis is `major` into `out_mu`, in `jobs` runs of slabs."""

    @wp.func_native(_call("scatter_tiles", rule, real, "{seeds32, seeds64}, major, jobs, out_mu.data"))
    def scatter_tiles(
        ticket: wp.array[wp.int64],
        scene: Scene,
        tiling: Tiling,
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
        tiling: Tiling,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        major: int,
        jobs: int,
        out_mu: wp.array[sums],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not scatter_tiles(ticket, scene, tiling, pose, seeds32, seeds64, major, jobs, out_mu):
            out_status[VOLUME_FAULT] = 1

    return simd_volume_vjp
