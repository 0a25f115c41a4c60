"""Forward-mode derivatives of the spectral and topological functions are right, or they raise."""

import pytest

from dpt.spectral import SpectralSpec

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("dpt.torch")
forward_ad = torch.autograd.forward_ad

SPEC = SpectralSpec([40.0, 60.0, 80.0], [[0.3, 0.2, 0.1]])
X, TANGENT = torch.rand((2, 5, 5), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TOPOLOGICAL = {
    "deaths": lambda x: bridge.h0_persistence((x + x.T)[None])[1],
    "dense loss": lambda x: bridge.TopoH0Loss()((x + x.T)[None], (x * x.T)[None]),
    "bars": lambda x: bridge.grid_h0_persistence(x)[1][1:],
    "grid loss": bridge.GridH0Loss(1),
}


def by_dual_numbers(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, TANGENT))).tangent


every_mode = pytest.mark.parametrize(
    "differentiate",
    [
        pytest.param(by_dual_numbers, id="forward_ad"),
        pytest.param(lambda f: torch.func.jvp(f, (X,), (TANGENT,))[1], id="jvp"),
        pytest.param(lambda f: (torch.func.jacfwd(f)(X) * TANGENT).sum((-2, -1)), id="jacfwd"),
    ],
)


@every_mode
@pytest.mark.parametrize("name", TOPOLOGICAL)
def test_topological_tangents_agree_with_reverse_mode(name, differentiate):
    expected = (torch.autograd.functional.jacobian(TOPOLOGICAL[name], X) * TANGENT).sum((-2, -1))
    assert expected.any()
    torch.testing.assert_close(differentiate(TOPOLOGICAL[name]), expected)


@every_mode
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: bridge.expected_signal(x[None], X[0, :3], SPEC), id="paths"),
        pytest.param(lambda x: bridge.expected_signal(X[None], x[0, :3], SPEC), id="photons"),
    ],
)
def test_spectral_tangents_agree_with_reverse_mode(function, differentiate):
    expected = (torch.func.jacrev(function)(X) * TANGENT).sum((-2, -1))
    assert expected.any()
    torch.testing.assert_close(differentiate(function), expected)
    torch.testing.assert_close(torch.func.jvp(function, (X,), (-TANGENT,))[1], -expected)


@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_a_second_spectral_derivative_raises(inner, outer):
    with pytest.raises(RuntimeError, match="no second derivatives"):
        outer(inner(lambda x: bridge.expected_signal(x[None], X[0, :3], SPEC)))(X)


def test_the_spectral_gradient_refuses_a_tangent_on_its_seed():
    paths = X[None].clone().requires_grad_()
    signal = bridge.expected_signal(paths, X[0, :3], SPEC)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        by_dual_numbers(lambda seed: torch.autograd.grad(signal, paths, seed)[0])
