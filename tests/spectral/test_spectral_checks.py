import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.physics import buffer

from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.spectral import SpectralSpec, expected_signal, prepare_spectral, spectral_vjp

ENERGIES, TABLE = [40, 60, 80], [[0.3, 0.2, 0.1], [0.9, 0.4, 0.2]]


def setting(backend=None, device="cpu", **spec):
    workspace = prepare_spectral(2, SpectralSpec(ENERGIES, TABLE, **spec), backend=backend, device=device)
    values = {"paths": [1, 20, 3, 4], "photons": [5, 6, 7], "out_signal": [7, 7]}
    return {"workspace": workspace} | {name: buffer(x, workspace, grad=True) for name, x in values.items()}


def cpu(values, dtype=wp.float32):
    return wp.array(values, dtype=dtype, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"paths": cpu([0, 0])}, r"paths has shape \(2,\); shape \(4,\)"),
        ({"paths": cpu([0, -1, 0, 0])}, r"paths\[1\] is -1"),
        ({"paths": cpu([0, 0, np.nan, 0])}, r"paths\[2\] is nan"),
        ({"photons": cpu([1, 1, 1], wp.float64)}, "photons has dtype float64"),
        ({"photons": cpu([1, 1, -1])}, r"photons\[2\] is -1"),
        ({"photons": [1, 1, 1]}, "photons is a list"),
        ({"workspace": None}, "a SpectralWorkspace is needed"),
        ({"stream": 0}, "stream"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(change, message):
    arguments = setting() | change
    signal, gradient = arguments.pop("out_signal"), cpu([7] * 4)
    with pytest.raises(ContractError, match=message):
        expected_signal(**arguments, out_signal=signal)
    with pytest.raises(ContractError, match=message):
        spectral_vjp(**arguments, adj_signal=signal, out_paths=gradient)
    assert {*signal.numpy(), *gradient.numpy()} == {7}


def test_a_gradient_that_cannot_be_given_is_refused():
    arguments = setting()
    seeds = arguments.pop("out_signal")
    for change, message in [
        ({}, "no gradient was asked for"),
        ({"out_photons": cpu([0] * 3)}, "active_photons=True"),
        ({"out_paths": arguments["paths"]}, "out_paths overlaps paths"),
        ({"out_paths": cpu([0] * 4), "adj_signal": cpu([0, np.inf])}, r"adj_signal\[1\] is inf"),
    ]:
        with pytest.raises(ContractError, match=message):
            spectral_vjp(**{**arguments, "adj_signal": seeds, **change})
    with wp.Tape(), pytest.raises(ContractError, match="cannot be recorded"):
        spectral_vjp(**arguments, adj_signal=seeds, out_paths=cpu([0] * 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpectralSpec([], TABLE), "energies_kev is empty"),
        (lambda: SpectralSpec(ENERGIES, []), "one or more"),
        (lambda: SpectralSpec(ENERGIES, "water"), "a list"),
        (lambda: SpectralSpec(ENERGIES, [[1, 2]]), r"materials\[0\] has shape"),
        (lambda: SpectralSpec(ENERGIES, [[1, 2, -3]]), "cannot be negative"),
        (lambda: SpectralSpec(ENERGIES, TABLE, detector="film"), "detector is 'film'"),
        (lambda: SpectralSpec(ENERGIES, TABLE, numerics="rough"), "numerics is 'rough'"),
        (lambda: prepare_spectral(2**30, SpectralSpec(ENERGIES, TABLE)), "pixels is"),
        (lambda: prepare_spectral(1, None), "a SpectralSpec is needed"),
    ],
)
def test_a_bad_preparation_is_refused(call, message):
    with pytest.raises(ContractError, match=message):
        call()


@pytest.mark.parametrize(("backend", "device"), targets(Formula.SPECTRAL_VJP))
def test_the_tape_step_adds_the_explicit_vjp(backend, device, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", True)
    arguments = setting(backend, device, active_photons=True)
    signal, workspace = arguments.pop("out_signal"), arguments["workspace"]
    seeds, out_paths, out_photons = (buffer(np.arange(1, n + 1), workspace) for n in (2, 4, 3))
    spectral_vjp(**arguments, adj_signal=seeds, out_paths=out_paths, out_photons=out_photons)
    for passes in (1, 2):
        with wp.Tape() as tape:
            expected_signal(**arguments, out_signal=signal, tape=tape)
        tape.backward(grads={signal: seeds})
        np.testing.assert_allclose(arguments["paths"].grad.numpy(), passes * out_paths.numpy(), rtol=1e-6)
        np.testing.assert_allclose(arguments["photons"].grad.numpy(), passes * out_photons.numpy(), rtol=1e-6)
        assert not signal.grad.numpy().any()


def test_each_misuse_of_a_tape_raises():
    arguments = setting()
    with wp.Tape() as tape:
        with pytest.raises(ContractError, match="not passed"):
            expected_signal(**arguments)
        with pytest.raises(ContractError, match="paths has requires_grad=False"):
            expected_signal(**arguments | {"paths": cpu([0] * 4)}, tape=tape)
        with pytest.raises(ContractError, match="no active input"):
            expected_signal(**setting(active_paths=False), tape=tape)
        expected_signal(**arguments, tape=tape)
        with pytest.raises(ContractError, match="outstanding recording"):
            expected_signal(**arguments, tape=tape)
    tape.reset()
    arguments["workspace"].discard_recording(tape)
    expected_signal(**arguments)
