"""DICOM series from scripts and archives, judged by where each value lands in the patient."""

import gc
import shutil
import warnings

import numpy as np
import pytest
import tifffile
from pydicom import Dataset, uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation
from support.foreign_files import AXIAL, affine_of, assert_in_place, image, slices, write, write_series

import dpt
from dpt.contracts import ContractError

pytestmark = pytest.mark.filterwarnings("error")

ORIENTATIONS = {
    "axial": AXIAL,
    "feet first": ((-1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "prone": ((-1, 0, 0), (0, -1, 0), (0, 0, 1)),
    "against the normal": ((1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "sagittal": ((0, 1, 0), (0, 0, -1), (1, 0, 0)),
    "coronal": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "oblique": Rotation.from_rotvec((0.4, -0.9, 0.3)).as_matrix(),
    "tilted up": ((1, 0, 0), (0, 0.96, 0.28), (0, 0, 1)),
    "tilted down": ((1, 0, 0), (0, 0.96, -0.28), (0, 0, 1)),
}


def load_with_notice(folder, words):
    with pytest.warns(UserWarning, match=words):
        return dpt.load_volume(folder)


@pytest.mark.parametrize("name", ORIENTATIONS)
def test_every_orientation_lands_in_place(tmp_path, name):
    write_series(slices(affine_of(ORIENTATIONS[name])), tmp_path)
    assert_in_place(dpt.load_volume(tmp_path))


@pytest.mark.parametrize("ending", ["", ".DCM", ".1234"])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("modality", ["CT", None])
def test_a_file_may_start_with_any_of_its_elements(tmp_path, ending, syntax, modality):
    write_series(slices(Modality=modality), tmp_path, ending, preamble=False, syntax=syntax)
    assert_in_place(dpt.load_volume(tmp_path))


def test_the_mark_may_stand_without_its_preamble(tmp_path):
    for path in write_series(slices(), tmp_path):
        path.write_bytes(path.read_bytes()[128:])
    assert_in_place(dpt.load_volume(tmp_path))


@pytest.mark.parametrize("preamble", [True, False])
def test_big_endian_series(tmp_path, preamble):
    series = slices(store=lambda hu, _: (np.rint(hu).astype(">i2"), {}))
    write_series(series, tmp_path, syntax=uid.ExplicitVRBigEndian, preamble=preamble)
    assert_in_place(dpt.load_volume(tmp_path))


@pytest.mark.parametrize("keyword", ["SamplesPerPixel", "PhotometricInterpretation", "BitsStored"])
def test_tags_that_can_have_only_one_meaning_may_be_left_out(tmp_path, keyword):
    write_series(slices(**{keyword: None}), tmp_path)
    assert_in_place(dpt.load_volume(tmp_path))


def test_tags_may_be_empty(tmp_path):
    empty = ("SliceThickness", "SeriesNumber", "NumberOfFrames", "RescaleType", "ImageType", "RescaleSlope")
    write_series(slices(RescaleIntercept=0, **dict.fromkeys(empty, "")), tmp_path)
    volume = dpt.load_volume(tmp_path)
    assert_in_place(volume)
    assert volume.units == "hu"


def test_the_class_alone_says_that_a_series_is_ct(tmp_path):
    write_series(slices(Modality=None, SOPClassUID=uid.CTImageStorage, RescaleIntercept=0), tmp_path)
    assert dpt.load_volume(tmp_path).units == "hu"


def test_slope_intercept_and_type_may_change_from_slice_to_slice(tmp_path):
    def store(hu, index):
        slope, intercept, dtype = [(1, -1024, "<u2"), (0.25, 100, "<i2"), (-0.5, 0, "<i2")][index % 3]
        tags = {"RescaleSlope": slope, "RescaleIntercept": intercept}
        return np.rint((hu - intercept) / slope).astype(dtype), tags

    write_series(slices(store=store), tmp_path)
    assert_in_place(dpt.load_volume(tmp_path))


@pytest.mark.parametrize(("spare_bits", "high_bit"), [(0, 11), (0xA000, 11), (0, None)])
def test_twelve_signed_bits_ignore_the_other_four(tmp_path, spare_bits, high_bit):
    def store(hu, _):
        return (np.rint(hu).astype("<i2").view("<u2") & 0xFFF | spare_bits).view("<i2"), {}

    write_series(slices(store=store, BitsStored=12, HighBit=high_bit), tmp_path)
    assert_in_place(dpt.load_volume(tmp_path))


def test_a_high_bit_of_15_is_refused_only_if_the_values_bear_it_out(tmp_path):
    write_series(slices(BitsStored=12, HighBit=15), tmp_path)
    assert_in_place(dpt.load_volume(tmp_path))
    series = slices(store=lambda hu, _: (np.rint(hu).astype("<i2") << 4, {}), BitsStored=12, HighBit=15)
    write_series(series, tmp_path)
    with pytest.raises(ContractError, match="HighBit 15"):
        dpt.load_volume(tmp_path)


@pytest.mark.parametrize("frames", [1.5, 2])
def test_more_pixels_than_the_tags_describe_are_refused(tmp_path, frames):
    write_series(slices(shape=(3, 6, 6), Columns=round(6 / frames)), tmp_path)
    with pytest.raises(ContractError, match="bytes of pixels"):
        dpt.load_volume(tmp_path)


@pytest.mark.parametrize("instance", [None, "1.2.3"])
@pytest.mark.parametrize("copied", [[0], [2, 5], range(6)])
def test_a_slice_exported_twice_is_used_once(tmp_path, instance, copied):
    series = slices()
    write_series(series, tmp_path)
    for index in copied:
        series[index].SOPInstanceUID = instance and f"{instance}.{index}"
        write(series[index], tmp_path / f"copy {index}.dcm")
    assert_in_place(load_with_notice(tmp_path, "copy of another slice"))


def test_one_instance_uid_for_all_does_not_hide_a_second_exposure(tmp_path):
    series = slices(SOPInstanceUID="1.2.3")
    write_series(series, tmp_path)
    series[2].PixelData = series[3].PixelData
    write(series[2], tmp_path / "again.dcm")
    with pytest.raises(ContractError, match="lie at one position"):
        dpt.load_volume(tmp_path)


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {},
        {"ImageOrientationPatient": None},
        {"PixelSpacing": None},
        {"ImagePositionPatient": None},
    ],
)
def test_a_scout_in_the_same_series_is_left_out(tmp_path, tags):
    write_series(slices(SeriesInstanceUID="1.2"), tmp_path)
    (scout,) = slices(affine_of(ORIENTATIONS["coronal"]), (1, 5, 7), SeriesInstanceUID="1.2", **tags)
    write(scout, tmp_path / "scout.dcm")
    assert_in_place(load_with_notice(tmp_path, "scout.dcm"))


def test_a_report_with_no_class_is_left_out(tmp_path):
    write_series(slices(), tmp_path)
    report = Dataset()
    report.Modality = "SR"
    write(report, tmp_path / "report.dcm")
    assert_in_place(load_with_notice(tmp_path, "report.dcm"))


def test_a_damaged_file_of_another_series_does_not_block_the_chosen_one(tmp_path):
    write_series(slices(SeriesNumber=2), tmp_path / "good")
    cut = write_series(slices(SeriesNumber=3, SeriesInstanceUID="1.3"), tmp_path / "cut")[0]
    cut.write_bytes(cut.read_bytes()[:-9])
    assert_in_place(dpt.load_volume(tmp_path, series=2))


def test_nested_folders_with_accents_and_spaces(tmp_path):
    series = slices()
    write_series(series[:2], tmp_path / "Zoë Müller" / "étude 1" / "a")
    write_series(series[2:], tmp_path / "Zoë Müller" / "étude 1" / "b")
    assert_in_place(dpt.load_volume(f"{tmp_path}/Zoë Müller/"))


def test_a_disc_with_a_dicomdir(tmp_path):
    study = {
        "PatientID": "1",
        "StudyDate": "20200101",
        "StudyTime": "1200",
        "StudyID": "1",
        "SeriesNumber": 1,
    }
    uids = {"StudyInstanceUID": "1.1", "SeriesInstanceUID": "1.2", "SOPClassUID": uid.CTImageStorage}
    disc = FileSet()
    for number, one in enumerate(slices(**study, **uids), 1):
        one.InstanceNumber, one.SOPInstanceUID = number, f"1.3.{number}"
        write(one, tmp_path / "draft")
        disc.add(one)
    disc.write(tmp_path / "disc")
    for named in ("", "DICOMDIR"):
        volume = dpt.load_volume(tmp_path / "disc" / named)
        assert_in_place(volume)
        assert not volume.notices
    # The file set's staging folder warns when it is collected, which must not happen in another test.
    with warnings.catch_warnings(action="ignore"):
        del disc
        gc.collect()


def test_linked_files_and_folders_are_followed(tmp_path):
    write_series(slices(), tmp_path / "store")
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "series").symlink_to(tmp_path / "store")
    (tmp_path / "study" / "loop").symlink_to(tmp_path / "study")
    assert_in_place(dpt.load_volume(tmp_path / "study"))


def test_one_slice_is_refused_in_a_line(tmp_path):
    (path,) = write_series(slices(shape=(1, 5, 7)), tmp_path)
    for named in (path, tmp_path):
        with pytest.raises(ContractError, match="lone 2D slice"):
            dpt.load_volume(named)


@pytest.mark.parametrize("preamble", [True, False])
def test_an_end_slice_cut_at_any_length_is_refused_by_name(tmp_path, preamble):
    last = write_series(slices(shape=(3, 2, 2)), tmp_path, preamble=preamble)[-1]
    whole = last.read_bytes()
    for length in range(132 if preamble else 8, len(whole), 3):
        last.write_bytes(whole[:length])
        with pytest.raises(ContractError, match=rf"^[^\n]*{last.name}[^\n]*$"):
            dpt.load_volume(tmp_path)


def test_a_folder_of_other_files_says_what_it_holds(tmp_path):
    shutil.copy(write(image(np.zeros((4, 4), "<u2"), Modality="DX"), tmp_path / "a.dcm"), tmp_path / "b.dcm")
    with pytest.raises(ContractError, match="2D DX image"):
        dpt.load_volume(tmp_path)


def test_slices_that_each_got_a_series_uid_are_one_volume(tmp_path):
    series = slices()
    for index, one in enumerate(series):
        one.SeriesInstanceUID = f"1.2.{index}"
    write_series(series, tmp_path)
    assert_in_place(load_with_notice(tmp_path, "its own SeriesInstanceUID"))


def test_a_preview_beside_the_series_folder_is_no_tiff_stack(tmp_path):
    write_series(slices(), tmp_path / "series")
    tifffile.imwrite(tmp_path / "preview.tif", np.zeros((4, 4), "u1"))
    assert_in_place(load_with_notice(tmp_path, "preview.tif"))
