"""A registration is saved whole, and the files of earlier releases still open."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.contracts import ContractError
from dpt.geometry import se3_exp

VERSION_1 = Path(__file__).parent / "version_1" / "pose.json"


def test_the_file_of_the_first_released_command_opens():
    result = dpt.Registration.load(VERSION_1)
    np.testing.assert_array_equal(result.pose[:3], [[0, -1, 0, 4.5], [1, 0, 0, -2], [0, 0, 1, 3]])
    np.testing.assert_array_equal(result.covariance, np.diag([0.01, 0.04, 1, 1e-6, 2e-6, 3e-6]))
    assert (result.trusted, result.similarity, result.uncertainty_mm) == (True, (0.75, 1.0), 0.25)
    assert result.reason.startswith("every image matches")


def test_a_file_with_one_error_bar_keeps_it_when_saved_again(tmp_path):
    dpt.Registration.load(VERSION_1).save(tmp_path / "again.json")
    again = dpt.Registration.load(tmp_path / "again.json")
    assert again.uncertainty_mm == 0.25 and np.isnan([again.across_mm, again.depth_mm]).all()


def test_every_field_comes_back_exactly_and_the_file_is_also_a_pose(tmp_path):
    saved = dpt.Registration(
        pose=se3_exp([1, -200, 3, 0.1, 0.2, -2]),
        covariance=np.cov(np.random.default_rng(0).normal(size=(6, 9))),
        trusted=False,
        reason='a "rival" 5° away',
        similarity=(1 / 3,),
        across_mm=1e12 / 7,
        depth_mm=0.1,
    )
    saved.save(tmp_path / "result.json")
    np.testing.assert_equal(vars(dpt.Registration.load(tmp_path / "result.json")), vars(saved))
    np.testing.assert_array_equal(dpt.io.load_pose(tmp_path / "result.json"), saved.pose)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "upgrade dpt"),
        ({"trusted": "false"}, "True or False"),
        ({"reason": None}, "text is needed"),
        ({"similarity": 0.5}, "one number per view"),
        ({"covariance": [[1.0]]}, r"shape \(6, 6\)"),
        ({"matrix": (2 * np.eye(4)).tolist()}, "matrix"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(ContractError, match=rf"bad\.json: .*{message}"):
        dpt.Registration.load(tmp_path / "bad.json")


def test_a_plain_pose_is_not_taken_for_a_registration(tmp_path):
    dpt.io.save_pose(np.eye(4), tmp_path / "pose.json")
    with pytest.raises(ContractError, match=r"lacks covariance, trusted.*load_pose"):
        dpt.Registration.load(tmp_path / "pose.json")


def test_a_refused_save_writes_nothing(tmp_path):
    result = dpt.Registration.load(VERSION_1)
    with pytest.raises(ContractError, match=r"ending in \.json"):
        result.save(tmp_path / "pose.tfm")
    with pytest.raises(ContractError, match="uncertainty_mm holds nan"):
        replace(result, across_mm=np.nan).save(tmp_path / "pose.json")
    assert not list(tmp_path.iterdir())
