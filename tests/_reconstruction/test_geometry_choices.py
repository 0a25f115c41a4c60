from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.scans import CONE, MU, ball_depths, distances_from, moved_views

import dpt
from dpt._reconstruction.field_of_view import grid_for
from dpt.contracts import ContractError
from dpt.geometry import circular_views, helical_views
from dpt.io import load_scan

BEAMS = [CONE, {"parallel": True}]
FULL = 4.0 * np.arange(90)


def shifted_scan(angles, beam, shift):
    """Return noisy depths whose axis is `shift` columns from where the returned views have it."""
    detector = {"shape": (6, 128), "spacing_mm": (0.5, 0.5), **beam}
    true = circular_views(angles, offset_mm=(-0.5 * shift, 0), **detector)
    depths = ball_depths(true, (2, -1, 0), 12) + ball_depths(true, (5, 3, 0), 3)
    return (
        depths + np.random.default_rng(0).normal(0, 0.01, depths.shape),
        circular_views(angles, **detector),
        true,
    )


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize("angles", [FULL, -12.0 * np.arange(30), 2.1 * np.arange(100), 2.0 * np.arange(90)])
@pytest.mark.parametrize("shift", [5.3, -30.6])
def test_the_axis_is_found_to_a_fifth_of_a_pixel(beam, angles, shift):
    depths, views, true = shifted_scan(angles, beam, shift)
    axis = dpt.find_axis(depths, views)
    assert axis.shift_pixels == pytest.approx(shift, abs=0.2)
    assert axis.column == pytest.approx(63.5 + shift, abs=0.2)
    np.testing.assert_allclose([v.origin_mm for v in axis.views], [v.origin_mm for v in true], atol=0.1)


@pytest.mark.parametrize("beam", BEAMS)
def test_the_axis_is_found_near_the_edge_of_a_detector_on_its_side(beam):
    depths, views, _ = shifted_scan(FULL, beam, 50.2)
    sideways = [replace(v, u=v.v, v=v.u, shape=v.shape[::-1]) for v in views]
    assert dpt.find_axis(depths.swapaxes(1, 2), sideways).shift_pixels == pytest.approx(50.2, abs=0.2)


@pytest.mark.parametrize("beam", BEAMS)
def test_no_axis_is_guessed_from_too_short_an_arc_or_from_nothing(beam):
    depths, views, _ = shifted_scan(FULL, beam, 3)
    noise = np.random.default_rng(0).normal(size=depths.shape)
    for images, count in ((depths, 25), (noise, 90), (np.ones_like(depths), 90)):
        with pytest.raises(ContractError, match="axis was not found"):
            dpt.find_axis(images[:count], views[:count])


def test_the_tooth_s_axis_is_at_column_296_and_its_counts_reconstruct(data):
    scan = load_scan(data / "scans" / "tooth.h5")
    axis = dpt.find_axis(scan.depths, scan.views)
    assert axis.column == pytest.approx(296, abs=1)
    grid = grid_for(axis.views, voxel_mm=2, sizes=(200, 200, 1))
    filtered = dpt.reconstruct(scan.depths, axis.views, grid, filter="hann")
    photons = {"counts": scan.counts, "open_beam": scan.open_beam}
    likeliest = dpt.reconstruct(None, axis.views, grid, method="poisson", iterations=6, **photons)
    assert np.corrcoef(filtered.values.ravel(), likeliest.values.ravel())[0, 1] > 0.98


def test_a_circle_gets_the_detector_s_size_at_the_axis():
    grid = grid_for(
        circular_views(FULL, shape=(20, 50), spacing_mm=(0.8, 1.6), isocentre_mm=(5, 6, 7), **CONE)
    )
    assert grid.shape == (20, 50, 50)
    np.testing.assert_allclose(grid.spacing_mm, (0.5, 0.5, 1))
    np.testing.assert_allclose(grid.centre_mm, (5, 6, 7))
    np.testing.assert_array_equal(grid.orientation, np.eye(3).ravel())


@pytest.mark.parametrize("beam", BEAMS)
def test_an_offset_detector_gets_the_circle_of_its_long_side(beam):
    views = circular_views(FULL, shape=(1, 50), spacing_mm=(1, 1), offset_mm=(20, 0), **beam)
    assert grid_for(views).shape == (1, 90, 90)
    assert grid_for(views, voxel_mm=0.125).shape[0] == 1


@pytest.mark.parametrize("rows", [1, 48])
@pytest.mark.parametrize("turn", [(np.pi / 2, 0, 0), (0.5, 0.3, 0)])
def test_the_chosen_grid_holds_the_object_whatever_the_axis(rows, turn):
    views = circular_views(FULL, shape=(rows, 48), spacing_mm=(1, 1), **CONE)
    views = moved_views(views, Rotation.from_rotvec(turn).as_matrix(), (30, 0, -10))
    volume = dpt.reconstruct(ball_depths(views, (30, 0, -10), 12), views)
    assert sorted(volume.grid.shape) == [rows, 48, 48]
    np.testing.assert_allclose(volume.values[distances_from(volume.grid, (30, 0, -10)) < 10], MU, rtol=0.03)


def test_a_helix_gets_its_whole_length():
    grid = grid_for(
        helical_views(8.0 * np.arange(91), rise_per_turn_mm=20, shape=(8, 48), spacing_mm=(1.6, 1.6), **CONE)
    )
    np.testing.assert_allclose(grid.shape, (48, 48, 48), atol=1)
    np.testing.assert_allclose(grid.centre_mm, 0, atol=0.1)


def test_one_view_gives_no_grid():
    with pytest.raises(ContractError, match="no grid can be chosen"):
        grid_for(circular_views([0], shape=(8, 8), spacing_mm=(1, 1), **CONE))
