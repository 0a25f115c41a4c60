from pathlib import Path

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from support.views import as_text, seeds

from dpt.contracts import ContractError
from dpt.geometry import se3_exp
from dpt.io import load_pose, save_pose
from dpt.io._geometry.itk_transforms import parse_itk_text, read_itk_hdf5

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


TURN, SHIFT = [0.1, -0.5, 0.3], [7, -8, 9]
MATRIX = se3_exp([0, 0, 0, *TURN])[:3, :3].ravel().tolist()
ITK_KINDS = [
    ("IdentityTransform", [], ""),
    ("TranslationTransform", SHIFT, ""),
    ("AffineTransform", MATRIX + SHIFT, "10 20 30"),
    ("MatrixOffsetTransformBase", MATRIX + SHIFT, "10 20 30"),
    ("ScalableAffineTransform", MATRIX + SHIFT, "10 20 30"),
    ("FixedCenterOfRotationAffineTransform", MATRIX + SHIFT, "10 20 30"),
    ("CenteredAffineTransform", [*MATRIX, 3, 2, 1, *SHIFT], "3 2 1"),
    ("Euler3DTransform", TURN + SHIFT, "10 20 30"),
    ("Euler3DTransform", TURN + SHIFT, "10 20 30 0"),
    ("Euler3DTransform", TURN + SHIFT, "10 20 30 1"),
    ("CenteredEuler3DTransform", [*TURN, 3, 2, 1, *SHIFT], "3 2 1"),
    ("QuaternionRigidTransform", [0.1, -0.5, 0.5, 0.7, *SHIFT], "10 20 30"),
    ("VersorTransform", TURN, "10 20 30"),
    ("VersorRigid3DTransform", TURN + SHIFT, "10 20 30"),
    ("Similarity3DTransform", [*TURN, *SHIFT, 1.5], "10 20 30"),
    ("ScaleTransform", [1, 2, 3], "10 20 30"),
    ("ScaleLogarithmicTransform", TURN, "10 20 30"),
    ("ScaleVersor3DTransform", [*TURN, *SHIFT, 1, 2, 3], "10 20 30"),
    ("ScaleSkewVersor3DTransform", [*TURN, *SHIFT, 1, 2, 3, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], "10 20 30"),
    ("ComposeScaleSkewVersor3DTransform", [*TURN, *SHIFT, 1, 2, 3, 0.1, 0.2, 0.3], "10 20 30"),
]


@pytest.mark.parametrize(("kind", "parameters", "fixed"), ITK_KINDS)
@pytest.mark.parametrize("precision", ["double", "float"])
def test_every_linear_kind_moves_points_as_itk_does(tmp_path, kind, parameters, fixed, precision):
    # SimpleITK reads the rarer kinds only as members of a composite.
    text = (
        f"#Insight Transform File V1.0\nTransform: CompositeTransform_{precision}_3_3\n"
        f"Transform: {kind}_{precision}_3_3\n"
        f"Parameters: {' '.join(map(str, parameters))}\nFixedParameters: {fixed}\n"
    )
    (tmp_path / "a.tfm").write_text(text)
    theirs = sitk.ReadTransform(str(tmp_path / "a.tfm"))
    sitk.WriteTransform(theirs, str(tmp_path / "a.h5"))
    for matrix in (parse_itk_text(text), read_itk_hdf5(tmp_path / "a.h5")):
        for point in np.eye(4, 3) * 50:
            np.testing.assert_allclose((matrix @ (*point, 1))[:3], theirs.TransformPoint(point), atol=1e-9)


def test_the_misspelt_names_of_old_hdf5_files_are_read(tmp_path):
    sitk.WriteTransform(sitk.Euler3DTransform((10, 20, 30), *TURN, SHIFT), str(tmp_path / "a.h5"))
    expected = load_pose(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        for name in ("Parameters", "FixedParameters"):
            file["TransformGroup/0"].move(f"Transform{name}", f"Tranform{name}")
    np.testing.assert_array_equal(load_pose(tmp_path / "a.h5"), expected)


@pytest.mark.parametrize("name", ["a.tfm", "a.h5"])
def test_a_deformable_or_2d_transform_is_refused(tmp_path, name):
    for transform in (sitk.BSplineTransform(3), sitk.Euler2DTransform()):
        sitk.WriteTransform(transform, str(tmp_path / name))
        with pytest.raises(ContractError, match="not a linear 3D transform"):
            load_pose(tmp_path / name)


def test_itks_binary_format_is_named(tmp_path):
    sitk.WriteTransform(sitk.AffineTransform(3), str(tmp_path / "a.mat"))
    with pytest.raises(ContractError, match=r"binary \.mat, a format that dpt does not read"):
        load_pose(tmp_path / "a.mat")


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
