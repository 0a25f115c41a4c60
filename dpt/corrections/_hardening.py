"""Beam hardening: the depth of a polychromatic beam grows more slowly than the thickness.

The depths are linearised as `depth + strength * depth**2`. Two things show the strength: each material is
uniform, and the depths of parallel rays add up to the same from every side. The first is misled by a density
that really rises outwards, and the second is blind to a round object.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._model.statistics import estimate_spread
from dpt._reconstruction.fbp.redundancy import classify_scan
from dpt._runtime.devices import DeviceLike
from dpt.corrections._result import CorrectedScan
from dpt.corrections._trials import (
    MOST_GAIN,
    NEEDS_CIRCLE,
    Slab,
    find_most_uniform,
    ignore_repeated_notices,
    suits_fdk,
)

# A gain is the share by which the deepest rays are raised. A smaller one than this changes nothing visible.
_LEAST_GAIN = 0.03
# The correction must leave no more than this share of the materials' unevenness.
_LEAST_IMPROVEMENT = 0.85
# The strength is half the squared relative spread of the attenuation over the spectrum, which bounds it.
_STRONGEST = 0.8
# Sampling, drift and motion alone make the sums differ by about this share.
_SUM_ERROR = 0.001
_HARMONICS = np.array([2, 4, 6, 8])


def linearise(scan: CorrectedScan, device: DeviceLike) -> CorrectedScan:
    """Raise the larger depths, if the scan shows that the beam hardened."""
    if not suits_fdk(scan):
        return scan._add_finding("hardening", None, f"not determined; {NEEDS_CIRCLE}")
    slab = Slab(scan, device)
    gain, evidence = (None, slab.fault) if slab.fault else _estimate_gain(slab)
    if gain is None:
        return scan._add_finding("hardening", None, f"not determined; {evidence}")
    if gain < _LEAST_GAIN:
        return scan._add_finding("hardening", 0.0, "none found")
    strength, noise = np.float32(gain / slab.deepest), np.float32(_estimate_open_beam_noise(scan))

    def add_square(block: NDArray, *_: slice) -> NDArray:
        for image in block:
            image += strength * np.square(np.maximum(_suppress_noise(image, noise), 0))
        return block

    text = f"raised a depth of {slab.deepest:.2f} by {gain:.0%}, and smaller ones by less; {evidence}"
    return scan.map_rows(add_square, halo=1)._add_finding("hardening", gain, text, applied=True)


def _estimate_gain(slab: Slab) -> tuple[float | None, str]:
    """Return the gain, or None if the scan cannot tell, with a clause on the evidence."""
    balanced, error = _balance_sums(slab)
    trial = find_most_uniform(slab, fits_gain=True)
    is_physical = trial is not None and trial.gain < min(_STRONGEST * slab.deepest, MOST_GAIN)
    if trial is not None and is_physical and trial.gain < 1.5 * max(balanced, 0) + 3 * error:
        before, after = trial.unevenness_without_gain, trial.unevenness
        evidence = f"the materials' unevenness falls from {before:.1%} to {after:.1%}"
        if trial.gain < 3 * error:
            evidence += ", though in this scan a density that rises outwards would look the same"
        is_shown = after < _LEAST_IMPROVEMENT * before or balanced > 3 * error
        return (trial.gain if is_shown else 0.0), evidence
    if 3 * error < max(balanced, 3 * _LEAST_GAIN):
        gain = min(balanced, MOST_GAIN) if balanced > 3 * error else 0.0
        return gain, "the object then weighs the same from every side"
    if trial is None:
        return None, "no material near the orbit's plane is thick and uniform enough to show it"
    return None, "the values rise outwards by more than any spectrum explains"


def _balance_sums(slab: Slab) -> tuple[float, float]:
    """Return the gain at which parallel rays add up to the same in all directions, and its standard error."""
    if slab.is_cut_off:
        return 0.0, np.inf
    with ignore_repeated_notices():
        redundancy = classify_scan(orbit := slab.reduced.trajectory.along_orbit())
    count, _, columns = slab.depths.shape
    middle = orbit.middle_row()
    depths = np.asarray(slab.reduced.depths, np.float64)[np.arange(count), np.rint(middle).astype(int)]
    fans = orbit.fan_coordinates(orbit.points(middle, np.arange(columns)[:, None])).T
    turns = np.zeros_like(fans) if orbit.parallel else fans
    shares = redundancy.shares(np.arange(count)[:, None], fans)
    weights = shares * redundancy.widths[:, None] * np.abs(np.gradient(fans, axis=1)) * np.cos(turns)
    total = float((weights * depths).sum())
    if total <= 0:
        return 0.0, np.inf
    # These Fourier coefficients of the sum over the direction are all zero for consistent depths.
    waves = np.exp(1j * _HARMONICS[:, None, None] * (orbit.angles[:, None] + turns)) * weights / total
    found, change = ((waves * term).sum(axis=(1, 2)) for term in (depths, depths**2 / slab.deepest))
    size = max(float(np.linalg.norm(change)), 1e-12)
    gain = -float(np.vdot(change, found).real) / size**2
    return gain, float(np.hypot(np.linalg.norm(found + gain * change), _SUM_ERROR)) / size


def _estimate_open_beam_noise(scan: CorrectedScan) -> float:
    """Return the noise of a depth of 0. That of photons grows as exp(depth / 2)."""
    spreads = []
    for view in range(0, len(scan.views), ceil_div(len(scan.views), 4)):
        rows = scan.depths[view, :: ceil_div(scan.depths.shape[1], 64)]
        spreads.append(estimate_spread(np.diff(rows, 2) * np.exp(-np.clip(rows[..., 1:-1], 0, 20) / 2)))
    return float(np.median(spreads) / np.sqrt(6))


def _suppress_noise(image: NDArray, noise: np.float32) -> NDArray:
    """Lee's filter: average 3x3 pixels where they differ only by noise.

    Only the added term is computed from this. So the measured noise stays, but is not amplified, while edges
    get the whole correction.
    """

    def average(values: NDArray) -> NDArray:
        padded = np.pad(values, 1, "edge")
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9

    mean = average(image)
    variance = average(image * image) - mean * mean
    expected = 1.5 * noise * noise * np.exp(np.minimum(mean, 20)) + np.float32(1e-12)
    return image + (mean - image) * expected / np.maximum(variance, expected)
