"""The work of `dpt render`: from a volume as it was read to a stack of images."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dpt
from dpt._arguments import Floats
from dpt._spectrum import Spectrum
from dpt.cli._progress import progress_bar
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import MissWarning, why_all_rays_miss
from dpt.geometry._views import as_views
from dpt.volumes import GridSpec, Volume, looks_like_hu

# Each batch prepares the volume anew, so it must hold enough rays to be worth that.
_RAYS_A_BATCH = 2**21
# Finding out why a view misses is slow, so only so many are asked.
_VIEWS_ASKED = 8
# Attenuation is seldom higher, and a CT in HU is seldom so even.
_MOST_PER_MM = 5.0
_HALF_AIR_HU = -500


def _relative(values: NDArray, low: float, high: float) -> NDArray[np.float32]:
    # Scanners often store air as a noisy level well above zero.
    air = float(np.percentile(values[::2, ::2, ::2].astype(np.float32), 10))
    air = air if air < high else low if low < high else 0.0
    return np.maximum(values.astype(np.float32) - np.float32(air), 0) / np.float32((high - air) or 1)


def finite_range(volume: Volume, path: str) -> tuple[float, float]:
    """Return the least and the greatest value, or refuse a volume that cannot be rendered in FP32."""
    low, high = float(volume.values.min()), float(volume.values.max())
    if not abs(low) + abs(high) <= float(np.finfo(np.float32).max):
        raise ContractError(f"{path}: it holds NaN or infinity; values that are finite in FP32 are needed")
    return low, high


def with_units(volume: Volume, path: str, *, any_will_do: bool, spectral: bool = False) -> Volume:
    """Return the volume in HU or 1/mm, with a notice if its file states neither.

    For a picture `any_will_do`, as it needs only relative values. A `spectral` image needs true ones.
    """
    values = volume.values
    low, high = finite_range(volume, path)
    if volume.units != "unknown":
        return volume
    if looks_like_hu(values):
        warnings.warn(f"{path} states no units; it holds air at -1000, so it is read as HU", stacklevel=1)
        return Volume(values, volume.grid, "hu")
    doubt = f"{path} states no units, and its values ({low:g} to {high:g}) hold little or no air at -1000"
    if spectral:
        raise ContractError(f"{doubt}; give --units hu or --units per_mm")
    if not any_will_do and 0 < high <= _MOST_PER_MM and low > -high:
        reading, units = "they are read as attenuation in 1/mm", "per_mm"
    # Unsigned numbers cannot hold the HU of air, or of fat.
    elif (any_will_do and _HALF_AIR_HU < low < high) or (values.dtype.kind in "bu" and high > 0):
        reading, units, values = "the image shows relative depths", "per_mm", _relative(values, low, high)
    else:
        reading, units = "they are read as HU, in which 0 is water", "hu"
    warnings.warn(f"{doubt}; {reading} (see --units)", stacklevel=1)
    return Volume(values, volume.grid, units)


def _explain_misses(grid: GridSpec, views: Sequence[View], poses: Floats, *, may_be_blank: bool) -> None:
    """Refuse a geometry that gives nothing but blanks. In a helix, some blank views are to be expected."""
    spread = np.unique(np.linspace(0, len(views) - 1, _VIEWS_ASKED).round().astype(int))
    reasons = {index: why_all_rays_miss(grid, views[index], poses[index]) for index in spread}
    if may_be_blank and all(reasons.values()):
        raise ContractError(f"all rays miss the volume: {reasons[0]}")
    example = next((f"; in view {index}, {reason}" for index, reason in reasons.items() if reason), "")
    warnings.warn(f"some views miss the volume{example}", stacklevel=1)


def _in_batches(views: Sequence[View], make: Callable[[slice], NDArray]) -> NDArray[np.float32]:
    images = np.empty((len(views), *views[0].shape), np.float32)
    batch = max(_RAYS_A_BATCH // views[0].pixels, 1)
    with progress_bar("rendering", len(views), unit="view") as report:
        for first in range(0, len(views), batch):
            images[first : first + batch] = make(slice(first, first + batch))
            report(min(first + batch, len(views)))
    return images


def _batch_seed(seed: int | None, first_view: int) -> int | None:
    """Batches must not repeat one another's noise. The first keeps the seed, to agree with `dpt.simulate`."""
    if seed is None or first_view == 0:
        return seed
    return int(np.random.SeedSequence([seed, first_view]).generate_state(1, np.uint64)[0])


def expose(
    arguments: argparse.Namespace,
    volume: Volume,
    views: Sequence[View],
    poses: Floats,
    spectrum: Spectrum | None,
) -> NDArray[np.float32]:
    """Return (V, rows, columns) of optical depth, or of the detector's signal for --signal."""
    as_views("the geometry", views)
    options: dict[str, Any] = {
        name: getattr(arguments, name) for name in ("integration", "numerics", "device", "backend")
    }
    if arguments.samples is not None:
        options["samples_per_ray"] = arguments.samples
    detector = arguments.detector or "integrating"
    if spectrum is None:
        volume = Volume(volume.attenuation(), volume.grid, "per_mm")

    def make(part: slice) -> NDArray:
        if spectrum is None:
            return dpt.render(volume, views[part], poses[part], **options)
        seed = _batch_seed(arguments.seed, part.start)
        return dpt.simulate(
            volume, views[part], spectrum, pose=poses[part], detector=detector, seed=seed, **options
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        images = _in_batches(views, make)
    # The jobs warn once a batch, and count views from the batch's start.
    others = [str(warning.message) for warning in caught if warning.category is not MissWarning]
    for message in dict.fromkeys(others):
        warnings.warn(message, stacklevel=1)
    if len(others) < len(caught):
        even = bool(np.ptp(images) <= 1e-6 * images.max())
        _explain_misses(volume.grid, views, poses, may_be_blank=even or arguments.seed is not None)
    elif not images.any():
        warnings.warn("the output is zero everywhere; check the volume's values and units", stacklevel=1)
    if spectrum is None or arguments.signal:
        return images
    open_beam = spectrum.open_beam(detector)
    # A pixel that no photon reached counts as half of one; without noise, as the least that FP32 holds.
    half_a_photon = 0.5 * open_beam / spectrum.photons.sum()
    images[images <= 0] = np.finfo(np.float32).tiny if arguments.seed is None else half_a_photon
    return np.subtract(np.float32(np.log(open_beam)), np.log(images, out=images), out=images)
