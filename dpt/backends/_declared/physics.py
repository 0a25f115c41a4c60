"""From projections to the detector's signal, for one energy and for a spectrum."""

from dpt.backends._names import BUILT_IN, Formula, served_by

ROWS = {
    Formula.TRANSMISSION: served_by(BUILT_IN, exact=1e-13),
    Formula.TRANSMISSION_VJP: served_by(BUILT_IN, exact=1e-12),
    Formula.SPECTRAL: served_by(BUILT_IN, exact=1e-12, fast=1e-4),
    Formula.SPECTRAL_VJP: served_by(BUILT_IN, exact=1e-11, fast=1e-4),
}
