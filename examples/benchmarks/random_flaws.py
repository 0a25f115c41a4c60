"""`correct_scan` on random objects, scanners and flaws, whose truth is known. A quarter have no flaw."""

import re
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


def count_sigmas(corrected, sizes):
    """Return how many stated standard errors each finding is off, where it has one and the truth is known."""
    found = {one.name: (one.size, one.standard_error) for one in corrected.findings if one.applied}
    found["axis"] = found.pop("geometry", (0, 0))
    for name, size, error in re.findall(r"(Roll|Tilt|Slant): (\S+) \+- (\S+)", str(corrected)):
        found[name.lower()] = float(size), float(error)
    return {
        name: (size - sizes.get(name, 0)) / error for name, (size, error) in found.items() if size and error
    }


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
    sigmas = count_sigmas(corrected, scan.sizes)
    print(
        f"{seed}: {error / best:.2f} of flawless, {error / plain:.2f} of uncorrected, level "
        f"{level / wanted - 1:+.1%}, {seconds:.1f} s; {scan.name}; {', '.join(sorted(scan.flaws))}",
        *(f"; {name} {size:+.1f} sigma" for name, size in sigmas.items() if abs(size) >= 2),
        f"; invented {sorted(invented)}" if invented else "",
        sep="",
        flush=True,
    )
    return {
        "More than 1.1 times the uncorrected error": error > 1.1 * plain,
        "Flawed, and within 1.5 times the flawless error": error < 1.5 * best if scan.flaws else np.nan,
        "The level within 5%": np.nan if np.isnan(wanted) else abs(level / wanted - 1) < 0.05,
        "A flaw reported that is absent": bool(invented),
        "CPU seconds": seconds,
    } | {f"Within two stated sigmas, {name}": abs(size) < 2 for name, size in sigmas.items()}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--first", type=int, default=5000, help="the first seed")
    options.add_argument("--count", type=int, default=100)
    arguments = options.parse_args()
    print_header("Random flawed scans", arguments.device)
    warnings.simplefilter("ignore", Notice)
    scores = [score(arguments.first + index, arguments.device) for index in range(arguments.count)]
    for aim in sorted(set().union(*scores)):
        met = np.array([one.get(aim, np.nan) for one in scores], float)
        print(f"{aim}: {np.nansum(met):.0f} of {np.isfinite(met).sum()}")
