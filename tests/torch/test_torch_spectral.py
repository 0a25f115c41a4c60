import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.geometry import carm_view, se3_exp
from dpt.spectral import SpectralSpec
from dpt.volumes import GridSpec

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("dpt.torch")
expected_signal = bridge.expected_signal

ENERGIES, TABLE = [40.0, 60.0, 80.0], [[0.3, 0.2, 0.1], [0.9, 0.4, 0.2]]
SPEC = SpectralSpec(ENERGIES, TABLE)


def inputs(shape=(2, 3, 2), dtype=torch.float64):
    random = np.random.default_rng(0)
    return [torch.tensor(random.uniform(1, 30, size), dtype=dtype, requires_grad=True) for size in (shape, 3)]


def in_plain_torch(paths, photons, spec=None):
    depths = torch.einsum("m...,me->...e", paths, paths.new_tensor(TABLE) / 10)
    return torch.exp(-depths) @ (photons * paths.new_tensor(ENERGIES))


def value_and_gradients(function, paths, photons):
    """Two forwards before one backward, one of them on strided paths."""
    loss = function(paths, photons, SPEC).log().sum() + function(paths[..., ::2], 2 * photons, SPEC).sum()
    return loss, *torch.autograd.grad(loss, (paths, photons))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(2, 1), (2, 2), (2, 3, 5)])
def test_values_and_gradients_match_plain_torch(shape, dtype):
    arguments = inputs(shape, dtype)
    expected = value_and_gradients(in_plain_torch, *arguments)
    torch.testing.assert_close(value_and_gradients(expected_signal, *arguments), expected)


def test_gradcheck_passes():
    assert torch.autograd.gradcheck(lambda *x: expected_signal(*x, SPEC), inputs(), rtol=1e-6, atol=1e-6)


def test_gradients_pass_through_the_projector_to_densities_and_pose():
    grid, view = (
        GridSpec((3, 4, 5), (6, 7, 8), (-12, -10, -8)),
        carm_view(20, shape=(3, 4), spacing_mm=(6, 6)),
    )
    densities, photons = inputs((2, *grid.shape), torch.float32)
    pose = torch.tensor(se3_exp([1, -2, 3, 0.1, 0.2, -0.1]), requires_grad=True)
    gradients = []
    for function in (expected_signal, in_plain_torch):
        paths = torch.stack([bridge.project(density / 30, pose, grid, view) for density in densities])
        gradients.append(torch.autograd.grad(function(paths, photons, SPEC).log().sum(), (densities, pose)))
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_it_compiles_to_one_graph():
    compiled = torch.compile(expected_signal, backend="aot_eager", fullgraph=True, dynamic=False)
    expected = value_and_gradients(in_plain_torch, *inputs((2, 1)))
    torch.testing.assert_close(value_and_gradients(compiled, *inputs((2, 1))), expected)


@pytest.mark.parametrize(
    ("paths", "photons", "message"),
    [
        (torch.ones(3, 4), torch.ones(3), r"paths has shape \(3, 4\)"),
        (torch.ones(2, 0), torch.ones(3), "paths has shape"),
        (torch.ones(2, 4), torch.ones(2), "photons has shape"),
        (-torch.ones(2, 4), torch.ones(3), r"paths\[0\] is -1"),
        (torch.ones(2, 4), np.ones(3), "a torch.Tensor is needed"),
    ],
)
def test_bad_tensors_are_refused(paths, photons, message):
    with pytest.raises(ContractError, match=message):
        expected_signal(paths, photons, SPEC)


def test_loss_scaling_skips_a_step_whose_gradients_overflow():
    paths, photons = inputs(dtype=torch.float32)
    before, optimiser = paths.detach().clone(), torch.optim.SGD([paths, photons], lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
    scaler.scale(expected_signal(paths, photons, SPEC).half().sum().float()).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    assert torch.equal(paths, before)
    assert expected_signal(paths, photons, SPEC).isfinite().all()
