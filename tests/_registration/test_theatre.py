"""What real images have: a collimator, text, views that are not as stated, metal, and a turning gantry."""

from dataclasses import replace

import numpy as np
import pytest
import warp as wp
from matplotlib.figure import Figure
from scipy.ndimage import map_coordinates
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation
from scipy.special import ndtr
from support.registration import chest, error_mm, moved, pebble, shadows, two_views, xray

import dpt
from dpt._registration.field import find_field
from dpt._registration.metal import Metal, voxelise
from dpt._registration.outlines import measure_overhang
from dpt._registration.problem import Limits, PoseProblem
from dpt._registration.targets import as_targets
from dpt.contracts import ContractError
from dpt.geometry import carm_view, se3_exp

VIEWS, CENTRE = two_views(chest(), 128), chest().grid.centre_mm
LOCAL = {"search_deg": 0, "search_mm": 0}
NEAR = {"search_deg": 5, "search_mm": 20, "match": "all"}
Y, X = np.indices((128, 128)) - 63.5
# Each is the distance in pixels beyond the opening's edge.
OPENINGS = {
    "round": np.hypot(X - 3, Y) - 50,
    "two blades": np.abs(X) - 35,
    "turned": np.maximum(np.abs(0.8 * X + 0.6 * Y) - 45, np.abs(0.8 * Y - 0.6 * X) - 28),
    "small and aside": np.maximum(np.abs(X - 25), np.abs(Y + 22)) - 18,
}


@pytest.fixture(scope="module")
def images():
    return np.array([xray(chest(), view) for view in VIEWS])


def collimated(opening, softness):
    primary = np.exp(-dpt.render(chest(), VIEWS[0])) * ndtr(-opening / softness)
    return -np.log(np.random.default_rng(0).poisson(1e5 * primary + 60))


@pytest.mark.parametrize("softness", [0.1, 1.5])
@pytest.mark.parametrize("name", OPENINGS)
def test_the_opening_is_found(name, softness):
    field, opening = find_field(collimated(OPENINGS[name], softness)), OPENINGS[name]
    assert field[opening > 1].mean() < 0.01 and field[opening < -7].mean() > 0.97


def test_an_implant_that_divides_the_opening_is_no_blade():
    opening = OPENINGS["round"]
    field = find_field(collimated(np.maximum(opening, 6 - np.abs(X + 0.1 * Y + 8)), 0.3), has_metal=True)
    assert field[opening < -7].mean() > 0.97 and field[opening > 1].mean() < 0.03


@pytest.mark.parametrize("ink", [np.min, np.max])
def test_text_is_left_out_and_a_clean_image_is_whole(images, ink):
    assert all(find_field(image).all() for image in (*images, *dpt.render(chest(), VIEWS)))
    letters = (np.abs(Y - 20) < 4) & (np.abs(X + 15) < 20) & ((X + 0.5) % 5 < 1)
    field = find_field(np.where(letters, ink(images[0]), images[0]))
    assert not field[letters].any() and field.mean() > 0.95


def test_the_overlay_tints_what_is_left_out():
    axes = Figure().subplots()
    dpt.plot.overlay(chest(), collimated(OPENINGS["round"], 1), VIEWS[0], ax=axes, match="all")
    tint = np.asarray(axes.images[1].get_array())[..., 3]
    assert tint[0, 0] > 0 and tint[60, 60] == 0


@pytest.mark.parametrize("axis", ["u", "v"])
def test_a_view_that_is_out_of_place_is_within_the_error_bars(images, axis):
    aside = 10 * np.array(getattr(VIEWS[1], axis))
    second = replace(VIEWS[1], source_mm=VIEWS[1].source_mm + aside, origin_mm=VIEWS[1].origin_mm + aside)
    result = dpt.register(chest(), images, [VIEWS[0], second], **NEAR)
    assert error_mm(chest(), result.pose, np.eye(4)) < 4 * result.uncertainty_mm < 60
    if axis == "v":
        assert "mm aside" in result.reason and error_mm(chest(), result.pose, np.eye(4)) < 3


def test_an_intensifiers_distortion_is_fitted_and_none_is_invented(images, tmp_path):
    squares = (X**2 + Y**2) / 64**2
    places = 63.5 + np.array([Y - squares * (0.04 * Y + 0.03 * X), X - squares * (0.04 * X - 0.03 * Y)])
    result = dpt.register(chest(), map_coordinates(images[0], places, mode="nearest"), VIEWS[0], **NEAR)
    assert result.trusted and "distortion" in result.reason
    np.testing.assert_allclose(result.distortion, [(0.04, 0.03)], atol=0.01)
    assert error_mm(chest(), result.pose, np.eye(4)) < 3
    result.save(tmp_path / "pose.json")
    assert dpt.Registration.load(tmp_path / "pose.json").distortion == result.distortion
    clean = dpt.register(chest(), images, VIEWS, **NEAR)
    assert clean.distortion is None and clean.refined_views is None


@pytest.mark.parametrize(("spoil", "cause"), [(np.negative, "bone is dark"), (np.flipud, "upside down")])
def test_the_reason_names_a_mistake(images, spoil, cause):
    assert cause in dpt.register(chest(), spoil(images[0]), VIEWS[0], **NEAR).reason


def test_a_virtual_detector_gives_the_pose_of_a_real_one(images):
    virtual = [view._magnify(float(view._depth(CENTRE))) for view in VIEWS]
    result = dpt.register(chest(), images, virtual, match="all", **LOCAL)
    assert result.trusted and error_mm(chest(), result.pose, np.eye(4)) < 0.5


def test_a_stated_range_is_kept(images):
    start = moved(chest(), (0, 0, 0), (40, 0, 0))
    result = dpt.register(chest(), images, VIEWS, initial=start, search_deg=0, search_mm=10, match="all")
    assert not result.trusted and error_mm(chest(), result.pose, start) < 25


@pytest.mark.parametrize("nested", [False, True])
def test_a_target_is_followed_without_turning_while_the_gantry_does(nested):
    target, start = pebble(2), moved(pebble(2), (20, 0, 30), 0)
    views = [carm_view(angle, shape=(64, 64), spacing_mm=(1.5, 1.5)) for angle in (0, 50, 100)]
    truths = [moved(target, (0, 0, 0), shift) @ start for shift in ((2, 1, 5), (-3, 2, 0), (0, -2, -6))]
    frames = [shadows([target], view, [truth]) for view, truth in zip(views, truths, strict=True)]
    given = [[view] for view in views] if nested else views
    results = dpt.register_sequence(target, frames, given, initial=start, free="translation", search_mm=10)
    for result, view, truth in zip(results, views, truths, strict=True):
        np.testing.assert_allclose(result.pose[:3, :3], start[:3, :3], atol=1e-12)
        assert (
            result.trusted
            and np.abs(np.subtract(*view.project([result.pose[:3, 3], truth[:3, 3]]))).max() < 0.3
        )
        assert np.linalg.norm(result.pose - truth) < 3 * result.depth_mm
    with pytest.raises(ContractError, match="views ends after 2 frames"):
        list(dpt.register_sequence(target, frames, given[:2], initial=start, **LOCAL))


HULL = ConvexHull(np.random.default_rng(3).normal(size=(14, 3)) * (6, 4, 11))


def implant():
    a, b, c = HULL.points[HULL.simplices].swapaxes(0, 1)
    inward = (np.cross(b - a, c - a) * HULL.equations[:, :3]).sum(axis=1) < 0
    return dpt.Mesh(HULL.points, np.where(inward[:, None], HULL.simplices[:, ::-1], HULL.simplices))


def behind_implant(depths, view, pose):
    """Add a convex body that stops nearly all photons, by clipping each ray to its planes."""
    starts, rays = view.rays(*np.indices(view.shape))
    starts, rays = (starts - pose[:3, 3]) @ pose[:3, :3], rays @ pose[:3, :3]
    rates = rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ HULL.equations[:, :3].T
    places = -(starts @ HULL.equations[:, :3].T + HULL.equations[:, 3]) / rates
    paths = np.where(rates > 0, places, np.inf).min(axis=-1) - np.where(rates < 0, places, -np.inf).max(
        axis=-1
    )
    return -np.log(np.exp(-depths - 0.8 * np.maximum(paths, 0)) + 0.05)


def test_a_meshs_voxels_have_its_volume_and_its_place():
    volume = voxelise(implant())
    assert volume.values.sum() * np.prod(volume.grid.spacing_mm) == pytest.approx(HULL.volume, rel=2e-3)
    points = (
        np.argwhere(volume.values > 0.99)[::50, ::-1] @ volume.grid.affine[:3, :3].T + volume.grid.origin_mm
    )
    assert (points @ HULL.equations[:, :3].T + HULL.equations[:, 3]).max() < 0


def test_an_outline_moves_as_its_derivatives_say():
    view, pose = carm_view(shape=(72, 72), spacing_mm=(1, 1)), moved(pebble(0), (10, -15, 20), (2, 3, 2))
    metal = Metal(implant(), wp.get_device("cpu"))
    metal.saturation_mm = 0.5
    volume = metal.volume_at(0.5, np.zeros(3))

    def trace(step):
        return volume._trace(view, pose @ se3_exp(step), np.full(view.shape, 0.5))

    jacobian = trace(np.zeros(6))[1]
    for step in np.diag([0.3, 0.3, 0.3, 0.03, 0.03, 0.03]):
        change = (trace(step)[0] - trace(-step)[0]) / 2
        assert np.linalg.norm(jacobian @ step - change) < 0.35 * np.linalg.norm(change)


def test_only_metal_that_reaches_beyond_its_shadow_overhangs():
    """A second body that touches it hides a part of its outline, which is no fault of the pose."""
    view, body = two_views(pebble(0), 96, 90)[0], Metal(implant(), wp.get_device("cpu"))
    image = behind_implant(np.zeros(view.shape), view, np.eye(4))
    image = np.maximum(image, behind_implant(np.zeros(view.shape), view, se3_exp([-9, 0, 4, 0, 0, 0])))
    problem = PoseProblem(body, as_targets(image, image < np.inf, [view]), np.eye(4), None, (), Limits())
    assert measure_overhang(problem, problem.start) == 0
    assert measure_overhang(problem, problem.start @ se3_exp([3, 0, -2, 0, 0, 0])) > 0.05


def test_an_opaque_mesh_is_found_by_its_outline_beside_a_bone():
    bone, views = pebble(0, (-14, 0, 0)), two_views(pebble(0), 96, 110)
    truth = moved(bone, (10, -15, 20), (12, 3, 2))
    images = [behind_implant(shadows([bone], view, [np.eye(4)]), view, truth) for view in views]
    starts = [truth @ moved(bone, (6, -6, 6), (3, -3, 3)), moved(bone, (3, 3, -3), 2)]
    metal, tissue = dpt.register_bodies([implant(), bone], images, views, initial=starts, search_deg=8)
    assert metal.trusted and error_mm(bone, metal.pose, truth) < 0.3
    assert Rotation.from_matrix(metal.pose[:3, :3].T @ truth[:3, :3]).magnitude() < np.radians(0.7)
    assert tissue.trusted and error_mm(bone, tissue.pose, np.eye(4)) < 0.5


def test_parts_that_have_moved_apart_widen_the_error_bars():
    parts = [pebble(index, (x, 0, 0), (8, 7, 16)) for index, x in enumerate((-18, 0, 18))]
    whole, views = replace(parts[0], values=sum(part.values for part in parts)), two_views(parts[0], 96, 110)
    bars = [
        dpt.register(
            whole,
            shadows(parts, views[0], [moved(whole, (0, 0, 0), (0, 0, mm * side)) for side in (1, -1, 1)]),
            views[0],
            **LOCAL,
        )
        for mm in (0, 0.6)
    ]
    assert bars[0].trusted and bars[1].across_mm > max(2 * bars[0].across_mm, 0.3)
