"""Buffers and tolerances for the tests of the transmission and spectral operators."""

import numpy as np
import warp as wp

from dpt.backends import coverage


def buffer(values, workspace, grad=False):
    flat = np.asarray(values, dtype=workspace.spec.precision).ravel()
    return wp.array(flat, dtype=workspace.dtype, device=workspace.device, requires_grad=grad)


def assert_within_coverage(array, expected, workspace, formula):
    numerics = getattr(workspace.spec, "numerics", "exact")
    share = coverage(workspace.backend, formula).tolerance[numerics] + np.finfo(workspace.spec.precision).eps
    np.testing.assert_allclose(array.numpy(), np.ravel(expected), rtol=0, atol=share * np.abs(expected).max())


def forbid_allocation(monkeypatch, forbidden):
    """Fail on a new array on one device. A checked CUDA call may still read its status into host memory."""
    original = wp.array._init_new

    def refuse(array, dtype, shape, strides, device, *rest, **named):
        assert wp.get_device(device) != forbidden, "a call allocated an array"
        original(array, dtype, shape, strides, device, *rest, **named)

    monkeypatch.setattr(wp.array, "_init_new", refuse)
