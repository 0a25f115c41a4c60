"""Reconstruction from cylindrical detectors, against the chords through a ball."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.scans import MU, ball_depths, centred_grid, distances_from, moved_views

import dpt
from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.rebinning import Rebinning
from dpt.contracts import ContractError
from dpt.geometry import circular_views

# A fan of 49 degrees, as in a medical scanner. The ball is far enough out for the curve to matter.
SCANNER = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 180, "spacing_mm": (1.6, 1.6)}
CENTRE, RADIUS = np.array([22.0, -12.0, 1.0]), 11
GRID = centred_grid((12, 56, 56), 1.4)
TURN = np.arange(0, 360, 3)


def scan(angles=TURN, radius=180, shape=(40, 96), **changes):
    return circular_views(angles, shape=shape, detector_radius_mm=radius, **SCANNER | changes)


def assert_holds_the_ball(volume, centre=CENTRE, tolerance=0.02):
    distances = distances_from(volume.grid, centre)
    error = np.abs(volume.values[distances < RADIUS - 3] / MU - 1).max()
    print(f"largest error {error:.2%}")
    assert error < tolerance
    assert np.abs(volume.values[np.abs(distances - RADIUS - 3.5) < 1]).mean() < 0.03 * MU


SCANS = {
    "centred on the source": lambda: scan(),
    "centred beyond the source": lambda: scan(radius=400),
    "centred on the isocentre": lambda: scan(radius=80),
    "short": lambda: scan(np.arange(0, -236, -2)),
    "offset": lambda: scan(np.arange(0, 360, 2), shape=(40, 64), offset_mm=(28, 0)),
    "a flying focal spot": lambda: [
        replace(view, source_mm=view.source_mm + (-1) ** index * 0.5 * view._across)
        for index, view in enumerate(scan())
    ],
}


@pytest.mark.parametrize("kind", SCANS)
def test_fdk_holds_a_ball_within_2_percent(kind):
    views = SCANS[kind]()
    assert_holds_the_ball(dpt.reconstruct(ball_depths(views, CENTRE, RADIUS), views, GRID))


def test_the_same_images_taken_as_flat_miss_the_ball():
    volume = dpt.reconstruct(ball_depths(scan(radius=80), CENTRE, RADIUS), scan(radius=None), GRID)
    with pytest.raises(AssertionError):
        assert_holds_the_ball(volume)


def test_a_tilted_fan_beam_gets_one_slice_at_the_detectors_resolution():
    turn = Rotation.from_rotvec([0.4, -0.7, 0.2]).as_matrix()
    views, centre = moved_views(scan(shape=(1, 96)), turn, (5, 6, 7)), turn @ (22, -12, 0) + (5, 6, 7)
    volume = dpt.reconstruct(ball_depths(views, centre, RADIUS), views)
    assert min(volume.grid.shape) == 1
    np.testing.assert_allclose(volume.grid.spacing_mm, 1.6 / 1.8, rtol=0.01)
    assert_holds_the_ball(volume, centre)


def test_rebinned_images_are_those_of_the_flat_views_whichever_part_is_read():
    def blob(views):
        starts, rays = np.array([view.rays(*np.indices(view.shape)) for view in views]).swapaxes(0, 1)
        misses = np.sum(np.cross(starts - (25, -12, 9), rays) ** 2, -1) / np.sum(rays**2, -1)
        return np.exp(-misses / 128)

    views = scan(np.arange(0, 360, 40), radius=130, offset_mm=(5, -8))
    rebinning = Rebinning(views)
    flat = rebinning.wrap(blob(views))
    whole = flat[:]
    assert np.abs(whole - blob(rebinning.views))[:, 1:-1, 1:-1].max() < 0.005
    for part in (np.s_[1::3, :3], np.s_[2:4, 17:30], np.s_[:, 39:, 5:50]):
        np.testing.assert_array_equal(flat[part], whole[part])


@pytest.mark.parametrize("method", ["cgls", "sart"])
def test_solvers_see_behind_a_virtual_cylinder_at_the_axis(method):
    grid, means = centred_grid((14, 32, 32), 2.4), []
    for radius in (100, None):
        views = scan(TURN[::3], radius, (16, 48), source_to_detector_mm=100, spacing_mm=(1.8, 2))
        volume = dpt.reconstruct(ball_depths(views, CENTRE, RADIUS), views, grid, method=method)
        means.append(volume.values[distances_from(grid, CENTRE) < RADIUS - 3].mean())
    # Such coarse voxels ring inside the ball's edge, by as much with a flat detector.
    assert means[0] == pytest.approx(means[1], rel=0.005) and means[0] == pytest.approx(MU, rel=0.04)


@pytest.mark.parametrize("radius", [180, 80])
def test_the_axis_is_found_along_the_arc(radius):
    true = scan(radius=radius, shape=(4, 96), offset_mm=(-6.3 * 1.6, 0))
    found = dpt.find_axis(ball_depths(true, (15, -8, 0), RADIUS), scan(radius=radius, shape=(4, 96)))
    assert found.column == pytest.approx(47.5 + 6.3, abs=0.1)
    np.testing.assert_allclose(
        found.views[7].pixel_centre(0, [0, 95]), true[7].pixel_centre(0, [0, 95]), atol=0.16
    )


def test_a_checkpoint_tells_radii_apart(tmp_path):
    views, options = scan(TURN[::20], shape=(4, 24)), {"method": "cgls", "iterations": 1}
    depths, grid = ball_depths(views, (0, 0, 0), 5), centred_grid((2, 8, 8), 2)
    dpt.reconstruct(depths, views, grid, checkpoint=tmp_path / "run", **options)
    with pytest.raises(ContractError, match="views"):
        others = [replace(view, radius_mm=181) for view in views]
        dpt.reconstruct(depths, others, grid, checkpoint=tmp_path / "run", **options)


def test_fdk_refuses_a_fan_too_wide_to_flatten_and_a_mix_of_shapes():
    wide = scan(TURN[::10], shape=(2, 96), spacing_mm=(5.5, 1))
    with pytest.raises(ContractError, match=r"no grid can be chosen.*75 degrees"):
        grid_for(wide)
    mixed = [*scan(TURN[:6], shape=(2, 96)), *scan(TURN[6:12], None, (2, 96))]
    for views, words in ((wide, "75 degrees"), (mixed, "mix flat and cylindrical")):
        with pytest.raises(ContractError, match=f"{words}.*'cgls'"):
            dpt.reconstruct(np.zeros((12, 2, 96)), views, GRID)
