import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from support.torch_card import LentCard

from dpt.contracts import ContractError
from dpt.torch import TopoH0Loss, TopoH0PointLoss, h0_persistence, h0_point_persistence

both_metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def cloud(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


@both_metrics
@pytest.mark.parametrize("device", ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_type_and_layout_matches_scipys_distances(metric, device, dtype):
    points = cloud(3, 30, 6).to(device, dtype)
    for view in (points, points.mT, points[::2, ::2, 1:], points[:1].expand(2, -1, -1)):
        distances = torch.tensor(np.stack([cdist(c, c, metric) for c in view.double().cpu()]), device=device)
        (idx, deaths), (expected_idx, expected) = (
            h0_point_persistence(view, metric=metric),
            h0_persistence(distances),
        )
        assert torch.equal(idx, expected_idx)
        torch.testing.assert_close(deaths, expected.to(torch.promote_types(dtype, torch.float32)))


def test_fp32_deaths_ascend_where_rounding_crowds_them():
    deaths = h0_point_persistence(cloud(1, 3000, 64, dtype=torch.float32))[1]
    assert (deaths.diff() >= 0).all()


@both_metrics
def test_gradcheck_passes_in_both_modes_and_twice(metric):
    points = cloud(2, 6, 3).requires_grad_()

    def deaths(values):
        return h0_point_persistence(values, metric=metric)[1]

    assert torch.autograd.gradcheck(deaths, points, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(deaths, points, fast_mode=True)


@both_metrics
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_repeated_points_add_zero_bars_and_no_gradient(metric, dtype):
    points = cloud(1, 8, 3, dtype=dtype).requires_grad_()
    once, thrice = (h0_point_persistence(points.repeat(1, n, 1), metric=metric)[1] for n in (1, 3))
    assert not thrice[:, :16].any() and torch.equal(thrice[:, 16:], once)
    torch.testing.assert_close(*(torch.autograd.grad(deaths.sum(), points) for deaths in (once, thrice)))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**100), (torch.float64, 2.0**900)])
def test_deaths_whose_squares_overflow_or_vanish(dtype, scale):
    points = cloud(1, 9, 3, dtype=dtype)
    for factor in (scale, 1 / scale):
        assert torch.equal(h0_point_persistence(factor * points)[1], factor * h0_point_persistence(points)[1])
        torch.testing.assert_close(
            *(h0_point_persistence(p, metric="cosine") for p in (factor * points, points))
        )


@pytest.mark.parametrize("top_k", [None, 4])
def test_the_loss_and_its_gradient_equal_those_of_the_matrices(top_k):
    live, reference = cloud(3, 20, 2).requires_grad_(), cloud(1, 20, 7, seed=1).requires_grad_()
    ours = TopoH0PointLoss(top_k)(live, reference)
    dense = TopoH0Loss(top_k)(torch.cdist(live, live), torch.cdist(reference, reference))
    ours.backward()
    torch.testing.assert_close((ours, live.grad), (dense, *torch.autograd.grad(dense, live)))
    assert reference.grad is None


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 1, 3), (0, 3, 3)])
def test_no_bars_give_a_loss_of_zero_that_can_go_backward(shape):
    points = torch.zeros(shape, requires_grad=True)
    loss = TopoH0PointLoss()(points, points)
    loss.backward()
    assert loss == 0 and points.grad.shape == shape


def test_vmap_gives_each_batch_its_own_gradient():
    batches, reference = cloud(2, 4, 9, 3), cloud(1, 9, 3, seed=1)
    gradient = torch.func.grad(lambda points: TopoH0PointLoss()(points, reference))
    expected = torch.stack([gradient(points) for points in batches.unbind(1)])
    torch.testing.assert_close(torch.vmap(gradient, in_dims=1)(batches), expected)


def test_unchecked_calls_stay_in_range():
    idx, deaths = h0_point_persistence(torch.full((2, 11, 3), torch.nan), validate=False)
    assert idx.min() == 0 and idx.max() == 10 and deaths.isnan().all()
    assert h0_point_persistence(torch.zeros(1, 4, 2), metric="cosine", validate=False)[1].isfinite().all()


@pytest.mark.cuda
def test_a_cuda_graph_captures_the_edges(driver):
    points, card = cloud(2, 20, 3, dtype=torch.float32), LentCard(driver)
    expected = h0_point_persistence(points)[0]
    with card.installed():
        assert torch.equal(h0_point_persistence(points)[0], expected)
        with card.graph():
            # torch's own operations are not put off here, so only dpt's op can be called.
            torch.ops.dpt.h0_point_edges(points, "points", "euclidean", True)


ONES = torch.ones(2, 4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: h0_point_persistence(ONES[0]), r"points has shape \(4, 3\)"),
        (lambda: h0_point_persistence(ONES.numpy()), "ndarray"),
        (lambda: h0_point_persistence(ONES.cfloat()), "complex64"),
        (lambda: h0_point_persistence(ONES, metric="l1"), "metric is 'l1'"),
        (lambda: h0_point_persistence(ONES.triu(), metric="cosine"), r"points\[0, 3\] is a zero vector"),
        (lambda: TopoH0PointLoss(metric="l1"), "metric is 'l1'"),
        (lambda: TopoH0PointLoss(0), "top_k is 0"),
        (lambda: TopoH0PointLoss()(ONES, ONES * torch.nan), r"points_ref\[0, 0, 0\] is NaN"),
        (lambda: TopoH0PointLoss()(ONES, ONES[:, :2]), "the same N"),
        (lambda: TopoH0PointLoss()(ONES.repeat(2, 1, 1), ONES), "points_ref has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()
