"""Corrections of measured scans, each estimated from the data and applied as the images are read."""

from dpt.corrections._job import (
    correct_drift,
    correct_hardening,
    correct_scan,
    correct_scatter,
    extend_detector,
    remove_rings,
)
from dpt.corrections._result import CorrectedScan, Finding

__all__ = [
    "CorrectedScan",
    "Finding",
    "correct_drift",
    "correct_hardening",
    "correct_scan",
    "correct_scatter",
    "extend_detector",
    "remove_rings",
]
