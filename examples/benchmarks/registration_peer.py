"""Registration as a nanodrr user writes it: Adam on NCC, coarse to fine."""

import numpy as np
import torch
from nanodrr.drr import render
from nanodrr.metrics import GradientNormalizedCrossCorrelation2d, NormalizedCrossCorrelation2d
from peers import nanodrr_camera, nanodrr_subject

from dpt.volumes import GridSpec

# Pixels across, iterations, Adam's first step in mm, and the share of plain NCC beside gradient NCC.
# From ten starts other than the benchmark's, 60, 25 and 20 steps all passed 0.5 mm; 40, 20 and 12 did not.
SCHEDULE = ((16, 40, 10.0, 0.5), (32, 25, 2.0, 0.3), (64, 16, 0.5, 0.0))
# A turn of one radian counts as this many mm.
LEVER_MM = 120.0


def _binned(mu, grid, voxel_mm):
    factors = np.maximum(np.rint(voxel_mm / np.array(grid.spacing_mm)), 1).astype(int)
    values = torch.nn.functional.avg_pool3d(mu[None], factors[::-1].tolist())[0].numpy()
    origin = grid.affine[:3] @ [*(factors - 1) / 2, 1]
    return values, GridSpec(values.shape, factors * grid.spacing_mm, origin, grid.orientation)


def register(volume, images, views, initial, *, binned, device="cpu"):
    """Return the 4x4 pose.

    Without `binned` only the detector is coarse, as with nanodrr's `Registration.rescale_`: rays cross the
    CT as loaded, with the default 500 samples. With it, the volume and the samples match the pixels too.
    """
    mu = torch.from_numpy(volume.attenuation())
    centre, start = (
        torch.tensor(a, dtype=torch.float32, device=device) for a in (volume.grid.centre_mm, initial)
    )
    motion = torch.zeros(6, device=device, requires_grad=True)
    plain, edges = (
        NormalizedCrossCorrelation2d(),
        GradientNormalizedCrossCorrelation2d(9, sigma=0.0, eps=1e-5).to(device),
    )
    eye = torch.eye(4, device=device)

    def pose():
        turn = torch.matrix_exp(torch.linalg.cross(eye[:3, :3], motion[None, 3:] / LEVER_MM))
        return start @ torch.cat([torch.column_stack([turn, centre - turn @ centre + motion[:3]]), eye[3:]])

    for side, iterations, step, share in SCHEDULE:
        factor = views[0].shape[0] // side
        coarse = [view.bin(factor) for view in views]
        values, grid = (
            _binned(mu, volume.grid, 0.83 * coarse[0].spacing_mm[0]) if binned else (mu.numpy(), volume.grid)
        )
        subject = nanodrr_subject(values, grid, device)
        k_inv, rt_inv, sdd = (
            torch.cat(parts)
            for parts in zip(*(nanodrr_camera(view, device)[:3] for view in coarse), strict=True)
        )
        targets = torch.nn.functional.avg_pool2d(torch.tensor(images, device=device)[:, None], factor)
        optimiser = torch.optim.Adam([motion], lr=step, betas=(0.8, 0.95))
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations, step / 20)
        for _ in range(iterations):
            optimiser.zero_grad()
            rendered = render(
                subject,
                k_inv,
                pose().inverse() @ rt_inv,
                sdd,
                *coarse[0].shape,
                max(grid.shape) if binned else 500,
            )
            similarity = share * plain(rendered, targets) + (1 - share) * edges(rendered, targets)
            (-similarity.sum()).backward()
            optimiser.step()
            decay.step()
    return pose().detach().cpu().double().numpy()
