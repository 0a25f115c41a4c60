"""Test cases generated from the coverage table and the devices present."""

import pytest
import warp as wp

from dpt.backends import Backend, coverage

DEVICES = [str(device) for device in wp.get_devices()]


def targets(formula, *, reference=True):
    """Parameters (backend, device) for every back end that serves `formula` and can run here."""
    return [
        pytest.param(backend, device, id=f"{backend}-{device}")
        for backend in Backend
        for device in DEVICES
        if coverage(backend, formula).served
        and (backend is Backend.CUDA) == (device != "cpu")
        and (reference or backend is not Backend.REFERENCE)
    ]
