"""The matched filter, which finds a faint shadow among other anatomy and noise.

All else in an image is taken as Gaussian clutter whose spectrum changes from place to place. That spectrum is
measured in bands of scale and direction, so a rib or a wire hides only the edges that are like its own. Bands
are made from edges, because those can be masked without leaving a step.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import gaussian_filter, maximum_filter

from dpt._reference.registration import edge_weights, edges

Images = NDArray[np.float32]

# In cycles per pixel: the middle of each octave.
_FREQUENCIES, _DIRECTIONS = np.array([0.36, 0.18, 0.09], np.float32), 4
# A band's power is averaged over this share of its wavelength.
_WINDOW = 0.6
# An instrument's edge would spread far in the lower bands. One counts half when its square is this many times
# the geometric mean of those within so many pixels.
_OUTLIER, _NEIGHBOURHOOD = 35, 5
# In pixels: the width over which the parts of a shadow are evened out.
_PART = 2
# No band is taken to be quieter anywhere than this share of its median power.
_QUIETEST = 0.05
# In pixels: a small body in a large image needs only the tiles around it.
_TILE = 320
# Zeros that keep one side of an image from the other in a Fourier transform.
_PADDING = 8


class _Bands:
    """Splits the edges of images of one shape into octaves and directions, by Fourier transform."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._padded = shape, [fft.next_fast_len(size + _PADDING, real=True) for size in shape]
        down, across = np.array(np.meshgrid(*map(fft.fftfreq, self._padded), indexing="ij"), np.float32)
        # This takes the two diagonal differences back to the image that they are of.
        slopes = np.sin(np.pi * np.array([across + down, across - down]))
        self._integral = (1j * slopes / (np.square(slopes).sum(axis=0) + 0.01)).astype(np.complex64)
        self._radii = np.hypot(down, across).clip(1e-9)
        octaves = np.log2(self._radii.clip(max=_FREQUENCIES[0]) / _FREQUENCIES[:, None, None, None])
        turns = (
            np.arctan2(down, across) * _DIRECTIONS / np.pi
            - np.arange(2 * _DIRECTIONS, dtype=np.float32)[:, None, None]
        )
        turns = (turns + _DIRECTIONS) % (2 * _DIRECTIONS) - _DIRECTIONS
        self._radial, angular = (
            np.cos(np.pi / 2 * each.clip(-1, 1), dtype=np.float32) for each in (octaves, turns)
        )
        # A filter that passes one side of the plane gives a band's envelope. The band itself takes both.
        self._one_side, self._half = angular[:_DIRECTIONS], np.s_[..., : self._padded[1] // 2 + 1]
        even = self._radial[self._half] * (self._one_side + angular[_DIRECTIONS:])[self._half]
        self._even = even.reshape(-1, *even.shape[2:])

    def _crop(self, images: NDArray) -> NDArray:
        return images[..., : self._shape[0], : self._shape[1]]

    def split(self, own: Images) -> Images:
        """Return (bands, rows, columns) for edges (2, rows, columns)."""
        spectrum = (fft.rfft2(own, self._padded) * self._integral[self._half]).sum(axis=0)
        return self._crop(fft.irfft2(spectrum * self._even, self._padded, overwrite_x=True))

    def measure_power(self, own: Images, weights: Images) -> Images:
        """Return the local spectral density in each band of some edges, which have had these weights."""
        spectrum = (fft.fft2(own, self._padded) * self._integral).sum(axis=0)
        analytic = 2 * self._radial * self._one_side
        powers = np.square(np.abs(fft.ifft2(spectrum * analytic))) / np.square(analytic).mean(
            axis=(2, 3), keepdims=True
        )
        widths = _WINDOW / _FREQUENCIES[:, None, None, None]
        windows = np.float32(np.exp(-2 * np.square(np.pi * widths * self._radii[self._half])))
        powers, shares = (
            self._crop(fft.irfft2(fft.rfft2(each, self._padded) * windows, self._padded))
            for each in (powers, weights**2)
        )
        return (powers / np.maximum(shares, 0.02)).reshape(-1, *self._shape)


class _Spectrum:
    """A part of an image in bands, each divided by its local standard deviation."""

    def __init__(self, image: Images, weights: Images) -> None:
        own, weights = edges(image), edge_weights(weights)
        squares = np.square(own).sum(axis=0) + np.float32(1e-12)
        logs, counts = (
            gaussian_filter(each, _NEIGHBOURHOOD, truncate=2) for each in (weights * np.log(squares), weights)
        )
        usual = _OUTLIER * np.exp(logs / np.maximum(counts, 1e-6))
        self._weights = weights / (1 + np.square(squares / usual))
        bands, own = _Bands(weights.shape), own * self._weights
        powers, sampled = bands.measure_power(own, self._weights), weights[::3, ::3]
        typical = np.median(powers[:, ::3, ::3][:, sampled >= sampled.max() / 2], axis=1)
        self._scales = 1 / np.sqrt(np.maximum(powers, _QUIETEST * typical[:, None, None]) + 1e-12)
        self._measured = bands.split(own) * self._scales

    def count_sigmas(self, corner: NDArray, shadow: Images, bands: _Bands) -> float:
        (top, left), (bottom, right) = corner, corner + shadow.shape - 1
        window = np.s_[..., top:bottom, left:right]
        rendered = bands.split(edges(shadow) * self._weights[window])
        # The bands' tails reach far, and would count for much where the image shows only air.
        rendered *= self._scales[window] * maximum_filter(shadow > 0, 2 * _PADDING)[1:, 1:]
        # One dense part, such as a stone or a stent, must not decide for all the others.
        squares = gaussian_filter(np.einsum("byx,byx->yx", rendered, rendered), _PART, truncate=2) + 1e-20
        rendered /= np.sqrt(squares + np.exp(np.average(np.log(squares), weights=np.sqrt(squares))))
        match, energy = (
            np.einsum("byx,byx->", rendered, each) for each in (self._measured[window], rendered)
        )
        return float(match / np.sqrt(energy + 1e-20))


class Clutter:
    """What an image shows around any shadow. Only the tiles that shadows fall on are measured."""

    def __init__(self, image: Images, weights: Images) -> None:
        self._image, self._weights = image, weights
        self._spectra: dict[tuple[int, ...], _Spectrum] = {}

    def count_sigmas(self, corners: NDArray, shadows: Images) -> list[float]:
        """Return the fitted gain of each shadow, in its own standard deviations.

        `shadows` is (K, rows, columns), in windows of the image that start at the `corners`, (K, 2).
        """
        shape, sigmas = np.array(shadows.shape[1:]), []
        bands = _Bands(tuple(shape - 1))
        for corner, shadow in zip(corners, shadows, strict=True):
            first = np.maximum(corner - _PADDING, 0) // _TILE * _TILE
            last = np.minimum(((corner + shape + _PADDING) // _TILE + 1) * _TILE, self._image.shape)
            if (key := (*first, *last)) not in self._spectra:
                part = np.s_[first[0] : last[0], first[1] : last[1]]
                self._spectra[key] = _Spectrum(self._image[part], self._weights[part])
            sigmas.append(self._spectra[key].count_sigmas(corner - first, shadow, bands))
        return sigmas
