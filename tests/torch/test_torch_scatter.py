"""`dpt.torch.scatter_signal` against the operator that it wraps."""

import numpy as np
import pytest
from support.scatter import LAYERED, differentiate, follow

import dpt
from dpt.contracts import ContractError
from dpt.geometry import se3_exp
from dpt.spectral import Material
from dpt.transport import Collimator, TransportSpec, prepare_transport

torch = pytest.importorskip("torch")
scatter_signal = pytest.importorskip("dpt.torch").scatter_signal

BEAM = dpt.Spectrum([40, 80], [5, 3])
SPEC = TransportSpec(BEAM, ["water", Material({"bone": 0.9, "I": 0.1}, 2)], detector="counting", by_kind=True)
SCENE = {"pose": se3_exp([3, -2, 1, 0.1, 0, 0.2]), "collimator": Collimator(60, 50, (10, 0))}
VIEWS = [LAYERED.view] * 2


def scatter(densities, views=VIEWS, **options):
    return scatter_signal(
        densities, LAYERED.grid, views, SPEC, **{"histories": 300, "seed": 4} | SCENE | options
    )


def leaf(dtype=torch.float32):
    return torch.tensor(LAYERED.densities, dtype=dtype, requires_grad=True)


def loss(densities):
    return scatter(densities).square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_signal_and_its_gradient_are_the_operators(dtype):
    workspace = prepare_transport(LAYERED.grid, VIEWS, SPEC, device="cpu", **SCENE)
    expected = follow(workspace, LAYERED.densities, 300, 4).signal
    densities = leaf(dtype)
    signal = scatter(densities)
    # Another call before the backward pass shares the workspace.
    assert scatter(2 * densities, LAYERED.view).shape == scatter(2 * densities).shape[1:] == (3, 2, 3)
    signal.square().sum().backward()
    assert signal.dtype == densities.grad.dtype == dtype
    np.testing.assert_allclose(signal.detach(), expected, rtol=1e-5)
    gradient = differentiate(workspace, LAYERED.densities, 2 * expected, 300, 4)
    np.testing.assert_allclose(densities.grad, gradient, rtol=1e-4)


def test_it_works_under_vmap_grad_and_compile():
    batch = torch.stack([leaf().detach(), 2 * leaf().detach()])
    expected = torch.stack([torch.autograd.grad(loss(one.requires_grad_()), one)[0] for one in batch])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(batch), expected)
    densities = leaf()
    torch.compile(loss, backend="aot_eager")(densities).backward()
    torch.testing.assert_close(densities.grad, expected[0])


def test_what_is_not_differentiated_is_refused():
    densities = leaf()
    with pytest.raises(ContractError, match="pose requires a gradient"):
        scatter(densities, pose=torch.eye(4, requires_grad=True))
    with pytest.raises(ContractError, match="no forward mode"):
        torch.func.jvp(scatter, (densities,), (densities,))
    (gradient,) = torch.autograd.grad(loss(densities), densities, create_graph=True)
    with pytest.raises(ContractError, match="no second derivatives"):
        gradient.sum().backward()


def test_bad_arguments_are_named_and_empty_voxels_are_told():
    with pytest.raises(ContractError, match=r"shape \(2, 3, 2, 2\) is needed"):
        scatter(leaf()[0])
    with pytest.raises(ContractError, match="not negative"):
        scatter(-leaf())
    with pytest.raises(ContractError, match="histories is 0"):
        scatter(leaf(), histories=0)
    with pytest.warns(UserWarning, match="some voxels are empty"):
        scatter(0 * leaf())


@pytest.mark.cuda
def test_the_card_gives_the_cpus_result(driver):
    from support.torch_card import LentCard

    def results():
        densities = leaf()
        signal = scatter(densities, histories=100)
        return signal.detach(), torch.autograd.grad(signal, densities, torch.ones_like(signal))[0]

    expected, card = results(), LentCard(driver)
    with card.installed():
        found = results()
        card.synchronize()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
