"""Recover a C-arm's distance and principal point from one radiograph of a CT whose pose is known."""

import numpy as np
import torch

import dpt
from dpt.geometry import carm_view, pack_views, unpack_views
from dpt.io import load_demo_ct
from dpt.torch import Projector, ncc

ct = load_demo_ct()
mu = torch.from_numpy(ct.attenuation())
nominal = carm_view(isocentre_mm=ct.grid.centre_mm, shape=(96, 96), spacing_mm=(4, 4))
projector = Projector(ct.grid, nominal, numerics="fast")
source, origin, column_step, row_step = torch.tensor(pack_views(nominal)).view(4, 3)
axes = torch.tensor(np.array([nominal.u, nominal.v, np.cross(nominal.u, nominal.v)]))
axes[2] *= torch.sign((origin - source) @ axes[2])


def move_detector(shift_mm):
    """Return the camera whose detector has moved along its columns, its rows and the beam."""
    return torch.cat([source, origin + shift_mm @ axes, column_step, row_step])


# The radiograph comes from another rule, with an unknown gain and offset, and noise.
truth = torch.tensor([6.0, -4.0, 25.0], dtype=torch.float64)
depths = dpt.render(ct, unpack_views(move_detector(truth), nominal)[0], integration="cell_gauss")
radiograph = torch.from_numpy(1.7 * depths + 0.3 + np.random.default_rng(0).normal(0, 0.02, depths.shape))

shift = torch.zeros(3, dtype=torch.float64, requires_grad=True)
optimiser = torch.optim.LBFGS([shift], max_iter=40, line_search_fn="strong_wolfe")


def closure():
    optimiser.zero_grad()
    loss = 1000 * (1 - ncc(projector(mu, views=move_detector(shift)), radiograph))
    loss.backward()
    return loss


optimiser.step(closure)
print("The detector moved by", np.round(shift.tolist(), 2), "mm; the truth is", truth.numpy())
assert (shift - truth)[:2].abs().max() < 0.1 and abs(shift[2] - truth[2]) < 1
