"""Scenes that reach each path of the simd traversal, against the portable kernels, which share no code."""

import re
import signal
import threading

import numpy as np
import pytest
from support.scenes import IDENTITY, KINDS, RULES, Scene, assert_close, cube_scene, random_scene

import dpt
from dpt.geometry import DetectorGeometry, ParallelGeometry, carm_view, circular_views, pack_pose, se3_exp
from dpt.kernels import simd
from dpt.kernels.projection import simd as kernels
from dpt.volumes import GridSpec


def upright(shape, views, spacing=(1, 1, 1), fill=1.0):
    # Off centre, since on a knot each back end may take its own branch.
    grid = GridSpec(
        shape, spacing, (0.131, 0.297, 0.073) - np.multiply(spacing, np.subtract(shape[::-1], 1)) / 2
    )
    rng = np.random.default_rng(0)
    planes = (rng.random(shape[1]) < fill)[:, None]
    return Scene(grid, views, IDENTITY, (rng.random(shape, np.float32) * planes).ravel())


def unit(vector):
    return np.divide(vector, np.linalg.norm(vector))


def orbit(shape, pitch):
    angles = [(3, 2), (44, -9), (93, 5), (200, 80), (315, 36)]
    return [carm_view(*pair, shape=shape, spacing_mm=pitch) for pair in angles]


SCENES = {
    "dense rays": lambda: upright((20, 37, 35), orbit((70, 90), (0.7, 0.5))),
    "rays too sparse for bricks": lambda: upright((120, 130, 140), orbit((7, 9), (18, 21))),
    "bricks that must be split": lambda: upright((150, 170, 200), orbit((33, 40), (5, 4.5))),
    "bricks too wide": lambda: upright((2, 40, 1500), orbit((1, 500), (1.3, 1)), (0.3, 1, 20)),
    "one column": lambda: upright((60, 9, 7), orbit((700, 1), (1, 0.1))),
    "one voxel wide": lambda: upright((40, 50, 1), orbit((30, 30), (1.5, 1.5)), (30, 1, 1)),
    "empty slabs": lambda: upright((20, 90, 30), orbit((30, 40), (2, 1)), fill=0.03),
    "all major axes in a tile": lambda: upright(
        (33, 40, 47),
        [DetectorGeometry((1, 2, 3), (-40.37, 9.11, -41.59), (1, 0, 0), (0, 0, 1), (3, 5), (16, 30))],
    ),
    "oblique": lambda: random_scene(8, shape=(33, 47, 52), pixels=(37, 45), kinds=KINDS),
}


def outputs(projector):
    seeds = np.random.default_rng(1).normal(size=projector.workspace.rays)
    seeds[::7] = 0
    return (
        projector.depths(),
        projector.vjp(seeds),
        projector.sensitivities(seeds),
        projector.vjp(seeds, "out_mu"),
    )


def assert_agree(scene, rule):
    expected = outputs(scene.on("portable", samples=50, integration=rule))
    exact, fast = (
        outputs(scene.on("simd", samples=50, integration=rule, numerics=n)) for n in ("exact", "fast")
    )
    for actual, wanted, tolerance in zip(exact, expected, (1e-11, 1e-9, 1e-9, 1e-5), strict=True):
        assert_close(actual, wanted, tolerance)
    assert_close(fast[0], expected[0], 1e-4)
    assert_close(fast[3], expected[3], 1e-4)
    # A sample within rounding of a knot may take the other branch's slope.
    assert np.quantile(np.abs(fast[2] - expected[2]), 0.95) <= 1e-4 * np.abs(expected[2]).max()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", SCENES)
def test_simd_agrees_with_portable(name, rule):
    assert_agree(SCENES[name](), rule)


def column_scene(seed):
    """Views whose columns run up or down the grid's z axis, with rays on both sides of a slice apart."""
    rng = np.random.default_rng(seed)
    shape, spacing = rng.integers(1, 60, 3).tolist(), rng.uniform(0.6, 2.5, 3)
    size, pixels = spacing * shape[::-1], (int(rng.choice([8, 16, 48, 50])), int(rng.integers(1, 70)))
    pitch = (1.5 * size[:2].max() / pixels[1], spacing[2] * rng.uniform(0.05, 1.2))
    views = []
    for angle in (0, np.pi / 4, *rng.uniform(0, 7, 4)):
        beam, u = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0]])
        v, middle = np.array([0, 0, rng.choice([-1, 1])]), (0, 0, rng.uniform(-0.5, 0.5) * size[2])
        corner = middle - u * pitch[0] * pixels[1] / 2 - v * pitch[1] * pixels[0] / 2
        near, far = rng.choice([0.1, 1, 5], 2) * size.max()
        views += [
            DetectorGeometry(-near * beam, corner + far * beam, u, v, pitch, pixels),
            ParallelGeometry(unit(beam + 0.3 * v), corner, u, v, pitch, pixels),
        ]
    return upright(tuple(shape), views, spacing)


@pytest.mark.parametrize("seed", range(25))
def test_upright_columns_of_rays_agree_with_portable(seed):
    scene = column_scene(seed)
    depths = scene.on("simd", integration="joseph", numerics="fast").depths()
    assert_close(depths, scene.on("portable", integration="joseph").depths(), 1e-5)


@pytest.mark.parametrize("angle", [52, 90, 283])
def test_the_bits_do_not_depend_on_where_the_volume_starts_in_a_cache_line(angle):
    views = [carm_view(angle, shape=(32, 45), spacing_mm=(3.1, 2.1))]
    scene = upright((25, 90, 112), views, (1, 1, 3), fill=0.6)
    # Whole slabs of zeros are skipped.
    scene.mu.reshape(25, 90, 112)[..., 40:75] = 0
    memory, results = np.empty(scene.mu.size + 16, np.float32), set()
    for start in range(16):
        moved = memory[start : start + scene.mu.size]
        moved[:] = scene.mu
        depths = dpt.render(dpt.Volume(moved.reshape(25, 90, 112), scene.grid, "per_mm"), views)
        results.add(depths.tobytes())
    assert len(results) == 1
    assert_close(depths.ravel(), scene.on("portable", integration="joseph").depths(), 1e-5)


def scan_scene(seed):
    """A circular scan of a slice, a slab or a block, upright or askew, with fine or coarse pixels."""
    rng = np.random.default_rng(seed)
    slices, side = int(rng.choice([1, 1, 3, 11, 16, 37])), rng.integers(3, 90, 2).tolist()
    pitch = rng.choice([0.2, 0.5, 0.9, 1.0, 1.3, 3.1], 2)
    pixels = np.clip(np.ceil(np.array([slices, 1.2 * max(side)]) / pitch[::-1]), 1, (40, 150)).astype(int)
    radius = rng.choice([0.4, 1, 6]) * max(side)
    cone = {"source_to_isocentre_mm": radius, "source_to_detector_mm": radius * rng.choice([1, 2])}
    beam = [{"parallel": True}, cone, cone | {"detector_radius_mm": 3 * max(side) + pitch[0] * pixels[1]}][
        seed % 3
    ]
    pitch = pitch * beam.get("source_to_detector_mm", radius) / radius
    angles = [0, 45, 90, *rng.uniform(0, 360) + 2 * np.arange(9)]
    views = circular_views(angles, shape=tuple(pixels.tolist()), spacing_mm=pitch, **beam)
    turn = rng.choice([0, 0, 0.003, 0.04]) * rng.normal(size=3)
    return upright((slices, *side), list(views)).with_(pose=pack_pose(se3_exp((0, 0, 0, *turn))))


def assert_volume_gradients_agree(scene):
    seeds = np.random.default_rng(1).normal(size=len(scene.views) * scene.views[0].pixels)
    seeds[::7] = 0
    expected = scene.on("portable", integration="joseph").vjp(seeds, "out_mu")
    for numerics in ("fast", "exact"):
        gradient = scene.on("simd", integration="joseph", numerics=numerics).vjp(seeds, "out_mu")
        assert_close(gradient, expected, 3e-5)


@pytest.mark.parametrize("seed", range(18))
def test_the_volume_gradients_of_scans_agree_with_portable(seed):
    assert_volume_gradients_agree(scan_scene(seed))
    assert_volume_gradients_agree(column_scene(seed))


def test_a_slice_wider_than_4096_keeps_the_fast_tolerance():
    views = circular_views(
        [3, 50, 88], shape=(1, 900), spacing_mm=(1.1, 1), parallel=True, offset_mm=(1200, 0)
    )
    scene = upright((1, 600, 5000), list(views)).with_(pose=pack_pose(se3_exp((0, 1200, 0, 0, 0, 0))))
    exact, fast = (scene.on("simd", integration="joseph", numerics=n) for n in ("exact", "fast"))
    assert_close(fast.depths(), exact.depths(), 1e-5)
    assert_close(*(each.vjp(np.cos(np.arange(2700.0)), "out_mu") for each in (fast, exact)), 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_bits_of_a_scans_volume_gradient_do_not_depend_on_the_threads(set_threads, seed):
    projector = scan_scene(seed).on("simd", integration="joseph", numerics="fast")
    seeds, results = np.random.default_rng(1).normal(size=projector.workspace.rays), set()
    for count in (1, 2, 5):
        set_threads(count)
        results.add(projector.vjp(seeds, "out_mu").tobytes())
    assert len(results) == 1


def test_a_thread_with_a_small_stack_projects_and_differentiates():
    projector, results = SCENES["dense rays"]().on("simd", integration="joseph", numerics="fast"), []
    expected = outputs(projector)
    before = threading.stack_size(512 * 1024)
    try:
        thread = threading.Thread(target=lambda: results.extend(outputs(projector)))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_packets_of_the_other_width_agree(monkeypatch):
    """AVX2 is tested on a machine with AVX-512, and the other way round."""

    def other_options(*headers, **constants):
        options = simd.simd_options(*headers, **constants)
        build = options["extra_build_options"]
        assert "VECTOR_BYTES = 32" in build.extra_cpu_preamble
        build.extra_cpu_preamble = re.sub(
            r"(VECTOR_BYTES = )(\d+)", r"\g<1>96 - \2", build.extra_cpu_preamble
        )
        return options

    monkeypatch.setattr(kernels, "simd_options", other_options)
    monkeypatch.setattr(kernels, "tile_kernel", kernels.tile_kernel.__wrapped__)
    scene = SCENES["oblique"]()
    wide, expected = (
        outputs(scene.on(b, integration="joseph", numerics="fast")) for b in ("simd", "portable")
    )
    for actual, wanted, tolerance in zip(wide, expected, (1e-4, 1e-2, 1e-1, 1e-4), strict=True):
        assert_close(actual, wanted, tolerance)
    for scene in map(column_scene, range(6)):
        wide, expected = (scene.on(b, integration="joseph", numerics="fast") for b in ("simd", "portable"))
        assert_close(wide.depths(), expected.depths(), 1e-4)
    for seed in range(12):
        assert_volume_gradients_agree(scan_scene(seed))


@pytest.mark.parametrize("backend", ["simd", "portable"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["oblique", "rays too sparse for bricks"])
def test_bits_do_not_depend_on_the_number_of_threads(set_threads, backend, rule, name):
    projector = SCENES[name]().on(backend, integration=rule, numerics="fast")
    results = []
    for count in (1, 2, 3, 7):
        set_threads(count)
        results.append([array.tobytes() for array in outputs(projector)])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("pixels", [(3, 3), (2, 300)], ids=["sparse", "dense"])
@pytest.mark.parametrize("along", [0, 1], ids=["along the grid", "across it"])
def test_fast_depths_keep_their_tolerance_at_the_far_end_of_a_long_grid(rule, pixels, along):
    grid = GridSpec((8, 8, 2048), (1, 1, 1), (-2043.37, -3.5, -3.5))
    mu = np.zeros(grid.shape, np.float32)
    mu[:, :, -5] = 1
    direction, u = ((1, 1e-4, 2e-4), (0, 1, 0)) if along == 0 else ((1e-3, 1, 0.01), (1, 0, 0))
    width = 2.9 if along == 0 or pixels[1] > 3 else 600
    corner = -np.multiply(u, width * (1 - 1 / pixels[1]) + 0.3) - (0, 0, 1.1)
    view = ParallelGeometry(unit(direction), corner, u, (0, 0, 1), (width / pixels[1] * 1.0003, 0.9), pixels)
    scene = Scene(grid, [view], IDENTITY, mu.ravel())
    exact, fast = (
        scene.on("simd", samples=2047, integration=rule, numerics=n).depths() for n in ("exact", "fast")
    )
    assert exact.max() > 0.1
    assert_close(fast, exact, 2e-5)


@pytest.mark.parametrize("numerics", ["exact", "fast"])
@pytest.mark.parametrize("rule", ["joseph", "midpoint"])
def test_the_gradient_of_one_voxel_under_a_million_rays_is_the_sum_of_their_chords(rule, numerics):
    view = ParallelGeometry(
        unit((0.3, 0.2, 1)), (-0.6, -0.6, 0), (1, 0, 0), (0, 1, 0), (1.2e-3,) * 2, (1000, 1000)
    )
    projector = cube_scene([view], side=1).on("simd", samples=3, integration=rule, numerics=numerics)
    gradient = projector.vjp(np.ones(view.pixels), "out_mu")
    assert gradient.item() == pytest.approx(projector.depths().sum(), rel=1e-6)


@pytest.mark.parametrize("output", ["out_pose", "out_mu"])
def test_ctrl_c_ends_a_projection_that_would_take_minutes(output, request):
    # A process that was started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    scene = cube_scene([carm_view(shape=(1000, 1000), spacing_mm=(0.01, 0.01))])
    projector = scene.on("simd", samples=50_000, integration="midpoint")
    one_ray = np.zeros(projector.workspace.rays)
    one_ray[0] = 1
    before = projector.vjp(one_ray, output)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        projector.vjp(np.ones_like(one_ray), output)
    np.testing.assert_array_equal(projector.vjp(one_ray, output), before)
