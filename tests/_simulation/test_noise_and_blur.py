import numpy as np
import pytest
from scipy import stats
from support.cubins import compiled_resources

import dpt
from dpt.geometry import ParallelGeometry
from dpt.kernels.noise import draw_counts, draw_deposits
from dpt.volumes import GridSpec

xraydb = pytest.importorskip("xraydb")
KEV = np.array([25.0, 40.0, 61.0, 110.0])
SHARES = np.array([0.4, 0.3, 0.2, 0.1])
WATER = dpt.Volume(np.zeros((1, 1, 1)), GridSpec((1, 1, 1), (4000, 4000, 50)), "hu")
both_detectors = pytest.mark.parametrize("detector", ["integrating", "counting"])


def view(shape, pitch=(1, 1)):
    return ParallelGeometry((0, 0, 1), (0, 0, 0), (1, 0, 0), (0, 1, 0), pitch, shape)


def flat_field(photons, detector, seed=1, shares=SHARES, views=None, **options):
    """An image behind water in which a pixel expects `photons`, split among the energies by `shares`."""
    spectrum = dpt.Spectrum(KEV, photons * shares * np.exp(5 * xraydb.material_mu("water", 1000 * KEV)))
    images = dpt.simulate(WATER, views or view((400, 500)), spectrum, detector=detector, seed=seed, **options)
    return images.astype(np.float64)


@both_detectors
@pytest.mark.parametrize("photons", [0.5, 50, 128, 1e5])
def test_mean_variance_and_skew_are_those_of_a_compound_poisson_sum(detector, photons):
    image = flat_field(photons, detector).ravel()
    response = KEV if detector == "integrating" else np.ones(4)
    k = [photons * SHARES @ response**power for power in range(7)]
    assert abs(image.mean() - k[1]) < 4 * np.sqrt(k[2] / image.size) + 1e-6 * k[1]
    assert abs(image.var() - k[2]) < 4 * np.sqrt((k[4] + 2 * k[2] ** 2) / image.size)
    spread = k[6] + 9 * k[2] * k[4] + 9 * k[3] ** 2 + 6 * k[2] ** 3
    assert abs(stats.kstat(image - k[1], 3) - k[3]) < 4 * np.sqrt(spread / image.size)
    assert image.min() >= 0


@pytest.mark.parametrize("photons", [0.5, 29, 31, 1e5, 1e11])
def test_counts_follow_the_poisson_distribution(photons):
    counts = flat_field(photons, "counting").ravel()
    assert (counts == counts.round()).all()
    # FP32 resolves the mean only to a few parts in ten million.
    law = stats.poisson(counts.mean())
    edges = np.unique(
        (photons + np.sqrt(photons) * np.linspace(-3, 3, 13)).clip(0).astype(np.float32).round()
    )
    bounds = np.floor(edges.astype(np.float64) + np.spacing(edges) / 2)
    observed = np.bincount(np.searchsorted(edges, counts), minlength=edges.size + 1)
    assert stats.chisquare(observed, counts.size * np.diff([0, *law.cdf(bounds), 1])).pvalue > 1e-3


def test_single_photons_deposit_the_energies_that_pass_the_object():
    image = flat_field(0.5, "integrating")
    chances = np.exp(-0.5) * np.array([1, *(0.5 * SHARES)])
    np.testing.assert_allclose([np.mean(image == kev) for kev in (0, *KEV)], chances, atol=0.004)


def test_one_line_deposits_whole_photons():
    image = flat_field(1000, "integrating", shares=np.array([0, 1, 0, 0]))
    np.testing.assert_allclose(image, 40 * np.round(image / 40), rtol=3e-7)


@both_detectors
def test_a_seed_fixes_the_image_for_any_number_of_threads(detector, set_threads):
    images = set()
    for threads in (1, 2, 5):
        set_threads(threads)
        images.add(flat_field(128, detector, views=view((150, 150))).tobytes())
    assert len(images) == 1


@both_detectors
def test_pixels_views_and_seeds_are_independent(detector):
    first, second = flat_field(20, detector, seed=0, views=[view((200, 200))] * 2)
    others = [
        second,
        np.roll(first, 1),
        np.roll(first, 1, 0),
        flat_field(20, detector, views=view((200, 200))),
    ]
    for other in others:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 4 / 200


@pytest.mark.parametrize("blur_mm", [0.2, 3.0])
def test_blur_spreads_a_point_by_its_width_along_both_axes(blur_mm):
    wire = dpt.Volume(np.zeros((1, 1, 1)), GridSpec((1, 1, 1), (0.4, 0.4, 1000), (20, 40, 0)), "hu")
    line, detector = dpt.Spectrum([60], [1]), view((41, 81), pitch=(0.5, 2))
    shadow = 1 - dpt.simulate(wire, detector, line, detector="counting", blur_mm=blur_mm).astype(np.float64)
    assert shadow.sum() == pytest.approx(1, abs=1e-4)
    assert shadow.sum(axis=0) @ (0.5 * np.arange(-40, 41)) ** 2 == pytest.approx(blur_mm**2, rel=0.01)
    assert shadow.sum(axis=1) @ (2.0 * np.arange(-20, 21)) ** 2 == pytest.approx(blur_mm**2, rel=0.01)


@pytest.mark.parametrize("blur_mm", [1e-9, 2, 1e9])
def test_blur_keeps_a_flat_field_flat_to_the_edge(blur_mm):
    image = flat_field(100, "counting", seed=None, views=view((3, 9)), blur_mm=blur_mm)
    np.testing.assert_allclose(image, 100, rtol=1e-5)


def test_blur_smooths_integrated_noise_and_leaves_counts_poisson():
    assert flat_field(200, "integrating", blur_mm=1).var() < 0.15 * 200 * SHARES @ KEV**2
    counts = flat_field(200, "counting", blur_mm=1)
    assert (counts == counts.round()).all()
    assert counts.var() == pytest.approx(200, rel=0.02)


@pytest.mark.cubin
@pytest.mark.parametrize("kernel", [draw_counts, draw_deposits], ids=lambda kernel: kernel.func.__name__)
def test_the_cuda_kernels_compile_without_local_memory(kernel, tmp_path):
    for usage in compiled_resources(kernel, tmp_path):
        assert usage["LOCAL"] == 0
        assert usage["REG"] <= 128
