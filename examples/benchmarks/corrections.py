"""What the corrections leave of a scan's flaws, and what they do to a flawless one.

The scans come from exact chords through solids, with no use of dpt's projector.
"""

import sys
import time
from pathlib import Path

from measuring import parser, print_header
from scipy import ndimage

import dpt
from dpt.corrections import correct_scan

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.flawed_scans import FLAWS, flawed_scan, measure_error

SIZE = {"columns": 128, "rows": 48, "views": 200}
MARGIN = 32


def measure(scan, device, *, corrects):
    """Return the error of the scan's FDK, and the corrections that were applied."""
    given = correct_scan(scan.depths, scan.views, device=device) if corrects else scan
    values = dpt.reconstruct(given.depths, given.views, scan.grid, device=device).values
    applied = [finding.name for finding in given.findings if finding.applied] if corrects else []
    return measure_error(values, scan.truth), ", ".join(applied) or "nothing"


def compare(phantom, device):
    flawless, flawed = flawed_scan(phantom, (), **SIZE), flawed_scan(phantom, FLAWS, **SIZE)
    plain, _ = measure(flawless, device, corrects=False)
    error, applied = measure(flawless, device, corrects=True)
    print(f"{phantom}, flawless: {plain:.2%}; corrected {error:.2%}, {error / plain - 1:+.1%} ({applied})")
    # The flawed object is wider, so its flawless scan takes a wider detector.
    best, _ = measure(flawed_scan(phantom, ["wide"], margin=MARGIN, **SIZE), device, corrects=False)
    before, _ = measure(flawed, device, corrects=False)
    start = time.perf_counter()
    after, applied = measure(flawed, device, corrects=True)
    print(
        f"{phantom}, all flaws: {before:.2%}; corrected {after:.2%}, {after / best:.2f}x a flawless scan's "
        f"{best:.2%}, in {time.perf_counter() - start:.0f} s ({applied})",
        flush=True,
    )


def measure_cupping(plane, is_disc):
    """Return the share by which the acrylic in the middle is below that near the rim."""
    depths, inner = (
        ndimage.distance_transform_edt(ndimage.binary_fill_holes(is_disc)),
        ndimage.binary_erosion(is_disc, iterations=5),
    )
    return (
        1
        - plane[inner & (depths > 0.6 * depths.max())].mean()
        / plane[inner & (depths < 0.15 * depths.max())].mean()
    )


def discs(data, device):
    """The acrylic discs of the Helsinki Tomography Challenge. The solid one takes the first one's recipe."""
    recipes = []
    for name in ("ta", "tb", "tc", "td", "solid_disc"):
        scan = dpt.io.load_scan(data / "scans" / "htc2022" / f"htc2022_{name}_full.mat")
        corrected = correct_scan(scan, recipe=recipes[0] if name == "solid_disc" else None, device=device)
        recipes.append(corrected.recipe)
        before, after = (
            dpt.reconstruct(one, dpt.grid_for(scan.views), device=device).values[0]
            for one in (scan, corrected)
        )
        is_disc = ndimage.gaussian_filter(after, 1) > 0.017
        cupping = " -> ".join(f"{measure_cupping(plane, is_disc):.1%}" for plane in (before, after))
        print(
            f"Disc {name}: cupping {cupping}, mean {after[is_disc].mean() / before[is_disc].mean() - 1:+.1%}"
        )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("phantoms", nargs="*", default=["core", "part", "fruit", "tube"])
    arguments = options.parse_args()
    print_header("Corrections", arguments.device)
    if arguments.data:
        discs(arguments.data, arguments.device)
    for name in arguments.phantoms:
        compare(name, arguments.device)
