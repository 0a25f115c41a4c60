"""What holds for every format: round trips, refusals and limits."""

import gzip
import tracemalloc
import warnings

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from support.volume_files import assert_same_volume, noticed, oblique_volume, refusal, write_series

import dpt
from dpt.contracts import ContractError
from dpt.io import load_demo_ct, save_volume
from dpt.io._volumes.volume_files import read_volume

WRITTEN = [".nii", ".nii.gz", ".nrrd", ".mha", ".tif"]


@pytest.mark.parametrize("extension", WRITTEN)
@given(
    seed=st.integers(0, 999),
    shear=st.sampled_from([0, 0.3]),
    mirror=st.booleans(),
    dtype=st.sampled_from(["u1", "i1", "i2", ">u2", "i4", "i8", "f2", "f4", "f8", "?"]),
    shape=st.tuples(*[st.integers(1, 5)] * 3),
    units=st.sampled_from(["hu", "per_mm", "unknown"]),
)
@pytest.mark.filterwarnings("ignore:the grid is sheared", "ignore:.*may be in metres")
def test_a_saved_volume_comes_back(tmp_path, extension, seed, shear, mirror, dtype, shape, units):
    volume = oblique_volume(seed, shear=shear, mirror=mirror, dtype=dtype, shape=shape, units=units)
    path = tmp_path / f"Tête 1{extension.upper() if mirror else extension}"
    save_volume(volume, path)
    found = dpt.load_volume(path)
    assert_same_volume(found, volume, mm=1e-4 if "nii" in extension else 1e-12)
    assert found.units == units


@pytest.mark.parametrize("extension", WRITTEN[:-1])
def test_itk_puts_a_saved_volume_in_the_same_place(tmp_path, extension):
    volume = oblique_volume(mirror=True, units="hu")
    save_volume(volume, tmp_path / f"a{extension}")
    image = sitk.ReadImage(tmp_path / f"a{extension}")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), volume.values)
    place = image.TransformIndexToPhysicalPoint((6, 5, 4))
    np.testing.assert_allclose(place, (volume.grid.affine @ (6, 5, 4, 1))[:3], atol=1e-3)


def test_a_saved_tiff_gives_imagej_its_voxel_size(tmp_path):
    volume = oblique_volume()
    save_volume(volume, tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        sizes = (*(1 / np.array(tiff.pages.first.resolution)), tiff.imagej_metadata["spacing"])
    assert sizes == pytest.approx(volume.grid.spacing_mm)


@pytest.mark.parametrize("extension", [".nii", ".tif"])
def test_a_format_that_cannot_show_a_shear_says_so(tmp_path, extension):
    with pytest.warns(UserWarning, match="sheared"):
        save_volume(oblique_volume(shear=0.3), tmp_path / f"a{extension}")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(header, file):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(nibabel.Nifti1Header, "write_to", interrupted)
    (tmp_path / "a.nii").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        save_volume(oblique_volume(), tmp_path / "a.nii")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.nii", "old")]


@pytest.mark.parametrize(("name", "cause"), [("a.npy", "one of .nii"), ("no/a.nii", "does not exist")])
def test_a_bad_output_is_refused(tmp_path, name, cause):
    with pytest.raises(ContractError, match=cause):
        save_volume(oblique_volume(), tmp_path / name)


def test_the_callers_spacing_and_units_replace_the_files_with_a_notice(tmp_path):
    volume = oblique_volume(units="hu")
    save_volume(volume, tmp_path / "a.nrrd")
    found = noticed(tmp_path / "a.nrrd", "replaced", spacing_mm=(1, 2, 3), units="per_mm")
    assert (found.grid.spacing_mm, found.units, len(found.notices)) == ((1, 2, 3), "per_mm", 2)
    np.testing.assert_allclose(found.grid.orientation, volume.grid.orientation)


@pytest.mark.parametrize(
    "options",
    [{"units": "HU"}, {"spacing_mm": 0}, {"spacing_mm": (1, 2)}, {"spacing_mm": "1"}, {"series": 1}],
)
def test_a_bad_argument_is_named(tmp_path, options):
    save_volume(oblique_volume(), tmp_path / "a.nii")
    with pytest.raises(ContractError, match=next(iter(options))):
        dpt.load_volume(tmp_path / "a.nii", **options)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mhd", "a.tif", "a.npy", "a.dcm", "a.zip", "a"])
def test_missing_empty_and_foreign_files_are_refused(tmp_path, name):
    assert "no such file" in refusal(tmp_path / name)
    (tmp_path / name).touch()
    assert "empty" in refusal(tmp_path / name)
    (tmp_path / name).write_text("<html>Please sign in to download</html>" * 30)
    assert len(refusal(tmp_path / name)) < 400


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a.txrm", "Zeiss Xradia scan"),
        ("a.TXM", "Zeiss Xradia volume or single image, a format that dpt does not read"),
        ("a.mnc.gz", "MINC"),
        ("a.raw", ".mhd or .nhdr"),
        ("a.png", "2D picture"),
        ("a.h5", "HDF5"),
        ("a.xyz", "a format that dpt does not know"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, words):
    (tmp_path / name).write_bytes(bytes(range(256)))
    assert words in refusal(tmp_path / name)


def test_a_folder_in_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "a.zarr").mkdir()
    assert "Zarr" in refusal(tmp_path / "a.zarr")
    (tmp_path / "scan.vgi").write_text("{volume1}")
    assert "VGStudio" in refusal(tmp_path)


def _sample(folder, extension):
    path, volume = folder / f"a{extension}", oblique_volume()
    if extension == ".npy":
        np.save(path, volume.values)
    elif extension == ".zlib.mha":
        sitk.WriteImage(sitk.GetImageFromArray(volume.values), path, useCompression=True)
    elif extension == ".pages.tif":
        sitk.WriteImage(sitk.GetImageFromArray(volume.values), path)
    else:
        save_volume(volume, path)
    return path


SAMPLES = [*WRITTEN, ".npy", ".zlib.mha", ".pages.tif"]


@pytest.mark.parametrize("extension", SAMPLES)
@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_a_file_cut_anywhere_is_refused_or_still_whole(tmp_path, extension, capfd):
    path = _sample(tmp_path, extension)
    whole = path.read_bytes()
    refused = 0
    for length in range(1, len(whole), 7):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(dpt.load_volume(path, spacing_mm=1).values, oblique_volume().values)
        except ContractError as error:
            refused += str(error).startswith(str(path))
    assert refused > 0.9 * len(whole) / 7
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".zlib.mha"])
def test_a_wrong_checksum_is_refused(tmp_path, extension):
    path = _sample(tmp_path, extension)
    content = bytearray(path.read_bytes())
    content[-2 if "mha" in extension else -6] ^= 1
    path.write_bytes(content)
    assert "check" in refusal(path)


@pytest.mark.parametrize("extension", [*SAMPLES, "dicom"])
def test_seeded_damage_gives_a_volume_or_one_line(tmp_path, extension, capfd):
    damaged = write_series(tmp_path, [0, 1, 2])[1] if extension == "dicom" else _sample(tmp_path, extension)
    path, whole = tmp_path if extension == "dicom" else damaged, damaged.read_bytes()
    random = np.random.default_rng(5)
    refused = 0
    for _ in range(120):
        content = bytearray(whole)
        for place in random.integers(0, min(len(whole), 700), 3):
            content[place] = random.choice([*b"09-e \n", 0, 255, random.integers(256)])
        damaged.write_bytes(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                assert dpt.load_volume(path, spacing_mm=1).values.ndim == 3
            except ContractError as error:
                assert str(error).startswith(str(path)) and str(error).isprintable()
                refused += 1
    assert refused
    assert capfd.readouterr() == ("", "")


def _claiming(folder, extension, side, payload=b"little"):
    """Return a file whose header claims a cube of bytes."""
    path = folder / f"a{extension}"
    if extension.startswith(".nii"):
        header = nibabel.Nifti2Header()
        header.set_data_shape((side,) * 3)
        header.set_data_dtype("u1")
        header.set_sform(np.eye(4), 1)
        content = header.binaryblock + bytes(4) + payload
        path.write_bytes(gzip.compress(content, 1) if extension == ".nii.gz" else content)
    elif extension == ".nrrd":
        text = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: {side} {side} {side}\nencoding: gzip\n\n"
        path.write_bytes(text.encode() + gzip.compress(payload, 1))
    elif extension == ".mha":
        text = (
            f"NDims = 3\nDimSize = {side} {side} {side}\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
        )
        path.write_bytes(text.encode() + payload)
    elif extension == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "u1", "fortran_order": False, "shape": (side,) * 3}
            )
    else:
        tifffile.imwrite(
            path, np.zeros((2, 5, 5), "u1"), metadata=None, compression="zlib" if "z" in extension else None
        )
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            for page in tiff.pages:
                for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                    page.tags[name].overwrite(int((side**3 / 2) ** 0.5) + 1)
    return path


def _peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".npy", ".tif", ".z.tif"])
@pytest.mark.parametrize(("side", "cause"), [(1291, "the limit is 2,147,483,647"), (1200, "truncated")])
def test_a_header_that_overstates_is_refused_before_allocating(tmp_path, extension, side, cause):
    path = _claiming(tmp_path, extension, side)
    assert cause in refusal(path, spacing_mm=1)
    assert _peak_bytes(lambda: refusal(path, spacing_mm=1)) < 20e6


def test_a_stream_is_not_expanded_far_beyond_its_header(tmp_path):
    path = _claiming(tmp_path, ".nii.gz", 4, payload=bytes(10**8))
    assert _peak_bytes(lambda: noticed(path, "more bytes follow")) < 40e6


@pytest.mark.parametrize("name", [*WRITTEN, ".zarr", ".dcm", ""])
def test_some_planes_of_a_volume_lie_where_they_do_in_the_whole(tmp_path, name):
    path, volume = tmp_path / f"a{name}", oblique_volume(shape=(7, 6, 5), units="hu")
    with warnings.catch_warnings(action="ignore"):
        save_volume(volume, path, format=None if name else "tiff-slices", dtype="uint16")
    whole, (some, grid, _) = dpt.load_volume(path), read_volume(path, most_voxels=70)
    np.testing.assert_array_equal(some.values, whole.values[::3])
    assert grid == whole.grid and np.allclose(some.grid.affine, grid.affine * (1, 1, 3, 1))


def test_the_demo_ct_is_a_chest_in_hu():
    volume = load_demo_ct()
    assert (volume.units, volume.grid.shape, volume.notices) == ("hu", (133, 128, 128), ())
    assert volume.values.min() == -1000 and volume.values.max() > 1000
