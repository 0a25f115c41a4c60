"""From the materials' paths to what the detector records: the mean signal, quantum noise and blur."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._simulation.blur import blur
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.kernels.noise import _GOLDEN, draw_counts, draw_deposits
from dpt.spectral import SpectralWorkspace, expected_signal
from dpt.spectral._spec import attenuation_table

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
) -> NDArray[np.float32]:
    """Return the images (V, rows, columns). `counter` is the workspace of a counting detector.

    Without a `key` from `make_noise_key`, they hold the expected signal.
    """
    device = counter.device
    shape = (len(views), *views[0].shape)

    def download_and_blur(signal: wp.array) -> NDArray[np.float32]:
        images = signal.numpy().reshape(shape)
        if blur_mm:
            blur(images, [view.spacing_mm for view in views], blur_mm)
        return images

    if key is None:
        return download_and_blur(_sum_energy_powers(paths, photons, int(detector == "integrating"), counter))
    drawn = allocate(counter.pixels, wp.float32, device)
    run = counter._run
    if detector == "counting":
        # A displaced photon still counts once, so the counts stay whole and independent.
        means = _upload(download_and_blur(_sum_energy_powers(paths, photons, 0, counter)), device)
        run.each(draw_counts, counter.pixels, key, means, drawn, grain=_PIXELS_PER_CHUNK)
        return drawn.numpy().reshape(shape)
    table = attenuation_table(counter.spec)
    run.each(
        draw_deposits,
        counter.pixels,
        key,
        paths,
        _upload(photons, device),
        _upload(table, device).reshape(table.shape),
        _upload(np.array(counter.spec.energies_kev), device),
        *(_sum_energy_powers(paths, photons, power, counter) for power in range(3)),
        drawn,
        grain=_PIXELS_PER_CHUNK,
    )
    # Each photon's light spreads over several pixels, so the noise is blurred with the image.
    return download_and_blur(drawn)
