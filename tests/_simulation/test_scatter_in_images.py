"""`simulate` with scatter, a collimator and an anti-scatter grid."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.cubins import compiled_resources

import dpt
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, MissWarning, ParallelGeometry
from dpt.kernels.noise import add_scattered_deposits
from dpt.projection import _batches
from dpt.transport import Collimator
from dpt.volumes import GridSpec

pytest.importorskip("xraylib")
BEAM = dpt.Spectrum([40, 70, 100], [300, 500, 200])
BLOCK = dpt.Volume(np.zeros((4, 4, 4)), GridSpec((4, 4, 4), (50, 50, 25), (-75, -75, -37.5)), "hu")
VIEW = DetectorGeometry((0, 0, -800), (-92, -76, 80), (1, 0, 0), (0, 1, 0), (8, 8), (20, 24))
WIDE = ParallelGeometry((0, 0, 1), (-50, -40, 80), (1, 0, 0), (0, 1, 0), (0.25, 0.25), (300, 400))
both_detectors = pytest.mark.parametrize("detector", ["integrating", "counting"])


def even_scatter(shape, signal, kev=50.0, spread=12.0):
    each = np.ones(shape[:-2])
    return dpt.Scatter(np.full(shape, signal, "f4"), np.zeros(shape, "f4"), each, kev * each, spread * each)


@both_detectors
def test_the_image_is_the_primary_beam_in_the_field_plus_scatter_each_through_the_grid(detector):
    field = Collimator(100, 60, (10, 0))
    scatter = dpt.simulate_scatter(BLOCK, VIEW, BEAM, detector=detector, collimator=field).signal
    # The field runs from -40 to 60 mm and from -30 to 30, on pixels of 8 mm about the middle.
    shares = np.outer([0] * 6 + [0.75] + [1] * 6 + [0.75] + [0] * 6, [0] * 7 + [1] * 12 + [0.5] + [0] * 4)
    expected = 0.7 * shares * dpt.simulate(BLOCK, VIEW, BEAM, detector=detector) + 0.2 * scatter
    options = {"detector": detector, "collimator": field, "grid_transmission": (0.7, 0.2)}
    np.testing.assert_allclose(dpt.simulate(BLOCK, VIEW, BEAM, scatter=True, **options), expected, rtol=1e-5)
    assert scatter.min() > 0


@both_detectors
@pytest.mark.parametrize("scattered", [0.4, 900])
def test_noise_is_that_of_the_primary_and_the_scattered_photons_together(detector, scattered):
    response = BEAM.energies_kev if detector == "integrating" else np.ones(3)
    passing = BEAM.photons * np.exp(-10 * dpt.spectral.Material("water").mass_attenuation(BEAM.energies_kev))
    first, second = (50, 50**2 + 12**2) if detector == "integrating" else (1, 1)
    scatter = even_scatter(WIDE.shape, scattered * first)
    options = {"detector": detector, "grid_transmission": (0.6, 0.5), "collimator": Collimator(500, 37.5)}
    image = dpt.simulate(BLOCK, WIDE, BEAM, scatter=scatter, seed=3, **options).astype(float)
    for pixels, primary in ((image[75:225], 0.6 * passing), (image[225:], 0 * passing)):
        mean = primary @ response + 0.5 * scattered * first
        variance = primary @ response**2 + 0.5 * scattered * second
        assert abs(pixels.mean() - mean) < 4 * np.sqrt(variance / pixels.size)
        assert abs(pixels.var() / variance - 1) < 4 * np.sqrt(
            (2 + abs(stats.kurtosis(pixels, None))) / pixels.size
        )
    assert detector == "integrating" or (image == image.round()).all()


def test_a_pixel_that_is_half_covered_has_the_noise_of_half_the_photons():
    whole = dpt.simulate(BLOCK, WIDE, BEAM, seed=1)
    row = ParallelGeometry((0, 0, 1), (-50, 0, 80), (1, 0, 0), (0, 1, 0), (0.001, 1), (1, 60000))
    half = dpt.simulate(BLOCK, row, BEAM, seed=1, collimator=Collimator(100, 0.5))
    assert (half.mean() / whole.mean(), half.var() / whole.var()) == pytest.approx((0.5, 0.5), rel=0.03)


def test_batches_change_nothing_and_each_view_has_its_own_scatter(monkeypatch):
    scatter = replace(even_scatter((3, *VIEW.shape), 1e4), energy_kev=np.array([30.0, 0, 90]))
    scatter.signal[1] = 0
    whole = dpt.simulate(BLOCK, [VIEW] * 3, BEAM, scatter=scatter, seed=2)
    monkeypatch.setattr(_batches, "RAYS_PER_BATCH", VIEW.pixels)
    np.testing.assert_array_equal(dpt.simulate(BLOCK, [VIEW] * 3, BEAM, scatter=scatter, seed=2), whole)
    added = whole - dpt.simulate(BLOCK, [VIEW] * 3, BEAM, seed=2)
    assert not added[1].any()
    assert added[2].var() / added[0].var() == pytest.approx((90 + 144 / 90) / (30 + 144 / 30), rel=0.25)


def test_progress_rises_once_to_the_number_of_views():
    reports = []
    dpt.simulate(
        BLOCK, [VIEW.bin(4)] * 2, BEAM, scatter=True, callback=lambda *report: reports.append(report)
    )
    assert reports == [(1, 2), (2, 2)]


def test_a_miss_is_told_once():
    away = np.eye(4)
    away[0, 3] = 5000
    with pytest.warns(MissWarning) as caught:
        image = dpt.simulate(BLOCK, VIEW, BEAM, scatter=True, pose=away)
    assert len(caught) == 1
    np.testing.assert_allclose(image, BEAM.open_beam(), rtol=1e-6)


def test_a_field_beside_the_detector_is_told():
    with pytest.warns(UserWarning, match="field lies beside the detector"):
        assert not dpt.simulate(BLOCK, VIEW, BEAM, collimator=Collimator(10, 10, (500, 0))).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scatter": "yes"}, "scatter is 'yes'"),
        ({"scatter": even_scatter((4, 4), 1)}, r"shape \(1, 4, 4\); the views need \(1, 20, 24\)"),
        ({"scatter": even_scatter(VIEW.shape, np.nan)}, "negative or not finite"),
        ({"collimator": (100, 100)}, "Collimator is needed"),
        ({"grid_transmission": 0.7}, r"shape \(2,\) is needed"),
        ({"grid_transmission": (70, 15)}, "shares from 0 to 1"),
        ({"grid_transmission": (0, 0)}, "the first above 0"),
        ({"grid_transmission": (0.15, 0.7)}, "swapped"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ContractError, match=words):
        dpt.simulate(BLOCK, VIEW, BEAM, **options)


@pytest.mark.cuda
def test_cuda_draws_the_same_scattered_photons():
    options = {"scatter": even_scatter(VIEW.shape, 3e3), "collimator": Collimator(100, 60), "seed": 1}
    on_cuda, on_cpu = (dpt.simulate(BLOCK, VIEW, BEAM, device=one, **options) for one in ("cuda:0", "cpu"))
    assert np.isclose(on_cuda, on_cpu, rtol=1e-4).mean() > 0.95


@pytest.mark.cubin
def test_the_noise_kernel_compiles_for_cuda(tmp_path):
    assert all(usage["LOCAL"] == 0 for usage in compiled_resources(add_scattered_deposits, tmp_path))
