"""The composed operators against their reference, and the reference against finite differences."""

import numpy as np
import pytest
import warp as wp
from scipy.ndimage import gaussian_filter
from support.cubins import compiled_resources
from support.devices import targets

from dpt._reference import registration as reference
from dpt._registration.engines import PatchSettings
from dpt._registration.operators import Derivatives, DeviceVolume, NormalEquations
from dpt.backends import Formula, coverage
from dpt.geometry import carm_view, se3_exp
from dpt.kernels import patches, shifts
from dpt.kernels.patch_constants import GRADIENT
from dpt.volumes import GridSpec

GRID = GridSpec((7, 8, 9), (5, 4, 6), (-20, -14, -18))
POSES = np.array([se3_exp([1, -2, 3, 0.1, 0.2, -0.1]), se3_exp([-3, 1, 0, -0.2, 0.1, 0.3])])
VIEWS = [carm_view(angle, 10, shape=(13, 22), spacing_mm=(3.5, 5)) for angle in (15, 70)]


def volume(backend="reference", device="cpu"):
    values = np.random.default_rng(0).random(GRID.voxels, np.float32)
    return DeviceVolume(GRID, wp.array(values, device=device), backend)


def normal_equations(backend, device, cell):
    rng = np.random.default_rng(1)
    images = volume("simd").render(VIEWS, POSES[::-1]) + rng.normal(size=(2, 13, 22))
    weights = rng.random(images.shape)
    weights[0, :6, :9] = 0
    rendered = Derivatives(volume(backend, device), VIEWS)
    return NormalEquations(rendered, images, weights, PatchSettings((0.3, 0.2), cell, 0.6))(POSES)


@pytest.mark.parametrize("cell", [2, 4])
@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION_NORMAL_EQUATIONS, reference=False))
def test_normal_equations_agree_with_the_reference(backend, device, cell):
    expected, found = normal_equations("reference", "cpu", cell), normal_equations(backend, device, cell)
    tolerance = coverage(backend, Formula.PROJECTION_NORMAL_EQUATIONS).tolerance["fast"]
    # Each of the 45 sums is held to its own scale, as turns and shifts differ by orders of magnitude.
    assert (np.abs(found - expected) <= tolerance * np.abs(expected).max(axis=(0, 1, 2))).all()


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION_SHIFT_SCORES, reference=False))
def test_shift_scores_agree_with_the_reference(backend, device):
    measured = np.random.default_rng(2).normal(size=(2, 12 + 6, 21 + 18)).astype(np.float32)
    expected = volume().score_shifts(VIEWS, POSES, measured, 0.5)
    found = volume(backend, device).score_shifts(VIEWS, POSES, measured, 0.5)
    assert found.shape == (2, 7, 19)
    tolerance = coverage(backend, Formula.PROJECTION_SHIFT_SCORES).tolerance["fast"]
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_shift_scores_peak_at_the_shift():
    wide = gaussian_filter(np.random.default_rng(3).normal(size=(30, 40)), 1)
    measured = reference.edges(wide)
    scores = reference.shift_scores(wide[7:27, 4:29], measured / np.hypot(*measured), 1e-6)
    assert np.unravel_index(scores.argmax(), scores.shape) == (7, 4)


def test_the_gradient_is_that_of_the_score():
    rng = np.random.default_rng(4)
    depths, noise, weights = rng.random((3, 13, 11))
    jacobian = rng.normal(size=(13, 11, 6))

    def sums(step):
        moved = depths + jacobian @ step
        return reference.patch_sums(moved, jacobian, depths + noise, weights, (0.05, 0.02), 2, 0.7).sum(
            axis=(0, 1)
        )

    differences = [(sums(step)[0] - sums(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(sums(np.zeros(6))[GRADIENT], differences, rtol=1e-6)


def test_gain_offset_and_a_ramp_leave_a_perfect_match():
    depths = np.random.default_rng(5).random((13, 13))
    target = 40 * depths - 7 + np.arange(13) * 3
    sums = reference.patch_sums(depths, np.zeros((13, 13, 6)), target, np.ones((13, 13)), (0, 0), 2, 0.5)
    np.testing.assert_allclose(sums[0, 0, :3], (50, 25, 25))


def test_the_sums_do_not_depend_on_the_threads(set_threads):
    set_threads(1)
    alone = normal_equations("simd", "cpu", 2)
    set_threads(3)
    np.testing.assert_array_equal(normal_equations("simd", "cpu", 2), alone)


@pytest.mark.cubin
@pytest.mark.parametrize(
    "kernel",
    [patches.cell_moments, patches.patch_terms, shifts.normalise_edges, shifts.shift_scores],
    ids=["cells", "patches", "edges", "shifts"],
)
def test_cuda_kernels_compile_and_stay_in_registers(kernel, tmp_path):
    assert all(usage["LOCAL"] == usage["STACK"] == 0 for usage in compiled_resources(kernel, tmp_path))
