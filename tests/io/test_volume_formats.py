"""Each format as other programs write it."""

import bz2
import gzip
import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support.volume_files import assert_same_volume, noticed, oblique_volume, refusal

import dpt
from dpt.io._common.npy_files import map_npy
from dpt.io._volumes.metaimage import read_metaimage

VALUES = np.arange(-30, 30, dtype="<i2").reshape(3, 4, 5)
SPACING = (1, 2, 3)
RAS = np.array([[2.0, 0, 0, 10], [0, 3, 0, 20], [0, 0, 4, 30], [0, 0, 0, 1]])
LPS = np.diag([-1, -1, 1, 1]) @ RAS


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.hdr", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_what_itk_writes_lands_where_itk_puts_it(tmp_path, name, compress, mirror):
    volume = oblique_volume(3, mirror=mirror)
    image = sitk.GetImageFromArray(volume.values)
    image.SetSpacing(volume.grid.spacing_mm)
    image.SetOrigin(volume.grid.origin_mm)
    image.SetDirection(volume.grid.orientation)
    sitk.WriteImage(image, tmp_path / name, useCompression=compress)
    found = dpt.load_volume(tmp_path / name)
    assert_same_volume(found, volume)
    assert (found.units, found.notices) == ("unknown", ())


def _nifti(path, *, sform=RAS, qform=None, kind=nibabel.Nifti1Image, values=VALUES, **fields):
    image = kind(values.T, None)
    image.header.set_sform(sform, 0 if sform is None else 2)
    image.header.set_qform(qform, 0 if qform is None else 1)
    image.to_filename(path)
    # nibabel would correct these fields while saving.
    with path.open("r+b") as file:
        header = kind.header_class.from_fileobj(file)
        for name, value in fields.items():
            header[name] = value
        file.seek(0)
        file.write(header.binaryblock)
    return path


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("forms", [{}, {"sform": None, "qform": RAS}, {"qform": RAS}])
def test_nifti_turns_ras_into_lps_and_applies_its_scaling(tmp_path, kind, forms):
    volume = dpt.load_volume(_nifti(tmp_path / "a.nii", kind=kind, scl_slope=0.5, scl_inter=-1024, **forms))
    np.testing.assert_allclose(volume.grid.affine, LPS, atol=1e-6)
    np.testing.assert_array_equal(volume.values, VALUES * 0.5 - 1024)


def test_nifti_forms_that_disagree_are_noticed_and_the_sform_wins(tmp_path):
    volume = noticed(_nifti(tmp_path / "a.nii", qform=LPS), "sform and qform disagree")
    np.testing.assert_allclose(volume.grid.affine, LPS)


@pytest.mark.parametrize("code", [1, 2, 3, 4])
def test_the_notice_says_when_itk_takes_the_other_form(tmp_path, code):
    moved = RAS.copy()
    moved[:3, 3] += 25
    path = _nifti(tmp_path / "a.nii", qform=moved, sform_code=code)
    volume = noticed(path, "disagree")
    differs = not np.allclose(sitk.ReadImage(path).GetOrigin(), volume.grid.origin_mm)
    assert ("ITK" in volume.notices[0]) == differs == (code != 1)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("root_half", [0.707107, 0.7072, 0.71])
def test_a_rounded_quaternion_is_a_half_turn(tmp_path, kind, root_half):
    path = _nifti(
        tmp_path / "a.nii", kind=kind, sform=None, qform=RAS, quatern_c=root_half, quatern_d=root_half
    )
    np.testing.assert_allclose(
        dpt.load_volume(path).grid.orientation, [1, 0, 0, 0, 0, -1, 0, 1, 0], atol=1e-6
    )


def test_a_broken_sform_gives_way_to_the_qform_or_is_refused(tmp_path):
    volume = noticed(_nifti(tmp_path / "a.nii", qform=RAS, srow_x=0), "qform was used")
    np.testing.assert_allclose(volume.grid.affine, LPS, atol=1e-6)
    assert "neither" in refusal(_nifti(tmp_path / "b.nii", srow_x=np.nan))


def test_nifti_without_forms_says_that_its_sides_are_unknown(tmp_path):
    volume = noticed(
        _nifti(tmp_path / "a.nii", sform=None, pixdim=[1, 2, 3, 4, 0, 0, 0, 0]), "no orientation"
    )
    assert volume.grid.spacing_mm == (2, 3, 4)
    assert "spacing_mm" in refusal(_nifti(tmp_path / "b.nii", sform=None, pixdim=0))


@pytest.mark.parametrize(("code", "mm"), [(1, 1000), (3 + 8, 0.001)])
def test_nifti_in_metres_or_microns_is_converted(tmp_path, code, mm):
    volume = noticed(_nifti(tmp_path / "a.nii", xyzt_units=code), "converted to mm")
    np.testing.assert_allclose(volume.grid.affine[:3], LPS[:3] * mm)


def test_metres_that_claim_to_be_mm_are_noticed(tmp_path):
    noticed(_nifti(tmp_path / "a.nii", sform=np.diag([1e-3, 1e-3, 1e-3, 1])), "may be in metres")


def test_a_fourth_axis_of_one_is_dropped_and_a_longer_one_refused(tmp_path):
    assert dpt.load_volume(_nifti(tmp_path / "a.nii", values=VALUES[None])).grid.shape == VALUES.shape
    assert "4D data (5 x 4 x 3 x 2)" in refusal(_nifti(tmp_path / "b.nii", values=np.stack([VALUES] * 2)))
    assert "2D data" in refusal(_nifti(tmp_path / "c.nii", values=VALUES[0]))
    assert "complex" in refusal(_nifti(tmp_path / "d.nii", values=VALUES.astype("c8")))


def test_nan_is_counted_in_a_notice(tmp_path):
    noticed(_nifti(tmp_path / "a.nii", values=np.where(VALUES > 27, np.nan, VALUES)), "2 voxels are NaN")


def _nrrd(path, payload=None, **fields):
    usual = {
        "type": "short",
        "dimension": 3,
        "sizes": "5 4 3",
        "space": "right-anterior-superior",
        "space_directions": "(2,0,0) (0, 3, 0) (0,0,4)",
        "space_origin": "(10,20,30)",
        "endian": "little",
        "encoding": "raw",
    }
    lines = [
        f"{name.replace('_', ' ')}: {value}" for name, value in (usual | fields).items() if value is not None
    ]
    header = "\n".join(["NRRD0005", "# A comment: with a colon", "note:=one", "note:=two", *lines, "", ""])
    path.write_bytes(header.encode() + (VALUES.tobytes() if payload is None else payload))
    return path


@pytest.mark.parametrize(
    ("payload", "fields"),
    [
        (None, {}),
        (None, {"space": "RAS", "type": "signed short int"}),
        (
            None,
            {"space": "LAS", "space_directions": "(-2,0,0) (0,3,0) (0,0,4)", "space_origin": "(-10,20,30)"},
        ),
        (None, {"dimension": 4, "sizes": "1 5 4 3", "space_directions": "none (2,0,0) (0,3,0) (0,0,4)"}),
        (VALUES.astype(">f8").tobytes(), {"type": "double", "endian": "big"}),
        (gzip.compress(b"junk" + VALUES.tobytes()), {"encoding": "GZ", "byte_skip": 4}),
        (gzip.compress(b"junk" + VALUES.tobytes()), {"encoding": "gzip", "byte_skip": -1}),
        (b"a line\n" + bz2.compress(VALUES.tobytes()), {"encoding": "bzip2", "lineskip": 1}),
        ("\n".join(map(str, VALUES.ravel())).encode(), {"encoding": "ascii", "endian": None}),
        (", ".join(map(str, VALUES.ravel())).encode(), {"encoding": "text", "endian": None}),
        (VALUES.astype("i1").tobytes() + b"\r\n", {"type": "char", "endian": None}),
        (b"junk" + VALUES.tobytes(), {"byte_skip": -1}),
        (b"".join(gzip.compress(plane.tobytes()) for plane in VALUES), {"encoding": "gzip"}),
    ],
    ids=range(13),
)
def test_nrrd_spellings_give_one_volume(tmp_path, payload, fields):
    volume = dpt.load_volume(_nrrd(tmp_path / "a.nrrd", payload, **fields))
    np.testing.assert_array_equal(volume.values, VALUES)
    np.testing.assert_array_equal(volume.grid.affine, LPS)


def test_nrrd_units_of_length_and_value_are_read(tmp_path):
    path = _nrrd(tmp_path / "a.nrrd", space_units='"µm" "um" "microns"', sample_units="HU")
    volume = noticed(path, "converted")
    np.testing.assert_allclose(volume.grid.affine[:3], LPS[:3] / 1000)
    assert volume.units == "hu"
    assert "'feet'" in refusal(_nrrd(tmp_path / "b.nrrd", space_units='"feet" "feet" "feet"'))


def test_nrrd_without_a_space_uses_its_spacings_or_asks(tmp_path):
    bare = dict.fromkeys(("space", "space_directions", "space_origin"))
    volume = noticed(_nrrd(tmp_path / "a.nrrd", spacings="2 3 4", axis_mins="0 0 10", **bare), "taken as LPS")
    assert (volume.grid.spacing_mm, volume.grid.origin_mm) == ((2, 3, 4), (1, 1.5, 12))
    assert "spacing_mm" in refusal(_nrrd(tmp_path / "b.nrrd", **bare))


def test_a_colour_picture_in_nrrd_is_not_a_volume(tmp_path):
    assert "2D image" in refusal(_nrrd(tmp_path / "a.nrrd", kinds="RGB-color domain domain"))


MHD = (
    "ObjectType = Image\nNDims = 3\nDimSize = 5 4 3\nElementSpacing = 2 3 4\nOffset = -10 -20 30\n"
    "TransformMatrix = -1 0 0 0 -1 0 0 0 1\nElementType = MET_SHORT\nElementDataFile = {}\n"
)
NHDR = (
    "NRRD0005\ntype: short\ndimension: 3\nsizes: 5 4 3\nspace: LPS\nspace origin: (-10,-20,30)\n"
    "space directions: (-2,0,0) (0,-3,0) (0,0,4)\nendian: little\nencoding: raw\ndata file: {}\n"
)
AS_PEOPLE_SAVE = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "spaced": lambda text: text.replace("\n", "  \n\n# Offset = 1 2 3\n").encode(),
    "commas": lambda text: text.replace("5 4 3", "5, 4, 3").rstrip().encode(),
}


@pytest.mark.parametrize("save", AS_PEOPLE_SAVE)
@pytest.mark.parametrize(
    ("name", "header"), [("Tête 1.MHD", MHD), ("Tête 1.NHDR", NHDR)], ids=["mhd", "nhdr"]
)
def test_detached_headers_as_people_save_them(tmp_path, name, header, save):
    (tmp_path / "Tête 1.RAW").write_bytes(VALUES.tobytes())
    (tmp_path / name).write_bytes(AS_PEOPLE_SAVE[save](header.format("Tête 1.raw")))
    volume = dpt.load_volume(tmp_path / name)
    np.testing.assert_array_equal(volume.values, VALUES)
    np.testing.assert_array_equal(volume.grid.affine, LPS)


@pytest.mark.parametrize("entry", ["s%02d.raw 9 11 1", "LIST\ns09.raw\ns10.raw\ns11.raw"])
@pytest.mark.parametrize(("name", "header"), [("a.mhd", MHD), ("a.nhdr", NHDR)], ids=["mhd", "nhdr"])
def test_detached_slices_are_joined_and_a_missing_one_is_named(tmp_path, name, header, entry):
    for number, plane in enumerate(VALUES, 9):
        plane.tofile(tmp_path / f"s{number:02}.raw")
    (tmp_path / name).write_text(header.format(entry))
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / name).values, VALUES)
    (tmp_path / "s10.raw").unlink()
    assert "s10.raw is missing" in refusal(tmp_path / name)


@pytest.mark.parametrize("size", [7, -1])
def test_metaimage_skips_a_foreign_header_and_swaps_bytes(tmp_path, size):
    (tmp_path / "a.raw").write_bytes(b"foreign" + VALUES.astype(">i2").tobytes())
    (tmp_path / "a.mhd").write_text(
        f"HeaderSize = {size}\nElementByteOrderMSB = True\n" + MHD.format("a.raw")
    )
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / "a.mhd").values, VALUES)


def test_an_anatomical_code_with_no_matrix_to_back_it_is_noticed(tmp_path):
    VALUES.tofile(tmp_path / "a.raw")
    (tmp_path / "a.mhd").write_text(
        MHD.format("a.raw").replace("TransformMatrix", "AnatomicalOrientation = LPS\nX")
    )
    noticed(tmp_path / "a.mhd", "AnatomicalOrientation, LPS, was not used")


def test_raw_metaimage_and_npy_can_be_mapped(tmp_path):
    VALUES.tofile(tmp_path / "a.raw")
    (tmp_path / "a.mhd").write_text(MHD.format("a.raw"))
    np.save(tmp_path / "a.npy", VALUES)
    for values in (read_metaimage(tmp_path / "a.mhd").load(), map_npy(tmp_path / "a.npy")):
        assert isinstance(values, np.memmap) and not values.flags.writeable
        np.testing.assert_array_equal(values, VALUES)


def test_a_data_file_of_twice_the_size_is_noticed(tmp_path):
    VALUES.astype("f4").tofile(tmp_path / "a.raw")
    (tmp_path / "a.mhd").write_text(MHD.format("a.raw"))
    noticed(tmp_path / "a.mhd", "more bytes follow")


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"byteorder": ">"}, {"bigtiff": True}])
def test_a_plain_tiff_stack_needs_its_spacing(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.TIF", VALUES, photometric="minisblack", metadata=None, **options)
    assert "state `spacing_mm`" in refusal(tmp_path / "a.TIF")
    volume = dpt.load_volume(tmp_path / "a.TIF", spacing_mm=SPACING, units="hu")
    np.testing.assert_array_equal(volume.values, VALUES)
    assert (volume.grid.spacing_mm, volume.units) == (SPACING, "hu")


def test_tiff_pages_appended_one_by_one_or_stored_as_planes_are_slices(tmp_path):
    for plane in VALUES:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    tifffile.imwrite(tmp_path / "b.tif", VALUES, photometric="rgb", planarconfig="separate")
    for name in ("a.tif", "b.tif"):
        np.testing.assert_array_equal(dpt.load_volume(tmp_path / name, spacing_mm=1).values, VALUES)


def test_imagej_and_ome_voxel_sizes_are_converted(tmp_path):
    imagej = {"axes": "ZYX", "spacing": 30, "unit": "micron"}
    tifffile.imwrite(tmp_path / "a.tif", VALUES, imagej=True, resolution=(1 / 10, 1 / 20), metadata=imagej)
    ome = {"axes": "ZYX", "PhysicalSizeX": 10, "PhysicalSizeY": 20, "PhysicalSizeZ": 30}
    tifffile.imwrite(tmp_path / "b.ome.tif", VALUES, photometric="minisblack", metadata=ome)
    for name in ("a.tif", "b.ome.tif"):
        assert noticed(tmp_path / name, "converted").grid.spacing_mm == pytest.approx((0.01, 0.02, 0.03))


def test_xml_entities_in_a_tiff_are_not_expanded(tmp_path):
    text = '<?xml version="1.0"?><!DOCTYPE OME [<!ENTITY a "1">]><OME><Pixels PhysicalSizeX="&a;"/></OME>'
    tifffile.imwrite(tmp_path / "a.tif", VALUES, photometric="minisblack", metadata=None, description=text)
    assert "EntitiesForbidden" in refusal(tmp_path / "a.tif")


def test_colour_flat_and_4d_tiffs_are_refused(tmp_path):
    for values, photometric, cause in [
        (np.zeros((8, 9, 3), "u1"), "rgb", "colour"),
        (VALUES[0], "minisblack", "2D data"),
        (np.stack([VALUES] * 2), "minisblack", "4D data"),
    ]:
        tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric)
        assert cause in refusal(tmp_path / "a.tif", spacing_mm=1)


def test_a_newer_geometry_tag_is_refused(tmp_path):
    record = json.dumps({"format": "dpt-volume", "version": 2})
    tifffile.imwrite(
        tmp_path / "a.tif", VALUES, photometric="minisblack", extratags=[(65420, "s", 0, record, True)]
    )
    assert "version 2" in refusal(tmp_path / "a.tif")


def test_tiff_slices_in_a_folder_are_ordered_as_numbers_and_a_hole_is_named(tmp_path):
    for number in range(1, 12):
        tifffile.imwrite(tmp_path / f"slice {number}.tif", np.full((4, 5), number, "u2"))
    (tmp_path / "scan.log").write_text("log")
    assert dpt.load_volume(tmp_path, spacing_mm=1).values[:, 0, 0].tolist() == list(range(1, 12))
    (tmp_path / "slice 9.tif").unlink()
    noticed(tmp_path, "between slice 8.tif and slice 10.tif", spacing_mm=1)
    tifffile.imwrite(tmp_path / "slice 9.tif", np.zeros((5, 4), "u2"))
    assert "slice 9.tif: its shape is (5, 4)" in refusal(tmp_path, spacing_mm=1)


@pytest.mark.parametrize(
    "values", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4"), VALUES[None, None]]
)
def test_npy_in_any_layout(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    assert "state `spacing_mm`" in refusal(tmp_path / "a.npy")
    volume = dpt.load_volume(tmp_path / "a.npy", spacing_mm=0.5)
    np.testing.assert_array_equal(volume.values, VALUES)
    assert volume.grid.spacing_mm == (0.5, 0.5, 0.5) and volume.values.flags.writeable


def test_npy_objects_are_not_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", VALUES.astype(object))
    assert "type object" in refusal(tmp_path / "a.npy", spacing_mm=1)


@pytest.mark.parametrize("name", ["formats/anatomical.nii", "formats/head.mha", "ct/chest/labels.nii.gz"])
@pytest.mark.filterwarnings("ignore:.*AnatomicalOrientation")
def test_real_files_agree_with_itk(data, name):
    theirs, ours = sitk.ReadImage(data / name), dpt.load_volume(data / name)
    np.testing.assert_array_equal(ours.values, sitk.GetArrayViewFromImage(theirs))
    np.testing.assert_allclose(
        (ours.grid.affine @ (3, 4, 5, 1))[:3], theirs.TransformIndexToPhysicalPoint((3, 4, 5))
    )


def test_every_real_nrrd_encoding_holds_the_same_ball(data):
    ball = np.fromfile(data / "formats/BallBinary30x30x30.raw", "<i2").reshape(30, 30, 30)
    paths = list((data / "formats").glob("Ball*.n*"))
    assert len(paths) == 6
    for path in paths:
        np.testing.assert_array_equal(dpt.load_volume(path).values, ball)


def test_the_real_bone_stacks_agree_with_itk(data):
    path = data / "xray/wrist_biplane/rad_dcm_cropped.tif"
    ours = dpt.load_volume(path, spacing_mm=(0.39625, 0.39625, 0.625))
    np.testing.assert_array_equal(ours.values, sitk.GetArrayFromImage(sitk.ReadImage(path)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("formats/example_nifti2.nii.gz", "4D"),
        ("formats/test2d_ascii.nrrd", "2D"),
        ("xray/dx_image.dcm", "2D DX"),
    ],
)
def test_real_files_that_are_not_volumes_are_refused(data, name, cause):
    assert cause in refusal(data / name)
