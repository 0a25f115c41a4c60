"""Parallel-beam back projection by gridding."""

import numpy as np
import pytest
import warp as wp
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation
from support.devices import targets
from support.scans import CONE, MU, ball_depths, centred_grid, distances_from
from support.scenes import assert_close

import dpt
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reference.backprojection import backproject, splat
from dpt.backends import Backend, Formula, coverage
from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory

SHEARED = np.array([[1, 0.6, 0], [0, 0.8, 0], [0, 0, 1]])
ANGLES = np.append([0, 90, 180, 45], np.random.default_rng(0).uniform(0, 360, 33))
# A grid, and the roll of the detector in radians.
SCENES = {
    "plain": (centred_grid((6, 41, 50), 1.0), 0),
    "one slice, coarse": (centred_grid((1, 30, 17), 2.7), 0),
    "fine, inside the object": (centred_grid((5, 140, 90), 0.2), 0),
    "past the detector": (centred_grid((9, 40, 40), (2.2, 1.5, 4)), 0),
    "sheared": (centred_grid((3, 31, 37), 1.1, SHEARED), 0),
    "y along the axis": (centred_grid((30, 5, 33), 0.9, np.eye(3)[:, [1, 2, 0]]), 0),
    "x along the axis": (centred_grid((30, 33, 5), 0.9, np.eye(3)[:, [2, 0, 1]]), 0),
    "rolled": (centred_grid((7, 40, 45), 1.0), 0.1),
    "one voxel": (centred_grid((1, 1, 1), 1.0), 0),
}


def make_scene(name, blur):
    """Return framed images, and matrices with a shift of its own in every view."""
    (grid, roll), random = SCENES[name], np.random.default_rng(1)
    matrices = Trajectory.of(
        circular_views(ANGLES, shape=(24, 60), spacing_mm=(1, 1), parallel=True)
    ).matrices()
    matrices = Rotation.from_rotvec([0, 0, roll]).as_matrix() @ matrices @ grid.affine
    matrices[:, :2, 3] += random.uniform(-2, 2, (len(ANGLES), 2))
    images = gaussian_filter(random.standard_normal((len(ANGLES), 58, 22)), (0, blur, blur))
    images = images * np.outer(np.hanning(58), np.hanning(22)) if blur else images
    return np.pad(images, ((0, 0), (1, 1), (1, 1))).astype(np.float32), matrices, grid.shape


def apply_both(images, matrices, seeds, backend="fourier", device="cpu"):
    projector = Backprojector(
        seeds.shape, matrices, images.shape[1:], with_transpose=True, device=device, backend=backend
    )
    given, voxels = (wp.array(a.ravel(), device=device) for a in (images, seeds))
    volume, splatted, middle = wp.zeros_like(voxels), wp.zeros_like(given), 3 * images[0].size
    for first, count, part in ((0, 3, np.s_[:middle]), (3, len(images) - 3, np.s_[middle:])):
        projector.add(given[part], first, count, out_volume=volume)
        projector.splat(voxels, first, count, out_images=splatted[part])
    return volume.numpy().reshape(seeds.shape), splatted.numpy().reshape(images.shape)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PARALLEL_BACKPROJECTION))
def test_every_back_end_keeps_its_promise_on_white_noise(backend, device):
    images, matrices, shape = make_scene("plain", blur=0)
    seeds = np.random.default_rng(2).standard_normal(shape, np.float32)
    volume, splatted = apply_both(images, matrices, seeds, backend, device)
    formulas = Formula.PARALLEL_BACKPROJECTION, Formula.PARALLEL_BACKPROJECTION_VJP
    forward, backward = (coverage(backend, formula).tolerance["fast"] for formula in formulas)
    assert_close(volume, backproject(images, matrices, shape), forward)
    assert_close(splatted, splat(seeds, matrices, images.shape[1:]), backward)


@pytest.mark.parametrize("name", SCENES)
def test_smooth_images_agree_with_the_reference_and_the_transpose_is_exact(name):
    images, matrices, shape = make_scene(name, blur=3)
    seeds = np.random.default_rng(2).standard_normal(shape, np.float32)
    volume, splatted = apply_both(images, matrices, seeds)
    scale = np.sqrt(len(images)) * np.abs(images).max()
    np.testing.assert_allclose(volume, backproject(images, matrices, shape), atol=3e-3 * scale, rtol=0)
    rounding = 1e-5 * np.linalg.norm(volume) * np.linalg.norm(seeds) / np.sqrt(min(seeds.size, 100))
    assert np.vdot(np.float64(splatted), images) == pytest.approx(
        np.vdot(np.float64(volume), seeds), abs=rounding
    )


def test_the_bits_are_the_same_on_any_number_of_threads(set_threads):
    images, matrices, shape = make_scene("fine, inside the object", blur=0)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(apply_both(images, matrices, np.ones(shape, np.float32)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("side", "orientation", "beam", "reason"),
    [
        (1024, None, {}, None),
        (48, None, {}, "the direct method is as fast at this size"),
        (
            1024,
            Rotation.from_rotvec([0.5, 0, 0]).as_matrix(),
            {},
            "the rays do not lie in planes of the grid",
        ),
        (1024, None, CONE, "it lacks fdk_backprojection"),
    ],
)
def test_the_chain_offers_it_what_it_can_serve_and_serves_faster(side, orientation, beam, reason):
    grid = centred_grid((16, side, side), 0.1, orientation)
    views = circular_views(
        np.arange(0, 180, 0.5), shape=(16, side), spacing_mm=(0.1, 0.1), parallel=not beam, **beam
    )
    scene = grid.shape, Trajectory.of(views).matrices() @ grid.affine, (side, 16)
    assert Backprojector(*scene, device="cpu").backend is (Backend.SIMD if reason else Backend.FOURIER)
    if side > 48 and reason:
        with pytest.raises(ContractError, match=reason):
            Backprojector(*scene, device="cpu", backend="fourier")
    elif reason:
        assert Backprojector(*scene, device="cpu").choice.declined[Backend.FOURIER] == reason


def ball_scan(arc_deg=180, offset_mm=0.7):
    angles = np.arange(0, arc_deg, 1.5)
    views = circular_views(
        angles, shape=(40, 72), spacing_mm=(0.5, 0.5), offset_mm=(offset_mm, 0), parallel=True
    )
    return ball_depths(views, (2, -1, 0), 9), views, centred_grid((22, 60, 64), (0.5, 0.55, 0.8))


@pytest.mark.parametrize(
    ("arc_deg", "offset_mm", "window"), [(180, 0.7, "ramp"), (360, 12, "ramp"), (200, 0, "hann")]
)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_ball_is_as_accurate_as_by_the_direct_method(arc_deg, offset_mm, window, noise):
    depths, views, grid = ball_scan(arc_deg, offset_mm)
    depths += np.random.default_rng(3).normal(0, noise, depths.shape)
    inside = distances_from(grid, (2, -1, 0)) < 7.5
    fourier, direct = (
        dpt.reconstruct(depths, views, grid, filter=window, backend=backend).values[inside] / MU - 1
        for backend in ("fourier", "simd")
    )
    assert np.linalg.norm(fourier) < 1.01 * np.linalg.norm(direct)
    assert abs(fourier.mean()) < 0.005


def test_slabs_give_the_bits_of_the_whole(tmp_path, monkeypatch):
    scan = ball_scan()
    monkeypatch.setattr("dpt._reconstruction.planning._THICKEST_FDK_SLAB", 7)
    dpt.reconstruct_to_file(*scan, path=tmp_path / "ball.nrrd", backend="fourier")
    whole = dpt.reconstruct(*scan, backend="fourier").values
    np.testing.assert_array_equal(dpt.load_volume(tmp_path / "ball.nrrd").values, whole)


def test_torch_gives_the_same_volume_and_its_exact_transpose():
    torch = pytest.importorskip("torch")
    from dpt.torch import Projector

    depths, views, grid = ball_scan()
    given = torch.from_numpy(depths).requires_grad_()
    volume = Projector(grid, views, backend="fourier").fdk(given)
    assert_close(
        volume.detach().numpy(), dpt.reconstruct(depths, views, grid, backend="fourier").values, 1e-5
    )
    seeds = torch.rand(grid.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(volume, given, seeds)
    assert (gradient.double() * given).sum().item() == pytest.approx(
        (volume.double() * seeds).sum().item(), 1e-4
    )
