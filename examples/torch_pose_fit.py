"""Fit the pose of a CT to two of its own radiographs, with torch's L-BFGS."""

import numpy as np
import torch

from dpt.geometry import carm_view
from dpt.io import load_demo_ct
from dpt.torch import Projector, se3_exp

ct = load_demo_ct()
mu = torch.from_numpy(ct.attenuation())
to_centre = se3_exp(torch.tensor([*ct.grid.centre_mm, 0, 0, 0]))
views = [carm_view(a, isocentre_mm=ct.grid.centre_mm, shape=(96, 96), spacing_mm=(4, 4)) for a in (0, 90)]
projector = Projector(ct.grid, views)


def pose_of(motion):
    """Shift by motion[:3] in mm, and turn about the middle of the CT by motion[3:] in degrees."""
    return to_centre @ se3_exp(torch.cat([motion[:3], motion[3:].deg2rad()])) @ to_centre.inverse()


truth = torch.tensor([8, -5, 6, 4, -3, 5], dtype=torch.float64)
radiographs = projector(mu, pose_of(truth))
motion = torch.zeros(6, dtype=torch.float64, requires_grad=True)
optimiser = torch.optim.LBFGS([motion], max_iter=40, line_search_fn="strong_wolfe")


def closure():
    optimiser.zero_grad()
    loss = (projector(mu, pose_of(motion)) - radiographs).square().sum()
    loss.backward()
    return loss


optimiser.step(closure)
print("found", np.round(motion.tolist(), 3), "for", truth.numpy())
assert (motion - truth).abs().max() < 0.01
