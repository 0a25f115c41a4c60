"""deepinv's physics and solvers, on the projector as it is. They are skipped unless deepinv is installed."""

import pytest
import torch
from support.scenes import assert_close

from dpt.geometry import circular_views
from dpt.torch import Projector
from dpt.volumes import GridSpec

deepinv = pytest.importorskip("deepinv")

GRID = GridSpec((3, 5, 4), (1, 1, 1), (-1.5, -2, -1))
DISTANCES = {"source_to_isocentre_mm": 20, "source_to_detector_mm": 30}
PROJECTOR = Projector(GRID, circular_views(range(0, 360, 25), shape=(7, 9), spacing_mm=(1, 1), **DISTANCES))
MATRIX = PROJECTOR(torch.eye(60).view(60, *GRID.shape)).flatten(1).T.double()
VOLUMES = torch.rand(2, 1, *GRID.shape, generator=torch.manual_seed(0))


@pytest.fixture
def physics():
    return deepinv.physics.LinearPhysics(A=PROJECTOR, A_adjoint=PROJECTOR.adjoint, max_iter=200, tol=1e-6)


def test_its_pseudo_inverse_recovers_a_batch_of_volumes(physics):
    depths = physics(VOLUMES)
    assert depths.shape == (2, 1, 15, 7, 9)
    assert_close(physics.A_dagger(depths), VOLUMES.numpy(), 1e-3)


def test_its_norm_is_the_largest_singular_value(physics):
    square = physics.compute_sqnorm(VOLUMES[:1], tol=1e-6, verbose=False)
    assert square.item() == pytest.approx(torch.linalg.matrix_norm(MATRIX, 2).item() ** 2, rel=1e-3)


def test_its_proximal_step_and_the_gradient_of_that_match_the_matrix(physics):
    start, depths = (2 * VOLUMES).requires_grad_(), physics(VOLUMES)
    result = physics.prox_l2(start, depths, gamma=0.1)
    result.sum().backward()
    inverse = torch.linalg.inv(0.1 * MATRIX.T @ MATRIX + torch.eye(60))
    expected = (0.1 * depths.flatten(1).double() @ MATRIX + start.detach().flatten(1)) @ inverse
    assert_close(result.detach().flatten(1), expected.numpy(), 1e-3)
    assert_close(start.grad.flatten(1), inverse.sum(0).expand(2, 60).numpy(), 1e-3)
