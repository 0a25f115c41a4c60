import shutil
import tarfile

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from scipy.ndimage import map_coordinates
from support.foreign_files import image
from support.volume_files import ct_slice, noticed, refusal, series_values, write_series

import dpt
from dpt.io._common.dicom_pixels import decode_pixels

HEIGHTS = np.arange(12) * 2.0
BLANK = np.zeros((6, 8), "u2")


def test_shuffled_slices_are_sorted_rescaled_and_spaced_by_position_not_thickness(tmp_path):
    write_series(tmp_path, HEIGHTS)
    volume = dpt.load_volume(tmp_path)
    np.testing.assert_array_equal(volume.values, series_values(HEIGHTS))
    assert (volume.units, volume.notices) == ("hu", ())
    assert volume.grid.spacing_mm == (0.8, 0.5, 2.0)
    assert volume.grid.origin_mm == (-100, -190, -400)


def test_each_slice_has_its_own_rescaling(tmp_path):
    for index in range(3):
        dataset = ct_slice(BLANK + 100, (0, 0, index), RescaleSlope=index + 0.5, RescaleIntercept=-index)
        dataset.save_as(tmp_path / f"{index}.DCM", enforce_file_format=True)
    assert dpt.load_volume(tmp_path).values[:, 0, 0].tolist() == [50, 149, 248]


def test_an_oblique_series_agrees_with_itk(tmp_path):
    across, down = np.array([0.6, 0.8, 0]), np.array([0, 0, -1])
    for index in (2, 0, 3, 1):
        stored = np.arange(48, dtype="u2").reshape(6, 8) + 100 * index
        position = (5, 6, 7) - 1.5 * index * np.cross(across, down)
        dataset = ct_slice(stored, position, ImageOrientationPatient=[*across, *down])
        dataset.save_as(tmp_path / f"{index}.dcm", enforce_file_format=True)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    ours = dpt.load_volume(tmp_path)
    np.testing.assert_array_equal(ours.values, sitk.GetArrayFromImage(theirs))
    np.testing.assert_allclose(
        (ours.grid.affine @ (7, 5, 3, 1))[:3], theirs.TransformIndexToPhysicalPoint((7, 5, 3))
    )


def test_scouts_reports_copies_and_other_files_are_left_out_with_a_notice(tmp_path):
    paths = write_series(tmp_path / "DICOM" / "série 1", HEIGHTS)
    shutil.copy(paths[3], tmp_path / "copy")
    (tmp_path / "README.TXT").write_text("Not for diagnosis")
    (tmp_path / "._IM1").write_bytes(bytes(200))
    write_series(tmp_path, [0, 1], series=7, prefix="SCOUT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, [0], series=8, prefix="DOSE", ImagePositionPatient=None)
    write_series(tmp_path, [0], prefix="KEY", ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    volume = noticed(tmp_path, "left out.*2 x scout")
    np.testing.assert_array_equal(volume.values, series_values(HEIGHTS))


def test_several_series_are_listed_and_chosen_by_number_description_or_uid(tmp_path):
    write_series(tmp_path, HEIGHTS, series=2, prefix="A", SeriesDescription="Soft tissue")
    write_series(tmp_path, HEIGHTS[:5], series=10, prefix="B", SeriesDescription="Bone")
    assert "2 (Soft tissue, 12 slices); 10 (Bone, 5 slices)" in refusal(tmp_path)
    for choice in (10, "10", "bone", "1.2.3.10"):
        assert dpt.load_volume(tmp_path, series=choice).grid.shape[0] == 5
    assert "series 3 matches 0" in refusal(tmp_path, series=3)


def test_phases_of_one_series_are_offered_apart(tmp_path):
    write_series(tmp_path, HEIGHTS, prefix="A", AcquisitionNumber=1)
    write_series(tmp_path, HEIGHTS, prefix="B", AcquisitionNumber=2, RescaleIntercept=-1000)
    assert "1.2 (" in refusal(tmp_path)
    np.testing.assert_array_equal(dpt.load_volume(tmp_path, series="1.2").values, series_values(HEIGHTS) + 24)


def test_acquisitions_that_continue_one_another_stay_one_volume(tmp_path):
    write_series(tmp_path, HEIGHTS[:6], prefix="A", AcquisitionNumber=1)
    write_series(tmp_path, HEIGHTS[6:], prefix="B", AcquisitionNumber=2)
    assert dpt.load_volume(tmp_path).grid.shape[0] == 12


def test_two_different_slices_at_one_position_are_refused(tmp_path):
    path = write_series(tmp_path, [0, 2, 2, 4])[1]
    dataset = pydicom.dcmread(path)
    dataset.PixelData = dataset.PixelData[::-1]
    dataset.save_as(path)
    assert "lie at one position" in refusal(tmp_path)


@pytest.mark.parametrize("missing", [[5], [1], [10], [4, 5], [3, 5], [2, 8]])
def test_a_missing_slice_is_named_and_the_others_keep_their_places(tmp_path, missing):
    paths = write_series(tmp_path, HEIGHTS)
    for index in missing:
        paths[index].unlink()
    volume = noticed(tmp_path, "a gap of")
    assert paths[missing[0] - 1].name in volume.notices[0]
    assert volume.grid.spacing_mm[2] == pytest.approx(2)
    np.testing.assert_allclose(volume.values, series_values(HEIGHTS), atol=1e-3)


def test_a_wide_gap_is_refused(tmp_path):
    write_series(tmp_path, [0, 2, 4, 6, 60, 62, 64])
    assert "a gap of 54 mm" in refusal(tmp_path)


@pytest.mark.parametrize(
    "heights", [[0, 2.5, 5, 7.5, 10, 15, 20, 25], [0, 1, 2, 3, 4, 5, 6, 13, 20, 27], [0, 1, 3, 6, 10]]
)
def test_uneven_steps_are_resampled(tmp_path, heights):
    write_series(tmp_path, heights, lean=0.2)
    volume = noticed(tmp_path, "unevenly spaced")
    levels = np.linspace(0, heights[-1], volume.grid.shape[0])
    np.testing.assert_allclose(volume.values, series_values(levels), atol=1e-3)
    last = volume.grid.affine @ (0, 0, len(levels) - 1, 1)
    np.testing.assert_allclose(last[:3], (-100, -190 + 0.2 * heights[-1], heights[-1] - 400))


def test_rounded_positions_are_not_uneven_steps(tmp_path):
    write_series(tmp_path, np.round(np.arange(20) * 0.625, 1))
    assert dpt.load_volume(tmp_path).notices == ()


@pytest.mark.parametrize("tag", [20, -20, None])
def test_gantry_tilt_is_a_shear_whatever_its_tag_says(tmp_path, tag):
    down = (0, np.cos(np.radians(20)), -np.sin(np.radians(20)))
    write_series(
        tmp_path, HEIGHTS, GantryDetectorTilt=tag, ImageOrientationPatient=[1, 0, 0, *np.round(down, 7)]
    )
    affine = dpt.load_volume(tmp_path).grid.affine
    np.testing.assert_allclose(affine[:3, :3].T, [(0.8, 0, 0), np.multiply(down, 0.5), (0, 0, 2)], atol=1e-6)


def test_a_slice_off_the_line_is_refused(tmp_path):
    write_series(tmp_path, HEIGHTS)
    ct_slice(BLANK, (-90, -190, -401)).save_as(tmp_path / "stray", enforce_file_format=True)
    assert "stray lies 10 mm to one side" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tags", "units"),
    [
        ({"RescaleType": "HU"}, "hu"),
        ({"RescaleType": "US"}, "unknown"),
        ({"Modality": "MR"}, "unknown"),
        ({"RescaleSlope": None, "RescaleIntercept": None}, "unknown"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not taken as HU")
def test_units_are_hu_only_where_the_tags_say_so(tmp_path, tags, units):
    write_series(tmp_path, HEIGHTS[:2], **tags)
    assert dpt.load_volume(tmp_path).units == units


def test_padding_stored_as_a_large_number_is_air(tmp_path):
    stored = BLANK + 63536
    stored[1:-1] = 1024
    for index in range(2):
        dataset = ct_slice(stored, (0, 0, index))
        dataset.add_new("PixelPaddingValue", "SS", -2000)
        dataset.save_as(tmp_path / str(index), enforce_file_format=True)
    assert np.unique(dpt.load_volume(tmp_path).values).tolist() == [-1000, 0]


def _padded_series(folder, stored, **tags):
    for index in range(2):
        dataset = ct_slice(stored, (0, 0, index))
        for keyword, value in tags.items():
            dataset.add_new(keyword, "US", value)
        dataset.save_as(folder / str(index), enforce_file_format=True)
    return folder


def test_a_range_of_padding_and_padding_on_one_side_are_air(tmp_path):
    stored = BLANK + 1024
    stored[0], stored[-1] = 4000, 4050
    volume = dpt.load_volume(
        _padded_series(tmp_path, stored, PixelPaddingValue=4050, PixelPaddingRangeLimit=3990)
    )
    assert np.unique(volume.values).tolist() == [-1000, 0]
    stored[0], stored[-1] = 1024, 63536
    volume = dpt.load_volume(_padded_series(tmp_path, stored, PixelPaddingValue=63536))
    assert np.unique(volume.values).tolist() == [-1000, 0]


def test_a_padding_value_that_tissue_has_is_kept_with_a_notice(tmp_path):
    stored = BLANK.copy()
    stored[2:4, 2:4] = 1024
    assert noticed(_padded_series(tmp_path, stored, PixelPaddingValue=1024), "were kept").values.max() == 0


def _item(**tags):
    item = Dataset()
    item.update(tags)
    return item


IODINE = [_item(RealWorldValueSlope=0.1, RealWorldValueIntercept=0.0, LUTLabel="IODINE")]


@pytest.mark.parametrize(
    "tags",
    [
        {"AnatomicalOrientationType": "QUADRUPED"},
        {"MultienergyCTAcquisition": "YES"},
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"PresentationLUTShape": "INVERSE"},
        {"ShutterShape": ["CIRCULAR", "CIRCULAR"]},
        {"ImageType": ["DERIVED", "SECONDARY", "MIP"]},
        {"RescaleType": "Z_EFF"},
        {"GantryDetectorTilt": 15},
        {"RealWorldValueMappingSequence": IODINE},
    ],
    ids=lambda tags: next(iter(tags)),
)
def test_a_tag_that_is_not_applied_is_named_once(tmp_path, tags):
    write_series(tmp_path, HEIGHTS[:3], **tags)
    volume = noticed(tmp_path, next(iter(tags)))
    assert len(volume.notices) == 1
    np.testing.assert_array_equal(volume.values, series_values(HEIGHTS[:3]))


def test_the_same_tags_are_found_in_functional_groups(tmp_path):
    shared = _item(
        RealWorldValueMappingSequence=IODINE,
        CTImageFrameTypeSequence=[
            _item(VolumetricProperties="DISTORTED", VolumeBasedCalculationTechnique="MAX_IP")
        ],
    )
    write_series(tmp_path, HEIGHTS[:2], SharedFunctionalGroupsSequence=[shared])
    assert len(noticed(tmp_path, "IODINE|DISTORTED|MAX_IP").notices) == 3


def test_a_mapping_that_repeats_the_rescaling_needs_no_notice(tmp_path):
    same = [_item(RealWorldValueSlope=1.0, RealWorldValueIntercept=-1024.0)]
    write_series(tmp_path, HEIGHTS[:2], RealWorldValueMappingSequence=same)
    assert dpt.load_volume(tmp_path).notices == ()


def test_slices_that_differ_in_frame_or_units_are_named(tmp_path):
    write_series(tmp_path, HEIGHTS[:2], prefix="A", FrameOfReferenceUID="1.1")
    write_series(tmp_path, HEIGHTS[2:4], prefix="B", FrameOfReferenceUID="1.2", RescaleIntercept=None)
    volume = noticed(tmp_path, "slices differ in")
    assert (len(volume.notices), volume.units) == (2, "unknown")


def _packed(dataset, encoded, syntax):
    dataset.PixelData = encapsulate([encoded])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax


def _lossless_jpeg(dataset):
    encoded = imagecodecs.jpeg8_encode(dataset.pixel_array, lossless=True, predictor=1, bitspersample=16)
    _packed(dataset, encoded, uid.JPEGLosslessSV1)


def _syntax(syntax):
    return lambda dataset: setattr(dataset.file_meta, "TransferSyntaxUID", syntax)


@pytest.mark.parametrize(
    "change",
    [
        _lossless_jpeg,
        lambda dataset: _packed(dataset, imagecodecs.jpegls_encode(dataset.pixel_array), uid.JPEGLSLossless),
        lambda dataset: _packed(
            dataset, imagecodecs.jpeg2k_encode(dataset.pixel_array, codecformat="j2k"), uid.JPEG2000Lossless
        ),
        lambda dataset: dataset.compress(uid.RLELossless),
        _syntax(uid.ImplicitVRLittleEndian),
        _syntax(uid.DeflatedExplicitVRLittleEndian),
    ],
)
def test_compressed_series_give_the_same_values(tmp_path, change):
    write_series(tmp_path, HEIGHTS[:3], change=change)
    np.testing.assert_array_equal(dpt.load_volume(tmp_path).values, series_values(HEIGHTS[:3]))


def test_signed_lossless_jpeg_from_another_encoder_is_exact(tmp_path):
    values = np.random.default_rng(0).integers(-2000, 3000, (40, 50)).astype("i2")
    sitk.WriteImage(
        sitk.GetImageFromArray(values), tmp_path / "a.dcm", useCompression=True, compressor="JPEG"
    )
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    assert dataset.file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    np.testing.assert_array_equal(decode_pixels(dataset)[0], values)


def test_twelve_signed_bits_in_lossless_jpeg_keep_their_sign():
    values = np.arange(-24, 24, dtype="i2").reshape(6, 8) * 80
    dataset = ct_slice(values, (0, 0, 0), BitsStored=12, HighBit=11)
    encoded = imagecodecs.jpeg8_encode(values.view("u2") & 0xFFF, lossless=True, bitspersample=12)
    _packed(dataset, encoded, uid.JPEGLosslessSV1)
    np.testing.assert_array_equal(decode_pixels(dataset)[0], values)


@pytest.mark.parametrize(
    ("dtype", "bits", "signed_stream"),
    [("i2", 12, True), ("i2", 13, False), ("u2", 16, False), ("u4", 20, False)],
)
@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless])
def test_jpeg_2000_keeps_its_depth_and_takes_its_sign_from_the_tags(dtype, bits, signed_stream, syntax):
    values = (np.arange(48).reshape(6, 8) * 80 - (2000 if dtype == "i2" else 0)).astype(dtype)
    stream = values if signed_stream else values.view(f"u{values.itemsize}") & (2**bits - 1)
    dataset = image(values, BitsStored=bits)
    dataset.file_meta = pydicom.FileMetaDataset()
    encoded = imagecodecs.jpeg2k_encode(stream, codecformat="j2k", bitspersample=bits)
    _packed(dataset, encoded, syntax)
    np.testing.assert_array_equal(decode_pixels(dataset)[0], values)


@pytest.mark.skipif(not hasattr(imagecodecs, "htj2k_encode"), reason="this imagecodecs has no HTJ2K encoder")
def test_a_high_throughput_jpeg_2000_series_is_exact(tmp_path):
    def pack(dataset):
        _packed(dataset, imagecodecs.htj2k_encode(dataset.pixel_array, reversible=True), uid.HTJ2KLossless)

    write_series(tmp_path, HEIGHTS[:3], change=pack)
    np.testing.assert_array_equal(dpt.load_volume(tmp_path).values, series_values(HEIGHTS[:3]))


def test_files_without_a_preamble_are_read(tmp_path):
    for index in range(2):
        dataset = ct_slice(BLANK + index, (0, 0, index))
        del dataset.file_meta
        dataset.save_as(tmp_path / str(index), implicit_vr=True, little_endian=True)
    assert dpt.load_volume(tmp_path).values[:, 0, 0].tolist() == [-1024, -1023]


@pytest.mark.parametrize("change", [lambda dataset: None, _lossless_jpeg])
def test_a_last_slice_cut_anywhere_is_named_and_never_dropped(tmp_path, change):
    path = write_series(tmp_path, HEIGHTS[:4], change=change)[-1]
    whole = path.read_bytes()
    for length in range(132, len(whole) - 8, 23):
        path.write_bytes(whole[:length])
        assert path.name in refusal(tmp_path), length
    # Too little is left to tell that it was DICOM.
    path.write_bytes(whole[:50])
    noticed(tmp_path, f"left out.*{path.name}")


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": 60000, "Columns": 60000}, "the limit is 2,147,483,647"),
        ({"Rows": 30000, "Columns": 30000}, "the limit is 2,147,483,647"),
        ({"Rows": 9000, "Columns": 9000}, "truncated"),
        ({"PixelSpacing": [0, 0]}, "PixelSpacing"),
        ({"PixelSpacing": None}, "lacks PixelSpacing"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "ImageOrientationPatient"),
        ({"NumberOfFrames": 1000}, "not a position for each"),
        ({"RescaleSlope": 0}, "RescaleSlope is 0"),
    ],
)
def test_impossible_tags_are_refused_by_name(tmp_path, tags, cause):
    write_series(tmp_path, HEIGHTS[:3], **tags)
    assert cause in refusal(tmp_path)


def test_one_slice_and_an_empty_folder_are_refused(tmp_path):
    assert "no files" in refusal(tmp_path)
    assert "folder is needed" in refusal(write_series(tmp_path, HEIGHTS)[0])


def _group(**sequences):
    group = Dataset()
    for sequence, tags in sequences.items():
        item = Dataset()
        item.update(tags)
        setattr(group, sequence, [item])
    return group


def test_enhanced_frames_are_sorted_and_rescaled_by_their_own_groups(tmp_path):
    heights = [4, 0, 2]
    flat = dict.fromkeys(
        ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleIntercept")
    )
    dataset = ct_slice(np.stack([BLANK + 100] * 3), (0, 0, 0), SOPClassUID=uid.EnhancedCTImageStorage, **flat)
    dataset.SharedFunctionalGroupsSequence = [
        _group(
            PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
            PixelMeasuresSequence={"PixelSpacing": [0.5, 0.8]},
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        _group(
            PlanePositionSequence={"ImagePositionPatient": [1, 2, height]},
            PixelValueTransformationSequence={
                "RescaleSlope": 2,
                "RescaleIntercept": height,
                "RescaleType": "HU",
            },
        )
        for height in heights
    ]
    dataset.save_as(tmp_path / "ct", enforce_file_format=True)
    volume = dpt.load_volume(tmp_path / "ct")
    assert volume.values[:, 0, 0].tolist() == [200, 202, 204]
    assert (volume.units, volume.grid.spacing_mm, volume.grid.origin_mm) == ("hu", (0.8, 0.5, 2), (1, 2, 0))


def test_the_real_jpeg_2000_series_agrees_with_itk(data):
    folder = data / "ct/abdomen_dicom"
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    ours = dpt.load_volume(folder)
    np.testing.assert_array_equal(ours.values, sitk.GetArrayFromImage(theirs))
    np.testing.assert_allclose(ours.grid.origin_mm, theirs.GetOrigin())
    assert (ours.units, ours.grid.spacing_mm[2]) == ("hu", pytest.approx(2))


@pytest.mark.filterwarnings("ignore:.*not taken as HU")
def test_the_real_enhanced_file_is_a_perfusion_map_and_not_hu(data):
    volume = dpt.load_volume(data / "formats/eCT_Supplemental.dcm")
    assert (volume.units, volume.grid.shape) == ("unknown", (2, 512, 512))
    np.testing.assert_allclose((volume.grid.affine @ (0, 0, 1, 1))[:3], (99.5, -301.5, -159))


def test_the_real_phantom_at_two_tilts_lies_in_one_place(data, tmp_path):
    with tarfile.open(data / "ct/tilted_phantom_dicom.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    points = np.mgrid[-80:81:2, 10:221:2, 680:861:2, 1:2].reshape(4, -1)
    samples = []
    for series in (201, 301):
        volume = noticed(tmp_path, "left out", series=series)
        indices = np.linalg.solve(volume.grid.affine, points)[2::-1]
        samples.append(map_coordinates(volume.values, indices, order=1, cval=np.nan))
    shared = np.isfinite(samples).all(axis=0)
    assert shared.mean() > 0.4
    assert np.corrcoef(np.array(samples)[:, shared])[0, 1] >= 0.95
