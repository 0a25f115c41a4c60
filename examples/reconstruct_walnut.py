"""Reconstruct the embedded walnut from all its views, and then from a sixth of them."""

import numpy as np

import dpt
from dpt.io import load_demo_scan
from dpt.volumes import GridSpec

scan = load_demo_scan()
grid = GridSpec((96, 72, 72), (0.45, 0.45, 0.45), (-15.975, -15.975, -21.375))
whole = dpt.reconstruct(scan.depths, scan.views, grid)

errors = {}
for method in ("fdk", "tv"):
    sparse = dpt.reconstruct(scan.depths[::6], scan.views[::6], grid, method=method)
    errors[method] = np.std((sparse.values - whole.values)[12:-12])
    print(f"{method} from 20 views differs from fdk from 120 by {errors[method]:.4f}/mm")
assert errors["tv"] < 0.6 * errors["fdk"]
