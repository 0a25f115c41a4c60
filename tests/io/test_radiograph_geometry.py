"""Where DICOM's tags put a bead. Each expected pixel is worked out by hand from PS3.3 and IEC 61217."""

import re

import numpy as np
import pydicom
import pytest
from support.views import item, write_radiograph

import dpt
from dpt.contracts import ContractError
from dpt.io import load_radiograph, load_radiographs
from dpt.volumes import GridSpec

pytestmark = pytest.mark.filterwarnings("ignore:.*not applied")

# The image has 41 rows and 61 columns of 1.5 mm, at a magnification of 1.5: one pixel is 1 mm at the
# isocentre, and the middle is pixel (20, 30).
SHAPE, MIDDLE = (41, 61), np.array([20, 30])
LEFT, BACK, HEAD = np.array([10, 0, 0]), np.array([0, 7, 0]), np.array([0, 0, 4])
LINEAR = {"PixelIntensityRelationship": "LIN", "PixelIntensityRelationshipSign": 1}
ISOCENTRE = np.array([5, -25, -1260])
RT_IMAGE = {
    "Modality": "RTIMAGE",
    "RTImagePlane": "NORMAL",
    "PatientPosition": "HFS",
    "GantryAngle": 0,
    "RadiationMachineSAD": 1000,
    "RTImageSID": 1500,
    "ImagePlanePixelSpacing": [1.5, 1.5],
    "RTImagePosition": [-45, 30],
    "IsocenterPosition": ISOCENTRE.tolist(),
}
DETECTOR = {"ImagerPixelSpacing": [1.5, 1.5], "DistanceSourceToDetector": 1500}
DX = {"Modality": "DX", "ViewPosition": "AP", "PatientOrientation": ["L", "F"], **DETECTOR}
XA = {"PositionerPrimaryAngle": 0, "PositionerSecondaryAngle": 0, "DistanceSourceToPatient": 1000, **DETECTOR}


@pytest.fixture
def load(tmp_path):
    def write_and_load(tags, frames=1, **options):
        values = np.full((frames, *SHAPE) if frames > 1 else SHAPE, 100)
        return load_radiograph(
            write_radiograph(tmp_path / "a.dcm", values, **LINEAR | tags), flat=200, **options
        )

    return write_and_load


def enhanced(*frames, **top):
    """Each frame is a mapping from its functional groups to their tags."""
    shared = item(
        XRayGeometrySequence=[item(DistanceSourceToDetector=1500, DistanceSourceToIsocenter=1000.0)],
        FramePixelDataPropertiesSequence=[item(ImagerPixelSpacing=[1.5, 1.5])],
        PositionerPositionSequence=[item(PositionerPrimaryAngle=0, PositionerSecondaryAngle=0)],
    )
    own = [item(**{f"{name}Sequence": [item(**tags)] for name, tags in frame.items()}) for frame in frames]
    return {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own, **top}


def assert_lands(view, bead, down, right):
    np.testing.assert_allclose(view.project(bead) - MIDDLE, (down, right), atol=1e-6)


@pytest.mark.parametrize(
    ("gantry", "source", "down", "right"),
    [
        # The image is a beam's eye view with the head up. Nearer the source, the bead is magnified more.
        (0, (0, -1000, 0), -4 * 1000 / 1007, 10 * 1000 / 1007),
        (90, (1000, 0, 0), -4 * 1000 / 990, 7 * 1000 / 990),
        (180, (0, 1000, 0), -4 * 1000 / 993, -10 * 1000 / 993),
        (270, (-1000, 0, 0), -4 * 1000 / 1010, -7 * 1000 / 1010),
    ],
)
def test_a_bead_on_the_left_in_an_rt_image_at_each_gantry_angle(load, gantry, source, down, right):
    image = load(RT_IMAGE | {"GantryAngle": gantry})
    np.testing.assert_allclose(image.views[0].source_mm - ISOCENTRE, source, atol=1e-9)
    assert_lands(image.views[0], ISOCENTRE + LEFT + BACK + HEAD, down, right)
    assert image.notices == ()


@pytest.mark.parametrize(
    ("tags", "bead", "down", "right"),
    [
        ({"PatientPosition": "FFS"}, LEFT + HEAD, 4, -10),
        ({"PatientPosition": "HFP"}, LEFT + HEAD, -4, -10),
        ({"PatientPosition": "FFP"}, LEFT + HEAD, 4, 10),
        # Lying on the left side with the head to the gantry, the patient faces the room's +X.
        ({"PatientPosition": "HFDL"}, BACK + HEAD, -4, -7),
        ({"PatientPosition": "HFDR"}, BACK + HEAD, -4, 7),
        ({"PatientPosition": "FFDL"}, BACK + HEAD, 4, 7),
        ({"PatientPosition": "LFS"}, LEFT + HEAD, -10, -4),
        # Seen from above the couch turns anticlockwise: the head goes to the left, the left side up.
        ({"PatientSupportAngle": 90}, LEFT + HEAD, -10, -4),
        ({"PatientSupportAngle": 30, "TableTopEccentricAngle": 60}, LEFT + HEAD, -10, -4),
        # Pitch raises the head, so the back faces the gantry. Roll lowers the left side.
        ({"TableTopPitchAngle": 90.0}, LEFT + BACK, -7, 10),
        ({"TableTopRollAngle": 90.0}, BACK + HEAD, -4, -7),
        ({"PatientSupportAngle": 90, "TableTopPitchAngle": 90.0}, LEFT + BACK, -10, -7),
        # The pitched gantry looks from the feet, with the front of the patient up.
        ({"GantryPitchAngle": 90.0}, LEFT + BACK, 7, 10),
        ({"GantryPitchAngle": 90.0, "GantryAngle": 90}, LEFT + BACK, -10, 7),
        ({"XRayImageReceptorTranslation": [3, 6, -500]}, LEFT + HEAD, 0, 8),
        ({"XRayImageReceptorTranslation": [0, 0, -500], "RTImageSID": None}, LEFT + HEAD, -4, 10),
        # The receptor's X now points to the head, and its Y to the patient's right.
        ({"XRayImageReceptorAngle": 90}, LEFT + HEAD, 10, 4),
        ({"XRayImageReceptorAngle": 90, "XRayImageReceptorTranslation": [3, 6, -500]}, LEFT + HEAD, 8, 0),
        ({"RTImagePosition": [-42, 24]}, LEFT + HEAD, -8, 8),
        ({"RTImagePosition": None}, LEFT + HEAD, -4, 10),
        ({"RTImageOrientation": [-1, 0, 0, 0, -1, 0], "RTImagePosition": [45, 30]}, LEFT + HEAD, -4, -10),
        ({"RTImageOrientation": [-1, 0, 0, 0, -1, 0]}, LEFT + HEAD, -4, -10),
        ({"ImagePlanePixelSpacing": [3, 1.5], "RTImagePosition": [-45, 60]}, LEFT + HEAD, -2, 10),
        # The ray x = 0.01 (1500 - z) meets the tilted row (0.8 s, 0, 0.6 s) at s = 15 / 0.806.
        ({"RTImagePlane": "NON_NORMAL", "RTImageOrientation": [0.8, 0, 0.6, 0, -1, 0]}, LEFT, 0, 10 / 0.806),
        ({"GantryAngle": None, "ExposureSequence": [item(GantryAngle=180)]}, LEFT + HEAD, -4, -10),
    ],
)
def test_the_couch_the_gantry_and_the_receptor_move_the_bead(load, tags, bead, down, right):
    assert_lands(load(RT_IMAGE | tags).views[0], ISOCENTRE + bead, down, right)


def test_each_frame_of_an_rt_image_has_its_own_exposure(load):
    exposures = [item(ReferencedFrameNumber=2, GantryAngle=180), item(ReferencedFrameNumber=1, GantryAngle=0)]
    first, second = load(RT_IMAGE | {"ExposureSequence": exposures}, frames=2).views
    assert_lands(first, ISOCENTRE + LEFT, 0, 10)
    assert_lands(second, ISOCENTRE + LEFT, 0, -10)
    assert load(RT_IMAGE | {"ExposureSequence": exposures}, frames=3).views is None


def test_the_rays_of_a_drr_pass_through_the_whole_patient(load):
    plane = {"RTImageSID": 1000, "ImagePlanePixelSpacing": [1, 1], "RTImagePosition": [-30, 20]}
    (view,) = load(RT_IMAGE | plane).views
    assert_lands(view, ISOCENTRE + LEFT + HEAD, -4, 10)
    block = dpt.Volume(
        np.full((1, 1, 1), 0.01, np.float32), GridSpec((1, 1, 1), (200,) * 3, ISOCENTRE), "per_mm"
    )
    assert dpt.render(block, view)[20, 30] == pytest.approx(2, rel=1e-4)


def test_an_rt_image_keeps_its_isocentre_unless_it_is_aimed_anew(load):
    image = load(RT_IMAGE, isocentre_mm=(0, 0, 0))
    assert_lands(image.views[0], ISOCENTRE, 0, 0)
    assert "the file's own" in image.notices[-1]
    assert_lands(load(RT_IMAGE, isocentre_mm=(0, 0, 0), angles_deg=(180, 0)).views[0], LEFT + HEAD, -4, 10)


def test_a_varian_portal_image_is_a_view_in_the_patients_frame(data):
    image = load_radiograph(data / "xray" / "varian_rt_image.dcm")
    (view,), depths = image.views, image.depths[0]
    np.testing.assert_allclose(view.source_mm, (-1000, -25, -1260), atol=1e-9)
    # The phantom has a bead at the isocentre, and lies on the couch, whose shadow is towards the back.
    bead = np.unravel_index(depths[360:410, 490:540].argmax(), (50, 50)) + np.array([360, 490])
    np.testing.assert_allclose(view.project((0, -25, -1260)), bead, atol=2)
    back, front = (tuple(np.rint(view.project((0, y, -1260))).astype(int)) for y in (-3, -47))
    assert depths[back] > 5 * depths[front]
    stored = pydicom.dcmread(data / "xray" / "varian_rt_image.dcm").pixel_array
    assert (stored[image.mask[0]] < 15800).mean() > 0.98 and (stored[~image.mask[0]] > 15800).mean() > 0.99


@pytest.mark.parametrize(("angle", "rows", "columns"), [(0, (12, 22), (27, 40)), (90, (10, 23), (22, 32))])
def test_the_jaws_and_leaves_of_a_portal_image_are_its_mask(load, angle, rows, columns):
    devices = [
        item(RTBeamLimitingDeviceType="ASYMX", LeafJawPositions=[-3.5, 10.5]),
        item(RTBeamLimitingDeviceType="ASYMY", LeafJawPositions=[-20, 8.5]),
        item(
            RTBeamLimitingDeviceType="MLCX",
            LeafPositionBoundaries=[-30, -2.5, 5],
            LeafJawPositions=[25, -20, 25, 20],
        ),
    ]
    tags = RT_IMAGE | {
        "BeamLimitingDeviceAngle": angle,
        "ExposureSequence": [item(BeamLimitingDeviceSequence=devices)],
    }
    expected = np.zeros(SHAPE, bool)
    expected[rows[0] : rows[1] + 1, columns[0] : columns[1] + 1] = True
    assert np.array_equal(load(tags | {"ImageType": ["ORIGINAL", "PRIMARY", "PORTAL"]}).mask[0], expected)
    assert load(tags | {"ImageType": ["DERIVED", "SECONDARY", "DRR"]}).mask is None


# PatientOrientation names the directions to the right and down. The bead is 10 mm left and 4 mm to the head.
ORIENTATIONS = {
    "LF": (-4, 10),
    "RF": (-4, -10),
    "LH": (4, 10),
    "RH": (4, -10),
    "HL": (10, 4),
    "HR": (-10, 4),
    "FL": (10, -4),
    "FR": (-10, -4),
}


@pytest.mark.parametrize("letters", ORIENTATIONS)
@pytest.mark.parametrize(("position", "primary", "source_y"), [("PA", 0, 1000), ("AP", 180, -1000)])
def test_a_bead_on_the_left_in_dx_and_enhanced_xa_in_each_orientation(
    load, letters, position, primary, source_y
):
    orientation = {"PatientOrientation": list(letters)}
    # These tags tell how the stored pixels came about, and PatientOrientation already includes them.
    field = {"FieldOfViewRotation": 90, "FieldOfViewHorizontalFlip": "YES"}
    angles = {"PositionerPrimaryAngle": primary, "PositionerSecondaryAngle": 0}
    groups = {"PatientOrientationInFrame": orientation, "PositionerPosition": angles, "FieldOfView": field}
    plain = load(DX | orientation | field | {"ViewPosition": position}, source_to_isocentre_mm=1000)
    for image in (plain, load(enhanced(groups))):
        assert_lands(image.views[0], LEFT + HEAD, *ORIENTATIONS[letters])
        assert image.views[0].source_mm[1] == pytest.approx(source_y) and image.notices == ()


def test_each_enhanced_frame_has_its_own_orientation_and_pitch(load):
    first = {"PatientOrientationInFrame": {"PatientOrientation": ["L", "F"]}}
    second = {
        "PatientOrientationInFrame": {"PatientOrientation": ["R", "F"]},
        "FramePixelDataProperties": {"ImagerPixelSpacing": [0.75, 0.75]},
    }
    views = load(enhanced(first, second), frames=2).views
    assert_lands(views[0], LEFT + HEAD, -4, 10)
    assert_lands(views[1], LEFT + HEAD, -8, -20)
    behind = first | {"PositionerPosition": {"PositionerPrimaryAngle": 180, "PositionerSecondaryAngle": 0}}
    assert_lands(load(enhanced(first, behind), frames=2).views[1], LEFT + HEAD, -4, 10)


def test_the_detector_turns_with_the_arm_when_frames_share_an_orientation(load):
    tags = XA | {"PatientOrientation": ["R", "F"], "PositionerPrimaryAngleIncrement": 90}
    views = load(tags, frames=3).views
    np.testing.assert_allclose([view.u for view in views], [(-1, 0, 0), (0, -1, 0), (1, 0, 0)], atol=1e-9)


@pytest.mark.parametrize(
    ("rotation", "flip", "down", "right"),
    [
        (0, "NO", -4, 10),
        (90, "NO", 10, 4),
        (180, "NO", 4, -10),
        (270, "NO", -10, -4),
        (0, "YES", -4, -10),
        (90, "YES", 10, -4),
    ],
)
def test_the_field_of_view_is_placed_turned_and_flipped_on_the_detector(load, rotation, flip, down, right):
    field = {
        "FieldOfViewRotation": rotation,
        "FieldOfViewHorizontalFlip": flip,
        "FieldOfViewOrigin": [100, 200],
    }
    assert_lands(load(enhanced({"FieldOfView": field})).views[0], LEFT + HEAD, down, right)
    # Bin a detector's picture of the central ray 3 x 3, then turn and flip it as the tags say.
    rows, columns = SHAPE[::-1] if rotation % 180 else SHAPE
    detector = np.zeros((400, 400))
    detector[116, 234] = 1
    stored = (
        detector[100 : 100 + 3 * rows, 200 : 200 + 3 * columns].reshape(rows, 3, columns, 3).sum(axis=(1, 3))
    )
    stored = np.rot90(stored, -rotation // 90)[:, :: -1 if flip == "YES" else 1]
    tags = enhanced(
        {"FieldOfView": field},
        PositionOfIsocenterProjection=[116.0, 234.0],
        DetectorElementSpacing=[0.5, 0.5],
    )
    assert_lands(load(tags).views[0], (0, 0, 0), *np.argwhere(stored)[0] - MIDDLE)


@pytest.mark.parametrize(
    ("tags", "source"),
    [
        (
            {"PositionerType": "COLUMN", "PositionerPrimaryAngle": 0, "PositionerSecondaryAngle": 0},
            (0, -1000, 0),
        ),
        ({"PositionerPrimaryAngle": 0, "PositionerSecondaryAngle": 0}, (0, -1000, 0)),
        (
            {"PositionerType": "CARM", "PositionerPrimaryAngle": 150, "PositionerSecondaryAngle": 0},
            (-500, -866.03, 0),
        ),
        ({"ViewPosition": None, "ViewCodeSequence": [item(CodeValue="272479007")]}, (0, 1000, 0)),
        (
            {
                "ViewPosition": "RL",
                "AnatomicalOrientationType": "QUADRUPED",
                "PatientOrientation": ["CD", "V"],
            },
            (1000, 0, 0),
        ),
    ],
)
def test_only_a_c_arms_angles_override_the_view_position(load, tags, source):
    image = load(DX | tags, source_to_isocentre_mm=1000)
    np.testing.assert_allclose(image.views[0].source_mm, source, atol=0.01)
    assert image.notices == ()


def test_the_distance_to_the_patient_of_a_dx_image_ends_at_the_table(load):
    for tags in (
        {"DistanceSourceToPatient": 1450},
        {"EstimatedRadiographicMagnificationFactor": round(1500 / 1450, 9)},
    ):
        image = load(DX | tags)
        assert (
            image.missing == ("source_to_isocentre_mm",) and "1450 mm, ends at the table" in image.notices[-1]
        )
        assert load(DX | tags | {"BodyPartThickness": 200}).views[0].source_mm[1] == pytest.approx(-1350)
    assert load(DX | {"Modality": "CR", "DistanceSourceToPatient": 1300}).views[0].source_mm[1] == -1300


COS, SIN = 0.96, 0.28
TILT = round(np.degrees(np.arcsin(SIN)), 9)


@pytest.mark.parametrize(
    ("tags", "ray"),
    [
        ({"ColumnAngulation": TILT}, (0, COS, SIN)),
        ({"ColumnAngulation": TILT, "PatientPosition": "FFS"}, (0, COS, -SIN)),
        ({"ColumnAngulationPatient": -TILT, "PatientPosition": "FFS"}, (0, COS, -SIN)),
        ({"DetectorSecondaryAngle": TILT, "ColumnAngulation": TILT}, (0, COS, SIN)),
        ({"DetectorPrimaryAngle": TILT}, (SIN, COS, 0)),
    ],
)
def test_an_angled_beam_meets_a_detector_that_stays_behind_the_patient(load, tags, ray):
    (view,) = load(DX | tags, source_to_isocentre_mm=1000).views
    found = [view.source_mm, view.centre_mm, view.u, view.v]
    np.testing.assert_allclose(found, [*np.outer((-1000, 500), ray), (1, 0, 0), (0, 0, -1)], atol=1e-3)


def test_a_c_arms_detector_is_tilted_against_its_beam(load):
    # The beam runs to the front. It leans toward the last column, or the first row, so those edges recede.
    (view,) = load(XA | {"DetectorPrimaryAngle": TILT}).views
    np.testing.assert_allclose([view.source_mm, view.u], [(0, 1000, 0), (COS, -SIN, 0)], atol=1e-6)
    assert_lands(view, LEFT, 0, 10 / (COS - SIN / 100))
    (view,) = load(XA | {"DetectorSecondaryAngle": TILT}).views
    np.testing.assert_allclose(view.v, (0, SIN, -COS), atol=1e-6)


def in_room(**tags):
    zeros = {"PositionerIsocenterPrimaryAngle": 0.0, "PositionerIsocenterSecondaryAngle": 0.0}
    return {"IsocenterReferenceSystem": zeros | {"TableXPositionToIsocenter": 0.0} | tags}


def table_top(**places):
    return {"TablePosition": {f"TableTop{axis}Position": place for axis, place in places.items()}}


@pytest.mark.parametrize(
    ("tags", "bead", "down", "right"),
    [
        # Each is the second frame. The table carries the bead from where it was in the first.
        (XA | {"TableLongitudinalIncrement": [0, 10], "TableLateralIncrement": [0, 4]}, (0, 0, 0), -4, 10),
        (enhanced({}, table_top(Longitudinal=10, Lateral=4), PatientPosition="HFS"), (0, 0, 0), -4, 10),
        (enhanced({}, table_top(Longitudinal=10, Lateral=4), PatientPosition="FFS"), (0, 0, 0), 4, -10),
        (enhanced({}, table_top(Vertical=500), PatientPosition="HFS"), LEFT, 0, 20),
        (enhanced(in_room(), in_room(TableZPositionToIsocenter=4.0), PatientPosition="HFS"), LEFT, -4, 10),
        # Turned clockwise from above, the head goes to the right of the image and the left side down.
        (
            enhanced(in_room(), in_room(TableHorizontalRotationAngle=90.0), PatientPosition="HFS"),
            LEFT + HEAD,
            10,
            4,
        ),
        # The raised head, or left side, is nearer to the detector above and less magnified.
        (
            enhanced(in_room(), in_room(TableHeadTiltAngle=TILT), PatientPosition="HFS"),
            HEAD,
            -3840 / 1001.12,
            0,
        ),
        (
            enhanced(in_room(), in_room(TableCradleTiltAngle=TILT), PatientPosition="HFS"),
            LEFT,
            0,
            9600 / 1002.8,
        ),
        (
            enhanced(in_room(), in_room(TableHeadTiltAngle=TILT), PatientPosition="FFS"),
            HEAD,
            3840 / 998.88,
            0,
        ),
    ],
)
def test_a_table_that_moves_or_turns_takes_the_bead_along(load, tags, bead, down, right):
    np.testing.assert_allclose(load(tags, frames=2).views[1].project(bead) - MIDDLE, (down, right), atol=1e-5)


@pytest.mark.parametrize("position", ["HFS", None])
def test_images_that_are_loaded_together_follow_the_table(tmp_path, position):
    places = ({"Longitudinal": 30, "Lateral": 0}, {"Longitudinal": 40, "Lateral": 4})
    paths = [
        write_radiograph(
            tmp_path / f"{n}.dcm", np.ones(SHAPE), **enhanced(table_top(**place), PatientPosition=position)
        )
        for n, place in enumerate(places)
    ]
    first, second = load_radiographs(paths)
    if position:
        assert_lands(first.views[0], (0, 0, 0), 0, 0)
        assert_lands(second.views[0], (0, 0, 0), -4, 10)
    else:
        assert second.views is None and "the table moved" in second.notices[-1]


def test_a_couch_that_moves_between_exposures_takes_the_bead_along(load):
    places = [{"TableTopLateralPosition": 2 + 10 * n, "TableTopLongitudinalPosition": 4 * n} for n in (0, 1)]
    exposures = [item(ReferencedFrameNumber=n, **place) for n, place in enumerate(places, 1)]
    first, second = load(RT_IMAGE | {"ExposureSequence": exposures}, frames=2).views
    assert_lands(first, ISOCENTRE, 0, 0)
    assert_lands(second, ISOCENTRE, -4, 10)


@pytest.mark.parametrize(
    ("tags", "words", "missing"),
    [
        (XA | {"TableVerticalIncrement": [0, 20]}, "table moves", "geometry"),
        (XA | {"TableMotion": "DYNAMIC"}, "table moves", "geometry"),
        (enhanced({}, table_top(Lateral=9)), "table moves", "geometry"),
        (
            enhanced(in_room(), in_room(PositionerIsocenterDetectorRotationAngle=8.0)),
            "RotationAngle, 8",
            "angles_deg",
        ),
        (enhanced(in_room(), in_room(TableHeadTiltAngle=5.0)), "TableHeadTiltAngle, 5", "angles_deg"),
    ],
)
def test_a_turn_or_a_move_that_the_file_does_not_fix_gives_no_view(load, tags, words, missing):
    image = load(tags, frames=2)
    assert (image.views, image.missing) == (None, (missing,)) and words in image.notices[-1]
    if missing == "angles_deg":
        with pytest.warns(UserWarning, match=f"a.dcm: .*{words}"):
            assert load(tags, frames=2, angles_deg=(0, 0)).views


@pytest.mark.parametrize(
    ("patient", "pitch", "noticed"), [(1.2, 1.5, False), (12, 12, True), (0.3, 1.5, True)]
)
def test_a_pixel_spacing_that_no_magnification_explains_is_named(load, patient, pitch, noticed):
    image = load(XA | {"PixelSpacing": [patient] * 2})
    assert image.views[0].spacing_mm == (pitch, pitch)
    assert ("resized" in image.notices[0]) == noticed


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        (XA | {"ViewPosition": "AP"}, "ViewPosition, AP"),
        (XA | {"TableXPositionToIsocenter": 40.0}, "table position"),
        (XA | {"IntensifierSize": 230}, "distorted"),
        (XA | {"FieldOfViewOrigin": [10, 0]}, "FieldOfViewOrigin"),
        (XA | {"FieldOfViewDimensions": [430, 350]}, "FieldOfViewDimensions"),
        (RT_IMAGE | {"XRayImageReceptorTranslation": [0, 0, -400]}, "disagrees with its RTImageSID"),
        (RT_IMAGE | {"PatientOrientation": ["R", "F"]}, "PatientOrientation"),
        (RT_IMAGE | {"ExposureSequence": [item(DiaphragmPosition=[-9, 9, -9, 9])]}, "DiaphragmPosition"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_is_a_notice_and_a_warning(load, tags, words):
    with pytest.warns(UserWarning, match=f"a.dcm: .*{words}"):
        image = load(tags, frames=2)
    assert image.views and any(words in notice for notice in image.notices)


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        (RT_IMAGE | {"PatientPosition": None, "GantryAngle": 90}, "no PatientPosition.* -90 and 0"),
        (RT_IMAGE | {"GantryAngle": None}, "give `angles_deg`"),
        (XA | {"Modality": "MG"}, "mammographic"),
        (XA | {"PositionerType": "COLUMN"}, "give `angles_deg`"),
        (XA | {"DistanceSourceToPatient": 1500}, "ends at the detector"),
        (DX | {"ViewPosition": "LLD"}, "LLD, does not fix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_view_that_would_be_a_guess_is_asked_for(load, tags, words):
    image = load(tags)
    assert image.views is None and image.missing and re.search(words, image.notices[-1])


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        (RT_IMAGE | {"RTImagePlane": "NON_NORMAL"}, "no RTImageOrientation"),
        (RT_IMAGE | {"RTImageOrientation": [1, 0, 0, 1, 0, 0]}, "perpendicular"),
        (RT_IMAGE | {"IsocenterPosition": [1, 2]}, "IsocenterPosition"),
        (RT_IMAGE | {"ImageType": ["DERIVED", "SECONDARY", "FLUENCE"]}, "FLUENCE"),
        (XA | {"FieldOfViewRotation": 45}, "FieldOfViewRotation is 45"),
        (XA | {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.13.1.1"}, "reconstructed slices"),
        (enhanced({}, {}), "groups for 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tags_that_make_no_view_are_refused(load, tags, words):
    with pytest.raises(ContractError, match=f"a.dcm: .*{words}"):
        load(tags)


def test_a_distance_that_is_no_number_is_asked_for(tmp_path):
    path = write_radiograph(
        tmp_path / "a.dcm", np.ones(SHAPE), **XA | {"DistanceSourceToDetector": "1500.25"}
    )
    path.write_bytes(path.read_bytes().replace(b"1500.25", b"1500,25"))
    assert load_radiograph(path).missing == ("source_to_detector_mm",)
