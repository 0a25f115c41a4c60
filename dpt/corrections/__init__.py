"""Corrections of measured scans, each estimated from the data and applied as the images are read."""

from dpt._model.finding import Finding
from dpt.corrections._job import (
    correct_drift,
    correct_hardening,
    correct_scan,
    correct_scatter,
    extend_detector,
    remove_rings,
)
from dpt.corrections._phase import retrieve_phase
from dpt.corrections._recipe import Recipe
from dpt.corrections._result import CorrectedScan

__all__ = [
    "CorrectedScan",
    "Finding",
    "Recipe",
    "correct_drift",
    "correct_hardening",
    "correct_scan",
    "correct_scatter",
    "extend_detector",
    "remove_rings",
    "retrieve_phase",
]
