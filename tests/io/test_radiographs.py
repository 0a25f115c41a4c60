from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import jpeg8_encode
from PIL import Image
from pydicom.encaps import encapsulate
from support.views import as_text, assert_same_rays, item, random_view, seeds, write_radiograph

from dpt.contracts import ContractError
from dpt.geometry import carm_view, view_to_matrix
from dpt.io import load_radiograph, load_radiographs, save_radiograph, save_views
from dpt.io._images.radiograph_writing import picture_chunks

COUNTS = np.linspace(100, 4000, 40).reshape(5, 8).astype(np.uint16)
DEPTHS = np.log(4000 / COUNTS)
LINEAR = {"PixelIntensityRelationship": "LIN"}
ARM = {
    "shape": (5, 8),
    "spacing_mm": (0.3, 0.4),
    "source_to_detector_mm": 1100,
    "source_to_isocentre_mm": 750,
}
ARM_TAGS = {
    "ImagerPixelSpacing": [0.4, 0.3],
    "DistanceSourceToDetector": 1100,
    "DistanceSourceToPatient": 750,
    "PositionerPrimaryAngle": 30,
    "PositionerSecondaryAngle": -20,
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(tags, values=COUNTS, photometric="MONOCHROME2", **options):
        return load_radiograph(write_radiograph(tmp_path / "IM0001", values, photometric, **tags), **options)

    return write_and_load


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_sign_and_not_the_display_says_how_counts_are_stored(load, photometric, sign):
    tags = {**LINEAR, "PixelIntensityRelationshipSign": sign}
    image = load(tags, COUNTS if sign > 0 else 4095 - COUNTS, photometric)
    np.testing.assert_allclose(image.depths[0], DEPTHS, atol=1e-5)


@pytest.mark.parametrize(("modality", "bone_is_high"), [("CR", True), ("DX", True), ("XA", False)])
def test_one_processed_exposure_gives_the_same_depths_in_both_monochromes(load, modality, bone_is_high):
    second = load({"Modality": modality}, COUNTS)
    first = load({"Modality": modality}, 4095 - COUNTS, "MONOCHROME1")
    np.testing.assert_allclose(first.depths, second.depths, atol=1e-6)
    assert second.depths[0, -1, -1] == bone_is_high
    assert any("up to a scale" in notice for notice in second.notices)


def test_the_table_of_a_logarithmic_image_restores_its_counts(load):
    table = item(LUTDescriptor=[40, 0, 16])
    table.add_new("LUTData", "US", COUNTS.ravel().tolist())
    image = load(
        {"PixelIntensityRelationship": "LOG", "ModalityLUTSequence": [table]}, np.arange(40).reshape(5, 8)
    )
    np.testing.assert_allclose(image.depths[0], DEPTHS, atol=1e-5)


def test_angiographic_tags_give_the_c_arms_view(load):
    image = load({**ARM_TAGS, "PixelSpacing": [0.2, 0.2]}, isocentre_mm=(-100, -190, -400))
    assert_same_rays(image.views, [carm_view(30, -20, isocentre_mm=(-100, -190, -400), **ARM)])


@pytest.mark.parametrize(("increments", "angles"), [(2.5, (30, 32.5, 35)), ([0, 4, 10], (30, 34, 40))])
def test_each_frame_of_a_turning_arm_has_its_view(load, increments, angles):
    image = load({**ARM_TAGS, "PositionerPrimaryAngleIncrement": increments}, [COUNTS] * 3)
    assert_same_rays(image.views, [carm_view(angle, -20, **ARM) for angle in angles])


def test_enhanced_images_keep_their_geometry_in_functional_groups(load):
    shared = item(
        XRayGeometrySequence=[item(DistanceSourceToDetector=1100, DistanceSourceToIsocenter=750.0)],
        FramePixelDataPropertiesSequence=[item(ImagerPixelSpacing=[0.4, 0.3], **LINEAR)],
    )
    frames = [
        item(PositionerPositionSequence=[item(PositionerPrimaryAngle=angle, PositionerSecondaryAngle=5)])
        for angle in (-10, 70)
    ]
    tags = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    image = load(tags, [COUNTS] * 2)
    assert_same_rays(image.views, [carm_view(-10, 5, **ARM), carm_view(70, 5, **ARM)])
    np.testing.assert_allclose(image.depths[1], DEPTHS, atol=1e-5)


@pytest.mark.parametrize(
    ("position", "letters", "source", "u", "v"),
    [
        ("PA", "LF", (0, 750, 0), (1, 0, 0), (0, 0, -1)),
        ("AP", "LF", (0, -750, 0), (1, 0, 0), (0, 0, -1)),
        ("AP", "HR", (0, -750, 0), (0, 0, 1), (-1, 0, 0)),
        ("LL", "AF", (-750, 0, 0), (0, -1, 0), (0, 0, -1)),
        ("RL", "AH", (750, 0, 0), (0, -1, 0), (0, 0, 1)),
    ],
)
def test_view_position_and_patient_orientation_place_a_plain_film(load, position, letters, source, u, v):
    tags = {"Modality": "DX", "ViewPosition": position, "PatientOrientation": list(letters)}
    (view,) = load(tags, spacing_mm=1, source_to_detector_mm=1100, source_to_isocentre_mm=750).views
    np.testing.assert_allclose([view.source_mm, view.u, view.v], [source, u, v], atol=1e-9)
    np.testing.assert_allclose(view.project((0, 0, 0)), (2, 3.5))


@pytest.mark.parametrize(
    ("change", "keyword", "value"),
    [
        ({"ImagerPixelSpacing": None, "PixelSpacing": [0, 0]}, "spacing_mm", (0.3, 0.4)),
        (
            {"ImagerPixelSpacing": None, "PixelSpacing": [1, 1], "PixelSpacingCalibrationType": "GEOMETRY"},
            "spacing_mm",
            (0.3, 0.4),
        ),
        ({"DistanceSourceToDetector": 0}, "source_to_detector_mm", 1100),
        ({"DistanceSourceToPatient": None}, "source_to_isocentre_mm", 750),
        ({"PositionerSecondaryAngle": None}, "angles_deg", (30, -20)),
    ],
)
def test_a_missing_tag_is_asked_for_by_name_and_then_used(load, change, keyword, value):
    image = load(ARM_TAGS | change)
    assert image.views is None and f"give `{keyword}`" in image.notices[-1]
    assert_same_rays(load(ARM_TAGS | change, **{keyword: value}).views, [carm_view(30, -20, **ARM)])


def test_a_matrix_takes_its_pitch_from_the_image(load, tmp_path):
    view = carm_view(70, 10, **ARM)
    (tmp_path / "matrix.txt").write_text(as_text(-view_to_matrix(view)))
    image = load(ARM_TAGS, [COUNTS] * 2, geometry=tmp_path / "matrix.txt", isocentre_mm=(0, 0, 0))
    assert_same_rays(image.views, [view, view])


@pytest.mark.parametrize(
    ("views", "words"),
    [([carm_view(**ARM)] * 2, "2 views, but there are 1 frames"), (carm_view(), r"\(512, 512\)")],
)
def test_a_geometry_for_other_images_is_refused(load, tmp_path, views, words):
    save_views(views, tmp_path / "views.json")
    with pytest.raises(ContractError, match=words):
        load({}, geometry=tmp_path / "views.json")


@pytest.mark.parametrize(("name", "tolerance"), [("a.dcm", 4e-5), ("a.PNG", 4e-5), ("a.tif", 0)])
@given(seed=seeds, parallel=st.booleans())
def test_any_view_is_saved_exactly_with_its_depths(tmp_path, name, tolerance, seed, parallel):
    frames = 1 if name == "a.PNG" else 1 + seed % 4
    views = tuple(random_view(seed + index, parallel=parallel, skew=True) for index in range(frames))
    depths = np.random.default_rng(seed).uniform(-1, 4, (frames, 5, 8)).astype(np.float32)
    save_radiograph(depths, views, tmp_path / name)
    image = load_radiograph(tmp_path / name)
    assert (image.views, image.notices) == (views, ())
    np.testing.assert_allclose(image.depths, depths, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["radiograph.dcm", "radiograph.png", "radiograph.tif"])
def test_the_first_version_of_saved_radiographs_still_opens(name):
    image = load_radiograph(Path(__file__).parent / "version_1" / name)
    np.testing.assert_allclose(image.depths[0], DEPTHS, atol=4e-5)
    assert_same_rays(image.views, [carm_view(30, -20, **ARM)])


@pytest.mark.parametrize("angles", [[(30, -20)], [(180, 0)], [(170, 5), (190, 6), (215, 7)]])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_c_arm_survives_the_loss_of_private_tags(tmp_path, angles, mirror):
    views = [carm_view(*pair, mirror=mirror, **ARM) for pair in angles]
    save_radiograph([DEPTHS] * len(views), views, tmp_path / "a.dcm")
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    dataset.remove_private_tags()
    dataset.save_as(tmp_path / "a.dcm")
    image = load_radiograph(tmp_path / "a.dcm")
    assert_same_rays(image.views, views)
    np.testing.assert_allclose(image.depths[0], DEPTHS / DEPTHS.max(), atol=1e-4)


def test_a_view_that_is_no_c_arms_gets_no_angles_that_would_mislead(tmp_path):
    save_radiograph(DEPTHS, random_view(0), tmp_path / "a.dcm")
    assert pydicom.dcmread(tmp_path / "a.dcm").PositionerPrimaryAngle is None


def test_a_saved_image_that_was_inverted_is_read_and_one_that_was_cropped_is_refused(tmp_path):
    save_radiograph(DEPTHS, random_view(0), tmp_path / "a.dcm")
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    dataset.set_pixel_data(65535 - dataset.pixel_array, "MONOCHROME1", 16)
    dataset.PixelIntensityRelationshipSign = 1
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(load_radiograph(tmp_path / "a.dcm").depths[0], DEPTHS, atol=4e-5)
    dataset.set_pixel_data(dataset.pixel_array[1:], "MONOCHROME1", 16)
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(ContractError, match="no longer holds"):
        load_radiograph(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.TIFF", lambda path: tifffile.imwrite(path, COUNTS, compression="lzw")),
        ("a.tif", lambda path: tifffile.imwrite(path, 65535 - COUNTS, photometric="miniswhite")),
        ("a.tif", lambda path: tifffile.imwrite(path, np.dstack([COUNTS] * 3), photometric="rgb")),
        ("a.tif", lambda path: tifffile.imwrite(path, COUNTS.astype(">f4"))),
        ("a.png", lambda path: Image.fromarray(COUNTS).save(path)),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(DEPTHS))),
        ("a.npy", lambda path: np.save(path, DEPTHS[None, None])),
    ],
)
def test_plain_images_become_depths_and_say_what_was_assumed(tmp_path, name, write):
    write(tmp_path / name)
    image = load_radiograph(tmp_path / name)
    assert image.depths.dtype == np.float32 and image.depths.flags.c_contiguous
    np.testing.assert_allclose(image.depths[0], DEPTHS, atol=1e-5)
    assert image.views is None and any("give `pixels`" in notice for notice in image.notices)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("primary", "mirror", "column"), [(0, False, 5.5), (180, False, 1.5), (180, True, 5.5)]
)
def test_a_plain_image_gets_a_view_from_angles_pitch_and_distances(tmp_path, name, primary, mirror, column):
    Image.fromarray(COUNTS).save(tmp_path / name)
    options = {"spacing_mm": 3, "source_to_detector_mm": 1200, "isocentre_mm": (10, 20, 30), "mirror": mirror}
    assert load_radiograph(tmp_path / name, **options).missing == ("source_to_isocentre_mm", "angles_deg")
    image = load_radiograph(tmp_path / name, source_to_isocentre_mm=800, angles_deg=(primary, 0), **options)
    # 4 mm to the patient's left and 2 mm to the head, magnified 1.5 times, are 2 columns and 1 row.
    np.testing.assert_allclose(image.views[0].project((14, 20, 32)), (1, column))
    assert not image.missing and "`mirror`" in image.notices[-1]


def test_several_images_take_the_views_of_one_file_in_turn(tmp_path):
    views = tuple(carm_view(angle, **ARM) for angle in (0, 40, 90))
    save_views(views, tmp_path / "views.json")
    np.save(tmp_path / "a.npy", [DEPTHS] * 2)
    np.save(tmp_path / "b.npy", DEPTHS)
    images = load_radiographs([tmp_path / "a.npy", tmp_path / "b.npy"], geometry=tmp_path / "views.json")
    assert [image.views for image in images] == [views[:2], views[2:]]
    with pytest.raises(TypeError, match="pitch"):
        load_radiographs([tmp_path / "a.npy"], pitch=1)


def test_a_grey_picture_saved_in_colour_can_be_declared_bone_bright(tmp_path):
    Image.fromarray(np.uint8([[0, 51, 255]])).convert("RGBA").save(tmp_path / "a.png")
    np.testing.assert_allclose(
        load_radiograph(tmp_path / "a.png", pixels="scaled_depth").depths, [[[0, 0.2, 1]]]
    )


def test_a_marked_picture_is_read_with_bone_bright_and_its_view(tmp_path):
    picture, view = np.uint8(5 * np.arange(40).reshape(5, 8)), random_view(0)
    Image.fromarray(picture).save(tmp_path / "a.png", pnginfo=picture_chunks(picture, view))
    image = load_radiograph(tmp_path / "a.png")
    assert image.views == (view,)
    np.testing.assert_allclose(image.depths[0], picture / 195, atol=1e-6)


def test_a_cine_run_in_lossless_jpeg_is_decoded(tmp_path):
    dataset = pydicom.dcmread(write_radiograph(tmp_path / "a.dcm", [COUNTS] * 2, **LINEAR))
    dataset.PixelData = encapsulate([jpeg8_encode(COUNTS, lossless=True, bitspersample=12)] * 2)
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(load_radiograph(tmp_path / "a.dcm").depths, [DEPTHS] * 2, atol=1e-5)


def test_stated_flat_and_dark_levels_give_true_depths(load):
    image = load(LINEAR, COUNTS + 50, flat=8050, dark=50)
    np.testing.assert_allclose(image.depths[0], DEPTHS + np.log(2), atol=1e-5)


def test_a_folder_of_flat_fields_is_averaged(load, tmp_path):
    (tmp_path / "flats").mkdir()
    for level in (7000, 9000):
        tifffile.imwrite(tmp_path / "flats" / f"{level}.tif", np.full_like(COUNTS, level))
    np.testing.assert_allclose(load(LINEAR, flat=tmp_path / "flats").depths[0], DEPTHS + np.log(2), atol=1e-5)


@pytest.mark.parametrize("ending", [".tif", ".ome.tif"])
def test_the_pixel_size_of_imagej_and_ome_completes_a_view(tmp_path, ending):
    imagej = {"imagej": True, "resolution": (1 / 300, 1 / 400), "metadata": {"unit": "micron"}}
    ome = {"metadata": {"axes": "YX", "PhysicalSizeX": 300, "PhysicalSizeY": 400}}
    tifffile.imwrite(tmp_path / f"a{ending}", COUNTS, **(imagej if ending == ".tif" else ome))
    distances = {"source_to_detector_mm": 1100, "source_to_isocentre_mm": 750}
    image = load_radiograph(tmp_path / f"a{ending}", angles_deg=(30, -20), **distances)
    assert_same_rays(image.views, [carm_view(30, -20, **ARM)])


def test_the_calibration_of_imagej_is_applied_to_a_radiograph(tmp_path):
    calibration = {"cf": 0, "c0": -32768, "c1": 1, "vunit": "Gray Value"}
    tifffile.imwrite(tmp_path / "a.tif", COUNTS + 32768, imagej=True, metadata=calibration)
    np.testing.assert_allclose(load_radiograph(tmp_path / "a.tif").depths[0], DEPTHS, atol=1e-5)


@pytest.mark.parametrize("tags", [LINEAR, {}])
def test_a_constant_image_has_no_depth(load, tags):
    assert not load(tags, np.full((5, 8), 7)).depths.any()


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        ({"Modality": "CT"}, "Modality is CT"),
        ({"Rows": 60000, "Columns": 60000}, "the limit is"),
        ({"Rows": 30000, "Columns": 30000}, "truncated"),
        ({**ARM_TAGS, "PositionerPrimaryAngleIncrement": [1, 2]}, "2 values"),
    ],
)
def test_a_dicom_file_that_is_no_whole_radiograph_is_refused(load, tags, words):
    with pytest.raises(ContractError, match=f"IM0001: .*{words}"):
        load(tags)


@pytest.mark.parametrize(
    ("depths", "name", "words"),
    [
        (DEPTHS.T, "a.dcm", r"shape \(1, 8, 5\)"),
        (DEPTHS * np.nan, "a.tif", "view 0 holds nan"),
        ([DEPTHS] * 2, "a.png", "holds one"),
        (DEPTHS, "a.gif", ".dcm"),
    ],
)
def test_what_cannot_be_saved_leaves_no_file(tmp_path, depths, name, words):
    with pytest.raises(ContractError, match=words):
        save_radiograph(depths, random_view(0), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_real_films_have_bone_deeper_than_air_and_name_what_they_lack(data):
    dog, chest = (load_radiograph(data / "xray" / name) for name in ("dx_image.dcm", "RG1_J2KI.dcm"))
    assert dog.depths[0, 48:56, 150:200].mean() > 0.5 > 10 * dog.depths[0, :4, 100:].mean()
    assert chest.depths[0, 1200:1500, 850:950].mean() > 2 * chest.depths[0, 50:150, :100].mean()
    assert "spacing_mm" in chest.notices[-1] and "spacing_mm" not in dog.notices[-1]


@pytest.mark.parametrize("camera", ["cam01", "cam02"])
def test_the_wrist_projects_onto_the_wrist(data, camera):
    folder = data / "xray" / "wrist_biplane"
    for frame in ("0099", "0002"):
        image = load_radiograph(
            folder / f"xr_rad_uln_{camera}_UND.{frame}.tif",
            geometry=folder / f"xr_calib_wrist_{camera}.txt",
            source_to_detector_mm=1400,
        )
        assert image.depths.shape == (1, 1760, 1760) and np.isfinite(image.depths).all()
    row, column = np.rint(image.views[0].project((116, 129, 72))).astype(int)
    patch = image.depths[0, row - 20 : row + 20, column - 20 : column + 20]
    assert 5 * np.median(image.depths[0, 400:1400, 400:1400]) < patch.mean() < 3
