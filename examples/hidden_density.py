"""Find the densities of four inserts that the beam never crosses, from their shadows in its scatter."""

import numpy as np
import torch

import dpt
import dpt.torch
from dpt.geometry import DetectorGeometry
from dpt.transport import Collimator, TransportSpec
from dpt.volumes import GridSpec

# A beam of 20 mm runs along z through the middle of a block of water. The inserts lie around it.
grid = GridSpec((5, 9, 9), (20, 20, 20), (-80, -80, -40))
view = DetectorGeometry((0, 0, -900), (-137.5, -137.5, 120), (1, 0, 0), (0, 1, 0), (25, 25), (12, 12))
field, beam = Collimator(20, 20), dpt.Spectrum([40, 60, 80], [3e4, 5e4, 2e4])
inserts = torch.zeros(4, *grid.shape)
inserts[0, 2:, 3:6, 1:3] = inserts[1, 2:, 3:6, 6:8] = inserts[2, 2:, 1:3, 3:6] = inserts[3, 2:, 6:8, 3:6] = 1
truth = torch.tensor([0.3, 0.7, 1.4, 1.9])


def fill(values):
    return (1 + torch.tensordot(values - 1, inserts, 1))[None]


def primary(values):
    volume = dpt.Volume(1000 * (fill(values)[0].numpy() - 1), grid, "hu")
    return dpt.simulate(volume, view, beam, collimator=field)


def scatter(values, method, histories, seed):
    spec = TransportSpec(beam, ["water"], method=method)
    return dpt.torch.scatter_signal(
        fill(values), grid, view, spec, histories=histories, collimator=field, seed=seed
    )


assert np.allclose(primary(truth), primary(torch.ones(4)), rtol=1e-6), "the primary beam must not see them"
measured = scatter(truth, "analogue", 4_000_000, seed=1000)

# region book:transport-fit
STEPS = 50
found = torch.ones(4, requires_grad=True)
optimiser = torch.optim.Adam([found], lr=0.15, betas=(0.6, 0.99))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
for step in range(STEPS):
    optimiser.zero_grad()
    # Each step has its own seed, or the fit would learn one seed's noise.
    simulated = scatter(found, "forced", 15_000, seed=step)
    ((simulated - measured).square() / measured).sum().backward()
    optimiser.step()
    schedule.step()
    # An empty voxel scatters nothing, so its gradient could not show what matter would add.
    found.data.clamp_(min=0.01)
# endregion book:transport-fit

for true, value in zip(truth.tolist(), found.tolist(), strict=True):
    print(f"an insert of {true:.2f} g/cm^3 was found as {value:.2f}")
assert (found - truth).abs().max() < 0.08
