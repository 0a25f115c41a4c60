import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.physics import buffer

from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.transmission import TransmissionSpec, prepare_transmission, transmission_vjp, transmit

DEPTHS = np.array([0.0, 0.5, 3.0])


def setting(backend=None, device="cpu", **spec):
    workspace = prepare_transmission(3, TransmissionSpec(**spec), backend=backend, device=device)
    return workspace, buffer(DEPTHS, workspace, grad=True), buffer(np.zeros(3), workspace, grad=True)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSMISSION_VJP))
@pytest.mark.parametrize("verify", [False, True])
def test_the_step_adds_to_gradients_and_consumes_its_seed(backend, device, verify, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", verify)
    workspace, L, signal = setting(backend, device, active_beam=True)
    beam = buffer([10], workspace, grad=True)
    for passes in (1, 2):
        with wp.Tape() as tape:
            transmit(L, beam, workspace=workspace, out_signal=signal, tape=tape)
        assert len(tape.launches) == 1
        tape.backward(grads={signal: buffer([1, 2, 3], workspace)})
        weighted = passes * np.exp(-DEPTHS) * [1, 2, 3]
        np.testing.assert_allclose(L.grad.numpy(), -10 * weighted, rtol=1e-6)
        np.testing.assert_allclose(beam.grad.numpy(), weighted.sum(), rtol=1e-6)
        assert not signal.grad.numpy().any()


def test_a_retained_seed_is_kept():
    workspace, L, _ = setting()
    signal = wp.zeros(3, device="cpu", requires_grad=True, retain_grad=True)
    with wp.Tape() as tape:
        transmit(L, 1, workspace=workspace, out_signal=signal, tape=tape)
    tape.backward(grads={signal: buffer([1, 2, 3], workspace)})
    assert signal.grad.numpy().tolist() == [1, 2, 3]


def test_an_active_tape_must_be_passed():
    workspace, L, signal = setting()
    for passed in (None, wp.Tape()):
        with wp.Tape(), pytest.raises(ContractError, match="active but was not passed"):
            transmit(L, 1, workspace=workspace, out_signal=signal, tape=passed)


@pytest.mark.parametrize("name", ["L", "open_beam", "out_signal"])
def test_active_arrays_need_requires_grad(name):
    workspace, L, signal = setting(active_beam=True)
    arrays = {"L": L, "open_beam": buffer([1], workspace, grad=True), "out_signal": signal}
    arrays[name].requires_grad = False
    with wp.Tape() as tape, pytest.raises(ContractError, match=f"{name} has requires_grad=False"):
        transmit(**arrays, workspace=workspace, tape=tape)


def test_a_tape_needs_an_active_input():
    workspace, L, signal = setting(active_depth=False)
    with wp.Tape() as tape, pytest.raises(ContractError, match="no active input"):
        transmit(L, 1, workspace=workspace, out_signal=signal, tape=tape)


def test_the_explicit_vjp_is_refused_under_a_tape():
    workspace, L, signal = setting()
    with wp.Tape(), pytest.raises(ContractError, match="transmission_vjp cannot be recorded"):
        transmission_vjp(L, 1, adj_signal=L, workspace=workspace, out_L=signal)


def test_a_recording_holds_the_workspace_until_its_own_tape_discards_it():
    workspace, L, signal = setting()
    with wp.Tape() as tape:
        transmit(L, 1, workspace=workspace, out_signal=signal, tape=tape)
    with pytest.raises(ContractError, match="outstanding recording"):
        transmit(L, 2, workspace=workspace, out_signal=signal)
    with pytest.raises(ContractError, match="outstanding recording"):
        transmission_vjp(L, 1, adj_signal=L, workspace=workspace, out_L=signal)
    with pytest.raises(ContractError, match=r"call tape.reset\(\) first"):
        workspace.discard_recording(tape)
    tape.reset()
    with pytest.raises(ContractError, match="not the one"):
        workspace.discard_recording(wp.Tape())
    workspace.discard_recording(tape)
    transmit(L, 2, workspace=workspace, out_signal=signal)
    assert signal.numpy()[0] == 2
