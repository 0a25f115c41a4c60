"""From the materials' paths and the scatter to what the detector records: the mean signal, noise and blur."""

import math
from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._simulation.scatter import Scatter
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.kernels.noise import _GOLDEN, add_scattered_deposits, draw_counts, draw_deposits
from dpt.spectral import SpectralWorkspace, expected_signal
from dpt.spectral._spec import attenuation_table
from dpt.transport import Collimator

_PIXELS_PER_CHUNK = 2048


def _upload(values: Floats | NDArray[np.float32], device: wp.Device) -> wp.array:
    return to_device(values.astype(np.float32, copy=False), device)


def _sum_energy_powers(paths: wp.array, photons: Floats, power: int, counter: SpectralWorkspace) -> wp.array:
    """Return each pixel's expected sum of its photons' energies to a power."""
    weights = photons * np.array(counter.spec.energies_kev) ** power
    if weights.sum() > np.finfo(np.float32).max:
        raise ContractError(f"the spectrum has {photons.sum():g} photons, too many for an FP32 signal")
    sums = allocate(counter.pixels, wp.float32, counter.device)
    expected_signal(paths, _upload(weights, counter.device), workspace=counter, out_signal=sums)
    return sums


def _blur(images: NDArray[np.float32], views: Sequence[View], sigma_mm: float) -> NDArray[np.float32]:
    """Blur (V, rows, columns) in place. Edges are mirrored, which keeps a flat field flat and the sum."""
    if not sigma_mm:
        return images
    from scipy.ndimage import correlate1d
    from scipy.special import ive

    for image, view in zip(images, views, strict=True):
        for axis, pitch in zip((1, 0), view.spacing_mm, strict=True):
            # Mirrored edges repeat the image, so a blur much wider than it has nothing more to average.
            sigma = min(sigma_mm / pitch, 2.0 * image.shape[axis])
            # The discrete Gaussian. Unlike a sampled one, it keeps its variance when narrower than a pixel.
            weights = ive(np.arange(-(radius := math.ceil(5 * sigma) + 2), radius + 1), sigma**2)
            correlate1d(image, weights / weights.sum(), axis=axis, mode="reflect", output=image)
    return images


def make_noise_key(seed: int, first_pixel: int) -> wp.uint64:
    """Return the key whose draws are the seed's from `first_pixel` on, so that batches change nothing."""
    start = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    # SplitMix64 adds this constant to its state once per draw.
    return wp.uint64((start + first_pixel * int(_GOLDEN)) % 2**64)


def record(
    paths: wp.array,
    photons: Floats,
    views: Sequence[View],
    counter: SpectralWorkspace,
    *,
    detector: str,
    key: wp.uint64 | None,
    blur_mm: float,
    collimator: Collimator | None,
    scatter: Scatter | None,
) -> NDArray[np.float32]:
    """Return the images (V, rows, columns). `counter` is the workspace of a counting detector.

    Without a `key` from `make_noise_key`, they hold the expected signal. `scatter` is that of these views.
    """
    device, shape = counter.device, (len(views), *views[0].shape)
    shares = np.array([collimator.open_share(view) for view in views] if collimator else [], np.float32)
    if key is None or detector == "counting":
        means = _sum_energy_powers(paths, photons, int(detector == "integrating"), counter).numpy()
        expected = means.reshape(shape)
        if collimator:
            expected *= shares
        if scatter:
            expected += scatter.signal
        _blur(expected, views, blur_mm)
        if key is None:
            return expected
    drawn = allocate(counter.pixels, wp.float32, device)

    def draw(kernel: wp.Kernel, *inputs: wp.array) -> None:
        counter._run.each(kernel, counter.pixels, key, *inputs, drawn, grain=_PIXELS_PER_CHUNK)

    if detector == "counting":
        # A displaced photon still counts once, so the counts stay whole and independent.
        draw(draw_counts, _upload(expected, device))
        return drawn.numpy().reshape(shape)
    table, energies = attenuation_table(counter.spec), np.array(counter.spec.energies_kev)
    beam = _upload(photons, device), _upload(table, device).reshape(table.shape), _upload(energies, device)
    moments = (_sum_energy_powers(paths, photons, power, counter) for power in range(3))
    draw(draw_deposits, paths, *beam, *moments, _upload(shares, device))
    if scatter:
        parts = scatter.signal, scatter.energy_kev, scatter.energy_spread_kev
        draw(add_scattered_deposits, *(_upload(part, device) for part in parts))
    # Each photon's light spreads over several pixels, so the noise is blurred with the image.
    return _blur(drawn.numpy().reshape(shape), views, blur_mm)
