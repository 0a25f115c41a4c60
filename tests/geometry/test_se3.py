import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import expm
from scipy.spatial.transform import Rotation
from support.views import seeds

from dpt.contracts import ContractError
from dpt.geometry import chart_gradient, pack_pose, se3_exp, se3_log

ANGLES = [0, 1e-12, 1e-6, 0.0099, 0.0101, 1, np.pi / 2, 3, np.pi - 1e-6, np.pi - 1e-12, np.pi]


def twist_of(seed, angle):
    rng = np.random.default_rng(seed)
    axis = np.eye(3)[seed % 3] if seed < 6 else rng.normal(size=3)
    return np.concatenate([rng.uniform(-200, 200, 3), angle * axis / np.linalg.norm(axis)])


@pytest.mark.parametrize("angle", ANGLES)
@pytest.mark.parametrize("seed", [0, 1, 2, 6, 7])
def test_exp_is_scipys_and_log_undoes_it(seed, angle):
    twist = twist_of(seed, angle)
    generator = np.zeros((4, 4))
    generator[:3] = np.column_stack([np.cross(np.eye(3), twist[3:]), twist[:3]])
    pose = se3_exp(twist)
    np.testing.assert_allclose(pose, expm(generator), atol=1e-10)
    np.testing.assert_allclose(pose[:3, :3], Rotation.from_rotvec(twist[3:]).as_matrix(), atol=1e-14)
    np.testing.assert_allclose(se3_exp(se3_log(pose)), pose, atol=1e-10)
    if angle < np.pi - 1e-9:
        np.testing.assert_allclose(se3_log(pose), twist, atol=1e-9)


@pytest.mark.parametrize("diagonal", [(1, -1, -1), (-1, 1, -1), (-1, -1, 1)])
def test_an_exact_half_turn_has_a_finite_log(diagonal):
    twist = se3_log(np.diag([*diagonal, 1.0]))
    np.testing.assert_allclose(np.abs(twist[3:]), np.pi * (np.array(diagonal) > 0))


@pytest.mark.parametrize("angle", [0, 1, np.pi, 5])
@given(seed=seeds)
def test_chart_gradient_matches_central_differences(seed, angle):
    rng = np.random.default_rng(seed)
    anchor, weights = se3_exp(twist_of(seed + 9, 2)), rng.normal(size=(4, 4))
    centre, scales = rng.uniform(-300, 300, 3), rng.uniform(0.5, 2, 6)
    xi, move = twist_of(seed, angle) / scales, se3_exp([*centre, 0, 0, 0])

    def pose_at(coordinates):
        return anchor @ move @ se3_exp(scales * coordinates) @ np.linalg.inv(move)

    def slope(pose):
        return np.array([np.sum(weights * (pose(step) - pose(-step))) for step in 1e-5 * np.eye(6)]) / 2e-5

    local = slope(lambda step: pose_at(xi) @ se3_exp(step))
    found = chart_gradient(local, xi, centre_mm=centre, scales=scales)
    np.testing.assert_allclose(found, slope(lambda step: pose_at(xi + step)), rtol=1e-6, atol=1e-5)


def test_a_packed_pose_is_the_rotation_by_rows_and_then_the_shift():
    pose = [[0, -1, 0, 4], [1, 0, 0, 5], [0, 0, 1, 6], [0, 0, 0, 1]]
    assert pack_pose(pose).tolist() == [0, -1, 0, 1, 0, 0, 0, 0, 1, 4, 5, 6]


@pytest.mark.parametrize(
    ("pose", "words"),
    [
        (np.diag([1, 1, -1, 1]), "reflection"),
        (np.diag([1, 1, 1.01, 1]), "not rigid"),
        (se3_exp([1, 2, 3, 0, 0, 1]).T, "transposed"),
    ],
)
def test_a_pose_that_is_not_rigid_is_refused(pose, words):
    with pytest.raises(ContractError, match=words):
        se3_log(pose)
