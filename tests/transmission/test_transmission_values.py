from decimal import Decimal

import numpy as np
import pytest
import warp as wp
from support.cubins import compiled_resources
from support.devices import targets
from support.physics import assert_within_coverage, buffer, forbid_allocation

from dpt.backends import Backend, Formula, chain
from dpt.contracts import NumericalError
from dpt.kernels.stripes import stripe_total_kernel
from dpt.kernels.transmission import beam_stripe_kernel, transmit_kernel
from dpt.transmission import TransmissionSpec, prepare_transmission, transmission_vjp, transmit

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSMISSION))
both_precisions = pytest.mark.parametrize("precision", ["float32", "float64"])


def prepare(pixels, backend, device, views=1, **spec):
    return prepare_transmission(pixels, TransmissionSpec(**spec), views=views, backend=backend, device=device)


def run(workspace, depths, beam, seeds, start=0.0):
    """Return the signal and both gradients, added to `start` when that is not zero."""
    L, open_beam, adj = (buffer(values, workspace) for values in (depths, beam, seeds))
    signal, out_L, out_beam = (buffer(np.full(np.size(x), start), workspace) for x in (depths, depths, beam))
    transmit(L, open_beam, workspace=workspace, out_signal=signal)
    outputs = {"out_L": out_L, "out_open_beam": out_beam}
    transmission_vjp(L, open_beam, adj_signal=adj, workspace=workspace, accumulate=bool(start), **outputs)
    return signal, out_L, out_beam


def scene(views, pixels, beam_size):
    random = np.random.default_rng(pixels)
    shape = (views, pixels)
    arrays = random.uniform(0, 9, shape), random.uniform(1, 1e4, beam_size), random.uniform(-1, 2, shape)
    return [array.astype(np.float32).astype(np.float64) for array in arrays]


@everywhere
@both_precisions
@pytest.mark.parametrize("start", [0.0, 0.25])
@pytest.mark.parametrize(
    ("views", "pixels", "beam_size"), [(1, 1, 1), (5, 1, 1), (3, 7, 7), (3, 33_001, 1), (2, 33_001, 33_001)]
)
def test_signal_and_gradients_match_the_closed_form(
    backend, device, precision, start, views, pixels, beam_size
):
    workspace = prepare(pixels, backend, device, views, precision=precision, active_beam=True)
    depths, beam, seeds = scene(views, pixels, beam_size)
    signal, out_L, out_beam = run(workspace, depths, beam, seeds, start)
    expected = beam * np.exp(-depths)
    per_beam = (seeds * np.exp(-depths)).reshape(-1, beam_size).sum(axis=0)
    assert_within_coverage(signal, expected, workspace, Formula.TRANSMISSION)
    assert_within_coverage(out_L, start - seeds * expected, workspace, Formula.TRANSMISSION_VJP)
    assert_within_coverage(out_beam, start + per_beam, workspace, Formula.TRANSMISSION_VJP)


@everywhere
@pytest.mark.parametrize(
    ("precision", "beam", "depths", "rtol"),
    [
        ("float32", 1e30, [0, 1e-30, 1e-6, 1, 50, 110, 150, 1e4, 3e38], 1e-7),
        ("float64", 1e300, [0, 1e-300, 1e-12, 1, 50, 800, 1300, 1e4, 1e308], 3e-13),
    ],
)
def test_every_pixel_is_right_from_no_depth_to_opaque(backend, device, precision, beam, depths, rtol):
    workspace = prepare(len(depths), backend, device, precision=precision, active_beam=True)
    signal, out_L, out_beam = (a.numpy() for a in run(workspace, depths, [beam], np.ones(len(depths))))
    stored = np.array([beam, *depths], precision).tolist()
    expected = [float(Decimal(stored[0]) * Decimal(-depth).exp()) for depth in stored[1:]]
    assert signal[0] == stored[0]
    assert signal[-1] == 0
    np.testing.assert_allclose(signal, expected, rtol=rtol)
    np.testing.assert_array_equal(out_L, -signal)
    np.testing.assert_allclose(out_beam, np.exp(-np.array(stored[1:])).sum(), rtol=1e-7)


@everywhere
def test_the_beam_may_be_a_number(backend, device):
    workspace = prepare(3, backend, device, precision="float64")
    L, signal, out_L = (buffer([0, 1, 2], workspace) for _ in range(3))
    transmit(L, np.float32(500), workspace=workspace, out_signal=signal)
    transmission_vjp(L, 500, adj_signal=L, workspace=workspace, out_L=out_L)
    np.testing.assert_allclose(signal.numpy(), 500 * np.exp([0, -1, -2]), rtol=1e-14)
    np.testing.assert_allclose(out_L.numpy(), [0, -1, -2] * signal.numpy(), rtol=1e-14)


@everywhere
def test_overflow_raises_at_once_when_checked_and_later_when_not(backend, device):
    workspace = prepare(2, backend, device, signed=True, active_beam=True)
    L, beam, out = buffer([1, -200], workspace), buffer([1], workspace), buffer([0, 0], workspace)
    with pytest.raises(NumericalError, match="not finite"):
        transmit(L, beam, workspace=workspace, out_signal=out)
    for output in ({"out_L": out}, {"out_open_beam": buffer([0], workspace)}):
        with pytest.raises(NumericalError):
            transmission_vjp(L, beam, adj_signal=L, workspace=workspace, **output)
    workspace.check_status()
    transmit(buffer([np.nan, 0], workspace), beam, workspace=workspace, out_signal=out, validate=False)
    with pytest.raises(NumericalError):
        workspace.check_status()
    transmit(L, beam, workspace=workspace, out_signal=out, validate=False)
    workspace.clear_status()
    workspace.check_status()


@pytest.mark.parametrize("backend", ["simd", "portable"])
@pytest.mark.parametrize("beam_size", [1, 50_001])
def test_the_bits_do_not_depend_on_the_thread_count(backend, beam_size, set_threads):
    workspace = prepare(50_001, backend, "cpu", 3, precision="float64", active_beam=True)
    results = set()
    for threads in (1, 2, 5):
        set_threads(threads)
        results.add(b"".join(a.numpy().tobytes() for a in run(workspace, *scene(3, 50_001, beam_size))))
    assert len(results) == 1


@everywhere
def test_calls_allocate_nothing(backend, device, monkeypatch):
    workspace = prepare(2, backend, device, active_beam=True)
    L, beam, out, out_beam = (buffer([1, 2], workspace) for _ in range(4))
    forbid_allocation(monkeypatch, device)
    transmit(L, beam, workspace=workspace, out_signal=out)
    transmission_vjp(L, beam, adj_signal=L, workspace=workspace, out_L=out, out_open_beam=out_beam)
    with pytest.raises(AssertionError, match="allocated"):
        wp.zeros(1, device=device)


def test_the_tuned_back_end_is_the_default_on_a_cpu():
    assert chain(Formula.TRANSMISSION, "float32") == (Backend.CUDA, Backend.SIMD, Backend.PORTABLE)
    assert prepare_transmission(1, device="cpu").backend is Backend.SIMD


@pytest.mark.cubin
@pytest.mark.parametrize("dtype", [wp.float32, wp.float64])
@pytest.mark.parametrize("factory", [transmit_kernel, beam_stripe_kernel, stripe_total_kernel])
def test_the_cuda_kernels_compile_without_local_memory(factory, dtype, tmp_path):
    for usage in compiled_resources(factory(dtype), tmp_path):
        assert usage["LOCAL"] == 0
        assert usage["REG"] <= 64
