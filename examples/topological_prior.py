"""Reconstruct a disc from five views, with and without knowing that it is one piece with five holes."""

import numpy as np
import torch
from scipy import ndimage

import dpt
from dpt.geometry import circular_views
from dpt.torch import GridH0Loss, Projector
from dpt.volumes import GridSpec


# region book:topological-prior
def refine(start, depths, views, *, solid_per_mm, holes, prior_weight, tv_weight=1e-3, steps=150):
    """Minimise squared error, total variation and the prior, on one slice. Returns the share of solid."""
    project, measured = Projector(start.grid, views), torch.tensor(depths)
    one_piece = GridH0Loss(1, connectivity="full")
    air_pockets = GridH0Loss(holes + 1, contrast=1.0, filtration="sublevel")  # the outside is one too
    solid = torch.tensor(start.values[0] / solid_per_mm, requires_grad=True)
    optimiser = torch.optim.Adam([solid], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        error = project(solid_per_mm * solid[None]) - measured
        slopes = torch.stack([solid.diff(dim=0)[:, :-1], solid.diff(dim=1)[:-1]])
        loss = error.square().sum() / 2 + tv_weight * (slopes.square().sum(0) + 1e-4).sqrt().sum()
        if prior_weight:
            loss = loss + prior_weight * (one_piece(solid) + air_pockets(solid))
        loss.backward()
        optimiser.step()
        schedule.step()
        with torch.no_grad():
            solid.clamp_(min=0)
    return solid.detach().numpy()


# endregion book:topological-prior


def score(mask, truth):
    """Return the pieces, the holes, and the intersection over union of the holes with the true ones."""
    gaps, true_gaps = (ndimage.binary_fill_holes(truth) & ~solid for solid in (mask, truth))
    holes = ndimage.label(np.pad(~mask, 1, constant_values=True))[1] - 1
    return ndimage.label(mask, np.ones((3, 3)))[1], holes, np.sum(gaps & true_gaps) / np.sum(gaps | true_gaps)


def main():
    y, x = np.indices((64, 64)) - 31.5
    centres = [(-15, 5), (-3, -14), (2, 2), (14, -6), (8, 17)]
    truth = (np.hypot(x, y) < 28) & np.all([np.hypot(x - a, y - b) > 4 for a, b in centres], axis=0)
    grid = GridSpec((1, 64, 64), (1, 1, 1), (-31.5, -31.5, 0))
    views = circular_views(10 + 36 * np.arange(5), shape=(1, 72), spacing_mm=(1, 1), parallel=True)
    depths = dpt.render(dpt.Volume(0.03 * truth[None], grid, "per_mm"), views)
    depths += np.random.default_rng(0).normal(0, 0.02, depths.shape).astype(np.float32)

    start = dpt.reconstruct(depths, views, grid, method="tv")
    scores = {}
    for name, weight in (("TV", 0.0), ("TV and the prior", 0.1)):
        solid = refine(start, depths, views, solid_per_mm=0.03, holes=5, prior_weight=weight)
        scores[name] = score(solid > 0.5, truth)
        print("{}: {} pieces, {} holes, overlap of the holes {:.2f}".format(name, *scores[name]))
    assert scores["TV and the prior"][:2] == (1, 5)


if __name__ == "__main__":
    main()
