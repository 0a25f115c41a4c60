"""The pose is that of the bone, whatever the organs have done."""

from dataclasses import replace

import numpy as np
import pytest
import warp as wp
from matplotlib.figure import Figure
from scipy.ndimage import binary_dilation
from support.registration import error_mm, moved, two_views, xray

import dpt
from dpt._registration.anatomy import Anatomy
from dpt._registration.bone import find_bone
from dpt.geometry import carm_view
from dpt.volumes import GridSpec, Volume

# The organs move by ten slices, which is about the height of a vertebra.
SHIFT_MM = (0, 0, 25)


@pytest.fixture(scope="module")
def scene():
    """The CT, and an image of the same skeleton among organs that have moved."""
    ct = dpt.io.load_demo_ct()
    bone = np.maximum(ct.values - 40, 0) * binary_dilation(ct.values > 250)
    soft = ct.values - bone
    later = replace(ct, values=bone + soft[np.maximum(np.arange(len(soft)) - 10, 0)])
    view = two_views(ct, 160)[0]
    return ct, xray(later, view), view


def test_the_pose_follows_the_bone_from_a_start_that_suits_the_organs(scene):
    ct, image, view = scene
    start = moved(ct, (0, 0, 0), SHIFT_MM)
    result = dpt.register(ct, image, view, initial=start)
    assert result.trusted and result.matched == "bone"
    assert error_mm(ct, result.pose, np.eye(4)) < 3
    assert "the soft tissue lies 2" in result.reason

    everything = dpt.register(ct, image, view, initial=start, match="all", search_deg=0, search_mm=0)
    assert everything.matched == "all" and error_mm(ct, everything.pose, start) < 3


@pytest.mark.parametrize("search", [(0, 0), (3, 5)])
def test_a_narrow_search_does_not_make_the_next_vertebra_trusted(scene, search):
    ct, image, view = scene
    narrow = {"search_deg": search[0], "search_mm": search[1]}
    result = dpt.register(ct, image, view, initial=moved(ct, (0, 0, 0), SHIFT_MM), **narrow)
    assert not result.trusted or error_mm(ct, result.pose, np.eye(4)) < 3
    assert "narrow" not in result.reason


def test_a_thin_slab_is_found_in_an_image_of_the_whole_chest_and_not_in_noise(scene):
    ct, view = scene[0], two_views(scene[0], 200)[0]
    image = xray(ct, view)
    grid = GridSpec(
        (20, 128, 128), ct.grid.spacing_mm, ct.grid.affine[:3] @ [0, 0, 60, 1], ct.grid.orientation
    )
    slab, near = Volume(ct.values[60:80], grid, "hu"), {"search_deg": 10, "search_mm": 20}
    result = dpt.register(slab, image, view, initial=moved(slab, (7, -8, 6), (12, 0, -14)), **near)
    points = (grid.corners_mm + grid.centre_mm) / 2
    placed = points @ result.pose[:3, :3].T + result.pose[:3, 3]
    assert result.trusted and np.abs(view.project(placed) - view.project(points)).max() < 1
    noise = np.random.default_rng(0).random(view.shape)
    assert not dpt.register(slab, noise, view, search_deg=2, search_mm=10).trusted


def phantom():
    """A body of water with a bony tube on the left and a vessel full of contrast on the right, on a couch."""
    z, y, x = (np.indices((30, 80, 80)) - np.reshape((14.5, 39.5, 39.5), (3, 1, 1, 1))) * 2
    hu = np.where(np.hypot(x, y) < 55, 0.0, -1000)
    hu[np.hypot(x - 25, y) < 13] = 300
    hu[(np.abs(np.hypot(x + 25, y) - 10) < 2) & (np.abs(z) < 20)] = 900
    hu[np.abs(y - 68) < 2] = 900
    return Volume(hu, GridSpec(hu.shape, (2, 2, 2), (-79, -79, -29)), "hu")


def test_contrast_agent_and_a_couch_are_not_bone():
    points = find_bone(Anatomy(phantom(), wp.get_device("cpu"))).points
    assert np.mean(np.hypot(points[:, 0] + 25, points[:, 1]) < 18) > 0.95


def sharper_shares(ct, places):
    """The shares of the sharper bone that lie within 12 mm of some lines along z."""
    bone = find_bone(Anatomy(ct, wp.get_device("cpu"))).sharper.as_volume(2)
    y, x = np.indices(bone.grid.shape[1:]) * 2 + np.reshape(bone.grid.origin_mm[1::-1], (2, 1, 1))
    return [bone.values[:, np.hypot(x - a, y - b) < 12].sum() / bone.values.sum() for a, b in places]


def test_a_narrow_vein_of_undiluted_agent_is_not_bone_unless_the_scan_has_no_agent():
    hu = phantom().values.copy()
    hu[:, 18:22, 38:42] = 1500
    hu[:, 28:52, 22:32][hu[:, 28:52, 22:32] == 900] = 700
    places = [(0, -40), (25, 0)]
    assert max(sharper_shares(replace(phantom(), values=hu), places)) < 0.02
    assert sharper_shares(replace(phantom(), values=np.where(hu == 300, 0, hu)), places)[0] > 0.3


def test_solid_bone_is_kept():
    hu = np.select([phantom().values == 300, phantom().values == 900], [1000, 0], phantom().values)
    assert sharper_shares(replace(phantom(), values=hu), [(25, 0)])[0] > 0.6


@pytest.mark.parametrize("change", [{"units": "per_mm"}, {"values": np.minimum(phantom().values, 100)}])
def test_there_is_no_bone_without_hu_or_without_dense_voxels(change):
    assert find_bone(Anatomy(replace(phantom(), **change), wp.get_device("cpu"))) is None


def test_the_overlay_draws_the_edges_that_are_matched():
    view = carm_view(shape=(96, 96), spacing_mm=(3, 3))
    image, shares = dpt.render(phantom(), view), {}
    for match in ("bone", "all"):
        (layer,) = dpt.plot.overlay(phantom(), image, view, ax=Figure().subplots(), match=match)
        drawn = np.asarray(layer.get_array())[..., 3]
        shares[match] = drawn.shape[1] / 96
    # The picture is cut to what is drawn, and the tube is a quarter as wide as the body.
    assert shares["bone"] < 0.5 < shares["all"]
