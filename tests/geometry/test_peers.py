"""Images through imported geometry, against the tools that it came from."""

from dataclasses import replace

import numpy as np
import pytest
from support.views import RTK, assert_same_rays, random_view

import dpt
from dpt import geometry, io
from dpt.volumes import GridSpec

SHAPE, PITCH = (45, 70), (1.7, 2.1)
MATRIX_AT_0 = "<Matrix>-1500 0 10.5 -10500 0 -1500 0 0 0 0 1 -1000</Matrix></Projection>"


def blobs(grid):
    """Three unequal blobs that fade out inside the grid, so that no mirror image looks the same."""
    places = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) @ grid.affine[:3, :3].T + grid.origin_mm
    spots = (((10, -4, 6), 1.0), ((-9, 8, 2), 0.6), ((2, -9, -10), 0.3))
    values = sum(peak * np.exp(-np.sum((places - grid.centre_mm - at) ** 2, -1) / 30) for at, peak in spots)
    return dpt.Volume(np.float32(0.05 * values), grid, "per_mm")


def shift_and_difference(ours, theirs):
    """Return the shift in pixels that best explains the difference, and the largest relative difference."""
    slopes = np.stack([slope.ravel() for slope in np.gradient(ours)], axis=1)
    shift = np.linalg.lstsq(slopes, (theirs - ours).ravel())[0]
    return np.linalg.norm(shift), np.abs(theirs - ours).max() / ours.max()


def assert_same_images(volume, views, theirs):
    ours = dpt.render(volume, views)
    assert ours.shape == theirs.shape and ours.max(axis=(1, 2)).min() > 0.3
    shift, difference = np.max(
        [shift_and_difference(*pair) for pair in zip(ours, theirs, strict=True)], axis=0
    )
    print(f"shift {shift:.1e} pixels, difference {difference:.1e}")
    assert shift < 0.05 and difference < 0.02


@pytest.fixture(scope="module")
def volume():
    return blobs(GridSpec((56, 64, 70), (0.9, 1.0, 1.1), (-29, -33, -28)))


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """A volume far from the origin and stored LAS, with its file."""
    made = blobs(GridSpec((56, 64, 70), (0.9, 1.0, 1.1), (-100, -190, -400), np.diag([1, -1, 1])))
    path = tmp_path_factory.mktemp("patient") / "blobs.nii"
    io.save_volume(made, path)
    return made, path


def test_the_measure_of_shift_sees_a_tenth_of_a_pixel(volume):
    scan = {"shape": SHAPE, "spacing_mm": PITCH, "parallel": True}
    views = [geometry.circular_views([20], offset_mm=(offset, 0), **scan)[0] for offset in (0, 0.17)]
    assert shift_and_difference(*dpt.render(volume, views))[0] == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_bright_voxel_is_centred_on_its_matrixs_projection(parallel):
    values = np.zeros((5, 6, 7), np.float32)
    values[1, 4, 2] = 1
    volume = dpt.Volume(values, GridSpec(values.shape, (2, 3, 2.5), (-1, -8, 3)), "per_mm")
    beam = {"parallel": True} if parallel else {"source_to_isocentre_mm": 900, "source_to_detector_mm": 1200}
    (view,) = geometry.circular_views([25], shape=(70, 90), spacing_mm=(0.3, 0.4), offset_mm=(3, -4), **beam)
    matrix = -1e-6 * geometry.view_to_matrix(view)
    imported = geometry.view_from_matrix(matrix, shape=(70, 90), spacing_mm=(0.3, 0.4), in_front_mm=(0, 0, 0))
    image = dpt.render(volume, imported, integration="cell_gauss")
    column, row, scale = matrix @ (3, 4, 5.5, 1)
    centre = (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()
    np.testing.assert_allclose(centre, (row / scale, column / scale), atol=0.02)


def test_turning_grid_and_view_by_30_degrees_keeps_the_image(volume):
    turn, grid = geometry.se3_exp([0, 0, 0, 0, 0, np.radians(30)])[:3, :3], volume.grid
    turned = dpt.Volume(
        volume.values, GridSpec(grid.shape, grid.spacing_mm, turn @ grid.origin_mm, turn), "per_mm"
    )
    before, after = (geometry.carm_view(angle, 10, shape=SHAPE, spacing_mm=PITCH) for angle in (5, 35))
    np.testing.assert_allclose(dpt.render(turned, after), dpt.render(volume, before), atol=1e-4)


def rtk_images(itk, volume, rtk_geometry, origin, pitch=PITCH):
    images = []
    blank = np.zeros((len(rtk_geometry.GetGantryAngles()), *SHAPE), np.float32)
    for values, first, steps in (
        (blank, (*origin, 0), (*pitch, 1)),
        (volume.values, volume.grid.origin_mm, volume.grid.spacing_mm),
    ):
        images.append(itk.image_from_array(values))
        images[-1].SetOrigin([float(number) for number in first])
        images[-1].SetSpacing([float(number) for number in steps])
    projector = itk.JosephForwardProjectionImageFilter[type(images[0]), type(images[0])].New()
    projector.SetInput(0, images[0])
    projector.SetInput(1, images[1])
    projector.SetGeometry(rtk_geometry)
    projector.Update()
    return itk.array_from_image(projector.GetOutput())


def rtk_reads(itk, path):
    reader = itk.ThreeDCircularProjectionGeometryXMLFileReader.New()
    reader.SetFilename(str(path))
    reader.GenerateOutputInformation()
    return reader.GetOutputObject()


@pytest.fixture(scope="module")
def itk():
    module = pytest.importorskip("itk")
    if not hasattr(module, "ThreeDCircularProjectionGeometry"):
        pytest.skip("itk-rtk is not installed")
    return module


@pytest.mark.parametrize("distance", [900.0, 0.0], ids=["cone", "parallel"])
def test_rtks_file_with_offsets_and_tilts_gives_rtks_image(itk, volume, tmp_path, distance):
    scan = itk.ThreeDCircularProjectionGeometry.New()
    for gantry, out_of_plane, in_plane in ((0, 0, 0), (37, 12, -21), (200, -65, 100)):
        scan.AddProjection(600.0, distance, gantry, 9.5, -6.25, out_of_plane, in_plane, 4.0, -7.0)
    writer = itk.ThreeDCircularProjectionGeometryXMLFileWriter.New()
    writer.SetFilename(str(tmp_path / "rtk.xml"))
    writer.SetObject(scan)
    writer.WriteFile()
    views = io.load_views(tmp_path / "rtk.xml", shape=SHAPE, spacing_mm=PITCH, detector_origin_mm=(-66, -40))
    assert_same_images(volume, views, rtk_images(itk, volume, scan, (-66, -40)))


def test_a_value_in_rtks_file_holds_until_it_is_stated_again(itk, tmp_path):
    path = tmp_path / "rtk.xml"
    path.write_text(
        RTK.replace("</Projection>", "</Projection><Projection><GantryAngle>0</GantryAngle>" + MATRIX_AT_0)
    )
    theirs = rtk_reads(itk, path).GetProjectionOffsetsX()[1]
    views = io.load_views(path, shape=SHAPE, spacing_mm=PITCH, detector_origin_mm=(0, 0))
    assert views[1].origin_mm[0] == theirs == -10.5


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_rtk_opens_our_file_and_gives_our_image(itk, volume, tmp_path, seed, parallel):
    view = random_view(seed, parallel=parallel)
    corner = view.origin_mm - 34.5 * 2.4 * np.array(view.u) - 22 * 3 * np.array(view.v)
    view = type(view)(view.direction if parallel else view.source_mm, corner, view.u, view.v, (2.4, 3), SHAPE)
    io.save_views(view, tmp_path / "ours.xml")
    theirs = rtk_images(itk, volume, rtk_reads(itk, tmp_path / "ours.xml"), (-34.5 * 2.4, -22 * 3), (2.4, 3))
    assert_same_images(volume, [view], theirs)


def test_nanodrrs_off_centre_camera_gives_nanodrrs_image_both_ways(patient):
    pytest.importorskip("nanodrr")
    import torch
    from nanodrr.camera import make_k_inv, make_rt_inv
    from nanodrr.data import Subject
    from nanodrr.drr import render

    volume, path = patient
    subject = Subject.from_filepath(path, convert_to_mu=False)
    turns, shifts = torch.tensor([[0.0, 0, 0], [35, -20, 10]]), torch.tensor([[0.0, 600, 0], [5, 640, -4]])
    camera = {
        "k_inv": make_k_inv(900.0, *PITCH, 9.5, -6.25, *SHAPE).expand(2, 3, 3),
        "rt_inv": make_rt_inv(turns, shifts, "AP", subject.isocenter),
        "sdd": torch.tensor([900.0, 900.0]),
        "height": SHAPE[0],
        "width": SHAPE[1],
    }
    assert_same_images(volume, geometry.views_from_nanodrr(**camera), render(subject, **camera)[:, 0].numpy())

    arm = {"isocentre_mm": volume.grid.centre_mm + 5, "shape": SHAPE, "spacing_mm": PITCH}
    views = [geometry.carm_view(40, 15, mirror=mirror, **arm) for mirror in (False, True)]
    exported = geometry.views_to_nanodrr(views)
    tensors = {name: torch.tensor(exported[name], dtype=torch.float32) for name in ("k_inv", "rt_inv", "sdd")}
    assert_same_images(volume, views, render(subject, **exported | tensors)[:, 0].numpy())


@pytest.mark.parametrize("orientation", ["AP", "PA", None])
@pytest.mark.parametrize("reverse", [True, False])
def test_diffdrrs_camera_has_diffdrrs_rays_and_image(patient, orientation, reverse):
    pytest.importorskip("diffdrr")
    import torch
    from diffdrr.data import read
    from diffdrr.drr import DRR
    from diffdrr.pose import convert

    volume, path = patient
    detector = {"sdd": 900.0, "height": 45, "width": 70, "delx": 1.7, "dely": 2.1, "x0": 9.5, "y0": -6.25}
    drr = DRR(read(path, orientation=orientation), reverse_x_axis=reverse, renderer="trilinear", **detector)
    shift = {"AP": [4.0, 600, -3], "PA": [4.0, -600, -3], None: [4.0, -3, -600]}[orientation]
    pose = convert(
        torch.tensor([[0.6, -0.3, 0.2]]),
        torch.tensor([shift]),
        parameterization="euler_angles",
        convention="ZXY",
    )
    frame = {"centre_mm": volume.grid.centre_mm, "orientation": orientation}
    views = geometry.views_from_diffdrr(pose.matrix, reverse_x_axis=reverse, **detector, **frame)
    targets = drr.detector(pose, None)[1].numpy().reshape(*SHAPE, 3) * (-1, -1, 1) + volume.grid.centre_mm
    np.testing.assert_allclose(views[0].pixel_centre(*np.indices(SHAPE)), targets, atol=1e-3)
    # DiffDRR scales the values to a largest of 1.
    assert_same_images(volume, views, drr(pose)[:, 0].numpy() * volume.values.max())
    assert_same_rays(
        geometry.views_from_diffdrr(**geometry.views_to_diffdrr(views, **frame), **frame), views, 1e-3
    )


@pytest.mark.parametrize("mirrored", [False, True])
def test_rtk_opens_our_cylinder_and_gives_our_image(itk, volume, tmp_path, mirrored):
    distances = {"source_to_isocentre_mm": 150, "source_to_detector_mm": 260, "detector_radius_mm": 110}
    (view,) = geometry.circular_views(
        [35], shape=SHAPE, spacing_mm=PITCH, offset_mm=(9, -4), isocentre_mm=(6, 3, -2), **distances
    )
    if mirrored:
        view = replace(view, origin_mm=view.pixel_centre(SHAPE[0] - 1, 0), v=np.negative(view.v))
    io.save_views(view, tmp_path / "ours.xml")
    theirs = rtk_images(itk, volume, rtk_reads(itk, tmp_path / "ours.xml"), (-34.5 * 1.7, -22 * 2.1))
    assert_same_images(volume, [view], theirs)
