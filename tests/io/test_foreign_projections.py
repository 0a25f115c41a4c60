"""Radiographs and RTK geometry from other people's scripts."""

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support.foreign_files import image, write

from dpt.contracts import ContractError
from dpt.io import load_radiograph, load_scan, load_views

DEPTHS = np.random.default_rng(0).uniform(0, 3, (9, 12))
DEPTHS[0, :2] = 0, 3
COUNTS = np.rint(4000 * np.exp(-DEPTHS)).astype("<u2")
LOGS = np.rint(4000 - 1000 * DEPTHS).astype("<u2")


@pytest.mark.parametrize("modality", ["XA", "DX", "CR"])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("relationship", "values", "scale"), [("LIN", COUNTS, 1), ("LOG", LOGS, 3)])
def test_the_relationship_and_its_sign_decide(
    tmp_path, modality, photometric, sign, relationship, values, scale
):
    dataset = image(
        values if sign > 0 else 4095 - values,
        Modality=modality,
        BitsStored=12,
        PhotometricInterpretation=photometric,
        PixelIntensityRelationship=relationship,
        PixelIntensityRelationshipSign=sign,
    )
    found = load_radiograph(write(dataset, tmp_path / "IM1", preamble=False))
    np.testing.assert_allclose(scale * found.depths[0], DEPTHS, atol=0.005)


@pytest.mark.parametrize(
    ("modality", "usual"), [("XA", "MONOCHROME2"), ("DX", "MONOCHROME1"), ("CR", "MONOCHROME1")]
)
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(("relationship", "values", "scale"), [("LIN", COUNTS, 1), ("LOG", LOGS, 3)])
def test_without_a_sign_values_grow_with_the_beam_and_an_unusual_display_is_noticed(
    tmp_path, modality, usual, photometric, relationship, values, scale
):
    tags = {"PhotometricInterpretation": photometric, "PixelIntensityRelationship": relationship}
    found = load_radiograph(write(image(values, Modality=modality, **tags), tmp_path / "a.dcm"))
    np.testing.assert_allclose(scale * found.depths[0], DEPTHS, atol=0.005)
    assert ("PixelIntensityRelationshipSign" in found.notices[0]) == (photometric != usual)


WRITERS = {
    "a.TIF": lambda path: tifffile.imwrite(path, COUNTS),
    "b.tif": lambda path: Image.fromarray(COUNTS).save(path, compression="tiff_lzw"),
    "c.tif": lambda path: tifffile.imwrite(path, np.stack([COUNTS] * 3, axis=-1)),
    "a.png": lambda path: Image.fromarray(COUNTS).save(path),
    "a.npy": lambda path: np.save(path, np.asfortranarray(COUNTS.astype(">u2"))),
    "a.mha": lambda path: sitk.WriteImage(sitk.GetImageFromArray(COUNTS), path),
    "a.nrrd": lambda path: sitk.WriteImage(sitk.GetImageFromArray(COUNTS), path),
    "b.nrrd": lambda path: nrrd.write(str(path), COUNTS.T),
    "a.dcm": lambda path: write(image(COUNTS, PixelIntensityRelationship="LIN"), path),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_an_image_is_whole_or_refused_in_one_line_at_any_length(tmp_path, capfd, name):
    path = tmp_path / name
    WRITERS[name](path)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 23), len(whole)]:
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_allclose(load_radiograph(path).depths[0], DEPTHS, atol=0.005)
        except ContractError as error:
            assert length < len(whole), str(error)
            assert str(error).startswith(str(path)) and "\n" not in str(error)
    assert capfd.readouterr() == ("", "")


DISTANCES = {"SourceToIsocenterDistance": 1000, "SourceToDetectorDistance": 1500}


def elements(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def rtk_file(folder, *parts):
    path = folder / "geometry.XML"
    path.write_text(f'<RTKThreeDCircularGeometry version="3">{"".join(parts)}</RTKThreeDCircularGeometry>')
    return path


def rtk_views(folder, *parts):
    return load_views(rtk_file(folder, *parts), shape=(3, 3), spacing_mm=1, detector_origin_mm=(0, 0))


@pytest.mark.parametrize("first", [True, False])
def test_values_at_the_root_hold_for_all_projections(tmp_path, first):
    shared = elements(**DISTANCES, GantryAngle=90, SourceOffsetY=7, ProjectionOffsetY=-2)
    own = elements(Projection=elements(ProjectionOffsetX=0)) + elements(
        Projection=elements(ProjectionOffsetX=5)
    )
    views = rtk_views(tmp_path, *((shared, own) if first else (own, shared)))
    np.testing.assert_allclose([view.source_mm for view in views], [(1000, 7, 0)] * 2, atol=1e-9)
    np.testing.assert_allclose([view.origin_mm for view in views], [(-500, -2, 0), (-500, -2, -5)], atol=1e-9)


def offset_matrix(offset):
    return elements(Matrix=f"-1500 0 {-offset} {1000 * offset} 0 -1500 0 0 0 0 1 -1000")


@pytest.mark.parametrize("offset", [0, 5])
def test_the_matrix_says_whether_a_value_that_is_left_out_lasts(tmp_path, offset):
    first = elements(Projection=elements(ProjectionOffsetX=5) + offset_matrix(5))
    views = rtk_views(tmp_path, elements(**DISTANCES), first, elements(Projection=offset_matrix(offset)))
    assert [view.origin_mm[0] for view in views] == [5, offset]


def test_without_a_matrix_a_value_that_is_left_out_is_the_default(tmp_path):
    first = elements(Projection=elements(ProjectionOffsetX=5))
    with pytest.warns(UserWarning, match="projection 1 leaves out ProjectionOffsetX"):
        views = rtk_views(tmp_path, elements(**DISTANCES), first, "<Projection/>")
    assert [view.origin_mm[0] for view in views] == [5, 0]


def test_a_misspelt_rtk_parameter_is_refused(tmp_path):
    with pytest.raises(ContractError, match="SourceToIsocentreDistance"):
        rtk_views(
            tmp_path, elements(SourceToIsocentreDistance=1000, SourceToDetectorDistance=1500), "<Projection/>"
        )


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
def test_a_folder_of_flat_itk_images_brings_its_pitch_and_origin(tmp_path, ending):
    for index in (1, 2, 10):
        picture = sitk.GetImageFromArray(DEPTHS * index / 10)
        picture.SetSpacing((0.5, 0.25))
        picture.SetOrigin((-3, 4))
        sitk.WriteImage(picture, tmp_path / f"{index}{ending}")
    rtk_file(tmp_path, elements(**DISTANCES), "<Projection/>" * 3)
    scan = load_scan(tmp_path)
    np.testing.assert_allclose(scan.depths, np.multiply.outer((0.1, 0.2, 1), DEPTHS), rtol=1e-6)
    np.testing.assert_allclose(scan.views[0].pixel_centre(4, 2), (-2, 5, -500))
