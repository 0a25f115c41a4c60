"""Find a CT's pose in two noisy X-rays that a wire crosses, from 25 degrees and 50 mm away."""

import numpy as np

import dpt
from dpt.geometry import carm_view, se3_exp
from dpt.io import load_demo_ct

ct = load_demo_ct()
centre = ct.grid.centre_mm
views = [carm_view(angle, isocentre_mm=centre, shape=(200, 200), spacing_mm=(2, 2)) for angle in (0, 70)]

truth = se3_exp([0, 0, 0, *np.radians([12, -10, 20])])
truth[:3, 3] = centre - truth[:3, :3] @ centre + (30, -25, 30)
depths = dpt.render(ct, views, truth)
depths[:, 40:170, 90:93] += 3
counts = np.random.default_rng(0).poisson(1e5 * np.exp(-depths) + 200)

result = dpt.register(ct, dpt.counts_to_depths(counts, 1e5), views)
corners = np.c_[ct.grid.corners_mm, np.ones(8)]
error_mm = np.linalg.norm(corners @ (result.pose - truth).T, axis=1).max()
print(f"The CT's corners are within {error_mm:.2f} mm. Trusted: {result.trusted}, as {result.reason}.")
assert result.trusted and error_mm < 0.5
