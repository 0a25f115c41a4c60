"""Every topological function compiles to one graph, and works under autocast."""

import pickle

import pytest
import torch

from dpt.contracts import ContractError
from dpt.torch import (
    GridH0Loss,
    TopoH0Loss,
    TopoH0PointLoss,
    TopoSegmentationLoss,
    grid_h0_persistence,
    grid_hole_persistence,
)

DENSE, POINTS, COSINE = TopoH0Loss(5), TopoH0PointLoss(), TopoH0PointLoss(3, metric="cosine")
GRID, SEGMENTATION = GridH0Loss(3, contrast=2.0, spatial_dims=2), TopoSegmentationLoss(2)
# Each takes two tensors of shape (B, N, 8).
LOSSES = {
    "dense": lambda x, y: DENSE(torch.cdist(x, x), torch.cdist(y, y)),
    "points": lambda x, y: POINTS(x, y) + COSINE(x, y),
    "grid": lambda x, y: GRID(x),
    "segmentation": lambda x, y: SEGMENTATION(x.sigmoid(), y > -0.5),
    "bars": lambda x, y: (
        grid_h0_persistence(x[0], threshold=0.1)[1][:, 0].sum()
        + grid_hole_persistence(x[0])[1].square().sum()
    ),
}
every_loss = pytest.mark.parametrize("name", LOSSES)


def inputs(seed, rows=9):
    x, y = torch.randn((2, 2, rows, 8), generator=torch.Generator().manual_seed(seed))
    return x.clone().requires_grad_(), y


def value_and_gradient(loss, x, y):
    value = loss(x, y)
    return value, *torch.autograd.grad(value, x)


@every_loss
def test_one_graph_serves_any_values(name):
    compiled = torch.compile(LOSSES[name], backend="aot_eager", fullgraph=True)
    for seed in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = value_and_gradient(compiled, *inputs(seed))
        torch.testing.assert_close(found, value_and_gradient(LOSSES[name], *inputs(seed)))
    x, y = inputs(0)
    with pytest.raises(ContractError, match="NaN"):
        compiled(x * torch.nan, y)


@every_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing_but_the_networks_rounding(name, dtype):
    (x, y), weights = inputs(0), torch.eye(8)
    with torch.autocast("cpu", dtype):
        output = x @ weights
        value = LOSSES[name](output, y)
    assert output.dtype == dtype and (value.dtype == torch.float32 or name == "bars")
    expected = value_and_gradient(LOSSES[name], output.detach().float().requires_grad_(), y)
    found = value.float(), *torch.autograd.grad(value, x)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("loss", [DENSE, COSINE, GRID, SEGMENTATION], ids=lambda loss: type(loss).__name__)
def test_the_losses_survive_pickling(loss):
    assert vars(pickle.loads(pickle.dumps(loss))) == vars(loss)
