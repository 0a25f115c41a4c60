"""Draws breathing.png from a case of the benchmark: `python book/images/breathing.py DATA`."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import dpt


def draw(case, result):
    depths, views, _, _, path, signal = case
    view, grid = result.breathing.argmax(), result.volume().grid
    row = round(np.linalg.solve(grid.affine, [*path[view], 1])[1])
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplot_mosaic("sss;abc", height_ratios=(1, 1.4))
    panels["s"].plot(signal - signal.mean(), color="0.7", linewidth=3, label="true")
    panels["s"].plot(result.breathing, linewidth=1, label="found")
    panels["s"].set(xlabel="view", ylabel="breath (mm)")
    panels["s"].legend(loc="upper left", bbox_to_anchor=(1, 1))
    volumes = (
        dpt.reconstruct(depths, views, grid),
        result.volume(result.breathing.argmin()),
        result.volume(view),
    )
    for key, title, volume in zip("abc", ("FDK", "exhale", "inhale"), volumes, strict=True):
        panels[key].imshow(volume.values[:, row], cmap="gray", vmin=0, vmax=0.028, origin="lower")
        panels[key].set(title=title, xticks=[], yticks=[])
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "benchmarks"))
    from moving import make_case

    made = make_case(Path(sys.argv[1]), "breathing", 100, 300)
    draw(made, dpt.reconstruct_moving(*made[:2], dpt.grid_for(made[1], voxel_mm=2)))
