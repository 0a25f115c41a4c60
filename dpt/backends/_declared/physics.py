"""From projections to the detector's signal, for one energy and for a spectrum."""

from dpt.backends._names import Formula, served_everywhere

ROWS = {
    Formula.TRANSMISSION: served_everywhere(exact=1e-13),
    Formula.TRANSMISSION_VJP: served_everywhere(exact=1e-12),
    Formula.SPECTRAL: served_everywhere(exact=1e-12, fast=1e-4),
    Formula.SPECTRAL_VJP: served_everywhere(exact=1e-11, fast=1e-4),
}
