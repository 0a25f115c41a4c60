"""Several bodies, and the table of a sequence."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from support.registration import error_mm, moved, pebble, shadows, two_views

import dpt
from dpt.contracts import ContractError
from dpt.geometry import carm_view

BODIES = {"left": pebble(0, (-12, 0, 0)), "right": pebble(1, (12, 0, 0), (8, 6, 12))}
VOLUMES = list(BODIES.values())
# In the second view, one is behind the other.
VIEWS = two_views(VOLUMES[0], 72, 100)
NEAR = {"search_deg": 10, "search_mm": 5}


def poses_at(bend_deg):
    both = moved(VOLUMES[0], (4, -3, 6), (1, 2, -2))
    return [both, both @ moved(VOLUMES[1], (bend_deg, 0, 0), (1, 0, 0))]


def test_bodies_that_hide_each_other_are_found_more_exactly_together():
    truths = poses_at(12)
    images = shadows(VOLUMES, VIEWS, truths)
    results = dpt.register_bodies(VOLUMES, images, VIEWS, **NEAR)
    for volume, result, truth in zip(VOLUMES, results, truths, strict=True):
        assert result.trusted and error_mm(volume, result.pose, truth) < 0.3
    alone = dpt.register(VOLUMES[1], images, VIEWS, **NEAR)
    assert results[1].similarity[1] > alone.similarity[1] + 0.1


def test_a_faint_part_keeps_its_place_in_an_assembly_though_its_twin_is_in_the_image():
    """The twin is stronger and in range, so without the assembly it is the better answer."""
    faint, twin = pebble(2, (18, 0, 12), (5, 5, 6)), moved(VOLUMES[0], (0, 0, 0), (0, 0, -24))
    images = shadows([VOLUMES[0], replace(faint, values=0.3 * faint.values)], VIEWS, [np.eye(4)] * 2)
    images += 0.35 * dpt.render(faint, VIEWS, twin) + np.random.default_rng(1).normal(0, 0.03, images.shape)
    result = dpt.register_bodies([VOLUMES[0], faint], images, VIEWS, search_deg=5, search_mm=40)[1]
    assert np.linalg.norm((result.pose - np.eye(4)) @ (18, 0, 12, 1)) < 2


def test_two_bodies_cannot_take_the_same_place():
    twins, truth = [VOLUMES[0]] * 2, poses_at(0)[0]
    results = dpt.register_bodies(twins, shadows(twins[:1], VIEWS, [truth]), VIEWS, **NEAR)
    assert sum(result.trusted for result in results) < 2


def test_a_sequence_gives_joint_angles_and_a_blank_frame_is_one_untrusted_row():
    frames = [shadows(VOLUMES, VIEWS, poses_at(bend), bend) for bend in (3, 6, 9)]
    frames.insert(2, np.zeros_like(frames[0]))
    results = list(dpt.register_sequence(VOLUMES, frames, VIEWS, **NEAR))
    assert "blank" in results[2][0].reason
    table = dpt.pose_table(results, BODIES, joints=[("left", "right")])
    trusted = table["left/right.trusted"]
    assert trusted.tolist() == [True, True, False, True]
    np.testing.assert_allclose(table["left/right.rx_deg"][trusted], (3, 6, 9), atol=0.7)
    np.testing.assert_allclose(table["left/right.ry_deg"][trusted], 0, atol=0.7)
    centre = [table[f"left.{axis}_mm"][0] for axis in "xyz"]
    np.testing.assert_allclose(centre, poses_at(0)[0][:3] @ (-12, 0, 0, 1), atol=0.7)

    lines = dpt.plot.poses(table, ax=Figure().subplots(5))
    np.testing.assert_allclose(lines[-3].get_ydata(), (3, 6, np.nan, 9), atol=0.7)
    with pytest.raises(ContractError, match="a pair from left, right"):
        dpt.pose_table(results, BODIES, joints=[("left", "middle")])


@pytest.mark.parametrize(
    ("volumes", "initial", "message"),
    [
        ([], None, "volumes is empty"),
        (VOLUMES[0], None, "a dpt.Volume for each body"),
        (VOLUMES, [np.eye(4)] * 3, "3 starts for 2 bodies"),
        (VOLUMES, dpt.PickedPoints([0, 0, 0], np.ones((2, 1, 2))), "a start for each body"),
    ],
)
def test_bad_bodies_are_refused_by_name(volumes, initial, message):
    with pytest.raises(ContractError, match=message):
        dpt.register_bodies(volumes, np.ones((2, 72, 72)), VIEWS, initial=initial)


def test_a_body_outside_the_field_is_untrusted_and_a_start_outside_it_is_named():
    narrow = [carm_view(a, isocentre_mm=(-12, 0, 0), shape=(48, 48), spacing_mm=(0.7, 0.7)) for a in (0, 20)]
    images = shadows(VOLUMES, narrow, [np.eye(4)] * 2)
    results = dpt.register_bodies(VOLUMES, images, narrow, search_deg=2, search_mm=2)
    assert [result.trusted for result in results] == [True, False]
    with pytest.raises(ContractError, match="view 0 misses body 1"):
        dpt.register_bodies(VOLUMES, images, narrow, initial=[np.eye(4), moved(VOLUMES[1], (0, 0, 0), 200)])
