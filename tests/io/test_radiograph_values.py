"""The DICOM tags that say what a radiograph's values are, and which pixels count."""

import numpy as np
import pydicom
import pytest
from support.views import item, write_radiograph

from dpt.contracts import ContractError
from dpt.io import load_radiograph

pytestmark = pytest.mark.filterwarnings("ignore:.*not applied")

COUNTS = np.linspace(100, 4000, 40).reshape(5, 8).astype(int)
DEPTHS = np.log(4000 / COUNTS)
LINEAR = {"PixelIntensityRelationship": "LIN", "PixelIntensityRelationshipSign": 1}


@pytest.fixture
def load(tmp_path):
    def write_and_load(tags, values=COUNTS, **options):
        return load_radiograph(write_radiograph(tmp_path / "a.dcm", values, bits=16, **tags), **options)

    return write_and_load


def make_table(values, **tags):
    table = item(LUTDescriptor=[values.size, 0, 16], **tags)
    table.add_new("LUTData", "OW", values.astype("<u2").tobytes())
    return table


def rectangle(device, *edges):
    names = ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal")
    tags = {f"{device}{name}Edge": edge for name, edge in zip(names, edges, strict=True)}
    return {f"{device}Shape": "RECTANGULAR", **tags}


def test_each_enhanced_frame_is_made_linear_by_its_own_table(load):
    decoy = make_table(COUNTS * 0, LUTFunction="TO_LOG")
    frames = [
        item(PixelIntensityRelationshipLUTSequence=[decoy, make_table(counts, LUTFunction="TO_LINEAR")])
        for counts in (COUNTS, np.flip(COUNTS))
    ]
    tags = {"PixelIntensityRelationship": "LOG", "PerFrameFunctionalGroupsSequence": frames}
    image = load(tags, [np.arange(40).reshape(5, 8)] * 2)
    np.testing.assert_allclose(image.depths, [DEPTHS, np.flip(DEPTHS)], atol=1e-5)


def test_the_table_of_an_angiogram_for_display_restores_its_counts(load):
    tags = {"PixelIntensityRelationship": "DISP", "ModalityLUTSequence": [make_table(COUNTS)]}
    np.testing.assert_allclose(load(tags, np.arange(40).reshape(5, 8)).depths[0], DEPTHS, atol=1e-5)


@pytest.mark.parametrize(
    ("stored", "sign", "slope", "intercept"),
    [
        (COUNTS + 500, 1, 0.001, -0.5),
        (9000 - COUNTS, -1, -2, 18000),
        (16384 - COUNTS, -1, 1, -16384),
        (COUNTS, 1, 1, -32768),
        (COUNTS, 1, -1, 65535),
        (65535 - COUNTS, -1, 2, 0),
    ],
)
def test_a_rescaled_linear_image_gives_its_counts(load, stored, sign, slope, intercept):
    tags = LINEAR | {
        "PixelIntensityRelationshipSign": sign,
        "RescaleSlope": slope,
        "RescaleIntercept": intercept,
    }
    np.testing.assert_allclose(load(tags, stored).depths[0], DEPTHS, atol=1e-5)


@pytest.mark.parametrize(
    "tags", [{"RescaleSlope": -1, "RescaleIntercept": 0}, {"PresentationLUTShape": "INVERSE"}]
)
def test_whatever_inverts_the_display_inverts_a_processed_image(load, tags):
    np.testing.assert_allclose(
        load({"Modality": "CR"} | tags).depths, 1 - load({"Modality": "CR"}).depths, atol=1e-6
    )


def test_frames_that_measure_different_things_are_refused(load):
    frames = [
        item(FramePixelDataPropertiesSequence=[item(PixelIntensityRelationship=kind)])
        for kind in ("LIN", "OTHER")
    ]
    with pytest.raises(ContractError, match="frames differ"):
        load({"PerFrameFunctionalGroupsSequence": frames}, [COUNTS] * 2)


@pytest.mark.parametrize(
    ("tags", "picture"),
    [
        (rectangle("Shutter", 2, 7, 1, 3), ".######. .######. .######. ........ ........"),
        (rectangle("Collimator", 2, 9, 0, 3), "..###### ..###### ........ ........ ........"),
        (
            {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [3, 4], "RadiusOfCircularShutter": 2},
            "...#.... ..###... .#####.. ..###... ...#....",
        ),
        (
            {"CollimatorShape": "POLYGONAL", "VerticesOfThePolygonalCollimator": [1, 2, 1, 5, 4, 2]},
            ".####... .###.... .##..... .#...... ........",
        ),
        (
            rectangle("Shutter", 1, 8, 1, 3)
            | {"ShutterShape": ["CIRCULAR", "RECTANGULAR"], "ImagerPixelSpacing": [2, 1]}
            | {"CenterOfCircularShutter": [3, 4], "RadiusOfCircularShutter": 2},
            "........ ...#.... .#####.. ........ ........",
        ),
        ({"FieldOfViewShape": "ROUND"}, ".######. ######## ######## ######## .######."),
    ],
)
@pytest.mark.parametrize("in_groups", [False, True])
def test_shutters_and_collimators_are_masked_and_do_not_set_the_open_beam(load, tags, picture, in_groups):
    opening = np.array([list(row) for row in picture.split()]) == "#"
    if in_groups:
        tags = {"SharedFunctionalGroupsSequence": [item(FrameDisplayShutterSequence=[item(**tags)])]}
    image = load(LINEAR | tags, np.where(opening, COUNTS, 65535))
    assert np.array_equal(image.mask[0], opening) and "no measurement" in image.notices[0]
    np.testing.assert_allclose(image.depths[0, opening], DEPTHS[opening] - DEPTHS[opening].min(), atol=1e-5)


def test_padding_is_masked_and_does_not_set_the_scale(tmp_path):
    stored = np.where(COUNTS < 350, 60000 + COUNTS, COUNTS)
    dataset = pydicom.dcmread(write_radiograph(tmp_path / "a.dcm", stored, bits=16, Modality="CR"))
    dataset.add_new("PixelPaddingValue", "US", 65535)
    dataset.add_new("PixelPaddingRangeLimit", "US", 60000)
    dataset.save_as(tmp_path / "a.dcm")
    image = load_radiograph(tmp_path / "a.dcm")
    assert np.array_equal(image.mask[0], COUNTS > 350)
    np.testing.assert_allclose(image.depths[image.mask], np.linspace(0, 1, 37), atol=1e-6)


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        (rectangle("Collimator", -184, 4, 1, 3), "CollimatorShape (RECTANGULAR) is not applied"),
        (rectangle("Shutter", 0, 0, 0, 0), "ShutterShape (RECTANGULAR) is not applied"),
        ({"ShutterShape": "BITMAP"}, "(BITMAP) is not applied"),
        ({"MaskSubtractionSequence": [item(MaskOperation="AVG_SUB")]}, "unsubtracted"),
        ({"ImageProcessingApplied": ["DIGITAL_SUBTR"]}, "DIGITAL_SUBTR"),
        ({"PresentationIntentType": "FOR PRESENTATION"}, "may not be linear"),
        ({"LossyImageCompression": "01"}, "Lossy"),
        ({"BurnedInAnnotation": "YES"}, "BurnedIn"),
    ],
)
def test_what_leaves_the_values_in_doubt_is_named(load, tags, words):
    image = load(LINEAR | tags)
    assert image.mask is None and words in image.notices[0]
    np.testing.assert_allclose(image.depths[0], DEPTHS, atol=1e-5)
