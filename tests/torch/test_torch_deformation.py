"""`dpt.torch.deform`."""

import pytest
import torch

from dpt.contracts import ContractError
from dpt.torch import deform
from dpt.volumes import GridSpec

GRID = GridSpec((3, 4, 5), (1, 1.5, 2), orientation=(0, 1, 0, -1, 0, 0, 0, 0, 1))


def draw(*shapes):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=random).requires_grad_() for shape in shapes]


def test_gradcheck_passes_in_both_modes():
    inputs = draw(GRID.shape, (4, 4, 5, 3))
    assert torch.autograd.gradcheck(
        lambda *a: deform(*a, GRID), inputs, check_forward_ad=True, check_batched_grad=True
    )


def test_leading_axes_broadcast_as_under_vmap():
    volume, fields = draw(GRID.shape, (2, 4, 4, 4, 3))
    both = deform(volume, fields, GRID)
    torch.testing.assert_close(both[1], deform(volume, fields[1], GRID))
    torch.testing.assert_close(both, torch.vmap(lambda field: deform(volume, field, GRID))(fields))
    (gradient,) = torch.autograd.grad(both.sum(), volume)
    assert gradient.sum().item() == pytest.approx(2 * GRID.voxels)


def test_it_compiles_into_one_graph():
    inputs = draw(GRID.shape, (4, 4, 4, 3))

    def loss(*tensors):
        return deform(*tensors, GRID).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), inputs) for each in (compiled, loss)))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 5, 4), (4, 4, 4, 3)], "volume has shape"),
        ([(3, 4, 5), (3, 4, 4, 4)], "coefficients has shape"),
        ([(2, 3, 4, 5), (3, 4, 4, 4, 3)], "does not broadcast"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(ContractError, match=message):
        deform(*draw(*shapes), GRID)
