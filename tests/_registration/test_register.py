"""Registration finds poses that are known."""

import numpy as np
import pytest
import warp as wp
from scipy.stats import chi2
from support.registration import chest, error_mm, moved, two_views, xray

import dpt
from dpt._registration.anatomy import Anatomy
from dpt._registration.targets import Target
from dpt.geometry import ParallelGeometry, carm_view, circular_views, se3_log
from dpt.io import load_radiograph
from dpt.volumes import GridSpec, Volume

LOCAL = {"search_deg": 0, "search_mm": 0}


@pytest.fixture(scope="module")
def scene():
    views, truth = two_views(chest()), moved(chest(), (3, -2, 4), (5, -4, 6))
    return [xray(chest(), view, truth) for view in views], views, truth


@pytest.mark.parametrize(("degrees", "mm"), [((30, -30, 30), (50, -50, 50)), ((-28, 10, -25), (-45, 50, 20))])
@pytest.mark.parametrize(("count", "limit_mm"), [(2, 0.5), (1, 2.0)])
def test_a_far_start_ends_at_the_truth(scene, degrees, mm, count, limit_mm):
    images, views, truth = scene
    result = dpt.register(chest(), images[:count], views[:count], initial=truth @ moved(chest(), degrees, mm))
    assert result.trusted, result.reason
    assert error_mm(chest(), result.pose, truth) < limit_mm
    assert len(result.similarity) == count


def test_the_covariance_is_in_the_volumes_own_frame_and_holds_the_truth(scene):
    images, views, truth = scene
    result = dpt.register(chest(), np.array(images), views, view_errors=dpt.ViewErrors(distances=0))
    miss = se3_log(np.linalg.inv(result.pose) @ truth)
    assert miss @ np.linalg.solve(result.covariance, miss) < chi2.ppf(0.999, 6)
    # The origin is 500 mm from the anatomy, so only the right cross terms keep its spread small.
    moves = np.hstack([np.eye(3), np.cross(np.eye(3), chest().grid.centre_mm).T])
    assert np.sqrt(np.trace(moves @ result.covariance @ moves.T)) < 1.2 * result.uncertainty_mm < 0.6


def test_all_rotations_can_be_searched(scene):
    images, views, truth = scene
    result = dpt.register(chest(), images, views, initial=moved(chest(), (0, 90, 180), 0), search_deg=180)
    assert result.trusted and error_mm(chest(), result.pose, truth) < 0.5


def test_views_may_differ_in_shape_pitch_and_beam(scene):
    truth, centre = scene[2], chest().grid.centre_mm
    views = [
        carm_view(20, isocentre_mm=centre, shape=(70, 150), spacing_mm=(2.5, 5), mirror=True),
        ParallelGeometry(
            (1, 0, 0), centre + np.array([0, -180, 180]), (0, 1, 0), (0, 0, -1), (4, 4), (90, 91)
        ),
    ]
    result = dpt.register(chest(), [xray(chest(), view, truth) for view in views], views)
    assert result.trusted and error_mm(chest(), result.pose, truth) < 0.5


def test_where_a_projector_ends_the_volume_does_not_move_the_depth(scene):
    _, views, truth = scene
    shorter = chest().values.copy()
    shorter[[0, -1]] = (shorter[[0, -1]] - 1000) / 2
    image = dpt.render(Volume(shorter, chest().grid, "hu"), views[0], truth)
    assert error_mm(chest(), dpt.register(chest(), image, views[0]).pose, truth) < 1.5


def test_masked_pixels_may_hold_anything(scene):
    images, views, truth = scene
    masks = np.ones((2, 96, 96), bool)
    masks[:, 30:60, :50] = False
    poses = [
        dpt.register(chest(), np.where(masks, images, filling), views, masks=masks).pose
        for filling in (np.nan, 1e6)
    ]
    np.testing.assert_array_equal(*poses)
    assert error_mm(chest(), poses[0], truth) < 0.5


def test_a_collimator_needs_no_mask(scene):
    images, views, truth = scene
    inside = np.hypot(*(np.indices((96, 96)) - 47.5)) < 36
    result = dpt.register(
        chest(), np.where(inside, images, 9), views, initial=moved(chest(), (15, 15, -15), 30)
    )
    assert result.trusted and error_mm(chest(), result.pose, truth) < 0.5


@pytest.mark.parametrize(("units", "gain", "offset"), [("unknown", 3.0, 5000), ("per_mm", 2e-5, 0.02)])
def test_the_volume_need_not_be_in_hu(scene, units, gain, offset):
    images, views, truth = scene
    result = dpt.register(Volume(chest().values * gain + offset, chest().grid, units), images, views)
    assert result.trusted and error_mm(chest(), result.pose, truth) < 0.5


def test_bones_chosen_by_label_register_in_images_of_the_whole_body():
    ct = dpt.io.load_demo_ct()
    views, truth = two_views(ct, 160), moved(ct, (4, -6, 5), (10, -12, 8))
    bones = ct.select(Volume(ct.values > 150, ct.grid, "unknown"), 1)
    result = dpt.register(bones, dpt.render(ct, views, truth), views)
    assert result.trusted and error_mm(ct, result.pose, truth) < 0.5


def test_the_scale_of_the_scene_does_not_matter(scene):
    images, views, truth = scene
    grid = chest().grid
    mouse = Volume(
        chest().values,
        GridSpec(grid.shape, np.divide(grid.spacing_mm, 20), np.divide(grid.origin_mm, 20)),
        "hu",
    )
    small = [
        type(v)(
            np.divide(v.source_mm, 20),
            np.divide(v.origin_mm, 20),
            v.u,
            v.v,
            np.divide(v.spacing_mm, 20),
            v.shape,
        )
        for v in views
    ]
    pose = dpt.register(mouse, images, small, initial=moved(mouse, (20, -20, 10), 2)).pose
    pose[:3, 3] *= 20
    assert error_mm(chest(), pose, truth) < 0.5


def test_a_sequence_follows_the_anatomy_and_searches_only_when_it_must(scene):
    views, stages = scene[1], []
    truths = [
        moved(chest(), (0, 0, turn), (shift, 0, 0)) for turn, shift in ((20, 0), (23, 4), (26, 8), (50, -35))
    ]
    frames = [[xray(chest(), view, truth) for view in views] for truth in truths]
    frames.insert(2, np.random.default_rng(0).random((2, 96, 96)))
    results, searched = [], []
    for result in dpt.register_sequence(chest(), iter(frames), views, callback=stages.append):
        results.append(result)
        searched.append("searching" in stages)
        stages.clear()
    assert [result.trusted for result in results] == [True, True, False, True, True]
    assert searched[:4] == [True, False, True, False]
    del results[2]
    assert max(error_mm(chest(), r.pose, truth) for r, truth in zip(results, truths, strict=True)) < 0.5


def test_the_gpu_kernels_find_the_same_pose(scene):
    images, views, truth = scene
    poses = [
        dpt.register(chest(), images, views, initial=truth, backend=name, **LOCAL).pose
        for name in ("simd", "portable")
    ]
    assert error_mm(chest(), *poses) < 0.05


def test_binning_moves_neither_a_volume_nor_an_image():
    values = np.zeros((21, 30, 37), np.float32)
    values[5:13, 9:17, 11:27] = 1
    grid = GridSpec(values.shape, (1, 1, 2), (100, -50, 7), (0, 1, 0, 1, 0, 0, 0, 0.3, 1))
    field = Anatomy(Volume(values, grid, "per_mm"), wp.get_device("cpu")).volume_at(4, np.zeros(3))
    middle = np.average(np.indices(field.grid.shape)[::-1].reshape(3, -1), axis=1, weights=field.mu.numpy())
    assert field.grid.spacing_mm == (4, 4, 4)
    np.testing.assert_allclose(field.grid.affine @ [*middle, 1], grid.affine @ [18.5, 12.5, 8.5, 1])

    view = carm_view(shape=(75, 98))
    height = np.float32(view.pixel_centre(*np.indices(view.shape)) @ (1, 0, 2))
    binned = Target(height, np.ones_like(height), view).downsample(np.array([1, 0.75]), 3, 1.0)
    expected = binned.view.pixel_centre(*np.indices(binned.view.shape)) @ (1, 0, 2)
    np.testing.assert_allclose(binned.image[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-3)


def test_a_real_radius_has_one_pose_in_two_views_and_no_depth_in_one(data):
    folder = data / "xray" / "wrist_biplane"
    bone = dpt.load_volume(folder / "rad_dcm_cropped.tif", spacing_mm=(0.39625, 0.39625, 0.625))
    cameras = [
        load_radiograph(
            folder / f"xr_rad_uln_cam0{n}_UND.0002.tif",
            geometry=folder / f"xr_calib_wrist_cam0{n}.txt",
            source_to_detector_mm=1500,
        )
        for n in (1, 2)
    ]
    images, views = [c.depths[0] for c in cameras], [c.views[0] for c in cameras]
    starts = [
        moved(bone, (-90, turn, 0), (120, y, 75) - bone.grid.centre_mm)
        for turn, y in ((195, 155), (230, 165))
    ]
    first, second = (dpt.register(bone, images, views, initial=start) for start in starts)
    assert first.trusted and second.trusted
    assert error_mm(bone, first.pose, second.pose) < 0.1
    assert "add a view" in dpt.register(bone, images[1], views[1], initial=first.pose, **LOCAL).reason


def test_a_far_start_ends_at_the_truth_on_cylindrical_detectors():
    distances = {"source_to_isocentre_mm": 570, "source_to_detector_mm": 1040, "detector_radius_mm": 1040}
    views = circular_views(
        [10, 85], shape=(96, 140), spacing_mm=(6, 6.5), isocentre_mm=chest().grid.centre_mm, **distances
    )
    truth = moved(chest(), (3, -2, 4), (25, -4, 6))
    images = [xray(chest(), view, truth) for view in views]
    result = dpt.register(
        chest(), images, views, initial=truth @ moved(chest(), (20, -15, 20), (-40, 40, 30))
    )
    assert result.trusted and error_mm(chest(), result.pose, truth) < 0.5
