"""What is particular to the kernels with a thread per ray: lanes that share rays, long grids, dense rays."""

import numpy as np
import pytest
from support.devices import targets
from support.scenes import IDENTITY, RULES, Scene, assert_close, cube_scene

import dpt
from dpt.backends import Backend, Formula
from dpt.geometry import DetectorGeometry, ParallelGeometry, circular_views
from dpt.volumes import GridSpec

on_threads = pytest.mark.parametrize(
    ("backend", "device"),
    [case for case in targets(Formula.PROJECTION) if case.values[0] in (Backend.CUDA, Backend.PORTABLE)],
)
SCANNER = {"source_to_isocentre_mm": 200, "source_to_detector_mm": 240}


def transposed(view):
    return type(view)(view.source_mm, view.origin_mm, view.v, view.u, view.spacing_mm[::-1], view.shape[::-1])


@on_threads
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("turn", [lambda view: view, transposed], ids=["columns", "rows"])
def test_rays_along_across_and_past_the_grid_match_the_simd_back_end(backend, device, rule, turn):
    views = circular_views([0, 44, 62, 90, 275], shape=(7, 41), spacing_mm=(1.1, 4.7), **SCANNER)
    mu = np.random.default_rng(0).uniform(0.01, 0.1, (21, 21, 21))
    scene, seeds = cube_scene([turn(view) for view in views], mu, side=21), np.cos(np.arange(5 * 7 * 41))
    own, other = scene.on(backend, device, integration=rule), scene.on("simd", integration=rule)
    assert_close(own.depths(), other.depths(), 1e-11)
    assert_close(own.vjp(seeds, "out_mu"), other.vjp(seeds, "out_mu"), 1e-5)


@on_threads
@pytest.mark.parametrize("length", [1024, 2048])
@pytest.mark.parametrize("direction", [(1, 1e-4, 2e-4), (0.7, 0.71, 0.01)])
def test_fast_depths_keep_their_tolerance_at_the_far_end_of_a_long_grid(backend, device, length, direction):
    grid = GridSpec((2, length, length), (1, 1, 1), (4.63 - length, 4.3 - length, -0.5))
    mu = np.zeros(grid.shape, np.float32)
    mu[:, -5, -5] = 1
    beam = np.divide(direction, np.linalg.norm(direction))
    view = ParallelGeometry(beam, (0, -2, 0), (0, 1, 0), (0, 0, 1), (0.0403, 1), (1, 100))
    scene = Scene(grid, [view], IDENTITY, mu.ravel())
    exact, fast = (
        scene.on(backend, device, integration="joseph", numerics=n).depths() for n in ("exact", "fast")
    )
    assert exact.max() > 0.1
    assert_close(fast, exact, 1e-4)


@on_threads
def test_the_gradient_of_one_voxel_under_many_rays_is_the_sum_of_their_chords(backend, device):
    view = ParallelGeometry((0.6, 0, 0.8), (-0.6, -0.6, 0), (1, 0, 0), (0, 1, 0), (3e-3, 3e-3), (400, 400))
    projector = cube_scene([view], side=1).on(backend, device, integration="joseph")
    gradient = projector.vjp(np.ones(view.pixels), "out_mu")
    assert gradient.item() == pytest.approx(projector.depths().sum(), rel=1e-6)


@on_threads
def test_the_gradient_of_the_voxel_that_holds_the_source_keeps_its_tolerance(backend, device):
    view = DetectorGeometry((0, 0, 19), (-240, -240, 500), (1, 0, 0), (0, 1, 0), (1, 1), (480, 480))
    grid, mu = GridSpec((41, 201, 201), (1, 1, 1), (-100, -100, -20)), np.zeros((41, 201, 201), np.float32)
    mu[39, 100, 100] = 1
    projector = Scene(grid, [view], IDENTITY, mu.ravel()).on(backend, device, integration="joseph")
    gradient = projector.vjp(np.ones(view.pixels), "out_mu")
    assert gradient[mu.argmax()] == pytest.approx(projector.depths().sum(), rel=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("turn", [lambda view: view, transposed], ids=["columns", "rows"])
@pytest.mark.parametrize("angle", [0, 30, 60, 90])
def test_a_warp_moves_few_sectors_from_every_side(driver, angle, turn):
    (view,) = circular_views([angle], shape=(8, 96), spacing_mm=(1.2, 1.2), **SCANNER)
    volume = dpt.Volume(
        np.ones((8, 96, 96), np.float32), GridSpec((8, 96, 96), (1, 1, 1), (-47.5, -47.5, -3.5)), "per_mm"
    )
    with driver.counting() as counts:
        dpt.render(volume, turn(view))
    assert counts["load_sectors"] < 11 * counts["load_requests"]
