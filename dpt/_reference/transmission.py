"""The Beer-Lambert law for one energy. `beam` repeats along the rays: one number, or one per pixel."""

import numpy as np

from dpt._arguments import Floats


def signal(depths: Floats, beam: Floats) -> Floats:
    # In two steps, because the exponential alone may underflow.
    half = np.exp(-depths / 2)
    return np.resize(beam, depths.size) * half * half


def cotangents(seeds: Floats, depths: Floats, beam: Floats) -> tuple[Floats, Floats]:
    half = np.exp(-depths / 2)
    by_depths = -(seeds * half) * (np.resize(beam, depths.size) * half)
    return by_depths, signal(depths, seeds).reshape(-1, beam.size).sum(axis=0)
