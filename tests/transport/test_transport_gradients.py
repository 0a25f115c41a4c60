"""The VJP against a quadrature and against differences of the expected signal, and its tape step."""

import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.scatter import (
    LAYERED,
    compare_all_orders,
    compare_single_scatter,
    differentiate,
    follow,
    on_device,
)

from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.transport import scatter_signal, scatter_vjp

both_methods = pytest.mark.parametrize("method", ["forced", "analogue"])
HISTORIES = {"forced": 300_000, "analogue": 1_500_000}


def assert_within_three_small_errors(found, expected, error):
    assert (error < 0.05 * np.abs(expected)).all()
    assert (np.abs(found - expected) < 3 * error).all()


@both_methods
def test_single_scatters_gradient_is_the_quadratures(method):
    assert_within_three_small_errors(*compare_single_scatter(method, HISTORIES[method]))


@both_methods
def test_the_gradient_of_all_orders_matches_differences_of_the_signal(method):
    assert_within_three_small_errors(*compare_all_orders(method, HISTORIES[method]))


def test_the_gradient_is_linear_in_seeds_of_any_size():
    workspace = LAYERED.prepare("forced", device="cpu")
    seeds = np.random.default_rng(0).normal(size=workspace.shape)
    expected = differentiate(workspace, LAYERED.densities, seeds, 2000)
    for scale in (0, 1e-25, -3, 1e25):
        found = differentiate(workspace, LAYERED.densities, scale * seeds, 2000)
        np.testing.assert_allclose(found, scale * expected, rtol=1e-4)


def test_a_squared_loss_has_no_gradient_at_the_truth_however_few_the_histories():
    """With the signal's own histories, the gradient would be that of its variance, which is far from zero."""
    workspace = LAYERED.prepare("analogue", device="cpu")
    densities = LAYERED.densities / 10
    truth, sums = follow(workspace, densities, 2_000_000, 1000).signal, []
    for seed in range(100):
        residual = follow(workspace, densities, 500, seed).signal - truth
        sums.append(np.vdot(differentiate(workspace, densities, residual, 500, seed), densities))
    assert abs(np.mean(sums)) < 3 * np.std(sums) / 10


def test_empty_voxels_are_told():
    workspace, densities = LAYERED.prepare("forced", device="cpu"), LAYERED.densities
    densities[:, 0] = 0
    with pytest.warns(UserWarning, match="some voxels are empty"):
        assert (differentiate(workspace, densities, 1, 1000)[:, 0] < 0).all()


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT_VJP))
def test_the_tape_step_and_accumulation_add_the_vjp(backend, device, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", True)
    workspace = LAYERED.prepare("forced", backend=backend, device=device)
    seeds = np.random.default_rng(0).normal(size=workspace.shape)
    expected = differentiate(workspace, LAYERED.densities, seeds, 200, 5).ravel()
    densities, signal = (on_device(values, workspace, grad=True) for values in (LAYERED.densities, seeds))
    options = {"workspace": workspace, "histories": 200, "seed": 5}
    with wp.Tape() as tape:
        scatter_signal(densities, out_signal=signal, tape=tape, **options)
    with pytest.raises(ContractError, match="outstanding recording"):
        scatter_signal(densities, out_signal=signal, **options)
    tape.backward(grads={signal: on_device(seeds, workspace)})
    np.testing.assert_allclose(densities.grad.numpy(), expected, rtol=1e-6)
    assert expected.all() and not signal.grad.numpy().any()
    scatter_vjp(
        densities,
        adj_signal=on_device(seeds, workspace),
        out_densities=densities.grad,
        accumulate=True,
        **options,
    )
    np.testing.assert_allclose(densities.grad.numpy(), 2 * expected, rtol=1e-6)


def test_no_use_of_a_tape_gives_a_silent_zero():
    workspace = LAYERED.prepare("forced", device="cpu")
    densities, signal = (
        on_device(LAYERED.densities, workspace),
        on_device(np.ones(workspace.shape), workspace, True),
    )
    options = {"workspace": workspace, "histories": 10}
    with wp.Tape() as tape:
        with pytest.raises(ContractError, match="active but was not passed"):
            scatter_signal(densities, out_signal=signal, **options)
        with pytest.raises(ContractError, match="densities has requires_grad=False"):
            scatter_signal(densities, out_signal=signal, tape=tape, **options)
        with pytest.raises(ContractError, match="scatter_vjp cannot be recorded"):
            scatter_vjp(densities, adj_signal=signal, out_densities=wp.clone(densities), **options)
