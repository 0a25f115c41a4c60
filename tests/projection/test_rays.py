"""Explicit rays: against views of one pixel, central differences, and the adjoint identity."""

from functools import cache

import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.scenes import IDENTITY, RULES, assert_close, one_ray, random_scene

from dpt.backends import Formula, coverage
from dpt.contracts import ContractError, NumericalError
from dpt.projection import ProjectionSpec, prepare_rays, project_rays, rays_vjp

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.RAY_PROJECTION))
each_rule = pytest.mark.parametrize("rule", RULES)
SCENE = random_scene(4, shape=(9, 20, 12)).with_(pose=IDENTITY)
_rng = np.random.default_rng(0)
# Ends inside and outside the volume, misses among them, and more rays than a warp or a packet holds.
RAYS = (_rng.normal(size=(45, 2, 3)) * _rng.choice([3, 25], (45, 2, 1))).reshape(45, 6)
SEEDS = _rng.normal(size=45)


class Rays:
    def __init__(self, backend, device, **spec):
        spec = ProjectionSpec(
            16, **{"active_views": True, "active_volume": True, "precision": "float64", **spec}
        )
        self.workspace = prepare_rays(SCENE.grid, len(RAYS), spec, device=device, backend=backend)
        self.mu = self.array(SCENE.mu, wp.float32)

    def array(self, values, dtype=wp.float64, **options):
        return wp.array(values, dtype=dtype, device=self.workspace.device, **options)

    def depths(self, rays=RAYS, **options):
        out = self.array(np.full(len(RAYS), np.nan))
        project_rays(self.mu, self.array(rays), workspace=self.workspace, out_L=out, **options)
        return out.numpy()

    def vjp(self, rays=RAYS, **options):
        outputs = {"out_rays": self.array(RAYS * 0 + 1), "out_mu": self.array(SCENE.mu * 0 + 1, wp.float32)}
        rays_vjp(
            self.mu, self.array(rays), adj_L=self.array(SEEDS), workspace=self.workspace, **outputs, **options
        )
        return [out.numpy() for out in outputs.values()]


@cache
def through_views(rule, step=1e-7):
    """The reference's depths for views of one pixel, and their central differences (rays, 6)."""

    def depths(rays):
        return (
            SCENE.with_(views=[one_ray(ray[:3], ray[3:]) for ray in rays])
            .on("reference", integration=rule)
            .depths()
        )

    slopes = [(depths(RAYS + step * axis) - depths(RAYS - step * axis)) / (2 * step) for axis in np.eye(6)]
    return depths(RAYS), np.transpose(slopes)


@everywhere
@each_rule
@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_depths_and_gradients(backend, device, rule, numerics):
    expected, slopes = through_views(rule)
    assert 0 < np.count_nonzero(expected) < len(RAYS)
    rays = Rays(backend, device, integration=rule, numerics=numerics)
    by_rays, by_mu = rays.vjp()
    assert_close(rays.depths(), expected, coverage(backend, Formula.RAY_PROJECTION).tolerance[numerics])
    tolerance = 1e-6 if numerics == "exact" else coverage(backend, Formula.RAY_ENDS_VJP).tolerance[numerics]
    assert_close(by_rays, SEEDS[:, None] * slopes, tolerance)
    assert by_mu.astype(float) @ SCENE.mu == pytest.approx(SEEDS @ expected, rel=1e-5)


@everywhere
def test_the_tape_and_accumulation_add_to_what_is_there(backend, device):
    rays = Rays(backend, device)
    plain = rays.vjp()
    for added, gradient in zip(rays.vjp(accumulate=True), plain, strict=True):
        assert_close(added, gradient + 1, 1e-6)
    mu, ends = rays.array(SCENE.mu, wp.float32, requires_grad=True), rays.array(RAYS, requires_grad=True)
    out = rays.array(np.zeros(len(RAYS)), requires_grad=True)
    with wp.Tape() as tape:
        project_rays(mu, ends, workspace=rays.workspace, out_L=out, tape=tape)
    tape.backward(grads={out: rays.array(SEEDS)})
    assert_close(ends.grad.numpy(), plain[0], 1e-12)
    assert_close(mu.grad.numpy(), plain[1], 1e-6)


@everywhere
def test_a_ray_of_no_length_has_no_depth_and_finite_gradients(backend, device):
    rays, points = Rays(backend, device), np.tile(RAYS[:, :3], 2)
    assert not rays.depths(points).any()
    assert not any(gradient.any() for gradient in rays.vjp(points))


@everywhere
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_ray_that_is_not_finite_is_refused_and_is_harmless_unchecked(backend, device, value):
    rays, spoilt = Rays(backend, device), RAYS.copy()
    spoilt[7, 4] = value
    rays.depths(spoilt, validate=False)
    rays.vjp(spoilt, validate=False)
    if not np.isfinite(value):
        with pytest.raises(NumericalError):
            rays.workspace.check_status()
        for call in (rays.depths, rays.vjp):
            with pytest.raises(ContractError, match="the end of ray 7 is"):
                call(spoilt)


def test_misuse_is_named():
    with pytest.raises(ContractError, match="count is 0"):
        prepare_rays(SCENE.grid, 0, ProjectionSpec(1))
    with pytest.raises(ContractError, match=r"rays has shape \(44, 6\)"):
        Rays(None, "cpu").depths(RAYS[1:])
    with pytest.raises(ContractError, match="active_views=True is needed"):
        Rays(None, "cpu", active_views=False).vjp()
