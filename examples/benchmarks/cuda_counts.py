"""What the CUDA kernels execute, counted on the PTX emulator. These are counts, not times.

It uses only released calls, so with another checkout first on PYTHONPATH it counts that one's kernels.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import warp as wp
from support import emulator
from support.cubins import compiled_resources

import dpt
from dpt.geometry import circular_views, pack_pose
from dpt.kernels.projection import threads
from dpt.projection import ProjectionSpec, prepare_projection, projection_vjp
from dpt.volumes import GridSpec

KINDS = ("load", "store", "atomic")


def report(driver, name, call, rays, blocks):
    with driver.counting(most_blocks=blocks) as counts:
        call()
    sectors, requests = (sum(counts[f"{kind}_{unit}"] for kind in KINDS) for unit in ("sectors", "requests"))
    print(
        f"{name:34} per ray: {counts['instructions'] / rays:7.0f} instructions "
        f"({counts['fp64_instructions'] / rays:5.0f} FP64), {sectors / rays:6.0f} sectors; "
        f"{sectors / requests:4.1f} per request; {counts['launches']} launches, {counts['waits']} waits"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="voxels and pixels along each axis")
    parser.add_argument("--blocks", type=int, default=300, help="blocks sampled from each launch")
    parser.add_argument("--device", help="ignored: the emulator is always used")
    options = parser.parse_args()
    driver = emulator.install()
    side, count = options.side, 36
    grid = GridSpec((side,) * 3, (256 / side,) * 3, (128 / side - 128,) * 3)
    scanner = {"source_to_isocentre_mm": 850, "source_to_detector_mm": 1020}
    views = circular_views(
        np.arange(count) * 360 / count, shape=(side, side), spacing_mm=(307 / side,) * 2, **scanner
    )
    ct = dpt.Volume(np.random.default_rng(0).integers(-900, 900, grid.shape, dtype=np.int16), grid, "hu")
    depths, rays = dpt.render(ct, views, device="cpu"), count * side**2

    def differentiate():
        spec = ProjectionSpec(1, integration="joseph", numerics="fast")
        mu, pose = wp.ones(grid.voxels, dtype=wp.float32), wp.array(pack_pose(np.eye(4)), dtype=wp.float64)
        outputs = {"adj_L": wp.ones(rays, dtype=wp.float32), "out_pose": wp.zeros(6, dtype=wp.float64)}
        projection_vjp(mu, pose, workspace=prepare_projection(grid, views, spec), validate=False, **outputs)

    print(f"A cube of {side}^3 from {count} views of {side}x{side}, all round")
    # Sampled launches leave their outputs incomplete, which the jobs may remark on.
    warnings.simplefilter("ignore")
    calls = {
        "dpt.render": lambda: dpt.render(ct, views),
        "dpt.render, midpoint 200": lambda: dpt.render(
            ct, views, integration="midpoint", samples_per_ray=200
        ),
        "dpt.render, cell_gauss": lambda: dpt.render(ct, views, integration="cell_gauss"),
        "CGLS, 2 iterations": lambda: dpt.reconstruct(depths, views, grid, method="cgls", iterations=2),
        "FDK": lambda: dpt.reconstruct(depths, views, grid),
        "Pose gradient": differentiate,
    }
    for name, call in calls.items():
        report(driver, name, call, rays, options.blocks)
    with tempfile.TemporaryDirectory() as folder:
        for factory in (threads.depth_kernel, threads.volume_kernel, threads.partials_kernel):
            usage = compiled_resources(factory("joseph", wp.float32), folder)[0]
            print(f"{factory.__name__:34} {usage['REG']} registers on sm_80")


if __name__ == "__main__":
    main()
