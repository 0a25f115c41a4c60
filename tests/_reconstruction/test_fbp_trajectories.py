"""Filtered back projection of helices, laminography and stacked scans, against the chords through balls."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support.scans import MU, centred_grid, distances_from, moved_views, rod_depths
from support.travelling_scans import BEAMS, GRID, balls, errors, helix, rms, stacks

import dpt
from dpt._reconstruction import planning
from dpt.contracts import ContractError, GeometryNotice
from dpt.geometry import circular_views


@pytest.mark.parametrize(
    ("beam", "pitch", "step"),
    [("flat", 0.5, 3), ("flat", 1.4, -3), ("curved", -1, 3), ("curved", 1.4, 3), ("parallel", 1.2, -3)],
)
@pytest.mark.filterwarnings("error")
def test_a_helix_is_within_one_percent_with_no_bands(pitch, step, beam):
    views = helix(pitch, beam, step=step)
    found = errors(dpt.reconstruct(balls(views), views, GRID))
    assert rms(found) < 0.01
    assert np.ptp(found.mean(axis=(1, 2))) < 0.008


HELICES = {
    "an offset detector": lambda: helix(0.6, columns=64, offset_mm=(17, 0)),
    "a quarter offset": lambda: helix(1.1, offset_mm=(0.27, 2)),
    "a cone of 24 degrees": lambda: helix(1.1, rows=110, length=170),
    "a tilt of 3 degrees": lambda: helix(0.8, tilt_deg=3),
    "a repeated view": lambda: helix(1)[:100] + helix(1)[99:],
    "six rows": lambda: helix(1.2, rows=6),
    "on its side": lambda: [replace(v, u=v.v, v=v.u, shape=v.shape[::-1]) for v in helix(1)],
    "an uneven feed": lambda: [
        moved_views([view], np.eye(3), (0, 0, 2 * np.sin(index / 40)))[0]
        for index, view in enumerate(helix(0.9))
    ],
}


@pytest.mark.parametrize("name", HELICES)
def test_other_helices(name):
    views = HELICES[name]()
    assert rms(errors(dpt.reconstruct(balls(views), views, GRID))) < 0.01


def test_a_helix_is_right_or_zero_up_to_its_ends():
    views = helix(0.8, length=25)
    values = dpt.reconstruct(rod_depths(views, (1, 2), 22), views, centred_grid((50, 24, 24), 1.1)).values
    np.testing.assert_allclose(values[values != 0], MU, rtol=0.02)
    assert np.ptp(values[values.all(axis=(1, 2))].mean(axis=(1, 2))) < 0.002 * MU
    assert 1.1 * np.count_nonzero(values[:, 12, 12]) > 25 and not values[[0, -1]].any()


def test_a_lower_pitch_gives_less_noise():
    spreads = []
    for views in (helix(0.5), helix(1.0)):
        noise = np.random.default_rng(0).standard_normal((len(views), *views[0].shape))
        spreads.append(dpt.reconstruct(noise, views, centred_grid((10, 20, 20), 0.8)).values.std())
    assert spreads[1] / spreads[0] == pytest.approx(np.sqrt(2), rel=0.1)


@pytest.mark.parametrize("beam", BEAMS)
def test_too_steep_a_pitch_is_refused_with_the_largest_that_works(beam):
    steep = helix(2.2, beam)
    with pytest.raises(ContractError, match=r"pitch is 2\.[12]\d, and the largest that works") as refusal:
        dpt.reconstruct(np.zeros((len(steep), 24, 96)), steep, GRID)
    views = helix(float(re.search(r"works is (\S+)", str(refusal.value))[1]), beam, length=56)
    assert rms(errors(dpt.reconstruct(balls(views), views, GRID))) < 0.015


@pytest.mark.parametrize(
    ("beam", "tilt", "words"),
    [("flat", 6, "largest that works"), ("flat", -10, "low"), ("parallel", 5, "low")],
)
def test_a_helix_whose_beam_is_tilted_too_far_is_refused(beam, tilt, words):
    views = helix(0.8, beam, step=9, tilt_deg=tilt)
    with pytest.raises(ContractError, match=f"tilted by {abs(tilt)}.0 degrees, so .*{words}"):
        dpt.reconstruct(np.zeros((len(views), 24, 96)), views, GRID)


def test_stacks_may_have_different_arcs():
    arcs = range(0, 360, 3), range(0, 230, 2), range(100, 340, 3)
    views = [v for n, arc in enumerate(arcs) for v in stacks("flat", angles=arc)[n * len(arc) :][: len(arc)]]
    assert rms(errors(dpt.reconstruct(balls(views), views, GRID))) < 0.01


def test_a_helix_with_a_gap_is_refused():
    views = helix(1)[:100] + helix(1)[115:]
    with pytest.raises(ContractError, match="gap of 48 degrees"):
        dpt.reconstruct(np.zeros((len(views), 24, 96)), views, GRID)


@pytest.mark.parametrize("beam", ["flat", "parallel"])
@pytest.mark.parametrize("tilt", [30, -45])
@pytest.mark.filterwarnings("error")
def test_laminography_puts_beads_in_their_places(beam, tilt):
    views = circular_views(np.arange(0, 360, 4), shape=(56, 84), tilt_deg=tilt, **BEAMS[beam])
    grid, centres = centred_grid((24, 48, 48), 0.8), [(0.3, 0.2, 0.1), (9.1, -6.3, 2.2), (-11.2, 4.4, -2.7)]
    values = dpt.reconstruct(balls(views, [(centre, 2, MU) for centre in centres]), views, grid).values
    for centre in centres:
        bead = np.maximum(values - MU / 3, 0) * (distances_from(grid, centre) < 4)
        assert (
            np.linalg.norm(ndimage.center_of_mass(bead)[::-1] - np.subtract(centre, grid.origin_mm) / 0.8)
            < 0.2
        )
        # The missing cone takes its share of the directions from the middle of a ball.
        assert values[distances_from(grid, centre) < 1].mean() == pytest.approx(
            MU * np.cos(np.radians(tilt)), rel=0.05
        )


@pytest.mark.parametrize(
    ("beam", "angles"),
    [("flat", range(0, 360, 3)), ("curved", range(0, 230, 2)), ("parallel", range(0, 180, 2))],
)
@pytest.mark.filterwarnings("error")
def test_stacked_scans_make_one_volume(beam, angles):
    views = stacks(beam, angles=angles)
    assert rms(errors(dpt.reconstruct(balls(views), views, GRID))) < 0.012


def test_stacks_that_do_not_meet_give_a_notice_and_zeros_between_them():
    views = stacks("parallel", [(0, 0, -15), (0, 0, 0), (0, 0, 15)], range(0, 180, 6))
    with pytest.warns(GeometryNotice, match="nothing between them"):
        values = dpt.reconstruct(
            rod_depths(views, (0, 0), 20), views, centred_grid((3, 8, 8), (1, 1, 14))
        ).values
    assert values[1].all() and not values[[0, 2]].any()


@pytest.mark.parametrize(
    "make", [lambda: helix(1, "curved", step=8), lambda: stacks("flat", angles=range(0, 360, 8))]
)
def test_slabs_and_another_frame_give_the_same_volume(make, tmp_path, monkeypatch):
    views, turn = make(), Rotation.from_rotvec([1.0, 0.4, -0.7]).as_matrix()
    depths, grid = balls(views), centred_grid((40, 20, 20), (1.1, 1.1, 0.9))
    whole = dpt.reconstruct(depths, views, grid).values
    monkeypatch.setattr(planning, "_THICKEST_FDK_SLAB", 16)
    written = dpt.reconstruct_to_file(depths, views, grid, path=tmp_path / "volume.nrrd")
    np.testing.assert_array_equal(dpt.load_volume(written.path).values, whole)
    turned = replace(grid, origin_mm=turn @ grid.origin_mm + 50, orientation=turn)
    np.testing.assert_allclose(
        dpt.reconstruct(depths, moved_views(views, turn, 50), turned).values, whole, atol=2e-3 * MU
    )
