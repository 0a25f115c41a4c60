import gudhi
import numpy as np
import pytest
import torch
from ripser import ripser
from scipy.spatial.distance import cdist

from dpt.contracts import ContractError
from dpt.persistence import h1_edges
from dpt.torch import TopoH1Loss, TopoH1PointLoss, h1_persistence, h1_point_persistence

RANDOM = np.random.default_rng(3)
CLOUDS = {
    "random": RANDOM.normal(size=(40, 3)),
    "lattice": np.indices((5, 6)).reshape(2, -1).T + 1.0,
    "repeated": RANDOM.normal(size=(15, 2))[RANDOM.integers(15, size=45)],
}


def in_order(bars):
    return np.array(sorted(map(tuple, np.round(bars, 5).tolist()))).reshape(-1, 2)


def circle(points, radius=1.0):
    angles = torch.arange(points, dtype=torch.float64) * 2 * torch.pi / points
    return radius * torch.stack([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("kind", CLOUDS)
def test_bars_equal_those_of_ripser_and_of_gudhis_simplex_tree(kind):
    D = cdist(CLOUDS[kind], CLOUDS[kind])
    tree = gudhi.RipsComplex(distance_matrix=D).create_simplex_tree(max_dimension=2)
    tree.compute_persistence()
    idx, births, deaths = h1_persistence(torch.tensor(D))
    found = in_order(np.stack([births, deaths], axis=1))
    assert len(found) and (idx[..., 0] < idx[..., 1]).all() and ((deaths - births).diff() <= 0).all()
    np.testing.assert_allclose(found, in_order(tree.persistence_intervals_in_dimension(1)))
    np.testing.assert_allclose(found, in_order(ripser(D, distance_matrix=True)["dgms"][1]), atol=2e-5)
    np.testing.assert_array_equal(h1_edges(D), idx)
    of_points = h1_point_persistence(torch.tensor(CLOUDS[kind]))
    torch.testing.assert_close(of_points, (idx, births, deaths))


def test_a_tie_goes_to_the_later_edge_and_fp64_is_compared_in_fp64():
    square = cdist(*[[[0, 0], [1, 0], [1, 1], [0, 1]]] * 2)
    assert h1_edges(square).tolist() == [[[2, 3], [0, 2]]]
    square[0, 1] = square[1, 0] = 1 + 1e-12
    assert h1_edges(square).tolist() == [[[0, 1], [0, 2]]]


def test_cosine_loops_are_those_of_the_cosine_matrix():
    points = CLOUDS["random"]
    expected = h1_persistence(torch.tensor(cdist(points, points, "cosine")))
    torch.testing.assert_close(h1_point_persistence(torch.tensor(points), metric="cosine"), expected)


def test_a_batch_gives_a_list_and_a_line_has_no_loop():
    line = torch.arange(24.0).reshape(12, 2).double()
    ring, none = h1_point_persistence(torch.stack([circle(12), line]))
    assert ring[1].tolist() == pytest.approx([2 * np.sin(np.pi / 12)])
    assert ring[2].tolist() == pytest.approx([3**0.5])
    assert none[0].shape == (0, 2, 2)
    for points in (0, 1, 3):
        assert h1_persistence(torch.ones(points, points))[0].shape == (0, 2, 2)


def test_gradients_match_differences():
    points = torch.tensor(CLOUDS["random"][:20], requires_grad=True)

    def of_matrix(x):
        return h1_persistence(torch.cdist(x, x))[1:]

    assert torch.autograd.gradcheck(of_matrix, points)
    assert torch.autograd.gradcheck(lambda x: h1_point_persistence(x)[1:], points, check_forward_ad=True)
    assert torch.autograd.gradcheck(lambda x: TopoH1PointLoss()(x, circle(9)), points)


def test_the_loss_compares_lengths_and_counts_a_missing_loop():
    length = 3**0.5 - 2 * np.sin(np.pi / 12)
    live = torch.stack([circle(12, 3.0), torch.arange(24.0).reshape(12, 2)])
    expected = ((2 * length) ** 2 + length**2) / 2
    assert TopoH1PointLoss()(live, circle(12)).item() == pytest.approx(expected)
    matrices = torch.cdist(live, live), torch.cdist(circle(12), circle(12))
    assert TopoH1Loss(top_k=1)(*matrices).item() == pytest.approx(expected)
    compiled = torch.compile(TopoH1PointLoss(), fullgraph=True, backend="aot_eager")
    assert compiled(live.requires_grad_(), circle(12)).item() == pytest.approx(expected)


def test_bad_input_is_refused_by_its_cause():
    D = torch.cdist(circle(8), circle(8))
    for value, cause in ((torch.nan, "NaN"), (5.0, "asymmetry")):
        D[1, 2] = value
        with pytest.raises(ContractError, match=cause):
            h1_persistence(D)
    with pytest.raises(ContractError, match=r"points\[0, 0, 0\] is NaN"):
        h1_point_persistence(circle(8) * torch.nan)
    with pytest.raises(ContractError, match="5,001 points; the limit is 5,000"):
        h1_point_persistence(torch.zeros(5001, 2))
    with pytest.raises(ContractError, match="1,000,000 points; the limit is 5,000"):
        h1_persistence(torch.zeros((), dtype=torch.int8).expand(10**6, 10**6))
    with pytest.raises(ContractError, match=r"shape \(3, 4\)"):
        h1_edges(np.ones((3, 4)))
