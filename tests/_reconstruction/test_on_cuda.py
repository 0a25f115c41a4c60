"""What only a CUDA device, or its emulator, can show."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.fft
from support.scans import CONE, ball_depths, centred_grid, small_scan

import dpt
from dpt.geometry import circular_views, helical_views

pytestmark = pytest.mark.cuda
ANGLES, DETECTOR = 15.0 * np.arange(24), {"shape": (19, 37), "spacing_mm": (1.6, 1.6)}
FULL = circular_views(ANGLES, **DETECTOR, **CONE)
SCANS = {
    "full": (FULL, 1.0),
    "short": (circular_views(0.6 * ANGLES, **DETECTOR, **CONE), 1.0),
    "offset": (circular_views(ANGLES, offset_mm=(-15, 2), **DETECTOR, **CONE), 1.0),
    "parallel": (circular_views(ANGLES / 2, parallel=True, **DETECTOR), 1.0),
    "on its side": ([replace(v, u=v.v, v=v.u, shape=v.shape[::-1]) for v in FULL], 1.0),
    "helical": (helical_views(30.0 * np.arange(24), rise_per_turn_mm=14, **DETECTOR, **CONE), 1.0),
    "truncated": (circular_views(ANGLES, **{**DETECTOR, "spacing_mm": (0.4, 1.6)}, **CONE), 0.6),
    "coarse voxels": (FULL, 2.7),
}


@pytest.mark.parametrize("name", SCANS)
def test_fdk_filters_on_the_device_as_on_the_host(name, monkeypatch):
    views, voxel_mm = SCANS[name]
    depths = ball_depths(views, (1, 2, 0), 8) + np.random.default_rng(0).normal(
        0, 0.02, (24, *views[0].shape)
    )
    scan = (depths, views, centred_grid((9, 10, 11), voxel_mm))
    expected = dpt.reconstruct(*scan, filter="cosine", device="cpu").values
    transform, sizes = scipy.fft.fft, []
    monkeypatch.setattr(scipy.fft, "fft", lambda values: sizes.append(values.ndim) or transform(values))
    found = dpt.reconstruct(*scan, filter="cosine", device="cuda").values
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
    assert set(sizes) == {1}


def by_name(driver, name):
    return next(counts for kernel, counts in driver.by_kernel.items() if name in kernel)


def test_fdk_s_kernels_write_whole_sectors(driver):
    views = circular_views(45.0 * np.arange(8), shape=(32, 32), spacing_mm=(1.6, 1.6), **CONE)
    with driver.counting():
        dpt.reconstruct(np.ones((8, 32, 32)), views, device="cuda")
    for name, most in (("backproject_runs", 4), ("convolve_columns", 6), ("weight_depths", 8)):
        counts = by_name(driver, name)
        assert counts["store_sectors"] <= most * counts["store_requests"], name


@pytest.mark.parametrize("method", ["cgls", "sart", "tv", "poisson"])
def test_an_iteration_waits_once_and_its_vector_kernels_are_coalesced(method, driver):
    depths, views, _ = small_scan(10)
    options = {"counts": 1e3 * np.exp(-depths), "open_beam": 1e3} if method == "poisson" else {}
    options |= {"regularisation": 1} if method in ("tv", "poisson") else {}
    waits = []
    with driver.counting() as counts:
        dpt.reconstruct(
            *(depths, views, centred_grid((8, 8, 8), 3.5)),
            **{"method": method, "iterations": 3, "device": "cuda", **options},
            callback=lambda _: waits.append(counts["waits"]),
        )
    assert np.diff(waits).tolist() == [1, 1]
    names = {"cgls": ("advance", "square"), "sart": ("descend", "square"), "tv": ("tv_", "ascend")}
    for name in names.get(method, ("dual_residuals",)):
        kernel = by_name(driver, name)
        assert kernel["load_sectors"] <= 6 * kernel["load_requests"], name
        assert kernel["store_sectors"] <= 8 * kernel["store_requests"], name
