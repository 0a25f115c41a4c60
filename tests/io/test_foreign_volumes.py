"""Volumes from nibabel, pynrrd and SimpleITK, judged by where each value lands in the patient."""

import gzip

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy.spatial.transform import Rotation
from support.foreign_files import affine_of, assert_in_place, sampled

import dpt
from dpt.contracts import ContractError

pytestmark = pytest.mark.filterwarnings("error")

LPS = affine_of(Rotation.from_rotvec((0.4, -0.9, 0.3)).as_matrix() * [[1], [1], [-1]])
RAS = np.diag([-1, -1, 1, 1]) @ LPS
VALUES = sampled(LPS).astype("f4")


def nifti(path, values=VALUES.T, *, sform=RAS, qform=RAS, order="<", kind=nibabel.Nifti1Image):
    image = kind(values, None, kind.header_class(endianness=order), dtype=values.dtype)
    image.set_qform(qform, int(qform is not None))
    image.set_sform(sform, 2 * (sform is not None))
    nibabel.save(image, path)
    return path


def itk(path, values=VALUES, compress=False):
    image = sitk.GetImageFromArray(values)
    steps = np.linalg.norm(LPS[:3, :3], axis=0)
    image.SetSpacing(steps.tolist())
    image.SetDirection((LPS[:3, :3] / steps).ravel().tolist())
    image.SetOrigin(LPS[:3, 3].tolist())
    sitk.WriteImage(image, path, compress)
    return path


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("forms", [{}, {"sform": None}, {"qform": None}])
@pytest.mark.parametrize("spare", [(), (1,), (1, 1)])
def test_nifti_of_any_form_byte_order_and_rank(tmp_path, kind, order, forms, spare):
    values = VALUES.T.reshape(*VALUES.T.shape, *spare)
    assert_in_place(dpt.load_volume(nifti(tmp_path / "a.nii.gz", values, order=order, kind=kind, **forms)))


@pytest.mark.parametrize(
    ("slope", "intercept", "stored"),
    [
        (np.nan, np.nan, VALUES),
        (0, 5, VALUES),
        (np.inf, 0, VALUES),
        (2, np.nan, VALUES / 2),
        (2, 8, VALUES / 2 - 4),
    ],
)
def test_nifti_scaling_that_is_not_finite_is_not_applied(tmp_path, slope, intercept, stored):
    path = nifti(tmp_path / "a.nii", stored.T)
    content = bytearray(path.read_bytes())
    content[112:120] = np.array([slope, intercept], "<f4").tobytes()
    path.write_bytes(content)
    assert_in_place(dpt.load_volume(path))


def test_a_nifti_extension_lies_between_header_and_voxels(tmp_path):
    image = nibabel.Nifti1Image(VALUES.T, RAS)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"made by a script" * 9))
    nibabel.save(image, tmp_path / "a.nii.gz")
    assert_in_place(dpt.load_volume(tmp_path / "a.nii.gz"))


@pytest.mark.parametrize(
    ("space", "signs"),
    [
        ("left-posterior-superior", (1, 1, 1)),
        ("right-anterior-superior", (-1, -1, 1)),
        ("RAS", (-1, -1, 1)),
        ("left-anterior-superior", (1, -1, 1)),
        ("LAS", (1, -1, 1)),
        ("right-posterior-inferior", (-1, 1, -1)),
    ],
)
@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
def test_nrrd_in_any_space(tmp_path, space, signs, name):
    affine = np.diag([*signs, 1]) @ LPS
    header = {"space": space, "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(tmp_path / name), VALUES.T, header)
    assert_in_place(dpt.load_volume(tmp_path / name))


@pytest.mark.parametrize("encoding", ["raw", "ascii", "gzip", "bzip2"])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<i8", ">f8"])
def test_nrrd_with_spacings_alone(tmp_path, encoding, dtype):
    values = sampled(affine_of(origin=(0, 0, 0))).astype(dtype)
    nrrd.write(str(tmp_path / "a.nrrd"), values.T, {"spacings": [2, 3, 4], "encoding": encoding})
    with pytest.warns(UserWarning, match="taken as LPS"):
        assert_in_place(dpt.load_volume(tmp_path / "a.nrrd"))


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_upper_case_accents_and_spaces(tmp_path, ending):
    (tmp_path / "études d'Åsa").mkdir()
    path = itk(tmp_path / f"a{ending}").rename(tmp_path / "études d'Åsa" / f"Schädel v1.2 ü{ending.upper()}")
    assert_in_place(dpt.load_volume(str(path)))


@pytest.mark.parametrize("ending", [".mhd", ".nhdr", ".hdr"])
def test_a_detached_header_names_a_file_with_accents_and_spaces(tmp_path, ending):
    assert_in_place(dpt.load_volume(itk(tmp_path / f"Schädel 1{ending}")))


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        (".nii", "a.nii.gz"),
        (".nii.gz", "a.nii"),
        (".nii.gz", "a.nii (1).gz"),
        (".nrrd", "ct"),
        (".mha", "a.nrrd"),
    ],
)
def test_a_renamed_file_is_known_by_its_content(tmp_path, ending, name):
    assert_in_place(dpt.load_volume(itk(tmp_path / f"x{ending}").rename(tmp_path / name)))


def test_a_folder_that_holds_a_volume_file_names_it(tmp_path):
    itk(tmp_path / "ct.nii.gz")
    with pytest.raises(ContractError, match=r"name one file.*ct\.nii\.gz"):
        dpt.load_volume(tmp_path)


@pytest.mark.parametrize("shape", [(1, 6, 5, 7), (6, 5, 7, 1)])
def test_npy_may_have_a_batch_or_a_channel(tmp_path, shape):
    np.save(tmp_path / "a.npy", VALUES.reshape(shape))
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / "a.npy", spacing_mm=1).values, VALUES)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *((f"a{ending}", itk) for ending in (".nii", ".nii.gz", ".nrrd", ".mha")),
        *((f"a{ending}", lambda path: itk(path, compress=True)) for ending in (".nrrd", ".mha")),
        ("a.npy", lambda path: np.save(path, VALUES)),
        ("a.tif", lambda path: tifffile.imwrite(path, VALUES, imagej=True)),
        ("a.tif", lambda path: tifffile.imwrite(path, VALUES, compression="zlib", metadata=None)),
    ],
)
def test_a_copy_cut_at_any_length_is_whole_or_refused_in_one_line(tmp_path, capfd, name, write):
    path = tmp_path / name
    write(path)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        try:
            volume = dpt.load_volume(path, spacing_mm=(2, 3, 4))
        except ContractError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
            assert "truncated" in str(error) or "empty" in str(error), (length, str(error))
        else:
            np.testing.assert_array_equal(volume.values, VALUES)
    assert capfd.readouterr() == ("", "")


def test_a_wrong_checksum_is_refused(tmp_path):
    content = bytearray(gzip.compress(nifti(tmp_path / "a.nii").read_bytes(), 0))
    content[-40] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(ContractError, match="CRC"):
        dpt.load_volume(tmp_path / "a.nii.gz")
