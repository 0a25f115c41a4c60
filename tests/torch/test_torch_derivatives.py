"""The torch projector's cameras and rays, its higher derivatives, and `torch.func`."""

import numpy as np
import pytest
import torch
from support.scenes import assert_close, random_scene
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad, gradcheck

from dpt.contracts import ContractError
from dpt.geometry import CylindricalGeometry, pack_views
from dpt.torch import Projector, project_rays, se3_exp

SCENE = random_scene(2, shape=(4, 5, 3), pixels=(3, 4), kinds=["outside", "source_inside", "parallel"])
PROJECTOR = Projector(SCENE.grid, SCENE.views)
MU = torch.tensor(SCENE.mu.reshape(SCENE.grid.shape), dtype=torch.float64)
CAMERAS = torch.tensor(pack_views(SCENE.views))
TWIST = torch.tensor([0.3, -0.2, 0.1, 0.2, 0.1, -0.3], dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def free(tensor):
    return tensor.clone().requires_grad_()


RAYS = 3 * normal(2, 5, 3)
CYLINDER = CylindricalGeometry(
    (0.3, -15, 0.2), (-3.1, 9, 2.2), (0.96, 0.28, 0), (0, 0, -1), (2, 2), (3, 4), 20
)
CURVED = Projector(SCENE.grid, CYLINDER)
GEOMETRIES = {
    "pose": (lambda mu, twist: PROJECTOR(mu, se3_exp(twist)), TWIST),
    "cameras": (lambda mu, cameras: PROJECTOR(mu, se3_exp(TWIST), views=cameras), CAMERAS),
    "both": (lambda mu, twist: PROJECTOR(mu, se3_exp(twist), views=CAMERAS + twist.repeat(2)), TWIST / 9),
    "cylinder": (lambda mu, camera: CURVED(mu, views=camera), torch.tensor(pack_views(CYLINDER)[0])),
    "rays": (lambda mu, rays: project_rays(mu, SCENE.grid, *rays), RAYS),
}
each_geometry = pytest.mark.parametrize(("render", "geometry"), GEOMETRIES.values(), ids=GEOMETRIES)


@pytest.fixture(scope="module")
def matrix():
    """The projector's matrix, from its images of single voxels."""
    return PROJECTOR(torch.eye(60).double().view(60, *MU.shape)).view(60, 36).T


def test_cameras_as_tensors_give_the_images_of_their_views():
    others = random_scene(3, shape=(4, 5, 3), pixels=(3, 4), kinds=["detector_inside", "outside", "parallel"])
    cameras = torch.stack([torch.tensor(pack_views(others.views)), CAMERAS])
    expected = torch.stack([Projector(SCENE.grid, others.views)(MU), PROJECTOR(MU)])
    assert_close(PROJECTOR(MU, views=cameras), expected.numpy(), 1e-12)
    assert_close(
        Projector(SCENE.grid, SCENE.views[0])(MU, views=cameras[0, 1]), expected[0, 1].numpy(), 1e-12
    )
    assert_close(PROJECTOR(MU.float(), views=cameras.float()), expected.numpy(), 1e-4)


def test_rays_to_the_pixels_give_the_image():
    view = SCENE.views[0]
    source, pixels = (
        torch.tensor(view.source_mm).double(),
        torch.tensor(view.pixel_centre(*np.indices(view.shape))),
    )
    expected = PROJECTOR(MU)[0].numpy()
    assert_close(project_rays(MU, SCENE.grid, source, pixels), expected, 1e-6)
    volumes = torch.stack([MU, 2 * MU])
    assert_close(project_rays(volumes, SCENE.grid, source, pixels[0]), [expected[0], 2 * expected[0]], 1e-6)
    assert_close(project_rays(volumes, SCENE.grid, source, pixels[:2]), [expected[0], 2 * expected[1]], 1e-6)
    assert_close(project_rays(MU, SCENE.grid, source, pixels[1, 2]), expected[1, 2], 1e-6)


def test_no_rays_give_no_depths_and_a_zero_gradient():
    mu = free(MU)
    depths = project_rays(mu, SCENE.grid, RAYS[0, 0], RAYS[1, :0])
    depths.sum().backward()
    assert depths.shape == (0,)
    assert torch.equal(mu.grad, torch.zeros_like(mu))


def spoil(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: PROJECTOR(MU, views=spoil(CAMERAS, (1, 4), torch.nan)), r"views\[1, 4\] is nan"),
        (lambda: PROJECTOR(MU, views=spoil(CAMERAS, (1, slice(6, 9)), 0.0)), r"views\[1\]"),
        (lambda: PROJECTOR(MU, views=spoil(CAMERAS, (0, slice(6, 9)), CAMERAS[0, 9:])), r"views\[0\]"),
        (lambda: PROJECTOR(MU, views=spoil(CAMERAS, (0, slice(3)), CAMERAS[0, 3:6])), r"views\[0\]"),
        (lambda: PROJECTOR.adjoint(normal(3, 3, 4), views=spoil(CAMERAS, (2, slice(3)), 0.0)), r"views\[2\]"),
        (lambda: project_rays(MU, SCENE.grid, *spoil(RAYS, (1, 3, 2), torch.nan)), r"ends\[3, 2\] is nan"),
        (lambda: project_rays(MU, SCENE.grid, *spoil(RAYS, (0, 1, 0), torch.inf)), r"starts\[1, 0\] is inf"),
        (lambda: project_rays(MU, SCENE.grid, RAYS[0], RAYS[1, :4]), "ends has shape.*broadcast"),
        (lambda: project_rays(MU.expand(3, 4, 5, 3), SCENE.grid, RAYS, RAYS), "mu has shape.*broadcast"),
        (lambda: project_rays(MU, SCENE.grid, RAYS[0].T, RAYS[1]), r"starts has shape \(3, 5\)"),
        (lambda: project_rays(MU, SCENE.grid, *RAYS, integration="siddon"), "integration"),
    ],
)
def test_bad_cameras_and_rays_are_named(call, match):
    with pytest.raises(ContractError, match=match):
        call()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e300])
def test_unchecked_bad_cameras_and_rays_spoil_only_their_own_depths(value):
    unchecked = Projector(SCENE.grid, SCENE.views, validate=False)
    mu, cameras, rays = free(MU), free(spoil(CAMERAS, (1, 4), value)), free(spoil(RAYS, (1, 4, 0), value))
    images, depths = unchecked(mu, views=cameras), project_rays(mu, SCENE.grid, *rays, validate=False)
    (images.sum() + depths.sum()).backward()
    assert torch.equal(images[::2], PROJECTOR(MU, views=CAMERAS)[::2])
    assert torch.equal(depths[:4], project_rays(MU, SCENE.grid, *RAYS)[:4])
    assert cameras.grad[::2].isfinite().all() and rays.grad[:, :4].isfinite().all()


@each_geometry
def test_gradcheck_passes_in_both_modes(render, geometry):
    options = {"check_forward_ad": True, "check_batched_grad": True, "eps": 1e-6, "atol": 1e-7, "rtol": 1e-6}
    assert gradcheck(lambda g: render(MU, g), free(geometry), **options)


def test_the_adjoint_has_the_camera_gradient_of_its_inner_product():
    seeds = normal(3, 3, 4)
    by_adjoint = func.grad(lambda c: (PROJECTOR.adjoint(seeds, views=c) * MU).sum())(CAMERAS)
    torch.testing.assert_close(
        by_adjoint, func.grad(lambda c: (PROJECTOR(MU, views=c) * seeds).sum())(CAMERAS)
    )


@pytest.mark.parametrize("jacobian", [func.jacfwd, func.jacrev])
def test_the_jacobians_in_the_volume_are_the_matrix(matrix, jacobian):
    assert_close(jacobian(PROJECTOR)(MU).view(36, 60), matrix.numpy(), 1e-6)
    assert_close(jacobian(PROJECTOR.adjoint)(normal(3, 3, 4)).view(60, 36), matrix.T.numpy(), 1e-6)


def test_higher_derivatives_in_the_volume_come_from_the_pair(matrix):
    def misfit(mu):
        return PROJECTOR(mu).square().sum() / 2

    for hessian in (func.hessian(misfit)(MU), torch.autograd.functional.hessian(misfit, MU)):
        assert_close(hessian.view(60, 60), (matrix.T @ matrix).numpy(), 1e-5)

    mu, direction = free(MU), normal(4, 5, 3)
    derivative = PROJECTOR(mu).pow(3).sum()
    for _ in range(3):
        derivative = (torch.autograd.grad(derivative, mu, create_graph=True)[0] * direction).sum()
    assert derivative.item() == pytest.approx(6 * (matrix @ direction.ravel()).pow(3).sum().item(), rel=1e-4)


@each_geometry
def test_the_transforms_agree_with_backward(render, geometry):
    jacobians = torch.autograd.functional.jacobian(render, (MU, geometry))
    close = {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(func.jacrev(render, (0, 1))(MU, geometry), jacobians, **close)
    torch.testing.assert_close(func.jacfwd(render, (0, 1))(MU, geometry), jacobians, **close)
    tangent = normal(*geometry.shape)
    expected = torch.tensordot(jacobians[1], tangent, tangent.ndim)
    torch.testing.assert_close(func.jvp(lambda g: render(MU, g), (geometry,), (tangent,))[1], expected)
    # This one differentiates the backward pass in its seeds.
    torch.testing.assert_close(
        torch.autograd.functional.jvp(lambda g: render(MU, g), geometry, tangent)[1], expected
    )


@each_geometry
@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (2, 1)])
def test_vmap_of_grad_gives_each_items_gradient(render, geometry, in_dims):
    gradient = func.grad(lambda mu, g: render(mu, g).square().sum(), (0, 1))
    items = [
        (MU, MU + 0.1 * (in_dims[0] is not None)),
        (geometry, geometry * (1.1 if in_dims[1] is not None else 1)),
    ]
    stacked = [
        pair[0] if dim is None else torch.stack(pair, dim) for pair, dim in zip(items, in_dims, strict=True)
    ]
    expected = [torch.stack(parts) for parts in zip(*map(gradient, *items), strict=True)]
    torch.testing.assert_close(list(func.vmap(gradient, in_dims)(*stacked)), expected)


@each_geometry
def test_the_mixed_derivative_is_the_same_in_either_order(render, geometry):
    direction = normal(4, 5, 3)

    def loss(mu, g):
        return render(mu, g).square().sum()

    volume_first = func.grad(lambda g: (func.grad(loss)(MU, g) * direction).sum())(geometry)
    geometry_first = func.jvp(lambda mu: func.grad(loss, 1)(mu, geometry), (MU,), (direction,))[1]
    ahead, behind = (func.grad(loss, 1)(MU + step * direction, geometry) for step in (1, -1))
    for mixed in (volume_first, geometry_first):
        assert_close(mixed, (ahead - behind).numpy() / 2, 1e-5)


def test_nested_forward_mode_keeps_every_tangent():
    def along_both(mu):
        return func.jvp(lambda s: PROJECTOR(mu * s[0], se3_exp(s)), (TWIST,), (TWIST,))[1]

    def of_camera_gradient(mu):
        gradient = func.grad(lambda c, m: PROJECTOR(m**2, views=c).sum())
        return func.jvp(lambda m: gradient(CAMERAS, m), (mu,), (MU,))[1]

    # Each is affine in the volume, so its derivative along a volume is a difference.
    for function in (along_both, of_camera_gradient):
        expected = function(2 * MU) - function(MU)
        assert_close(torch.tensordot(func.jacfwd(function)(MU), MU, 3), expected.numpy(), 1e-5)


@each_geometry
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_a_second_derivative_in_the_geometry_raises(render, geometry, inner, outer):
    with pytest.raises(RuntimeError, match="dpt's projector"):
        outer(inner(lambda g: render(MU, g).sum()))(geometry)


def test_other_derivatives_that_are_not_offered_raise():
    mu, cameras = free(MU), free(CAMERAS)
    (gradient,) = torch.autograd.grad(PROJECTOR(mu, views=cameras).sum(), cameras, create_graph=True)
    for wanted in (mu, cameras):
        with pytest.raises(RuntimeError, match="dpt's projector"):
            torch.autograd.grad(gradient.sum(), wanted, retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="derivative of the adjoint"):
        PROJECTOR.adjoint(normal(3, 3, 4), views=forward_ad.make_dual(CAMERAS, CAMERAS))


def test_a_hundred_cameras_compile_once():
    def loss(mu, cameras, twist):
        depths = PROJECTOR(mu, se3_exp(twist), views=cameras)
        return (
            PROJECTOR.adjoint(depths, views=cameras).square().sum()
            + project_rays(mu, SCENE.grid, *RAYS).sum()
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, fullgraph=True, backend=counter)
    for seed in range(100):
        inputs = free(MU), free(CAMERAS + 0.05 * normal(3, 12, seed=seed)), free(TWIST)
        gradients = torch.autograd.grad(compiled(*inputs), inputs)
    assert counter.frame_count == 1
    torch.testing.assert_close(gradients, torch.autograd.grad(loss(*inputs), inputs))


def test_compiled_rays_follow_a_new_grid_and_a_new_count():
    compiled = torch.compile(project_rays, fullgraph=True, backend="aot_eager")
    for seed, count in enumerate((5, 4, 3)):
        arguments = MU, random_scene(seed, shape=(4, 5, 3)).grid, *RAYS[:, :count]
        assert torch.equal(compiled(*arguments), project_rays(*arguments))


def test_a_transform_compiles():
    jacobian = func.jacfwd(lambda twist: PROJECTOR(MU, se3_exp(twist)))
    torch.testing.assert_close(
        torch.compile(jacobian, fullgraph=True, backend="aot_eager")(TWIST), jacobian(TWIST)
    )
