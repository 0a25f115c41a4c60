"""Phase retrieval for one material, by the filter of Paganin, Mayo, Gureyev, Miller and Wilkins (2002)."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, positive_number
from dpt._model.finding import Finding
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt._scan import Scan, Stack, as_scan
from dpt.corrections._result import CorrectedScan, lay_over
from dpt.geometry import View
from dpt.io import MissingArgumentError
from dpt.io._scans.row_cache import cache_rows
from dpt.io._scans.stored_scans import NO_PITCH

_WAVELENGTH_MM_AT_1_KEV = 1.23984198e-6
# The filter's kernel falls by e over each of its lengths. What lies beyond this many adds under 1e-5.
_REACH = 11
# A kernel as narrow as a pixel rings instead, and falls as the square of the distance.
_RINGING_PIXELS = 24
# Larger scans keep their filtered images on disk, or each slab would filter its margins again.
_CACHED_PIXELS = 2**26


def _find_beam(scan: Scan, distance_mm: float | None) -> tuple[Floats, float]:
    """Return the (column, row) pitch at the sample, and the distance that a parallel beam would need.

    By the Fresnel scaling theorem, both are those at the detector over the magnification.
    """
    views, magnification = scan.trajectory, 1.0
    if any(notice.startswith(NO_PITCH) for notice in scan.notices):
        raise MissingArgumentError("phase retrieval needs the pixel size; give `spacing_mm`", ["spacing_mm"])
    if not views.parallel:
        magnification = float(scan.views[0].spacing_mm[0] / views.pixel_mm[0])
        reach = np.median(np.linalg.norm(views.axis.centre - views.beams, axis=1))
        distance_mm = float(reach) * (magnification - 1) if distance_mm is None else distance_mm
    distance_mm = scan.distance_mm if distance_mm is None else distance_mm
    if distance_mm is None:
        raise MissingArgumentError(
            "the scan does not say how far the detector is from the sample; give `distance_mm`",
            ["distance_mm"],
        )
    pitch = np.array(scan.views[0].spacing_mm)
    return pitch / magnification, positive_number("`distance_mm`", distance_mm) / magnification


def _filter(depths: Stack, lengths: Floats) -> Stack:
    """Divide the transmission by 1 + (length x wave number)^2. `lengths` are in (rows, columns)."""
    from scipy import fft

    margins = [math.ceil(_REACH * length) + _RINGING_PIXELS for length in lengths]
    # The edges are continued. Half an image is as far as they can be trusted to stand for what lies beyond.
    pads = [min(margin, size // 2) for margin, size in zip(margins, depths.shape[1:], strict=True)]

    def change(block: NDArray, *_: slice) -> NDArray:
        rows, columns = block.shape[1:]
        sizes = [
            fft.next_fast_len(n + 2 * pad, real=True) for n, pad in zip((rows, columns), pads, strict=True)
        ]
        down, across = (
            2 * np.pi * lengths[0] * fft.fftfreq(sizes[0]),
            2 * np.pi * lengths[1] * fft.rfftfreq(sizes[1]),
        )
        gains = 1 / np.add.outer(np.square(down, dtype="f4"), 1 + np.square(across, dtype="f4"))
        top, left = (sizes[0] - rows) // 2, (sizes[1] - columns) // 2
        threads = min(get_num_threads(), len(block))
        how: dict[str, Any] = {"workers": get_num_threads() // threads, "overwrite_x": True}

        def smooth(first: int) -> None:
            for image in block[first::threads]:
                passed = np.exp(np.negative(image, out=image), out=image)
                # A mean of transmissions is no less than the least, whatever the rounding and the ringing.
                least = max(passed.min(), np.finfo(np.float32).tiny)
                # The rows that are added are copies, so they are added after the rows' transform.
                spectrum = fft.rfft(
                    np.pad(passed, ((0, 0), (left, sizes[1] - columns - left)), "edge"), **how
                )
                spectrum = fft.fft(
                    np.pad(spectrum, ((top, sizes[0] - rows - top), (0, 0)), "edge"), axis=0, **how
                )
                spectrum *= gains
                mean = fft.irfft(fft.ifft(spectrum, axis=0, **how)[top : top + rows], sizes[1], **how)
                np.maximum(mean[:, left : left + columns], least, out=image)
                np.negative(np.log(image, out=image), out=image)

        run_on_threads(smooth, threads)
        return block

    # Noise rings further where the rows are cut off than at an edge that is continued.
    return replace(depths.map_rows(change, halo=margins[0] + 2 * _RINGING_PIXELS), cost=1)


def retrieve_phase(
    depths: ArrayLike | Scan,
    views: View | Iterable[View] | None = None,
    *,
    delta_over_beta: float,
    energy_kev: float | None = None,
    distance_mm: float | None = None,
) -> CorrectedScan:
    """Undo propagation's bright edges by Paganin's method, so that depths are attenuation times thickness.

    It is exact for one material in the near field. Others keep their level, with edges that are blurred or
    still bright. The finding is "phase", with the length of the filter in pixels.

    Args:
        depths: Optical depths, (V, rows, columns), or a scan. They may stay on disk.
        views: One for each image. A cone beam's magnification comes from them.
        delta_over_beta: The material's ratio in its refractive index, 1 - delta + i beta.
        energy_kev: The beam's. By default, as the scan's file states it.
        distance_mm: From the sample to the detector. By default a cone beam's own, or as the file states it.
    """
    scan, ratio = as_scan(depths, views), positive_number("`delta_over_beta`", delta_over_beta)
    if (energy_kev := scan.energy_kev if energy_kev is None else energy_kev) is None:
        raise MissingArgumentError("the scan does not state its energy; give `energy_kev`", ["energy_kev"])
    wavelength = _WAVELENGTH_MM_AT_1_KEV / positive_number("`energy_kev`", energy_kev)
    pitch, distance = _find_beam(scan, distance_mm)
    lengths = np.sqrt(ratio * wavelength * distance / (4 * np.pi)) / pitch[::-1]
    filtered = _filter(Stack.of(scan.depths), lengths)
    if isinstance(scan.depths, Stack) and filtered.size > _CACHED_PIXELS:
        filtered = cache_rows(filtered, scan.resources)
    text = (
        f"retrieved for delta/beta {ratio:g} at {energy_kev:g} keV and an effective distance of "
        f"{distance:g} mm, which smooths over {lengths[1]:.2g} pixels"
    )
    retrieved = lay_over(scan, filtered, (Finding("phase", True, float(lengths[1]), text),))
    if not isinstance(scan, CorrectedScan):
        return retrieved
    return replace(scan.with_depths(retrieved.depths), findings=(*scan.findings, *retrieved.findings))
