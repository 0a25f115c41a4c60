"""`dpt.calibrate` on measured scans: the walnut, shaken and as it is, and a laboratory's cylinder."""

import time

import numpy as np
from calibration_cases import fill_ball, load_lab_cylinder, reprojection_error, shake
from measuring import parser, print_header

import dpt
from dpt.io import load_demo_scan, load_scan

WALNUT_POINTS = fill_ball(15)


def time_calibration(depths, views, arguments, *, motion):
    start = time.perf_counter()
    found = dpt.calibrate(depths, views, motion=motion, device=arguments.device)
    assert found.trusted, found.reason
    return found, time.perf_counter() - start


def shaken(arguments):
    scan = load_demo_scan()
    for seed in arguments.seeds:
        given = shake(scan.views, seed)
        found, seconds = time_calibration(scan.depths, given, arguments, motion=True)
        before, after = (
            reprojection_error(views, scan.views, WALNUT_POINTS, similarity=True)
            for views in (given, found.views)
        )
        print(f"Walnut, shaken with seed {seed}: {before:.2f} -> {after:.3f} pixels in {seconds:.0f} s")


def still(arguments):
    scan = load_demo_scan()
    found, seconds = time_calibration(scan.depths, scan.views, arguments, motion=True)
    moved = reprojection_error(found.views, scan.views, WALNUT_POINTS)
    print(f"Walnut, undisturbed: its views move by {moved:.3f} pixels, in {seconds:.0f} s\n{found}")


def cylinder(arguments):
    depths, views = load_lab_cylinder(arguments.data)
    for motion in (False, True):
        found, seconds = time_calibration(depths, views, arguments, motion=motion)
        column = (depths.shape[2] - 1) / 2 + found.axis_shift_pixels
        print(
            f"Cylinder, motion={motion}: axis at column {column:.2f}, roll {found.roll_deg:.2f} degrees, in "
            f"{seconds:.0f} s; its walls give 176.9 and -1.0"
        )


def tooth(arguments):
    scan = load_scan(arguments.data / "scans" / "tooth.h5")
    found, seconds = time_calibration(scan.depths, scan.views, arguments, motion=False)
    column = np.median([view.project(np.zeros(3))[1] for view in found.views])
    print(f"Tooth, parallel beam, half a turn: axis at column {column:.2f}, in {seconds:.0f} s")


CASES = {case.__name__: case for case in (shaken, still, cylinder, tooth)}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="for the walnut's motion")
    arguments = options.parse_args()
    print_header("Calibration", arguments.device)
    for name in arguments.cases:
        if arguments.data is None and name in ("cylinder", "tooth"):
            print(f"The {name} needs the --data folder.")
        else:
            CASES[name](arguments)
