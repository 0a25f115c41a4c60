import persist0
import pytest
import torch

from dpt.contracts import ContractError
from dpt.persistence import h0_batched
from dpt.torch import TopoH0Loss, h0_persistence


def cloud(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def distances(points):
    return (points[:, :, None] - points[:, None]).norm(dim=-1)


@pytest.mark.parametrize("device", ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_type_and_layout_matches_persist0_on_its_own_device(device, dtype):
    D = distances(cloud(3, 40, 4)).to(device, dtype).requires_grad_()
    for view in (D, D.mT, D[:, ::2, ::2], D[1:2], D[::3], D[:1].expand(4, -1, -1)):
        (idx, deaths), (expected_idx, expected) = h0_persistence(view), persist0.h0_persistence(view)
        torch.testing.assert_close((idx, deaths), (expected_idx, expected), rtol=0, atol=0)
        assert torch.equal(*(torch.autograd.grad(d.sum(), D)[0] for d in (deaths, expected)))


def test_gradcheck_passes_on_the_deaths():
    points = cloud(2, 9, 3, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda p: h0_persistence(distances(p))[1], points)


def test_fp64_is_paired_in_fp64():
    D = 1 + 1e-12 * torch.tensor([[[0, 3, 2], [3, 0, 1], [2, 1, 0]]], dtype=torch.float64)
    assert h0_persistence(D)[0].tolist() == [[[1, 2], [0, 2]]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_rounding_of_cdist_is_accepted_even_for_repeated_points(dtype):
    points = (cloud(2, 100, 16) + 5).repeat(1, 2, 1) + 1e-4 * cloud(2, 200, 16, seed=1)
    # Each triangle sums the coordinates in its own order, as a tiled matrix product may.
    D = (torch.cdist(points, points).triu() + torch.cdist(points.flip(2), points.flip(2)).tril(-1)).to(dtype)
    assert not torch.equal(D, D.mT)
    assert (h0_persistence(D)[1][:, :100] < 0.1).all()


@pytest.mark.parametrize("top_k", [None, 1, 5, 1000])
def test_the_loss_and_its_gradient_match_persist0(top_k):
    live, reference = (distances(cloud(3, 20, 4, seed=seed)).requires_grad_() for seed in (0, 1))
    ours, theirs = (loss(top_k)(live, reference) for loss in (TopoH0Loss, persist0.TopoH0Loss))
    torch.testing.assert_close(ours, theirs)
    ours.backward()
    torch.testing.assert_close(live.grad, torch.autograd.grad(theirs, live)[0])
    assert reference.grad is None


def test_a_reference_of_one_is_broadcast_and_may_be_larger_under_top_k():
    live, reference = distances(cloud(3, 10, 2)), distances(cloud(1, 30, 5))
    assert TopoH0Loss(4)(live, reference) == TopoH0Loss(4)(live, reference.repeat(3, 1, 1)) > 0


def test_the_loss_falls_under_optimisation():
    points, reference = cloud(2, 30, 2).requires_grad_(), distances(cloud(1, 30, 8, seed=1))
    optimiser, losses = torch.optim.Adam([points], lr=0.1), []
    for _ in range(100):
        optimiser.zero_grad()
        losses.append(TopoH0Loss()(torch.cdist(points, points), reference))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.02 * losses[0]


@pytest.mark.parametrize("shape", [(2, 0, 0), (2, 1, 1), (0, 3, 3)])
def test_no_bars_give_a_loss_of_zero_that_can_go_backward(shape):
    D = torch.zeros(shape, requires_grad=True)
    loss = TopoH0Loss()(D, D)
    loss.backward()
    assert loss == 0 and D.grad.shape == shape


def test_equal_infinities_and_large_halves_give_a_finite_loss():
    live = torch.tensor([[[0, 500, torch.inf], [500, 0, torch.inf], [torch.inf, torch.inf, 0]]]).half()
    loss = TopoH0Loss()(live.requires_grad_(), 2 * live)
    loss.backward()
    assert loss == 500**2 / 2 and live.grad.isfinite().all()


def test_an_unchecked_call_on_nan_stays_in_range():
    idx, deaths = h0_persistence(torch.full((2, 11, 11), torch.nan), validate=False)
    assert idx.min() == 0 and idx.max() == 10 and deaths.isnan().all()


ONES = torch.ones(2, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TopoH0Loss(0), "top_k is 0"),
        (lambda: TopoH0Loss(-3), "top_k is -3"),
        (lambda: TopoH0Loss(1.5), "top_k is 1.5"),
        (lambda: h0_persistence(ONES[0]), r"D has shape \(4, 4\)"),
        (lambda: h0_persistence(ONES.cfloat()), "complex64"),
        (lambda: h0_persistence(ONES.numpy()), "ndarray"),
        (lambda: h0_persistence(ONES.triu()), "asymmetry"),
        (lambda: h0_persistence(ONES.triu().bfloat16()), "asymmetry"),
        (lambda: TopoH0Loss()(ONES, ONES * torch.nan), r"D_ref\[0, 0, 1\] is NaN"),
        (lambda: TopoH0Loss()(ONES[:1].expand(5, 4, 4), ONES), "D_ref has shape"),
        (lambda: TopoH0Loss()(ONES, ONES[:, :2, :2]), "the same N"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
def test_integer_matrices_match_persist0(dtype):
    D = (3 * distances(cloud(2, 12, 2))).floor().to(dtype)
    torch.testing.assert_close(h0_persistence(D), persist0.h0_persistence(D), rtol=0, atol=0)
    assert TopoH0Loss()(D, D.flip(0)) == TopoH0Loss()(D.float(), D.flip(0).float())


def test_integers_that_fp32_would_merge_keep_their_order():
    D = torch.tensor([[[0, 2, 1], [2, 0, 0], [1, 0, 0]]]) + 2**30
    assert h0_persistence(D)[0].tolist() == [[[1, 2], [0, 2]]]


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_one_live_matrix_against_many_references_matches_persist0():
    live, references = distances(cloud(1, 9, 3)).requires_grad_(), distances(cloud(4, 9, 3, seed=1))
    losses = [loss(3)(live, references) for loss in (TopoH0Loss, persist0.TopoH0Loss)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, live) for loss in losses))


def test_the_matrices_may_be_named_as_in_persist0():
    D = distances(cloud(2, 6, 2)).numpy()
    assert h0_batched(d=D).tolist() == persist0.h0_batched(d=D).tolist()
    with pytest.raises(ContractError, match="needed once"):
        h0_batched(D, d=D)
