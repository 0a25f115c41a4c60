"""Train a small unrolled network to reconstruct fan-beam slices from few, noisy views."""

import numpy as np
import torch
from torch import nn

from dpt.geometry import circular_views
from dpt.torch import Projector
from dpt.volumes import GridSpec

torch.manual_seed(0)
SIDE = 24
grid = GridSpec((1, SIDE, SIDE), (1, 1, 1), ((1 - SIDE) / 2, (1 - SIDE) / 2, 0))
beam = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 150}
views = circular_views(np.arange(0, 360, 24), shape=(1, 36), spacing_mm=(1.5, 1.5), **beam)
projector = Projector(grid, views)
# The scans come from voxels half the size, so the network's model of them is not exact.
fine = GridSpec((1, 2 * SIDE, 2 * SIDE), (0.5, 0.5, 1), (0.25 - SIDE / 2, 0.25 - SIDE / 2, 0))
scanner = Projector(fine, views)


def draw_slices(count):
    """Return slices of three random discs each, (count, 1, ny, nx), and their noisy scans."""
    y, x = torch.meshgrid(2 * [torch.linspace(-1, 1, 2 * SIDE)], indexing="ij")
    cx, cy, radius, value = torch.rand(4, count, 3, 1, 1)
    discs = (value * (torch.hypot(x - cx + 0.5, y - cy + 0.5) < 0.15 + 0.25 * radius)).sum(1, keepdim=True)
    depths = scanner(discs)
    return nn.functional.avg_pool2d(discs, 2), depths + 0.3 * torch.randn_like(depths)


class Unrolled(nn.Module):
    """FDK, and then steps that each see the estimate and the gradient of its misfit."""

    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
            for _ in range(3)
        )

    def forward(self, depths):
        mu = projector.fdk(depths)
        for step in self.steps:
            gradient = projector.adjoint(projector(mu) - depths) / (len(views) * SIDE)
            mu = mu - gradient + step(torch.cat([mu, gradient], dim=1))
        return mu


network = Unrolled()
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(60):
    slices, depths = draw_slices(2)
    optimiser.zero_grad()
    nn.functional.mse_loss(network(depths), slices).backward()
    optimiser.step()

with torch.no_grad():
    slices, depths = draw_slices(16)
    learned, filtered = (
        (result - slices).norm() / slices.norm() for result in (network(depths), projector.fdk(depths))
    )
print(f"On new slices the error is {learned:.1%}, and that of FDK {filtered:.1%}")
assert learned < 0.6 * filtered
