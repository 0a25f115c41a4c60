"""Images of rods and balls after Fresnel propagation, from exact chords."""

import numpy as np

ENERGY_KEV, DELTA_OVER_BETA, MU_PER_MM = 20.0, 600.0, 0.25
WAVELENGTH_MM = 1.23984198e-6 / ENERGY_KEV


def propagate(thickness_mm, pitch_mm, distance_mm):
    """Return the intensity behind a plane wave, for a thickness sampled at `pitch_mm` on its last axes."""
    wave = np.exp(-MU_PER_MM * thickness_mm / 2 * (1 + 1j * DELTA_OVER_BETA))
    squares = sum(f**2 for f in np.ix_(*(np.fft.fftfreq(n, pitch_mm) for n in wave.shape[-2:])))
    return (
        np.abs(np.fft.ifft2(np.fft.fft2(wave) * np.exp(-1j * np.pi * WAVELENGTH_MM * distance_mm * squares)))
        ** 2
    )


def image_rod(radius_mm, columns, pitch_mm, distance_mm, magnification=1.0, fine=32):
    """Return the depths of one row of an upright rod on the axis, with `pitch_mm` at the detector.

    A point source gives the magnified image of a plane wave at the distance over the magnification.
    """
    step = pitch_mm / magnification / fine
    across = (np.arange(2 * columns * fine) - (columns * fine - 0.5)) * step
    thickness = 2 * np.sqrt(np.maximum(radius_mm**2 - across**2, 0))
    bright = propagate(thickness[None], step, distance_mm / magnification)[0]
    return -np.log(bright.reshape(-1, fine).mean(axis=1)[columns // 2 : columns // 2 + columns])
