import numpy as np
import pytest
import warp as wp
from support.physics import buffer

from dpt.contracts import ContractError
from dpt.transmission import TransmissionSpec, prepare_transmission, transmission_vjp, transmit


@pytest.fixture
def workspace():
    return prepare_transmission(4, device="cpu")


def cpu(values, dtype=wp.float32):
    return wp.array(values, dtype=dtype, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"L": np.zeros(4, np.float32)}, "L is a ndarray"),
        ({"L": cpu([0] * 4, wp.float64)}, "L has dtype float64"),
        ({"L": cpu([0] * 5)}, r"L has shape \(5,\)"),
        ({"L": cpu([0] * 8)[::2]}, "contiguous"),
        ({"L": cpu([0, 0, np.nan, 0])}, r"L\[2\] is nan"),
        ({"L": cpu([0, np.inf, 0, 0])}, r"L\[1\] is inf"),
        ({"L": cpu([0, 0, 0, -1])}, r"L\[3\] is -1"),
        ({"open_beam": cpu([1, 1])}, r"shape \(1,\) or \(4,\) is needed"),
        ({"open_beam": cpu([-1])}, r"open_beam\[0\] is -1"),
        ({"open_beam": -1}, "open_beam is -1"),
        ({"open_beam": float("nan")}, "open_beam is nan"),
        ({"open_beam": [1.0]}, "open_beam is a list"),
        ({"workspace": None}, "a TransmissionWorkspace is needed"),
        ({"stream": "default"}, "stream"),
        ({"validate": "no"}, "validate"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(workspace, change, message):
    arguments = {"L": cpu([0] * 4), "open_beam": 1.0, "workspace": workspace, **change}
    out = cpu([7] * 4)
    with pytest.raises(ContractError, match=message):
        transmit(**arguments, out_signal=out)
    with pytest.raises(ContractError, match=message):
        transmission_vjp(**arguments, adj_signal=cpu([1] * 4), out_L=out)
    assert (out.numpy() == 7).all()


def test_outputs_may_not_overlap(workspace):
    memory = cpu([0] * 8)
    with pytest.raises(ContractError, match="out_signal overlaps L"):
        transmit(memory[:4], 1, workspace=workspace, out_signal=memory[3:7])
    with pytest.raises(ContractError, match="out_L overlaps adj_signal"):
        transmission_vjp(memory[:4], 1, adj_signal=memory[4:], workspace=workspace, out_L=memory[4:])


@pytest.mark.parametrize(
    ("spec", "change", "message"),
    [
        ({}, {}, "no gradient was asked for"),
        ({}, {"out_open_beam": cpu([0])}, "holds open_beam fixed"),
        ({"active_depth": False}, {"out_L": cpu([0] * 4)}, "holds L fixed"),
        ({"active_beam": True}, {"out_open_beam": cpu([0] * 4)}, r"shape \(1,\) is needed"),
        ({"active_beam": True}, {"open_beam": 1.0}, "needs a wp.array"),
        ({}, {"out_L": cpu([0] * 4), "adj_signal": cpu([np.inf] * 4)}, r"adj_signal\[0\] is inf"),
    ],
)
def test_a_gradient_that_cannot_be_given_is_refused(spec, change, message):
    workspace = prepare_transmission(4, TransmissionSpec(**spec), device="cpu")
    arguments = {"L": cpu([0] * 4), "open_beam": cpu([1]), "adj_signal": cpu([1] * 4), **change}
    with pytest.raises(ContractError, match=message):
        transmission_vjp(**arguments, workspace=workspace)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prepare_transmission(0), "pixels is 0"),
        (lambda: prepare_transmission(2**20, views=2**11), "views is 2048"),
        (lambda: prepare_transmission(4, "float32"), "a TransmissionSpec is needed"),
        (lambda: prepare_transmission(4, device="cpu", backend="cuda"), "needs a CUDA device"),
        (lambda: TransmissionSpec(precision="float16"), "precision is 'float16'"),
        (lambda: TransmissionSpec(signed=1), "signed is 1"),
    ],
)
def test_a_bad_preparation_is_refused(call, message):
    with pytest.raises(ContractError, match=message):
        call()


def test_a_signed_spec_accepts_negative_depths():
    workspace = prepare_transmission(1, TransmissionSpec(signed=True), device="cpu")
    out = buffer([0], workspace)
    transmit(buffer([-2], workspace), 1, workspace=workspace, out_signal=out)
    assert out.numpy()[0] == np.float32(np.exp(2))
