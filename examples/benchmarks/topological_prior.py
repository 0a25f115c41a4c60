"""TV against TV with the topological prior, on few views of the disc `ta` of HTC2022. Nothing is timed."""

import runpy
from pathlib import Path

import numpy as np
from measuring import parser, print_header
from scipy.io import loadmat

import dpt
from dpt.io import load_scan
from dpt.volumes import GridSpec

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "topological_prior.py"))
ACRYLIC_PER_MM, HOLES = 0.033, 8
SIDE, PIXEL_MM = 128, 4 * 0.1483223
# Views, and the arc that they are spread over.
CASES = ((4, 180), (6, 180), (8, 180), (12, 180), (12, 90), (12, 60))


def main():
    arguments = parser(__doc__).parse_args()
    if arguments.data is None:
        print("This comparison needs --data, with scans/htc2022.")
        return
    print_header("The topological prior on HTC2022 ta", "cpu", "torch")
    folder = arguments.data / "scans" / "htc2022"
    scan = load_scan(folder / "htc2022_ta_full.mat")
    variables = loadmat(folder / "htc2022_ta_full_recon_fbp_seg.mat")
    segmented = next(value for name, value in variables.items() if not name.startswith("_"))
    truth = segmented[::-1].reshape(SIDE, 4, SIDE, 4).mean(axis=(1, 3)) > 0.5
    grid = GridSpec((1, SIDE, SIDE), (PIXEL_MM,) * 3, (*[-PIXEL_MM * (SIDE - 1) / 2] * 2, 0))

    print(
        "\n| Views | Arc | Method | Pieces | Holes | Overlap of holes | Overlap of solid |\n"
        + "|---" * 7
        + "|"
    )
    for count, arc in CASES:
        chosen = np.arange(count) * 2 * arc // count
        depths, views = scan.depths[chosen], [scan.views[index] for index in chosen]
        start = dpt.reconstruct(depths, views, grid, method="tv", device="cpu")
        results = {'`method="tv"`': start.values[0] / ACRYLIC_PER_MM}
        for name, weight in (("TV in torch", 0.0), ("TV and the prior", 0.1)):
            options = {"solid_per_mm": ACRYLIC_PER_MM, "holes": HOLES, "prior_weight": weight}
            results[name] = EXAMPLE["refine"](start, depths, views, **options)
        for name, solid in results.items():
            pieces, holes, overlap = EXAMPLE["score"](solid > 0.5, truth)
            whole = np.sum((solid > 0.5) & truth) / np.sum((solid > 0.5) | truth)
            print(
                f"| {count} | {arc} | {name} | {pieces} | {holes} | {overlap:.3f} | {whole:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
