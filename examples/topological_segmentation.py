"""Train a small network to segment noisy rings, with and without a loss on components and holes.

Both runs start from the same network, trained on cross-entropy, and then see the same further images.
By default one seed is trained briefly. `--study` trains three for longer, in a few minutes.
"""

import argparse
import copy

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from dpt.torch import TopoSegmentationLoss

SIZE, BATCH, WEIGHT = 32, 16, 0.03
TOPOLOGY = TopoSegmentationLoss(spatial_dims=2)


def draw_rings(count, generator):
    """Return images and labels (count, 1, SIZE, SIZE). Each quarter may hold a ring with a faint arc."""
    half = SIZE // 2
    x0, y0, size, phase, chance = torch.rand((5, count, 2, 1, 2, 1), generator=generator)
    y = torch.arange(half).view(half, 1, 1) - (half - 3) / 2 - 2 * y0
    x = torch.arange(half) - (half - 3) / 2 - 2 * x0
    label = ((torch.hypot(x, y) - 3 - 2 * size).abs() < 0.9) & (chance < 0.6)
    brightness = 0.7 + 0.3 * torch.cos(torch.atan2(y, x) + 2 * torch.pi * phase)
    image = brightness * label + 0.3 * torch.randn(label.shape, generator=generator)
    return image.view(count, 1, SIZE, SIZE), label.view(count, 1, SIZE, SIZE).float()


def make_network():
    layers = [nn.Conv2d(1, 8, 3, padding=1)]
    for dilation in (2, 3, 1):
        layers += [nn.ReLU(), nn.Conv2d(8, 8, 3, padding=dilation, dilation=dilation)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(8, 1, 1))


def train(network, steps, seed, weight=0.0):
    generator = torch.Generator().manual_seed(seed)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        images, labels = draw_rings(BATCH, generator)
        logits = network(images)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        if weight:
            loss = loss + weight * TOPOLOGY(logits.sigmoid(), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return network


def count_features(mask):
    """Return the components and holes of a mask, counted by SciPy."""
    background = np.pad(~mask, 1, constant_values=True)
    return ndimage.label(mask)[1], ndimage.label(background, np.ones((3, 3)))[1] - 1


@torch.no_grad()
def evaluate(network, images, labels):
    """Return the mean errors per image in the counts of components and of holes, and the Dice score."""
    found, truth = (network(images)[:, 0] > 0).numpy(), labels[:, 0].bool().numpy()
    errors = np.abs(
        [np.subtract(count_features(a), count_features(b)) for a, b in zip(found, truth, strict=True)]
    )
    return *errors.mean(axis=0), 2 * (found & truth).sum() / (found.sum() + truth.sum())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--study", action="store_true", help="train three seeds for longer")
seeds, steps, unseen = ((1, 2, 3), 500, 1000) if parser.parse_args().study else ((1,), 100, 200)
test_set = draw_rings(unseen, torch.Generator().manual_seed(0))

for seed in seeds:
    torch.manual_seed(seed)
    start = train(make_network(), steps, seed)
    errors = []
    for title, weight in (("cross-entropy alone", 0.0), ("with the topological loss", WEIGHT)):
        components, holes, dice = evaluate(train(copy.deepcopy(start), steps, 100 + seed, weight), *test_set)
        print(
            f"seed {seed}, {title}: errors in components {components:.3f}, holes {holes:.3f}; Dice {dice:.3f}"
        )
        errors.append(components + holes)
    assert errors[1] < errors[0]
