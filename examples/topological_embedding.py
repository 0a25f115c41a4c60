"""Train a 2D embedding whose clusters merge at the same distances as those of the 16D data."""

import torch

from dpt.torch import TopoH0Loss, h0_persistence

CLUSTERS = 4

torch.manual_seed(0)
centres = 2 * torch.randn(CLUSTERS, 16)
points = (centres.repeat_interleave(25, dim=0) + 0.1 * torch.randn(25 * CLUSTERS, 16))[None]
reference = torch.cdist(points, points)

encoder = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimiser = torch.optim.Adam(encoder.parameters(), lr=0.02)
topology = TopoH0Loss()
losses = []
for _ in range(300):
    embedded = encoder(points)
    distances = torch.cdist(embedded, embedded)
    loss = topology(distances, reference)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

# k clusters show as k - 1 long bars.
wanted, reached = (h0_persistence(D.detach())[1][0, -CLUSTERS:] for D in (reference, distances))
print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
print("longest bars of the data:     ", wanted.numpy().round(2))
print("longest bars of the embedding:", reached.numpy().round(2))
assert losses[-1] < 0.05 * losses[0]
assert torch.allclose(reached[1:], wanted[1:], rtol=0.05) and reached[0] < 0.2 * reached[1]
