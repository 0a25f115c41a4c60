"""`correct_scan` on random objects, scanners and flaws, whose truth is known. A quarter have no flaw."""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from measuring import parser, print_header

import dpt
from dpt.contracts import Notice
from dpt.corrections import correct_scan

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.random_scans import random_scan

# These move the uncorrected mean, so that it is no yardstick for a hardened scan.
MOVE_THE_MEAN = {"truncation", "axis", "roll", "motion", "drift", "bad pixels"}


def score(seed, device):
    """Return whether each aim is met, or NaN where it does not apply."""
    scan, start = random_scan(seed), time.process_time()
    corrected = correct_scan(scan.depths, scan.views, device=device)
    seconds = time.process_time() - start
    (error, level), (plain, plain_level) = (
        scan.compare(dpt.reconstruct(one.depths, one.views, scan.grid, device=device).values)
        for one in (corrected, scan)
    )
    best, wanted = scan.compare(scan.flawless)
    if "hardening" in scan.flaws:
        wanted = np.nan if scan.flaws & MOVE_THE_MEAN else plain_level
    present = {"geometry" if flaw in ("axis", "roll") else flaw for flaw in scan.flaws}
    invented = {finding.name for finding in corrected.findings if finding.applied} - present
    geometry = next(finding for finding in corrected.findings if finding.name == "geometry")
    sigmas = abs(geometry.size - scan.sizes["axis"]) / geometry.standard_error if geometry.size else np.nan
    print(
        f"{seed}: {error / best:.2f} of flawless, {error / plain:.2f} of uncorrected, level "
        f"{level / wanted - 1:+.1%}, axis {sigmas:.1f} sigma off, {seconds:.1f} s; {scan.name}; "
        f"{', '.join(sorted(scan.flaws))}{f'; invented {sorted(invented)}' if invented else ''}",
        flush=True,
    )
    return {
        "More than 1.1 times the uncorrected error": error > 1.1 * plain,
        "Flawed, and within 1.5 times the flawless error": error < 1.5 * best if scan.flaws else np.nan,
        "The level within 5%": np.nan if np.isnan(wanted) else abs(level / wanted - 1) < 0.05,
        "A flaw reported that is absent": bool(invented),
        "The axis's shift within two stated sigmas": np.nan if np.isnan(sigmas) else sigmas < 2,
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--first", type=int, default=5000, help="the first seed")
    options.add_argument("--count", type=int, default=100)
    arguments = options.parse_args()
    print_header("Random flawed scans", arguments.device)
    warnings.simplefilter("ignore", Notice)
    scores = [score(arguments.first + index, arguments.device) for index in range(arguments.count)]
    for aim in scores[0]:
        met = np.array([one[aim] for one in scores], float)
        print(f"{aim}: {np.nansum(met):.0f} of {np.isfinite(met).sum()}")
