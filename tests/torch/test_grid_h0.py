import numpy as np
import pytest
import torch
from scipy import ndimage
from support.persistence import random_values

from dpt.contracts import ContractError
from dpt.persistence import grid_h0, grid_holes
from dpt.torch import GridH0Loss, grid_h0_persistence, grid_hole_persistence


@pytest.mark.parametrize("device", ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["smooth", "infinities"])
@pytest.mark.parametrize(
    ("in_torch", "in_numpy"), [(grid_h0_persistence, grid_h0), (grid_hole_persistence, grid_holes)]
)
def test_every_type_and_layout_matches_the_numpy_bars(device, dtype, kind, in_torch, in_numpy):
    volume = torch.tensor(random_values(kind, (6, 7, 8))).to(device, dtype)
    for view in (volume, volume.permute(2, 0, 1), volume[:, 3], volume[::2, :1], volume[0, :1, :1]):
        for options in ({}, {"filtration": "superlevel", "connectivity": "full", "threshold": 0.3}):
            pairs, bars = in_torch(view, **options)
            expected = in_numpy(view.double().cpu().numpy(), **options)
            assert pairs.device == bars.device == volume.device and bars.dtype == dtype
            assert pairs.tolist() == expected.pairs.tolist()
            assert bars.T.tolist() == [expected.births.tolist(), expected.deaths.tolist()]


@pytest.mark.parametrize(
    ("components", "contrast", "expected"),
    [(1, 0, 9 + 1), (2, 0, 1), (3, 0, 0), (9, 0, 0), (2, 5, 4 + 1), (3, 2, 1), (5, 2, 1 + 2 * 4)],
)
def test_the_loss_of_three_peaks(components, contrast, expected):
    peaks = torch.tensor([[4.0, 0, 3, 1, 2]])
    assert GridH0Loss(components, contrast=contrast)(peaks) == expected
    assert GridH0Loss(components, contrast=contrast, filtration="sublevel")(-peaks) == expected


@pytest.mark.parametrize("shape", [(6, 7), (4, 4, 4)])
def test_gradcheck_passes_on_the_bars_and_the_loss(shape):
    values = torch.tensor(random_values("smooth", shape, np.float64), requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: grid_h0_persistence(v)[1].flatten()[2:], values)
    assert torch.autograd.gradcheck(GridH0Loss(3, contrast=4.0), values)
    assert len(grid_hole_persistence(values, connectivity="full")[1])
    assert torch.autograd.gradcheck(lambda v: grid_hole_persistence(v, connectivity="full")[1], values)


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_unchecked_holes_stay_in_range(nan):
    values = torch.tensor(random_values("smooth", (12, 12)))
    pairs, _ = grid_hole_persistence(values.masked_fill(values > 1, nan), connectivity="full", validate=False)
    assert len(pairs) and pairs.min() >= 0 and pairs.max() < 144


def test_a_batch_is_the_mean_of_its_grids():
    images = torch.tensor(random_values("smooth", (2, 3, 9, 8)))
    expected = torch.stack([GridH0Loss(2)(image) for image in images.flatten(0, 1)]).mean()
    assert GridH0Loss(2, spatial_dims=2)(images) == expected


def test_a_constant_volume_has_no_loss_and_no_gradient():
    volume = torch.zeros(4, 5, 6, requires_grad=True)
    loss = GridH0Loss(2)(volume)
    loss.backward()
    assert loss == 0 and not volume.grad.any()


@pytest.mark.parametrize("shape", [(40, 40), (16, 16, 16)])
def test_optimising_the_loss_leaves_the_components_asked_for(shape):
    truth = np.zeros(shape, np.float32)
    truth[2:6, 2:6] = truth[10:14, 10:14] = 1
    values = torch.tensor(truth + 0.25 * random_values("smooth", shape), requires_grad=True)
    assert ndimage.label(values.detach() > 0.5)[1] > 20
    optimiser, losses = torch.optim.SGD([values], lr=0.1), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append(GridH0Loss(2, contrast=1.0)(values))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.01 * losses[0]
    assert ndimage.label(values.detach() > 0.5)[1] == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GridH0Loss(0), "components is 0"),
        (lambda: GridH0Loss(1, contrast=-1), "contrast"),
        (lambda: GridH0Loss(1, filtration="bright"), "filtration"),
        (lambda: GridH0Loss(1, spatial_dims=4), "spatial_dims"),
        (lambda: GridH0Loss(1)(torch.zeros(1, 1, 4, 4)), "shape of values"),
        (lambda: GridH0Loss(1, spatial_dims=3)(torch.zeros(4, 4)), "3D grid"),
        (lambda: GridH0Loss(1)(torch.full((2, 2), torch.nan)), r"values\[0, 0\] is NaN"),
        (lambda: grid_hole_persistence(torch.full((2, 2), torch.nan)), r"values\[0, 0\] is NaN"),
        (lambda: grid_hole_persistence(torch.zeros(5)), "shape of values"),
        (lambda: grid_hole_persistence(torch.zeros(5, 5), filtration=None), "filtration"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()
