"""The matched filter, and the odds between poses."""

import numpy as np
import pytest
from scipy import fft

from dpt._registration.clutter import Clutter
from dpt._registration.significance import Rival, combine, is_clear

Y, X = np.indices((48, 48)) - 23.5
BALL = np.sqrt(np.maximum(81 - X**2 - Y**2, 0)).astype(np.float32) / 9


def clutter_of(power, seed, side=192):
    """Noise whose spectrum falls as that power of the frequency. Anatomy's is about 3."""
    radii = np.hypot(*np.meshgrid(fft.fftfreq(side), fft.fftfreq(side))).clip(0.02)
    white = np.random.default_rng(seed).normal(size=radii.shape)
    return np.float32(fft.ifft2(fft.fft2(white) * (0.2 / radii) ** (power / 2)).real)


def sigmas_of(image, corners, weights=None):
    weights = np.ones_like(image) if weights is None else weights
    return np.array(Clutter(image, weights).count_sigmas(np.array(corners), np.array([BALL] * len(corners))))


@pytest.mark.parametrize("power", [0, 3])
def test_clutter_alone_gives_about_one_standard_deviation_whatever_its_spectrum(power):
    corners = 16 * np.indices((10, 10)).reshape(2, -1).T
    sigmas = np.concatenate([sigmas_of(7 * clutter_of(power, seed), corners) for seed in range(3)])
    assert abs(sigmas.mean()) < 0.15 and 0.7 < sigmas.std() < 1.1


def test_a_shadow_has_most_of_the_significance_that_the_true_spectrum_would_give():
    radii = np.hypot(*np.meshgrid(fft.fftfreq(48), fft.fftfreq(48))).clip(0.02)
    ideal = 5 * np.sqrt(np.mean(np.abs(fft.fft2(BALL)) ** 2 * (radii / 0.2) ** 3))
    found = []
    for seed in range(8):
        image = clutter_of(3, seed)
        image[72:120, 72:120] += 5 * BALL
        found.append(sigmas_of(image, [(72, 72)])[0])
    assert 0.6 * ideal < np.mean(found) < ideal


def test_a_wire_a_mask_and_the_rest_of_a_large_image_change_little():
    image = clutter_of(2, 0, 700)
    image[300:348, 300:348] += 12 * BALL
    (clean,) = sigmas_of(image[256:392, 256:392], [(44, 44)])
    assert clean > 6 and sigmas_of(image, [(300, 300)])[0] == pytest.approx(clean, rel=0.1)
    image[:, 322:324] += 500
    weights = np.ones_like(image)
    image[:306], weights[:306] = 1e4, 0
    assert sigmas_of(image, [(300, 300)], weights)[0] > 0.6 * clean


def test_views_add_as_log_likelihoods_and_a_strong_one_does_not_outweigh_a_lost_one():
    assert combine(np.array([3.0, 4.0])) == pytest.approx(5)
    assert combine(np.array([20.0, -3.0])) == pytest.approx(20)
    assert combine(np.array([21.0, 19.0])) > combine(np.array([30.0, 3.0]))


def test_a_rival_along_one_beam_is_judged_by_the_other_view():
    sigmas = np.array([6.0, 12.0])
    assert is_clear(sigmas, Rival(np.array([2.0, 12.0])))
    assert not is_clear(sigmas, Rival(np.array([5.5, 12.0])))
    assert not is_clear(np.array([3.0, 12.0]))
