"""Views as buffers: their depths, their derivatives, and the cameras that are refused."""

from functools import cache

import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.scenes import KINDS, RULES, assert_close, cube_scene, random_scene

from dpt.backends import Formula, coverage
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import CylindricalGeometry, DetectorGeometry, pack_views, unpack_views
from dpt.projection import project_optical_depth, projection_jvp, projection_vjp

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION_VIEW_VJP))
on_kernels = pytest.mark.parametrize(
    ("backend", "device"), targets(Formula.PROJECTION_VIEW_VJP, reference=False)
)
each_rule = pytest.mark.parametrize("rule", RULES)


def bend(view, share):
    """The view on a cylinder that holds the source, off its axis."""
    radius = share * np.linalg.norm(np.subtract(view.source_mm, view.origin_mm)) ** 2
    normal = np.cross(view.u, view.v)
    radius /= abs(np.subtract(view.source_mm, view.origin_mm) @ normal)
    return CylindricalGeometry(
        view.source_mm, view.origin_mm, view.u, view.v, view.spacing_mm, view.shape, radius
    )


def every_kind(seed, **options):
    """Cone and parallel views, then cylindrical ones, with ends outside and inside the volume."""
    scene = random_scene(seed, kinds=KINDS + KINDS[:3], **options)
    return scene.with_(views=[*scene.views[:4], *(bend(view, 0.8) for view in scene.views[4:])])


def seeds_for(scene):
    return np.random.default_rng(9).normal(size=(len(scene.views), scene.views[0].pixels))


@cache
def central_differences(rule, step=1e-7):
    """The scene, and the reference's differences (view, pixel, 12), through views that are really moved."""
    scene = every_kind(5, shape=(4, 5, 3), pixels=(2, 4), pose_per_view=True)

    def depths(change):
        moved = unpack_views(pack_views(scene.views) + change, scene.views)
        return scene.with_(views=moved).on("reference", integration=rule).depths()

    slopes = [(depths(step * axis) - depths(-step * axis)) / (2 * step) for axis in np.eye(12)]
    return scene, np.transpose(slopes).reshape(len(scene.views), -1, 12)


@everywhere
@each_rule
def test_view_derivatives_match_central_differences(backend, device, rule):
    scene, slopes = central_differences(rule)
    projector, seeds = scene.on(backend, device, integration=rule, active_views=True), seeds_for(scene)
    gradients = projector.vjp(seeds, "out_views").reshape(-1, 12)
    for gradient, expected in zip(gradients, np.einsum("vp,vpk->vk", seeds, slopes), strict=True):
        assert_close(gradient, expected, 1e-6)

    rng = np.random.default_rng(1)
    d_views, d_pose = rng.normal(size=(2, len(scene.views), 12))
    out = projector.blank(seeds.size)
    changes = {"d_views": projector.array(d_views), "d_pose": projector.array(d_pose)}
    projection_jvp(
        projector.mu, projector.pose, workspace=projector.workspace, out_L=out, d_views=changes["d_views"]
    )
    assert_close(out.numpy(), np.einsum("vpk,vk->vp", slopes, d_views).ravel(), 1e-6)
    projection_jvp(projector.mu, projector.pose, workspace=projector.workspace, out_L=out, **changes)
    by_pose = projector.vjp(seeds, "out_pose_matrix")
    assert out.numpy() @ seeds.ravel() == pytest.approx(
        by_pose @ d_pose.ravel() + np.sum(gradients * d_views), 1e-9
    )


@cache
def all_outputs(backend, device, rule, numerics):
    scene = every_kind(2, shape=(19, 35, 23), pixels=(3, 13))
    projector = scene.on(backend, device, integration=rule, numerics=numerics, active_views=True)
    seeds = seeds_for(scene)
    return {
        Formula.PROJECTION: projector.depths(),
        Formula.PROJECTION_VIEW_VJP: projector.vjp(seeds, "out_views"),
        Formula.PROJECTION_POSE_VJP: projector.vjp(seeds),
        Formula.PROJECTION_VOLUME_VJP: projector.vjp(seeds, "out_mu"),
    }


@on_kernels
@each_rule
@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_every_kind_of_view_matches_the_reference(backend, device, rule, numerics):
    expected = all_outputs("reference", "cpu", rule, "exact")
    for formula, actual in all_outputs(backend, device, rule, numerics).items():
        assert_close(actual, expected[formula], coverage(backend, formula).tolerance[numerics])


@everywhere
def test_a_ray_that_ends_in_a_uniform_block_grows_with_its_length(backend, device):
    view = DetectorGeometry((1, 2, -3), (4, -2, 5), (1, 0, 0), (0, 1, 0), (1, 1), (1, 1))
    gradient = cube_scene([view], 0.5).on(backend, device, active_views=True).vjp([1.0], "out_views")
    along = np.array([3, -4, 8]) / np.sqrt(89)
    np.testing.assert_allclose(gradient, [*(-0.5 * along), *(0.5 * along), *np.zeros(6)], atol=1e-12)


@everywhere
def test_a_buffer_replaces_the_prepared_views_for_one_call(backend, device):
    first = every_kind(0, shape=(3, 4, 5))
    numbers = pack_views(first.views) + np.random.default_rng(0).normal(0, 0.05, (7, 12))
    second = first.with_(views=unpack_views(numbers, first.views)).on(backend, device)
    projector, seeds = first.on(backend, device), seeds_for(first)
    before, views = projector.depths(), projector.array(numbers).reshape((7, 12))
    assert_close(projector.depths(views=views), second.depths(), 1e-11)
    assert_close(projector.vjp(seeds, "out_mu", views=views), second.vjp(seeds, "out_mu"), 1e-5)
    assert_close(projector.sensitivities(seeds, views=views), second.sensitivities(seeds), 1e-9)
    np.testing.assert_array_equal(projector.depths(), before)


@everywhere
def test_the_tape_adds_into_the_gradient_of_the_views(backend, device):
    scene = every_kind(3, shape=(3, 4, 5), pixels=(2, 3))
    projector = scene.on(backend, device, active_views=True, active_pose=False, active_volume=False)
    seeds, views = seeds_for(scene), projector.array(pack_views(scene.views), requires_grad=True)
    out = projector.array(np.zeros(seeds.size), requires_grad=True)
    given = {"workspace": projector.workspace, "out_L": out}
    views.grad.fill_(1.0)
    with wp.Tape() as tape:
        with pytest.raises(ContractError, match="needs them as views="):
            project_optical_depth(projector.mu, projector.pose, tape=tape, **given)
        project_optical_depth(projector.mu, projector.pose, tape=tape, views=views, **given)
    tape.backward(grads={out: projector.array(seeds)})
    assert_close(views.grad.numpy(), 1 + projector.vjp(seeds, "out_views"), 1e-12)


DEGENERATE = {
    "holds nan": (0, slice(3, 4), lambda row: np.nan),
    "column step is zero": (0, slice(6, 9), lambda row: 0),
    "row step is zero": (5, slice(9, 12), lambda row: 0),
    "are parallel": (4, slice(9, 12), lambda row: -2 * row[6:9]),
    "source lies in the detector's plane": (1, slice(0, 3), lambda row: row[3:6] + row[6:9]),
    "direction is zero": (3, slice(0, 3), lambda row: 0),
    "runs along the detector's plane": (3, slice(0, 3), lambda row: row[9:12]),
    "over a full turn": (4, slice(6, 9), lambda row: 1e100 * row[6:9]),
    "turn their backs": (4, slice(0, 3), lambda row: row[0:3] + 1e3 * row[6:9]),
}


@everywhere
@pytest.mark.parametrize("cause", DEGENERATE)
def test_a_degenerate_camera_is_refused_and_is_harmless_unchecked(backend, device, cause):
    scene = every_kind(0, shape=(3, 4, 5), pixels=(2, 3))
    projector, numbers = scene.on(backend, device, active_views=True), pack_views(scene.views)
    view, part, spoil = DEGENERATE[cause]
    numbers[view, part] = spoil(numbers[view])
    views, seeds = projector.array(numbers), seeds_for(scene)
    with pytest.raises(ContractError, match=f"^views.*{cause}"):
        projector.depths(views=views)
    projector.depths(views=views, validate=False)
    for output in ("out_views", "out_mu"):
        projector.vjp(seeds, output, views=views, validate=False)
    if cause == "holds nan":
        with pytest.raises(NumericalError):
            projector.workspace.check_status()


def test_derivatives_need_active_views_and_buffers_of_the_right_size():
    projector = random_scene(0, shape=(3, 4, 5)).on()
    given = {"adj_L": projector.array(np.ones(35)), "workspace": projector.workspace}
    with pytest.raises(ContractError, match="active_views=True is needed"):
        projection_vjp(projector.mu, projector.pose, out_views=projector.blank(12), **given)
    with pytest.raises(ContractError, match=r"views has shape \(24,\)"):
        projector.depths(views=projector.blank(24))
    with pytest.raises(ContractError, match="mu is None"):
        projection_vjp(None, projector.pose, out_pose=projector.blank(6), **given)
    out = projector.blank(60, wp.float32)
    projection_vjp(None, projector.pose, out_mu=out, **given)
    np.testing.assert_array_equal(out.numpy(), projector.vjp(np.ones(35), "out_mu"))
