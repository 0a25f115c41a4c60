"""A bow-tie filter, which makes the beam dimmer and harder away from the middle of the fan."""

from __future__ import annotations

import numpy as np

from dpt._arguments import Floats
from dpt._model.beam import Beam
from dpt._scan import Scan

# The cone's obliquity and the heel effect dim a bare tube's field by less than this depth.
_LEAST_DEPTH = 0.25
_DEGREE = 12


def measure_bow_tie(scan: Scan, beam: Beam) -> tuple[Floats | float, str]:
    """Return each column's path through aluminium that dims the flat field as it is, and a clause on it."""
    if scan.open_beam is None or scan.depths.shape[2] <= 2 * _DEGREE:
        return 0.0, ""
    flat = scan.open_beam[0] if scan.open_beam.ndim == 3 else scan.open_beam
    profile, columns = np.log(np.maximum(np.median(flat, axis=0), 1e-30)), np.arange(flat.shape[1])
    smooth = np.polynomial.Chebyshev.fit(columns, profile, _DEGREE)(columns)
    depths = smooth.max() - smooth
    if depths.max() < _LEAST_DEPTH:
        return 0.0, ""
    paths = np.linspace(0, 10, 256)
    filtered = np.interp(depths, -np.log(np.exp(-np.outer(paths, beam.attenuation[2])) @ beam.shares), paths)
    return (
        filtered,
        f"; the flat field shows a bow-tie that passes {np.exp(-depths.max()):.0%} at its thickest",
    )
