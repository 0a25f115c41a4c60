"""The simd projector's kernels. Their work is done in kernels/simd/projection.h."""

from functools import cache

import warp as wp

from dpt.kernels.projection.rays import PARALLEL, SHORTEST, TIE, Scene
from dpt.kernels.projection.task import Task
from dpt.kernels.simd import SCRATCH_BYTES, simd_kernel, simd_options

_HEADERS = (
    *("quads.h", "cameras.h", "tiles.h", "rays.h", "voxel_map.h", "bricks.h", "filling.h", "columns.h"),
    *("samples.h", "rules.h", "combs.h", "labels.h", "traversal.h", "projection.h"),
)
_RULES = {"midpoint": "Midpoint", "cell_gauss": "CellGauss", "joseph": "Joseph"}
# Measured: larger tiles push their bricks out of the second cache, and smaller ones copy more margin.
_TILE_ROWS, _TILE_RAYS = 16, 512
# Explicit rays are sorted in blocks of this many, which threads share out.
SORTED_RAYS = 2**18


def choose_tile_shape(rows: int, columns: int, *, explicit: bool) -> tuple[int, int]:
    """Return the rows and columns of a tile."""
    if explicit:
        # A short list gets smaller tiles, so that every thread has some. They hold whole packets.
        return 1, min(64 * ((columns + 1023) // 1024), _TILE_RAYS)
    # Packets run down strips of rows, or with fewer rows along them, and each holds whole packets.
    width = min(columns, _TILE_RAYS // min(rows, _TILE_ROWS) // _TILE_ROWS * _TILE_ROWS)
    return min(rows, max(_TILE_RAYS // width // _TILE_ROWS, 1) * _TILE_ROWS), width


@simd_kernel(
    "dpt::sort_rays(ticket, dpt::Scene(scene, task.pose), (dpt::u64*)task.order.data);",
    simd_options("cameras.h", "ray_order.h", SORTED_RAYS=SORTED_RAYS),
)
def simd_sort_rays(scene: Scene, task: Task) -> None: ...


@cache
def tile_kernel(function: str, rule: str, *types: type) -> wp.Kernel:
    """Runs a function of projection.h, and sets a slot of the status unless all was finite."""
    specialised = ", ".join([f"dpt::{_RULES[rule]}", *(f"wp::{each.__name__}" for each in types)])
    call = f"dpt::{function}<{specialised}>(ticket, s, {{s, task}}, task)"
    tolerances = {"TIE": float(TIE), "PARALLEL": float(PARALLEL), "SHORTEST": float(SHORTEST)}
    sizes = {"TILE_ROWS": _TILE_ROWS, "TILE_RAYS": _TILE_RAYS, "SCRATCH_BYTES": SCRATCH_BYTES}
    options = simd_options(*_HEADERS, **sizes, **tolerances)

    @simd_kernel(f"dpt::Scene s(scene, task.pose); if (!{call}) task.out_status.data[slot] = 1;", options)
    def simd_tiles(scene: Scene, task: Task, slot: int) -> None: ...

    return simd_tiles
