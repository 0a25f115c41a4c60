"""Normalised cross-correlation, the usual similarity of intensity-based registration."""

from __future__ import annotations

import torch
from torch import Tensor

from dpt._arguments import whole_number
from dpt.contracts import ContractError
from dpt.torch._bridge import require_tensor

# An image whose variance is below this share of its mean square is constant but for rounding.
_CONSTANT_IMAGE = 1e-24
# A patch with less than this share of its image's variance counts for less, and a flat one for nothing.
_FLAT_PATCH = 1e-6


def _sobel(images: Tensor) -> Tensor:
    """Return the horizontal and vertical derivatives inside the border, (..., 2, rows - 2, columns - 2)."""
    across = images[..., 2:] - images[..., :-2]
    down = images[..., 2:, :] - images[..., :-2, :]
    horizontal = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    vertical = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return torch.stack([horizontal, vertical], dim=-3)


def _standardise(images: Tensor) -> Tensor:
    """Give each image a mean of 0 and a variance of 1. A constant one becomes zeros, with no gradient."""
    mean = images.mean((-2, -1), keepdim=True)
    centred = images - mean
    variance = centred.square().mean((-2, -1), keepdim=True)
    constant = variance <= _CONSTANT_IMAGE * mean.square()
    return centred * variance.masked_fill(constant, 1.0).rsqrt().masked_fill(constant, 0.0)


def _patch_means(images: Tensor, side: int) -> Tensor:
    """Return the mean of every square of `side` pixels."""
    stack = images.reshape(-1, 1, *images.shape[-2:])
    for window in ((1, side), (side, 1)):
        stack = torch.nn.functional.avg_pool2d(stack, window, stride=1)
    return stack.reshape(*images.shape[:-2], *stack.shape[-2:])


def _correlate_patches(a: Tensor, b: Tensor, side: int) -> Tensor:
    mean_a, mean_b = _patch_means(a, side), _patch_means(b, side)
    variance_a = (_patch_means(a * a, side) - mean_a * mean_a).clamp(min=_FLAT_PATCH)
    variance_b = (_patch_means(b * b, side) - mean_b * mean_b).clamp(min=_FLAT_PATCH)
    return (_patch_means(a * b, side) - mean_a * mean_b) * (variance_a * variance_b).rsqrt()


def ncc(a: Tensor, b: Tensor, *, patch: int | None = None, gradient: bool = False) -> Tensor:
    """Return the normalised cross-correlation of each pair of images, from -1 to 1, with shape (...).

    It ignores each image's offset and positive scale. A constant image or patch scores 0. Sums are in FP64;
    the result is FP64 if an image is, and FP32 otherwise.

    Args:
        a: Images (..., rows, columns).
        b: Images of the same size, whose batch broadcasts against that of `a`.
        patch: Return the mean correlation of all squares of this many pixels per side, which also ignores
            slow changes of brightness.
        gradient: Correlate the horizontal and the vertical Sobel derivatives, and return the mean of the two.
    """
    require_tensor("a", a)
    require_tensor("b", b)
    shapes = f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}"
    if a.ndim < 2 or a.shape[-2:] != b.shape[-2:]:
        raise ContractError(f"{shapes}; images (..., rows, columns) of one size are needed")
    if any(m != n and m != 1 and n != 1 for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)):
        raise ContractError(f"{shapes}; batches that broadcast against each other are needed")
    if a.device != b.device:
        raise ContractError(f"a is on {a.device} and b on {b.device}; one device is needed")
    smallest = 1 if patch is None else whole_number("patch", patch, least=2)
    if gradient:
        smallest += 2
    if min(a.shape[-2:]) < smallest:
        raise ContractError(f"{shapes}; these options need images of at least {smallest}x{smallest} pixels")

    dtype = torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32
    a, b = (_standardise(_sobel(images.double()) if gradient else images.double()) for images in (a, b))
    scores = a * b if patch is None else _correlate_patches(a, b, patch)
    return scores.mean((-3, -2, -1) if gradient else (-2, -1)).to(dtype)
