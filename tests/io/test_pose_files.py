from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from support.views import as_text, seeds

from dpt.contracts import ContractError
from dpt.geometry import se3_exp
from dpt.io import load_pose, save_pose

QUARTER_TURN = np.array([[0, -1, 0, 4.5], [1, 0, 0, -2], [0, 0, 1, 3], [0, 0, 0, 1]])


@pytest.mark.parametrize(("name", "tolerance"), [("pose.json", 0), ("é pose.TFM", 1e-11)])
@given(seed=seeds)
def test_a_pose_comes_back(tmp_path, name, tolerance, seed):
    pose = se3_exp(np.random.default_rng(seed).normal(size=6) * (99, 99, 99, 2, 2, 2))
    save_pose(pose, tmp_path / name)
    np.testing.assert_allclose(load_pose(tmp_path / name), pose, rtol=0, atol=tolerance)


def test_the_first_version_of_the_json_still_opens():
    np.testing.assert_array_equal(load_pose(Path(__file__).parent / "version_1" / "pose.json"), QUARTER_TURN)


def test_json_holds_a_stack_and_an_itk_transform_does_not(tmp_path):
    save_pose([QUARTER_TURN, np.eye(4)], tmp_path / "poses.json")
    np.testing.assert_array_equal(load_pose(tmp_path / "poses.json"), [QUARTER_TURN, np.eye(4)])
    with pytest.raises(ContractError, match="holds one"):
        save_pose([QUARTER_TURN, np.eye(4)], tmp_path / "poses.tfm")


def test_resampling_with_the_itk_transform_moves_a_bead_to_its_posed_place(tmp_path):
    values = np.zeros((24, 24, 24), np.float32)
    values[10:13, 8:11, 15:18] = 1
    image = sitk.GetImageFromArray(values)
    image.SetOrigin((-12, -11, -10))
    pose = se3_exp([2, -3, 1, 0.2, -0.3, 0.9])
    save_pose(pose, tmp_path / "pose.tfm")
    moved = sitk.GetArrayFromImage(sitk.Resample(image, sitk.ReadTransform(str(tmp_path / "pose.tfm"))))
    centre = (np.indices(moved.shape) * moved).sum(axis=(1, 2, 3))[::-1] / moved.sum() + (-12, -11, -10)
    np.testing.assert_allclose(centre, (pose @ (4, -2, 1, 1))[:3], atol=0.02)


@pytest.mark.parametrize("name", ["pose.tfm", "pose.txt", "pose.h5"])
def test_itks_own_transforms_are_read_with_their_centres(tmp_path, name):
    euler = sitk.Euler3DTransform((10, 20, 30), 0.1, 0.2, 0.3, (1, 2, 3))
    both = sitk.CompositeTransform([euler, sitk.TranslationTransform(3, (5, 6, 7))])
    sitk.WriteTransform(both, str(tmp_path / name))
    np.testing.assert_allclose(
        load_pose(tmp_path / name) @ (*both.TransformPoint((4, 5, 6)), 1), (4, 5, 6, 1)
    )


@pytest.mark.parametrize("rows", [3, 4])
def test_a_plain_matrix_is_the_pose_itself(tmp_path, rows):
    (tmp_path / "pose.csv").write_text("# CT to world\n" + as_text(QUARTER_TURN[:rows], ", "), "utf-8-sig")
    np.testing.assert_array_equal(load_pose(tmp_path / "pose.csv"), QUARTER_TURN)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("pose.json", '"version": 1', '"version": 2', "upgrade dpt"),
        ("pose.json", "-1.0", "-2.0", "not rigid"),
        ("pose.tfm", "Parameters: 0.0", "Parameters: 0.5", "not rigid"),
        ("pose.tfm", "Parameters: 0.0", "Parameters:", "parameters"),
        ("pose.tfm", "Parameters: 0.0", "Parameters: x", "holds 'x'"),
        ("pose.tfm", "AffineTransform", "Unknown", "ITK knows"),
        ("pose.tfm", "FixedParameters: 0 0 0", "", "FixedParameters"),
    ],
)
def test_a_damaged_pose_is_refused(tmp_path, name, old, new, words):
    path = tmp_path / name
    save_pose(QUARTER_TURN, path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ContractError, match=f"{name}: .*{words}"):
        load_pose(path)
