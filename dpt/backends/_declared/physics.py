"""From projections to the detector's signal, for one energy and for a spectrum."""

from dpt.backends._names import BOTH_PRECISIONS, FASTEST_FIRST, Backend, Coverage, Declaration, Formula


def _everywhere(**tolerance: float) -> Declaration:
    cell = Coverage(precisions=BOTH_PRECISIONS, tolerance=tolerance, reproducible=True)
    return Declaration(dict.fromkeys(Backend, cell), FASTEST_FIRST)


ROWS = {
    Formula.TRANSMISSION: _everywhere(exact=1e-13),
    Formula.TRANSMISSION_VJP: _everywhere(exact=1e-12),
    Formula.SPECTRAL: _everywhere(exact=1e-12, fast=1e-4),
    Formula.SPECTRAL_VJP: _everywhere(exact=1e-11, fast=1e-4),
}
