import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support.devices import targets
from support.scans import (
    CONE,
    MU,
    ball_depths,
    centred_grid,
    distances_from,
    htc_disc,
    moved_views,
    rod_depths,
)

import dpt
from dpt._reconstruction.fbp import design, fdk
from dpt.backends import Formula
from dpt.contracts import ContractError, ResultNotice
from dpt.geometry import circular_views, helical_views

CENTRE, RADIUS = np.array([2, -1.5, 1]), 12
GRID = centred_grid((24, 40, 48), (0.7, 0.8, 1.2))
FULL = 3.0 * np.arange(120)
BEAMS = {
    "cone": {"spacing_mm": (0.5, 0.5), "source_to_isocentre_mm": 400, "source_to_detector_mm": 500},
    "parallel": {"spacing_mm": (0.4, 0.4), "parallel": True},
}
# Angles, columns, and the detector's offset in columns.
SCANS = {
    "full": (FULL, 96, 0),
    "full, ending where it began": (np.linspace(0, 360, 121), 96, 0),
    "two turns": (6.0 * np.arange(120), 96, 0),
    "golden angles": (137.50776 * np.arange(120), 96, 0),
    "short": (37 + 2.0 * np.arange(96), 96, 0),
    "short, through zero": (250 + 3.0 * np.arange(100), 96, 4.5),
    "offset": (FULL, 66, 15),
    "offset the other way": (FULL, 66, -15),
    "slightly offset": (FULL, 96, 3.3),
}


def scan(angles=FULL, columns=96, offset=0, beam="cone", rows=72):
    offset_mm = (offset * BEAMS[beam]["spacing_mm"][0], 0)
    return circular_views(angles, shape=(rows, columns), offset_mm=offset_mm, **BEAMS[beam])


def interior_error(views, grid=GRID, centre=CENTRE, **options):
    """The largest relative error among the voxels that lie 1.5 mm or more inside the ball."""
    volume = dpt.reconstruct(ball_depths(views, centre, RADIUS), views, grid, **options)
    assert volume.units == "per_mm"
    distances = distances_from(grid, centre)
    assert abs(volume.values[np.abs(distances - RADIUS - 2.5) < 1].mean()) < 0.01 * MU
    return np.abs(volume.values[distances < RADIUS - 1.5] / MU - 1).max()


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize("name", SCANS)
def test_a_ball_is_within_two_percent_at_every_voxel(name, beam, direction):
    angles, columns, offset = SCANS[name]
    assert interior_error(scan(direction * angles, columns, offset, beam)) < 0.02


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize("past_the_axis", [8.3, 9.75, 12, -8.3])
@pytest.mark.filterwarnings("error")
def test_a_detector_may_reach_just_past_the_axis(past_the_axis, beam):
    offset = np.copysign(30, past_the_axis) - past_the_axis
    assert interior_error(scan(FULL, 60, offset, beam)) < 0.02


def test_a_narrower_overlap_gives_a_warning_and_is_served_by_cgls():
    views = scan(FULL, 52, 26 - 3.25, "parallel")
    with pytest.warns(UserWarning, match=r"only 3\.\d pixels past the rotation axis"):
        filtered = interior_error(views)
    assert filtered < 0.1
    volume = dpt.reconstruct(ball_depths(views, CENTRE, RADIUS), views, GRID, method="cgls")
    near_the_axis = distances_from(GRID, (0, 0, CENTRE[2])) < 2
    np.testing.assert_allclose(volume.values[near_the_axis], MU, rtol=0.02)


@pytest.mark.parametrize("angles", [2.0 * np.arange(90), np.linspace(-90, 90, 91)])
def test_a_parallel_beam_needs_only_half_a_turn(angles):
    assert interior_error(scan(angles, beam="parallel", offset=5)) < 0.02


@pytest.mark.parametrize(("angles", "columns", "offset"), [(360, 200, 0), (225, 200, 0), (360, 120, 40)])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_fan_of_forty_degrees_is_exact_in_its_plane(angles, columns, offset, direction):
    distances = {"source_to_isocentre_mm": 60, "source_to_detector_mm": 110}
    views = circular_views(
        direction * np.arange(angles),
        shape=(1, columns),
        spacing_mm=(0.4, 0.4),
        offset_mm=(0.4 * offset, 0),
        **distances,
    )
    assert interior_error(views, centred_grid((1, 50, 60), 0.7), np.array([4, -3, 0])) < 0.005


@pytest.mark.parametrize(("backend", "device"), targets(Formula.FDK_BACKPROJECTION))
def test_every_back_end_reconstructs_small_uneven_voxels(backend, device):
    grid = centred_grid((10, 12, 14), (0.15, 0.15, 0.2))
    views = scan()
    volume = dpt.reconstruct(ball_depths(views, CENTRE, RADIUS), views, grid, backend=backend, device=device)
    np.testing.assert_allclose(volume.values, MU, rtol=0.005)


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize("name", ["short", "offset"])
def test_the_orbit_may_lie_anywhere_in_the_world(name, beam):
    rotation, shift = Rotation.from_rotvec([1.0, 0.4, -0.7]).as_matrix(), np.array([-100, -190, 400])
    views = scan(*SCANS[name], beam)
    depths = ball_depths(views, CENTRE, RADIUS)
    grid = replace(GRID, origin_mm=rotation @ GRID.origin_mm + shift, orientation=rotation)
    moved = dpt.reconstruct(depths, moved_views(views, rotation, shift), grid)
    np.testing.assert_allclose(moved.values, dpt.reconstruct(depths, views, GRID).values, atol=1e-3 * MU)


def test_the_grid_may_be_sheared_and_mirrored():
    axes = np.array([[-1, 0, 0], [0, 1, np.sin(0.3)], [0, 0, np.cos(0.3)]])
    assert interior_error(scan(), centred_grid(GRID.shape, GRID.spacing_mm, axes)) < 0.02


@pytest.mark.parametrize("name", ["short", "offset"])
def test_the_detector_may_be_mirrored_or_lie_on_its_side(name):
    views = scan(*SCANS[name])
    last = views[0].shape[1] - 1
    mirrored = [replace(v, origin_mm=v.pixel_centre(0, last), u=np.negative(v.u)) for v in views]
    assert interior_error(mirrored) < 0.02
    assert interior_error([replace(v, u=v.v, v=v.u, shape=v.shape[::-1]) for v in views]) < 0.02


def turned_detectors(views, about, angle_deg):
    def turn(view):
        middle = view.pixel_centre(*(np.array(view.shape) - 1) / 2)
        rotation = Rotation.from_rotvec(angle_deg * np.array(about(view)), degrees=True).as_matrix()
        origin = middle + rotation @ (view.origin_mm - middle)
        return replace(view, origin_mm=origin, u=rotation @ view.u, v=rotation @ view.v)

    return [turn(view) for view in views]


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize(
    ("about", "angle_deg"), [(lambda v: v.u, 15), (lambda v: v.v, 15), (lambda v: np.cross(v.u, v.v), 3)]
)
def test_the_detector_need_not_face_the_source(about, angle_deg, beam):
    assert interior_error(turned_detectors(scan(beam=beam), about, angle_deg)) < 0.01


def test_a_gantry_may_wobble():
    random = np.random.default_rng(0)
    views = [
        replace(
            v,
            source_mm=v.source_mm + random.normal(0, 0.2, 3),
            origin_mm=v.origin_mm + random.normal(0, 0.2, 3),
        )
        for v in scan(FULL + random.normal(0, 0.3, len(FULL)))
    ]
    assert interior_error(views) < 0.02


def test_each_filter_keeps_the_level_and_passes_less_noise_than_the_one_before():
    views = scan()
    noise = np.random.default_rng(0).standard_normal((len(views), *views[0].shape))
    assert all(interior_error(views, filter=name) < 0.02 for name in design.FILTERS)
    spreads = [dpt.reconstruct(noise, views, GRID, filter=name).values.std() for name in design.FILTERS]
    assert spreads == sorted(spreads, reverse=True)


def test_batches_add_up_to_the_whole_and_are_reported(monkeypatch):
    views, seen = scan(), []
    depths = ball_depths(views, CENTRE, RADIUS)
    whole = dpt.reconstruct(depths, views, GRID)
    monkeypatch.setattr(fdk, "_BATCH_BYTES", 0)
    batched = dpt.reconstruct(depths, views, GRID, callback=lambda p: seen.append((p.done, p.total)))
    np.testing.assert_allclose(batched.values, whole.values, atol=1e-5 * MU)
    assert seen == [(done, 120) for done in (*range(16, 120, 16), 120)]


SMALL = {"shape": (8, 16), "spacing_mm": (4, 4)}
CIRCLE = circular_views(FULL, **SMALL, **CONE)


@pytest.mark.parametrize(
    ("views", "reason"),
    [
        (helical_views(FULL[:50], rise_per_turn_mm=60, **SMALL, **CONE), "helix covers 147 degrees"),
        (
            [replace(v, source_mm=np.add(v.source_mm, (0, 0, i))) for i, v in enumerate(CIRCLE)],
            "leaves the plane",
        ),
        (helical_views(FULL, rise_per_turn_mm=20, parallel=True, **SMALL) * 2, "along the axis"),
        (
            [*CIRCLE, *(replace(v, source_mm=np.add(v.source_mm, (0, 0, 60))) for v in CIRCLE)],
            "leaves the plane",
        ),
        (CIRCLE[:40], "cover 120 degrees"),
        (CIRCLE[:60], "cover 180 degrees"),
        (circular_views(FULL[:50], parallel=True, **SMALL), "cover 150 degrees"),
        (CIRCLE[:30] + CIRCLE[60:90], "gap of 93 degrees"),
        (CIRCLE[:2], "2 views"),
        (CIRCLE[:1] * 5, "do not turn"),
        (circular_views(FULL[:80], offset_mm=(24, 0), **SMALL, **CONE), "offset detector needs a full turn"),
        (circular_views(FULL, offset_mm=(36, 0), **SMALL, **CONE), "does not fall on the detector"),
        (CIRCLE[:60] + circular_views(FULL[60:], parallel=True, **SMALL), "mix cone and parallel"),
        ([replace(v, source_mm=np.multiply(v.source_mm, (1, 1.3, 1))) for v in CIRCLE], "not a circle"),
        (turned_detectors(CIRCLE, lambda v: np.cross(v.u, v.v), 30), "turned by 30 degrees"),
    ],
)
def test_other_trajectories_are_refused_with_the_methods_that_serve_them(views, reason):
    with pytest.raises(ContractError, match=f"{reason}.*'cgls', 'sart', 'tv' and 'poisson'"):
        dpt.reconstruct(np.zeros((len(views), 8, 16)), views, GRID)


@pytest.mark.parametrize("beam", BEAMS)
def test_views_that_follow_a_nodding_object_are_served_with_a_warning(beam):
    nods = Rotation.from_euler("x", 3 * np.sin(np.radians(3 * FULL))[:, None], degrees=True).as_matrix()
    views = [moved_views([view], nod)[0] for view, nod in zip(scan(beam=beam), nods, strict=True)]
    with pytest.warns(UserWarning, match="leaves the plane.*only approximate"):
        assert interior_error(views) < 0.03


def test_an_arc_a_little_short_of_the_fan_gives_a_warning():
    views = circular_views(np.arange(187), **SMALL, **CONE)
    with pytest.warns(UserWarning, match="cover 187 degrees"):
        dpt.reconstruct(np.zeros((187, 8, 16)), views, GRID)


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize(
    "arcs",
    [
        [(2.0 * np.arange(111), 22), (2.0 * np.arange(111), -22)],
        [(FULL, 22), (1 + 2 * FULL[:60], -22)],
        [(np.r_[0:100:2, 130:200:2, 230:360:2], 0)],
        [(np.r_[0:90:2, 96:250:2], 0)],
    ],
    ids=["opposite offsets", "opposite turns", "two gaps", "an arc that lost views"],
)
@pytest.mark.filterwarnings("error")
def test_each_line_counts_once_however_often_it_was_measured(arcs, beam):
    views = [view for angles, offset in arcs for view in scan(angles, 64 if offset else 96, offset, beam, 1)]
    assert interior_error(views, centred_grid((1, 48, 48), 0.7), np.array([2, -1.5, 0])) < 0.02


@pytest.mark.parametrize("beam", BEAMS)
def test_voxels_outside_the_field_of_view_are_zero_and_the_rest_are_right(beam):
    views, grid = scan(beam=beam, rows=12), centred_grid((17, 48, 48), (1, 1, 0.4))
    values = dpt.reconstruct(rod_depths(views, (0, 0), 16), views, grid).values
    radii = np.broadcast_to(distances_from(replace(grid, shape=(1, 48, 48)), (0, 0, -3.2)), grid.shape)
    assert not values[radii > 19.3].any() and not values[[0, 1, -2, -1]].any()
    assert values[3:-3][radii[3:-3] < 19].all()
    np.testing.assert_allclose(values[(radii < 14) & (values != 0)], MU, rtol=0.01)


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize(("name", "radius"), [("full", 21), ("short", 30), ("offset", 40)])
def test_an_object_wider_than_the_detector_has_no_rim_and_a_notice(name, radius, beam):
    views = scan(*SCANS[name], beam, rows=1)
    with pytest.warns(ResultNotice, match="wider than the detector.*level"):
        values = dpt.reconstruct(rod_depths(views, (0.5, -1), radius), views).values
    inside = ndimage.binary_erosion(values[0] != 0, iterations=2)
    np.testing.assert_allclose(values[0, inside], MU, rtol=0.05)


@pytest.mark.filterwarnings("ignore:the depths do not fall")
def test_a_released_draft_of_a_wide_object_is_made_again_so_that_it_has_no_seam(tmp_path, monkeypatch):
    views, path = scan(FULL[::4], rows=12), tmp_path / "rod.nrrd"
    job = rod_depths(views, (0, 0), 25), views, centred_grid((6, 12, 12), (3, 3, 0.4))

    def interrupt(progress):
        if progress.done == progress.total:
            raise KeyboardInterrupt

    monkeypatch.setattr("dpt._reconstruction.planning._THICKEST_FDK_SLAB", 3)
    with monkeypatch.context() as release, pytest.raises(KeyboardInterrupt):
        release.setattr(design, "measure_overhangs", lambda *_: [design.Overhang()] * 2)
        dpt.reconstruct_to_file(*job, path=path, callback=interrupt)
    record = dict(np.load(tmp_path / "rod.nrrd.partial/record.npz"))
    header = {**json.loads(record["header"].tobytes()), "former": True}
    record["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(tmp_path / "rod.nrrd.partial/record.npz", **record)
    dpt.reconstruct_to_file(*job, path=path)
    np.testing.assert_array_equal(dpt.load_volume(path).values, dpt.reconstruct(*job).values)


def test_the_htc_disc_matches_its_published_reconstruction_and_has_eight_holes(data):
    depths, views, grid, published, segmented = htc_disc(data)
    values = dpt.reconstruct(depths, views, grid).values
    assert np.corrcoef(values.ravel(), published.ravel())[0, 1] >= 0.99
    assert values[segmented].mean() == pytest.approx(published[segmented].mean(), rel=0.01)
    air = ndimage.gaussian_filter(values[0], 1) < 0.033 / 2
    assert ndimage.label(air)[1] - 1 == 8
