"""Fit a neural field to random rays through a ball, whose depths are known in closed form."""

import torch
from torch import nn

from dpt.torch import project_rays
from dpt.volumes import GridSpec

torch.manual_seed(0)
SIDE, MU, CENTRE, RADIUS = 16, 0.02, torch.tensor([2.0, -3.0, 1.0]), 9.0
grid = GridSpec((SIDE,) * 3, (2, 2, 2), (1 - SIDE,) * 3)
axis = torch.linspace(1 - SIDE, SIDE - 1, SIDE)
points = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij")[::-1], dim=-1)


def draw_rays(count):
    """Return rays in every direction, and their depths."""
    middles, directions = 24 * (torch.rand(count, 3) - 0.5), nn.functional.normalize(torch.randn(count, 3))
    misses = torch.linalg.cross(middles - CENTRE, directions).norm(dim=1)
    depths = 2 * MU * (RADIUS**2 - misses**2).clamp(min=0).sqrt()
    return middles - 60 * directions, middles + 60 * directions, depths


# The field is sampled on the grid once for each step, however many rays there are.
features = (points @ (0.12 * torch.randn(3, 24)) + 6.3 * torch.rand(24)).sin()
field = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 1), nn.Sigmoid())
optimiser = torch.optim.Adam(field.parameters(), lr=0.03)
for _ in range(200):
    starts, ends, depths = draw_rays(512)
    mu = 2 * MU * field(features)[..., 0]
    optimiser.zero_grad()
    nn.functional.mse_loss(project_rays(mu, grid, starts, ends), depths).backward()
    optimiser.step()

beyond = (points - CENTRE).norm(dim=-1) - RADIUS
inside, outside = (mu.detach()[where].mean() / MU for where in (beyond < -2, beyond > 2))
print(f"The field holds {inside:.1%} of the true value inside the ball, and {outside:.1%} outside")
assert abs(inside - 1) < 0.15 and outside < 0.03
