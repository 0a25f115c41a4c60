"""The Beer-Lambert law for one energy. `beam` repeats along the rays: one number, or one per pixel."""

import numpy as np

from dpt._arguments import Floats


def _attenuate(values: Floats, depths: Floats) -> Floats:
    """Return `values * exp(-depths)`, in two steps because the exponential alone may underflow."""
    half = np.exp(-depths / 2)
    return values * half * half


def signal(depths: Floats, beam: Floats) -> Floats:
    return _attenuate(np.resize(beam, depths.size), depths)


def depth_vjp(depths: Floats, beam: Floats, seeds: Floats) -> Floats:
    half = np.exp(-depths / 2)
    return -(seeds * half) * (np.resize(beam, depths.size) * half)


def beam_vjp(depths: Floats, seeds: Floats, beam_size: int) -> Floats:
    return _attenuate(seeds, depths).reshape(-1, beam_size).sum(axis=0)
