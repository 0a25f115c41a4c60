"""From the materials' paths to what the detector records: the mean signal, quantum noise and blur."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt._simulation.blur import blur
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.kernels.noise import draw_counts, draw_deposits
from dpt.spectral import SpectralWorkspace, expected_signal
from dpt.spectral._spec import attenuation_table

_PIXELS_PER_CHUNK = 2048


def _on_device(values: Floats | NDArray[np.float32], device: wp.Device) -> wp.array:
    return to_device(values.astype(np.float32, copy=False), device)


def _moment(paths: wp.array, photons: Floats, power: int, counter: SpectralWorkspace) -> wp.array:
    """Return each pixel's expected sum of its photons' energies to a power."""
    weights = photons * np.array(counter.spec.energies_kev) ** power
    if weights.sum() > np.finfo(np.float32).max:
        raise ContractError(f"the spectrum has {photons.sum():g} photons, too many for an FP32 signal")
    sums = wp.empty(counter.pixels, dtype=wp.float32, device=counter.device)
    expected_signal(paths, _on_device(weights, counter.device), workspace=counter, out_signal=sums)
    return sums


def record(
    paths: wp.array,
    photons: Floats,
    views: Sequence[View],
    counter: SpectralWorkspace,
    *,
    detector: str,
    seed: int | None,
    blur_mm: float,
) -> NDArray[np.float32]:
    """Return the images (V, rows, columns). `counter` is the workspace of a counting detector."""
    device = counter.device
    shape = (len(views), *views[0].shape)

    def blurred(signal: wp.array) -> NDArray[np.float32]:
        images = signal.numpy().reshape(shape)
        if blur_mm:
            blur(images, [view.spacing_mm for view in views], blur_mm)
        return images

    if seed is None:
        return blurred(_moment(paths, photons, int(detector == "integrating"), counter))
    key = wp.uint64(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    drawn = wp.empty(counter.pixels, dtype=wp.float32, device=device)
    run = Launcher(device)
    if detector == "counting":
        # A displaced photon still counts once, so the counts stay whole and independent.
        means = _on_device(blurred(_moment(paths, photons, 0, counter)), device)
        run.each(draw_counts, counter.pixels, key, means, drawn, grain=_PIXELS_PER_CHUNK)
        return drawn.numpy().reshape(shape)
    table = attenuation_table(counter.spec)
    run.each(
        draw_deposits,
        counter.pixels,
        key,
        paths,
        _on_device(photons, device),
        _on_device(table, device).reshape(table.shape),
        _on_device(np.array(counter.spec.energies_kev), device),
        *(_moment(paths, photons, power, counter) for power in range(3)),
        drawn,
        grain=_PIXELS_PER_CHUNK,
    )
    # Each photon's light spreads over several pixels, so the noise is blurred with the image.
    return blurred(drawn)
