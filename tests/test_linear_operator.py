"""The projector as SciPy's solvers take it."""

import numpy as np
import pytest
from scipy.sparse.linalg import lsqr
from support.devices import DEVICES
from support.scenes import assert_close, random_scene

import dpt
from dpt.contracts import ContractError

SCENE = random_scene(4, shape=(3, 4, 3), pixels=(7, 8), kinds=["outside", "parallel"] * 3)
POSE = np.vstack([np.column_stack([SCENE.pose[:9].reshape(3, 3), SCENE.pose[9:]]), [0, 0, 0, 1]])


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_the_reference_and_its_transpose(device):
    operator = dpt.linear_operator(SCENE.grid, SCENE.views, pose=POSE, device=device)
    reference = SCENE.on("reference", integration="joseph")
    seeds = np.random.default_rng(0).normal(size=operator.shape[0])
    depths, both = operator @ SCENE.mu, operator.T @ np.column_stack([seeds, -2 * seeds])
    assert (depths.dtype, both.dtype) == (np.float32, np.float64)
    assert_close(depths, reference.depths(), 1e-4)
    assert_close(both, np.outer(reference.vjp(seeds, "out_mu"), [1, -2]), 1e-4)


def test_lsqr_recovers_a_volume_from_the_references_depths():
    depths = SCENE.on("reference", integration="joseph").depths()
    assert_close(lsqr(dpt.linear_operator(SCENE.grid, SCENE.views, pose=POSE), depths)[0], SCENE.mu, 1e-3)


def test_bad_input_is_named():
    operator = dpt.linear_operator(SCENE.grid, SCENE.views)
    with pytest.raises(ContractError, match=r"vector\[0\] is nan"):
        operator.T @ np.full(operator.shape[0], np.nan)
    with pytest.raises(ContractError, match="real numbers"):
        operator @ (1j * SCENE.mu)
    with pytest.raises(ContractError, match=r"\(6, 4, 4\) is needed"):
        dpt.linear_operator(SCENE.grid, SCENE.views, pose=[POSE, POSE])
