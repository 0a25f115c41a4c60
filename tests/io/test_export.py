"""Volumes as people hand them on, judged by SimpleITK, dciodvfy and where a bead lies in the patient."""

import json
import shutil
import subprocess
import warnings
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from scipy.spatial.transform import Rotation
from support.volume_files import write_series

import dpt
from dpt.contracts import ContractError, ResultNotice
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.io import save_volume
from dpt.io._slabs.unfinished import Export, UnfinishedVolume
from dpt.volumes import GridSpec, Volume

GRID = GridSpec((5, 6, 7), (0.5, 0.75, 2), (-3, 4, 50))
VALUES = np.random.default_rng(0).uniform(-0.01, 0.05, GRID.shape).astype("f4")
VOLUME, WINDOW = Volume(VALUES, GRID, "per_mm"), (-0.01, 0.05)
CT = Volume(np.rint(VALUES * 5e4 - 600), GRID, "hu")
FORMS = [(name, None) for name in ("a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.tif", "a.zarr")]
FORMS += [("a", "tiff-slices")]
VIEWS = circular_views(
    np.arange(0, 360, 30),
    shape=(4, 4),
    spacing_mm=(1, 1),
    source_to_isocentre_mm=1000,
    source_to_detector_mm=1500,
)


def stream(volume, path, axis=0, stop=None, **keywords):
    """Write slabs of two planes across an axis, as a reconstruction does."""
    with UnfinishedVolume(Export(path, **keywords), volume.grid, volume.units, {}) as output:
        output.require_room()
        output.start([axis])
        for first in range(output.planes, stop or volume.grid.shape[axis], 2):
            box = [slice(0, size) for size in volume.grid.shape]
            box[axis] = slice(first, min(first + 2, volume.grid.shape[axis]))
            output.add(tuple(box), volume.values[tuple(box)])
        if stop is None:
            output.publish()


def read_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def assert_itk_places(image, volume, atol):
    """Each voxel of the volume is found at its own point of the patient."""
    assert image.GetNumberOfPixels() == volume.grid.voxels
    for index in np.ndindex(volume.grid.shape):
        point = volume.grid.affine[:3] @ (*index[::-1], 1)
        found = np.array(image.TransformPhysicalPointToContinuousIndex(point))
        np.testing.assert_allclose(found, np.rint(found), atol=1e-3)
        assert abs(image[[int(each) for each in np.rint(found)]] - volume.values[index]) <= atol


@pytest.mark.parametrize("write", [save_volume, stream])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(("name", "format"), FORMS)
def test_whole_numbers_come_back_within_half_a_level(tmp_path, name, format, dtype, write):
    with warnings.catch_warnings(action="error"):
        write(VOLUME, tmp_path / name, format=format, dtype=dtype, window=WINDOW)
        found = dpt.load_volume(tmp_path / name)
    assert found.units == "per_mm" and [path.name for path in tmp_path.iterdir()] == [name]
    np.testing.assert_allclose(found.values, VALUES, atol=0.501 * 0.06 / np.iinfo(dtype).max + 1e-8)
    np.testing.assert_allclose(found.grid.affine, GRID.affine, atol=1e-6)


@pytest.mark.parametrize(("name", "format"), FORMS[:4] + FORMS[-1:])
def test_itk_reads_the_levels_in_place(tmp_path, name, format):
    turned = replace(VOLUME, grid=replace(GRID, orientation=Rotation.from_rotvec((0.3, 0.2, 1)).as_matrix()))
    save_volume(turned, tmp_path / name, format=format, dtype="uint16", window=WINDOW)
    image = sitk.ReadImage(tmp_path / name / "volume.mhd" if format else tmp_path / name)
    # Of these formats ITK rescales only NIfTI.
    if ".nii" not in name:
        assert image.GetPixelID() == sitk.sitkUInt16
        image = sitk.Cast(image, sitk.sitkFloat64) * (0.06 / 65535) - 0.01
    assert_itk_places(image, turned, 5e-7)


def test_tiff_slices_are_numbered_and_state_their_scale_to_other_programs(tmp_path):
    save_volume(VOLUME, tmp_path / "a", format="tiff-slices", dtype="uint8", window=WINDOW)
    files = sorted((tmp_path / "a").glob("*.tif"))
    assert [file.name for file in files] == [f"slice_{index:04}.tif" for index in range(5)]
    np.testing.assert_allclose(sitk.ReadImage(files[0]).GetSpacing(), GRID.spacing_mm[:2], 1e-6)
    with tifffile.TiffFile(files[3]) as tiff:
        imagej = tiff.imagej_metadata
        np.testing.assert_allclose(imagej["c0"] + imagej["c1"] * tiff.asarray(), VALUES[3], atol=1.2e-4)
    files[0].unlink()
    with pytest.warns(UserWarning, match="4 of the volume's 5 slices"):
        assert dpt.load_volume(tmp_path / "a").grid.origin_mm == (-3, 4, 52)
    files[2].unlink()
    with pytest.raises(ContractError, match=r"before slice_0003\.tif is missing"):
        dpt.load_volume(tmp_path / "a")


@pytest.mark.parametrize("write", [save_volume, stream])
def test_values_outside_the_window_are_counted_and_by_default_there_are_none(tmp_path, write):
    values = np.linspace(0, 209, GRID.voxels, dtype="f4").reshape(GRID.shape)
    values[2, 2, 2] = np.nan
    with pytest.warns(ResultNotice, match="20 of 210 voxels .* 10 below and 9 above, and 1 NaN"):
        write(Volume(values, GRID, "hu"), tmp_path / "a.nii", dtype="uint8", window=(10, 200))
    found = dpt.load_volume(tmp_path / "a.nii").values
    np.testing.assert_allclose(found, np.nan_to_num(values).clip(10, 200), atol=0.38)
    for volume in (VOLUME, replace(VOLUME, values=np.full(GRID.shape, 3, "f4"))):
        with warnings.catch_warnings(action="error"):
            write(volume, tmp_path / "b.mha", dtype="uint16")
        np.testing.assert_allclose(dpt.load_volume(tmp_path / "b.mha").values, volume.values, atol=5e-7)


ORIENTATIONS = {
    "axial": np.eye(3),
    "coronal, mirrored": [[-1, 0, 0], [0, 0, -1], [0, -1, 0]],
    "sagittal": [[0, 0, 1], [1, 0, 0], [0, 1, 0]],
    "transposed": [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],
    "oblique": Rotation.from_rotvec((0.2, -0.1, 0.3)).as_matrix(),
}


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_dicom_series_is_axial_and_in_place(tmp_path, orientation):
    ct = replace(CT, grid=replace(GRID, orientation=ORIENTATIONS[orientation]))
    stream(ct, tmp_path / "a.dcm", axis=1)
    image = read_series(tmp_path / "a.dcm")
    assert_itk_places(image, ct, 0)
    assert np.diag(np.reshape(image.GetDirection(), (3, 3))).min() > 0.9
    found = dpt.load_volume(tmp_path / "a.dcm")
    assert (found.units, found.notices) == ("hu", ())
    assert_itk_places(image, found, 0)


def test_a_dicom_series_of_metal_is_not_clipped(tmp_path):
    metal = replace(CT, values=30 * CT.values)
    save_volume(metal, tmp_path / "a.dcm")
    assert_itk_places(read_series(tmp_path / "a.dcm"), metal, 0.7)


def test_a_dicom_series_in_other_units_keeps_them(tmp_path):
    save_volume(VOLUME, tmp_path / "a", format="dicom")
    assert_itk_places(read_series(tmp_path / "a"), VOLUME, 5e-7)
    assert dpt.load_volume(tmp_path / "a").units == "per_mm"


@pytest.fixture
def planning_ct(tmp_path):
    (tmp_path / "plan").mkdir()
    for file in write_series(tmp_path / "plan", [0, 1, 2]):
        dataset = pydicom.dcmread(file)
        dataset.SpecificCharacterSet, dataset.PatientName, dataset.PatientID = "ISO_IR 100", "Müller^A", "7"
        dataset.PatientPosition, dataset.FrameOfReferenceUID = "FFS", "2.25.17"
        dataset.save_as(file)
    return tmp_path / "plan"


def test_a_series_takes_the_planning_cts_patient_and_frame(tmp_path, planning_ct):
    save_volume(CT, tmp_path / "a.dcm", planning_ct=planning_ct, isocentre_mm=(1, 2, 3), views=VIEWS)
    first, second = (pydicom.dcmread(tmp_path / f"a.dcm/slice_000{index}.dcm") for index in (0, 1))
    assert (first.PatientName, first.PatientPosition, first.FrameOfReferenceUID) == (
        "Müller^A",
        "FFS",
        "2.25.17",
    )
    assert (
        first.SOPInstanceUID != second.SOPInstanceUID and first.SeriesInstanceUID == second.SeriesInstanceUID
    )


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from dicom3tools")
def test_dciodvfy_finds_no_error(tmp_path, planning_ct):
    placed = {"planning_ct": planning_ct, "isocentre_mm": (1, 2, 3), "views": VIEWS}
    for volume, keywords in ((CT, {}), (CT, placed), (CT, {"window": (-1200, 2000)}), (VOLUME, {})):
        save_volume(volume, tmp_path / "a.dcm", **keywords)
        done = subprocess.run(
            ["dciodvfy", tmp_path / "a.dcm/slice_0001.dcm"], capture_output=True, check=False
        )
        assert b"CTImage" in done.stderr and b"Error" not in done.stderr, done.stderr


# A bead 10 mm to the right of someone who faces the gantry, 20 mm towards it and 30 mm up; and in LPS.
@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ("HFS", (10, -30, 20)),
        ("HFP", (-10, 30, 20)),
        ("FFS", (-10, -30, -20)),
        ("FFP", (10, 30, -20)),
        ("HFDR", (30, 10, 20)),
        ("ffdl", (-30, 10, -20)),
    ],
)
@pytest.mark.parametrize("axis", "yz")
def test_a_bead_in_the_room_lands_in_the_patient(tmp_path, position, expected, axis):
    to_room = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    views = Trajectory.of(VIEWS).transform(to_room) if axis == "y" else VIEWS
    values = np.zeros(GRID.shape, "f4")
    values[0, 0, 0] = 1000
    grid = replace(GRID, origin_mm=(10, 20, 30) if axis == "y" else (10, -30, 20))
    save_volume(
        Volume(values, grid, "hu"),
        tmp_path / "a.dcm",
        isocentre_mm=(5, -200, 70),
        patient_position=position,
        views=views,
    )
    image = read_series(tmp_path / "a.dcm")
    (index,) = np.argwhere(sitk.GetArrayFromImage(image))
    np.testing.assert_allclose(
        image.TransformIndexToPhysicalPoint(index[::-1].tolist()), np.add(expected, (5, -200, 70))
    )


@pytest.mark.parametrize(
    ("name", "keywords", "words"),
    [
        ("a.nii", {"window": WINDOW}, "give `dtype` too"),
        ("a.nii", {"dtype": "int8"}, "one of 'uint8', 'uint16'"),
        ("a.dcm", {"dtype": np.uint8}, "one of 'uint16'"),
        ("a.nii", {"dtype": "uint8", "window": (1, 1)}, "lower value"),
        ("a.nii", {"dtype": "uint8", "window": (0, np.inf)}, "finite"),
        ("a.nii", {"isocentre_mm": (0, 0, 0), "views": VIEWS}, "give `patient_position`"),
        ("a.nii", {"patient_position": "HFS"}, "needs the `views`"),
        ("a.nii", {"patient_position": "upright", "views": VIEWS}, "one of 'HFS'"),
        (
            "a.nii",
            {"patient_position": "HFS", "views": Trajectory.of(VIEWS).transform(np.eye(3), (0, 200, 0))},
            "frame already",
        ),
    ],
)
def test_what_cannot_be_meant_is_refused_and_leaves_nothing(tmp_path, name, keywords, words):
    with pytest.raises(ContractError, match=words):
        save_volume(VOLUME, tmp_path / name, **keywords)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [save_volume, stream])
@pytest.mark.parametrize(("name", "format"), [("a.zarr", None), ("a.dcm", None), ("a", "tiff-slices")])
def test_a_folder_is_replaced_whole_but_not_if_something_was_added(tmp_path, name, format, write):
    write(CT, tmp_path / name, format=format)
    shorter = Volume(CT.values[:3], replace(GRID, shape=(3, 6, 7)), "hu")
    write(shorter, tmp_path / name, format=format)
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / name).values, shorter.values)
    (tmp_path / name / "labels").mkdir()
    (tmp_path / name / "labels" / "zarr.json").write_text("{}")
    with pytest.raises(ContractError, match=r"labels.zarr\.json, which dpt did not write"):
        write(CT, tmp_path / name, format=format)
    assert (tmp_path / name / "labels" / "zarr.json").exists()


def overwrite(path, offset, content):
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(content)


DAMAGES = {
    "cut short": ("a.nii", lambda folder: (folder / "unfinished").write_bytes(bytes(400))),
    "one voxel": ("a.nii", lambda folder: overwrite(folder / "unfinished", 352, bytes(4))),
    "header": ("a.nii", lambda folder: overwrite(folder / "unfinished", 80, bytes(4))),
    "start": ("a.nrrd", lambda folder: (folder / "start").unlink()),
    "lost chunk": ("a.zarr", lambda folder: (folder / "unfinished/0/c/0/0/0").unlink()),
    "bad chunk": ("a.zarr", lambda folder: (folder / "unfinished/0/c/0/0/0").write_bytes(b"junk")),
}


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_sound_draft_resumes_and_a_damaged_one_is_refused(tmp_path, damage, axis):
    name, harm = DAMAGES[damage]
    for output in (tmp_path / name, tmp_path / f"b{name}"):
        stream(VOLUME, output, axis, stop=4)
    stream(VOLUME, tmp_path / f"b{name}", axis)
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / f"b{name}").values, VALUES)
    harm(tmp_path / f"{name}.partial")
    with pytest.raises(ContractError, match="damaged or incomplete"):
        stream(VOLUME, tmp_path / name, axis)


def test_a_zarr_that_lost_a_chunk_is_refused(tmp_path):
    save_volume(VOLUME, tmp_path / "a.zarr")
    (tmp_path / "a.zarr/0/c/2/0/0").unlink()
    with pytest.raises(ContractError, match="1 of its chunks"):
        dpt.load_volume(tmp_path / "a.zarr")


def test_a_folder_of_other_results_is_not_replaced_by_slices(tmp_path):
    save_volume(VOLUME, tmp_path / "monday.nii")
    with pytest.raises(ContractError, match=r"holds monday\.nii"):
        save_volume(VOLUME, tmp_path, format="tiff-slices")


@pytest.mark.parametrize("is_former", [False, True])
def test_only_a_draft_of_the_first_release_is_revised_even_after_a_second_stop(tmp_path, is_former):
    stream(VOLUME, path := tmp_path / "a.nii", stop=2)
    if is_former:
        members = dict(np.load(record := tmp_path / "a.nii.partial/record.npz"))
        header = {
            key: value
            for key, value in json.loads(members["header"].tobytes()).items()
            if key not in ("sums", "former")
        }
        np.savez(record, **members | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    stream(VOLUME, path, stop=5)
    with UnfinishedVolume(path, GRID, "per_mm", {}) as output:
        output.publish(lambda box, values: values.fill(0))
    for values in (dpt.load_volume(path).values, *output.middle_slices):
        assert values.any() != is_former


@pytest.mark.parametrize("name", ["a.nii.gz", "a.zarr", "a.dcm"])
def test_a_tiny_volume_of_dpts_is_not_doubted(tmp_path, name):
    save_volume(replace(VOLUME, grid=replace(GRID, spacing_mm=(3e-4,) * 3)), tmp_path / name)
    assert dpt.load_volume(tmp_path / name).notices == ()
