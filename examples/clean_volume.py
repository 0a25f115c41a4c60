"""Remove the specks from a noisy volume, knowing only that it holds three objects."""

import numpy as np
import torch
from scipy import ndimage

from dpt.torch import GridH0Loss

LEVEL = 0.5

voxels = np.moveaxis(np.indices((48, 48, 48)), 0, -1)
balls = [((14, 14, 14), 9), ((32, 33, 16), 7), ((26, 22, 37), 5)]
truth = np.any([np.linalg.norm(voxels - centre, axis=-1) < radius for centre, radius in balls], axis=0)
noisy = (truth + 0.2 * np.random.default_rng(0).normal(size=truth.shape)).astype(np.float32)

volume = torch.tensor(noisy, requires_grad=True)
optimiser = torch.optim.SGD([volume], lr=0.1)
three_objects = GridH0Loss(3, contrast=1.0)
for _ in range(40):
    optimiser.zero_grad()
    three_objects(volume).backward()
    optimiser.step()
cleaned = volume.detach().numpy()

counts = [ndimage.label(values > LEVEL)[1] for values in (noisy, cleaned)]
errors = [int(np.sum((values > LEVEL) != truth)) for values in (noisy, cleaned)]
print(f"components above {LEVEL}: {counts[0]} -> {counts[1]}")
print(f"voxels on the wrong side: {errors[0]} -> {errors[1]}")
assert counts[0] > 100 and counts[1] == len(balls)
assert errors[1] < errors[0] / 4
