"""Scenes that reach each path of the simd traversal, against the portable kernels, which share no code."""

import numpy as np
import pytest
from support.scenes import IDENTITY, KINDS, RULES, Scene, assert_close, random_scene

from dpt.geometry import DetectorGeometry, carm_view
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
    assert_close(fast[3], expected[3], 1e-3)
    # A sample within rounding of a knot may take the other branch's slope.
    assert np.quantile(np.abs(fast[2] - expected[2]), 0.95) <= 1e-4 * np.abs(expected[2]).max()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", SCENES)
def test_simd_agrees_with_portable(name, rule):
    assert_agree(SCENES[name](), rule)


def test_packets_as_wide_as_avx512_agree(monkeypatch):
    def wide_options(*headers):
        options = simd.simd_options(*headers)
        build = options["extra_build_options"]
        assert "VECTOR_BYTES = 32" in build.extra_cpu_preamble
        build.extra_cpu_preamble = build.extra_cpu_preamble.replace("VECTOR_BYTES = 32", "VECTOR_BYTES = 64")
        return options

    monkeypatch.setattr(kernels, "simd_options", wide_options)
    for name in ("depth_kernel", "pose_kernel", "volume_kernel"):
        monkeypatch.setattr(kernels, name, getattr(kernels, name).__wrapped__)
    scene = SCENES["oblique"]()
    wide, expected = (
        outputs(scene.on(b, integration="joseph", numerics="fast")) for b in ("simd", "portable")
    )
    for actual, wanted, tolerance in zip(wide, expected, (1e-4, 1e-2, 1e-1, 1e-4), strict=True):
        assert_close(actual, wanted, tolerance)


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
