"""From the materials' paths and the scatter to what the detector records: the mean signal, noise and blur."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._simulation.blur import blur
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
    device = counter.device
    shape = (len(views), *views[0].shape)

    shares = np.array([collimator.open_share(view) for view in views] if collimator else [], np.float32)

    def spread(images: NDArray[np.float32]) -> NDArray[np.float32]:
        if blur_mm:
            blur(images, [view.spacing_mm for view in views], blur_mm)
        return images

    if key is None or detector == "counting":
        means = _sum_energy_powers(paths, photons, int(detector == "integrating"), counter).numpy()
        expected = means.reshape(shape)
        if collimator:
            expected *= shares
        if scatter:
            expected += scatter.signal
        spread(expected)
        if key is None:
            return expected
    drawn = allocate(counter.pixels, wp.float32, device)
    run = counter._run
    if detector == "counting":
        # A displaced photon still counts once, so the counts stay whole and independent.
        run.each(draw_counts, counter.pixels, key, _upload(expected, device), drawn, grain=_PIXELS_PER_CHUNK)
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
        _upload(shares, device),
        drawn,
        grain=_PIXELS_PER_CHUNK,
    )
    if scatter:
        inputs = (
            _upload(one, device) for one in (scatter.signal, scatter.energy_kev, scatter.energy_spread_kev)
        )
        run.each(add_scattered_deposits, counter.pixels, key, *inputs, drawn, grain=_PIXELS_PER_CHUNK)
    # Each photon's light spreads over several pixels, so the noise is blurred with the image.
    return spread(drawn.numpy().reshape(shape))
