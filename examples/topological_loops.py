"""Keep a circle's loop through an autoencoder, whose code would otherwise cross itself."""

import torch

from dpt.torch import TopoH1PointLoss, h1_point_persistence

torch.manual_seed(0)
# A bent circle in three dimensions. Seen along its thinnest axis, it is a figure of eight.
angles = torch.arange(48) * 2 * torch.pi / 48
points = torch.stack([angles.cos(), 0.9 * (2 * angles).sin(), 0.6 * angles.sin()], dim=1)
points += 0.01 * torch.randn_like(points)


def train(weight):
    torch.manual_seed(1)
    encoder = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    decoder = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.01)
    same_loops = TopoH1PointLoss()
    for _ in range(300):
        optimiser.zero_grad()
        code = encoder(points)
        loss = (decoder(code) - points).square().mean()
        if weight:
            loss = loss + weight * same_loops(code, points)
        loss.backward()
        optimiser.step()
    return encoder(points).detach()


def long_loops(cloud):
    _, births, deaths = h1_point_persistence(cloud)
    return [round(length, 2) for length in (deaths - births).tolist() if length > 0.2]


wanted, plain, kept = (long_loops(cloud) for cloud in (points, train(0), train(0.1)))
print(f"lengths of the data's loops: {wanted}; of the code's, without the loss: {plain}; with it: {kept}")
assert len(wanted) == len(kept) == 1 and abs(kept[0] - wanted[0]) < 0.1
