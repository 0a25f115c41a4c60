"""Arithmetic on arrays of vectors, (..., 3)."""

import numpy as np

from dpt._arguments import Floats


def dots(first: Floats, second: Floats) -> Floats:
    return np.sum(first * second, axis=-1)


def lengths(vectors: Floats) -> Floats:
    return np.linalg.norm(vectors, axis=-1)


def normalise(vectors: Floats) -> Floats:
    return vectors / np.maximum(lengths(vectors), 1e-300)[..., None]


def across(vectors: Floats, unit: Floats) -> Floats:
    """Return the part of `vectors` that is square to `unit`."""
    return vectors - dots(vectors, unit)[..., None] * unit
