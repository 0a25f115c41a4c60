"""Starts that are no pose."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.registration import error_mm, moved, pebble, shadows, two_views

import dpt
from dpt._registration.search import all_rotations
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume

VIEWS = two_views(pebble(0), 56, 70)
# The scanner's origin is far from the bone, and from the views.
BONE = Volume(pebble(0).values, GridSpec(pebble(0).grid.shape, (1.5,) * 3, (400, -300, 900)), "per_mm")
TRUTH = moved(BONE, (130, -50, 100), (4, -3, 5) - BONE.grid.centre_mm)
POINTS = BONE.grid.centre_mm + np.array([(8, 0, 0), (0, 6, 4), (-3, 0, -12), (0, -6, 9)])


def pixels_of(points, pose=TRUTH):
    return np.array([view.project(points @ pose[:3, :3].T + pose[:3, 3]) for view in VIEWS])


@pytest.fixture(scope="module")
def images():
    return shadows([BONE], VIEWS, [TRUTH])


def test_two_views_need_no_start(images):
    result = dpt.register(BONE, images, VIEWS, initial="anywhere")
    assert result.trusted and error_mm(BONE, result.pose, TRUTH) < 0.3


def test_one_view_needs_no_start_to_place_the_bone_across_its_beam(images):
    result = dpt.register(BONE, images[0], VIEWS[0], initial="anywhere")
    assert np.abs(pixels_of(POINTS, result.pose) - pixels_of(POINTS))[0].max() < 0.5


def test_a_long_bone_whose_shaft_matches_at_any_roll_is_found():
    z, y, x = np.indices((80, 20, 20)) - np.reshape((39.5, 9.5, 9.5), (3, 1, 1, 1))
    values = np.clip(1.5 - np.abs(np.hypot(x, y) - 4), 0, 1) * (np.abs(z) < 38)
    for place in ((5, 0, 33), (-1, 5, 25), (-4, -3, -33)):
        values = np.maximum(
            values, np.clip(4.5 - np.linalg.norm(np.stack([x, y, z], -1) - place, axis=-1), 0, 1)
        )
    bone = Volume(0.04 * values, GridSpec(values.shape, (1, 1, 1), (-9.5, -9.5, -39.5)), "per_mm")
    views, truth = two_views(bone, 96, 150), moved(bone, (20, -15, 140), (3, -2, 4))
    result = dpt.register(bone, shadows([bone], views, [truth]), views, initial="anywhere")
    assert result.trusted and error_mm(bone, result.pose, truth) < 0.3


def test_roughly_a_lateral_is_a_start():
    truth = moved(BONE, (15, -10, 70), -BONE.grid.centre_mm)
    result = dpt.register(BONE, shadows([BONE], VIEWS, [truth]), VIEWS, initial="lateral")
    assert result.trusted and error_mm(BONE, result.pose, truth) < 0.3


def test_roughly_picked_points_are_a_start_and_some_may_be_hidden(images):
    pixels = pixels_of(POINTS) + np.random.default_rng(0).normal(0, 1, (2, 4, 2))
    pixels[1, 2] = np.nan
    result = dpt.register(BONE, images, VIEWS, initial=dpt.PickedPoints(POINTS, pixels))
    assert result.trusted and error_mm(BONE, result.pose, TRUTH) < 0.3


@pytest.mark.parametrize("levers", [(1, 1, 1), (1, 30, 30)])
def test_no_rotation_is_far_from_the_lattice(levers):
    """Far is measured by how far the anatomy moves, so a long bone may be turned more about its own axis."""
    lattice = Rotation.from_matrix(all_rotations(np.diag([1, 1, 1, *levers]), 21))
    for rotation in Rotation.random(30, rng=0):
        turns = (lattice.inv() * rotation).as_rotvec(degrees=True)
        assert np.sqrt(np.square(turns) @ levers / max(levers)).min() < 19


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ("somewhere", "anywhere"),
        (dpt.PickedPoints(POINTS, np.zeros((4, 2))), r"\(2, 4, 2\) is needed"),
        (dpt.PickedPoints(POINTS, np.full((2, 4, 2), np.nan)), "at least one picked point"),
        (dpt.PickedPoints(POINTS, np.full((2, 4, 2), 80)), "outside its image"),
        (dpt.PickedPoints(POINTS[:, :2], np.zeros((2, 4, 2))), r"\(points, 3\)"),
    ],
)
def test_a_bad_start_is_refused_by_name(images, initial, message):
    with pytest.raises(ContractError, match=message):
        dpt.register(BONE, images, VIEWS, initial=initial)
