import gudhi
import numpy as np
import pytest
import torch
from scipy import ndimage
from support.torch_card import LentCard

from dpt.contracts import ContractError
from dpt.torch import TopoSegmentationLoss


def uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def ring():
    y, x = np.indices((16, 16)) - 7.5
    return torch.tensor(np.abs(np.hypot(x, y) - 5) < 1.3)


def gudhi_bars(values, dimension, connectivity):
    cells = "vertices" if connectivity == "face" else "top_dimensional_cells"
    cubes = gudhi.CubicalComplex(**{cells: -values.double().numpy()})
    cubes.compute_persistence(homology_coeff_field=2)
    bars = (-cubes.persistence_intervals_in_dimension(dimension)).clip(0).tolist()
    return sorted((bar for bar in bars if bar[0] > bar[1]), key=lambda bar: bar[1] - bar[0])


def cost_by_gudhi(prediction, label, dimension, connectivity):
    bars, wanted = (
        gudhi_bars(prediction, dimension, connectivity),
        len(gudhi_bars(label, dimension, connectivity)),
    )
    matched = sum((1 - high) ** 2 + low**2 for high, low in bars[:wanted])
    return matched + sum((high - low) ** 2 for high, low in bars[wanted:]) + max(wanted - len(bars), 0)


@pytest.mark.parametrize("connectivity", ["face", "full"])
@pytest.mark.parametrize("shape", [(11, 13), (6, 7, 8), (1, 5)])
def test_the_loss_of_a_batch_follows_from_gudhis_bars_of_each_image(connectivity, shape):
    predictions = uniform(2, 3, *shape)
    predictions[0, 1], predictions[1, 1] = 0.0, 0.3
    # From empty labels to full ones.
    labels = uniform(2, 3, *shape, seed=1) < torch.tensor([0, 0.1, 0.5, 0.7, 0.9, 1]).view(
        2, 3, *[1] * len(shape)
    )
    images = list(zip(predictions.flatten(0, 1), labels.flatten(0, 1), strict=True))
    components, holes = (
        np.mean([cost_by_gudhi(*pair, dimension, connectivity) for pair in images])
        for dimension in (0, len(shape) - 1)
    )
    for weights in ((1, 1), (2, 0), (0, 0.5)):
        loss = TopoSegmentationLoss(
            len(shape), connectivity=connectivity, component_weight=weights[0], hole_weight=weights[1]
        )
        assert loss(predictions, labels).item() == pytest.approx(np.dot(weights, (components, holes)))


@pytest.mark.parametrize("label", [ring(), torch.zeros(5, 5), torch.ones(5, 5), uniform(3, 9, 9) < 0.6])
def test_the_label_itself_has_no_loss_and_no_gradient(label):
    prediction = label.float().clone().requires_grad_()
    loss = TopoSegmentationLoss(2)(prediction, label)
    loss.backward()
    assert loss == 0 and not prediction.grad.any()


def test_an_empty_label_lowers_the_only_peak_and_an_empty_prediction_gets_one():
    prediction = torch.zeros(2, 4, 4)
    prediction[0, 1, 2] = 0.75
    label = torch.stack([torch.zeros(4, 4), torch.ones(4, 4)])
    loss = TopoSegmentationLoss(2)(prediction.requires_grad_(), label)
    loss.backward()
    assert loss == (0.75**2 + 1) / 2
    assert prediction.grad[0, 1, 2] == 0.75 and prediction.grad.sum((1, 2)).tolist() == [0.75, -1]


@pytest.mark.parametrize("shape", [(2, 5, 6), (1, 4, 4, 4)])
def test_gradcheck_passes(shape):
    loss, label = TopoSegmentationLoss(len(shape) - 1, connectivity="full"), uniform(*shape, seed=1) < 0.7
    prediction = uniform(*shape).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda p: loss(p, label), prediction, check_forward_ad=True, fast_mode=True
    )


def test_descent_closes_a_broken_ring_and_removes_a_speck():
    logits = 4.0 * ring() - 2 + 0.1 * uniform(16, 16)
    logits[7:9, :5], logits[0, 0] = -1.0, 1.0
    logits[7:9, 4], logits[7:9, 0] = -2.0, -2.0

    def counts():
        mask = logits.detach().numpy() > 0
        return ndimage.label(mask)[1], ndimage.label(np.pad(~mask, 1, constant_values=True), np.ones((3, 3)))[
            1
        ] - 1

    assert counts() == (2, 0)
    optimiser = torch.optim.SGD([logits.requires_grad_()], lr=2.0)
    for _ in range(30):
        optimiser.zero_grad()
        TopoSegmentationLoss(2)(logits.sigmoid(), ring()).backward()
        optimiser.step()
    assert counts() == (1, 1)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf, -3.0])
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_an_unchecked_call_ends_whatever_the_values(value, share):
    prediction = uniform(2, 6, 7).masked_fill(uniform(2, 6, 7, seed=1) < share, value).requires_grad_()
    TopoSegmentationLoss(2, validate=False)(prediction, uniform(2, 6, 7, seed=2) < 0.7).backward()
    assert prediction.grad.shape == prediction.shape


@pytest.mark.cuda
def test_the_card_gives_the_same_loss_and_refuses_a_capture(driver):
    arguments, loss, card = (
        (uniform(2, 6, 7).float(), uniform(2, 6, 7, seed=1) < 0.7),
        TopoSegmentationLoss(2),
        LentCard(driver),
    )
    expected = loss(*arguments)
    with card.installed():
        assert loss(*arguments) == expected
        with card.graph(), pytest.raises(ContractError, match="cannot be captured"):
            loss(*arguments)


HALF, ONES = torch.full((2, 3, 3), 0.5), torch.ones(2, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TopoSegmentationLoss(1), "spatial_dims"),
        (lambda: TopoSegmentationLoss(2, connectivity=4), "connectivity"),
        (lambda: TopoSegmentationLoss(2, hole_weight=-1), "hole_weight"),
        (lambda: TopoSegmentationLoss(2, component_weight=0, hole_weight=0), "one above 0"),
        (lambda: TopoSegmentationLoss(2)(3 * HALF, ONES), r"prediction\[0, 0, 0\] is 1.5; .* sigmoid"),
        (lambda: TopoSegmentationLoss(2)(HALF.triu() / HALF.triu(), ONES), r"prediction\[0, 1, 0\] is NaN"),
        (lambda: TopoSegmentationLoss(2, component_weight=0)(HALF, 2 * ONES), r"label\[0, 0, 0\] is 2"),
        (lambda: TopoSegmentationLoss(2)(HALF, ONES[0]), r"label has shape \(3, 3\)"),
        (lambda: TopoSegmentationLoss(2)(HALF, ONES.numpy()), "label is a ndarray"),
        (lambda: TopoSegmentationLoss(2)(ONES.long(), ONES), "prediction has dtype"),
        (lambda: TopoSegmentationLoss(3)(HALF[0], ONES[0]), "3D grid"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()
