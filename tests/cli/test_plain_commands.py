"""`dpt render` and `dpt info` with no flags, on small volumes from other libraries."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from scipy.ndimage import center_of_mass
from support.command_line import fail, succeed
from support.foreign_files import affine_of, slices, write_series

WATER_PER_MM = 0.01929
STEPS = (2.0, 3.0, 4.0)


def phantom(background, bead, dtype):
    """(10, 12, 16) in LPS, with a bead in the patient's left and upper part. It is 36 mm deep."""
    values = np.full((10, 12, 16), background, dtype)
    values[6:9, 4:8, 11:14] = bead
    return values


def by_nibabel(values, folder):
    affine = np.diag([*STEPS, 1])
    nibabel.save(
        nibabel.Nifti1Image(values[:, ::-1, ::-1].T, affine, dtype=values.dtype), folder / "ct.nii.gz"
    )
    return folder / "ct.nii.gz"


def by_pynrrd(values, folder):
    nrrd.write(
        str(folder / "ct.nrrd"), values[:, ::-1].T, {"space": "LAS", "space directions": np.diag(STEPS)}
    )
    return folder / "ct.nrrd"


def by_itk(values, folder):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(STEPS)
    sitk.WriteImage(image, folder / "ct.mha")
    return folder / "ct.mha"


def by_pydicom(values, folder):
    write_series(
        slices(affine_of(steps=STEPS), values.shape, lambda _, index: (values[index], {})), folder / "ct"
    )
    return folder / "ct"


def rendered(capsys, ct, name):
    output = ct.parent / name
    _, err = succeed(capsys, "render", ct, "-o", output)
    read = {".png": Image.open, ".tif": tifffile.imread, ".npy": np.load}[output.suffix.lower()]
    return np.array(read(output), float), err


def middle(image):
    return image[len(image) // 2, image.shape[1] // 2]


def assert_bead_is_up_and_right(image):
    row, column = np.divide(center_of_mass(image > (image.max() + middle(image)) / 2), image.shape)
    assert row < 0.4 and column > 0.6


@pytest.mark.parametrize(
    ("write", "name"),
    [(by_nibabel, "é 1.PNG"), (by_pynrrd, "a.tif"), (by_itk, "a.NPY"), (by_pydicom, "a.png")],
)
@pytest.mark.parametrize("background", [-1000, 0])
def test_a_bead_shows_on_its_side_with_or_without_air(capsys, tmp_path, write, name, background):
    ct = write(phantom(background, 2000, "<i2"), tmp_path)
    image, err = rendered(capsys, ct, name)
    assert_bead_is_up_and_right(image)
    assert err.count("dpt: notice") == 1 and "states no units" in err
    assert "16 x 12 x 10 voxels" in succeed(capsys, "info", ct)[0]


@pytest.mark.parametrize(
    ("background", "bead", "dtype", "per_mm", "words"),
    [
        (0, 0, "i2", WATER_PER_MM, "as HU"),
        (0, 1000, "f4", WATER_PER_MM, "as HU"),
        (-100, 40, "i4", 0.9 * WATER_PER_MM, "as HU"),
        (-800, -800, "f8", 0.2 * WATER_PER_MM, "as HU"),
        (0.02, 0.05, "f4", 0.02, "in 1/mm"),
        (1, 1, "u1", 1, "in 1/mm"),
        (24, 2024, "u2", 0, "relative depths"),
    ],
)
def test_depths_without_air_follow_the_notice(capsys, tmp_path, background, bead, dtype, per_mm, words):
    depths, err = rendered(capsys, by_itk(phantom(background, bead, dtype), tmp_path), "a.npy")
    assert words in err and "--units" in err
    assert middle(depths) == pytest.approx(36 * per_mm, rel=1e-3) and depths.max() > 0


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (8, 1, 8), (8, 8, 1), (2, 2, 2)])
def test_uniform_water_of_any_small_shape_is_seen(capsys, tmp_path, shape):
    picture, _ = rendered(capsys, by_nibabel(np.zeros(shape, "i2"), tmp_path), "a.png")
    assert middle(picture) > 100


@pytest.mark.parametrize("command", ["render", "info"])
def test_an_output_in_a_missing_folder_is_refused_before_the_work(capsys, tmp_path, command):
    ct = by_itk(phantom(-1000, 0, "i2"), tmp_path)
    assert "does not exist" in fail(capsys, command, ct, "-o", tmp_path / "not" / "here.png")
    assert list(tmp_path.iterdir()) == [ct]


@pytest.mark.parametrize("write", [by_nibabel, by_pynrrd, by_itk, by_pydicom])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.99])
def test_a_truncated_copy_is_one_line_from_both_commands(capsys, tmp_path, write, share):
    ct = write(phantom(-1000, 0, "<i2"), tmp_path)
    cut = ct / "0.dcm" if ct.is_dir() else ct
    cut.write_bytes(cut.read_bytes()[: int(share * cut.stat().st_size)])
    assert cut.name in fail(capsys, "render", ct, "-o", tmp_path / "a.png")
    assert cut.name in fail(capsys, "info", ct)
    assert not (tmp_path / "a.png").exists()


def test_a_small_pocket_of_air_shows_dark_beside_bone(capsys, tmp_path):
    values = phantom(0, 2000, "i2")
    values[5, 1:11:3, 7:9] = -1000
    picture, err = rendered(capsys, by_itk(values, tmp_path), "a.png")
    rows, columns = picture.shape
    assert "as HU" in err and picture[int(0.45 * rows), columns // 2] < picture[int(0.7 * rows), columns // 2]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_values_that_cannot_be_rendered_are_one_line(capsys, tmp_path, value):
    ct = by_nibabel(phantom(0, value, "f8"), tmp_path)
    assert "NaN or infinity" in fail(capsys, "render", ct, "-o", tmp_path / "a.png")


def test_an_empty_name_does_not_stand_for_the_current_folder(capsys):
    assert "path is empty" in fail(capsys, "info", "")
