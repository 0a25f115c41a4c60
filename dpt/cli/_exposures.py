"""The work of `dpt render`: from a volume as it was read to a stack of images."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dpt
from dpt._limits import Limit
from dpt.cli._beam_options import model_from
from dpt.cli._messages import collect_warnings
from dpt.cli._progress import progress_bar
from dpt.contracts import ContractError, InputNotice, ResultNotice, warn
from dpt.geometry import MissWarning, View
from dpt.geometry._placement import why_all_rays_miss
from dpt.volumes import GridSpec, Volume, looks_like_hu

# Finding out why a view misses is slow, so only so many are asked.
_VIEWS_ASKED = 8
# Attenuation is seldom higher, and a CT in HU is seldom so even.
_MOST_PER_MM = 5.0
_HALF_AIR_HU = -500


def _scale_above_air(values: NDArray, low: float, high: float) -> NDArray[np.float32]:
    # Scanners often store air as a noisy level well above zero.
    air = float(np.percentile(values[::2, ::2, ::2].astype(np.float32), 10))
    air = air if air < high else low if low < high else 0.0
    return np.maximum(values.astype(np.float32) - np.float32(air), 0) / np.float32((high - air) or 1)


def infer_units(volume: Volume, path: str, *, for_picture: bool, spectral: bool = False) -> Volume:
    """Return the volume in HU or 1/mm, with a notice if its file states neither.

    `for_picture` says that relative values will do. A `spectral` image needs true ones.
    """
    values = volume.values
    low, high = float(values.min()), float(values.max())
    if not abs(low) + abs(high) <= float(np.finfo(np.float32).max):
        raise ContractError(f"{path}: it holds NaN or infinity; values that are finite in FP32 are needed")
    if volume.units != "unknown":
        return volume
    if looks_like_hu(values):
        warn(InputNotice(f"{path} states no units; it holds air at -1000, so it is read as HU"))
        return Volume(values, volume.grid, "hu")
    doubt = f"{path} states no units, and its values ({low:g} to {high:g}) hold little or no air at -1000"
    if spectral:
        raise ContractError(f"{doubt}; give --units hu or --units per_mm")
    if not for_picture and 0 < high <= _MOST_PER_MM and low > -high:
        reading, units = "they are read as attenuation in 1/mm", "per_mm"
    # Unsigned numbers cannot hold the HU of air, or of fat.
    elif (for_picture and _HALF_AIR_HU < low < high) or (values.dtype.kind in "bu" and high > 0):
        reading, units, values = (
            "the image shows relative depths",
            "per_mm",
            _scale_above_air(values, low, high),
        )
    else:
        reading, units = "they are read as HU, in which 0 is water", "hu"
    warn(InputNotice(f"{doubt}; {reading} (see --units)"))
    return Volume(values, volume.grid, units)


def _explain_misses(grid: GridSpec, views: Sequence[View], poses: NDArray, *, may_be_blank: bool) -> None:
    """Refuse a geometry that gives nothing but blanks. In a helix, some blank views are to be expected."""
    spread = np.unique(np.linspace(0, len(views) - 1, _VIEWS_ASKED).round().astype(int))
    reasons = {index: why_all_rays_miss(grid, views[index], poses[index]) for index in spread}
    if may_be_blank and all(reasons.values()):
        raise ContractError(f"all rays miss the volume: {reasons[0]}")
    example = next((f"; in view {index}, {reason}" for index, reason in reasons.items() if reason), "")
    warn(MissWarning(f"some views miss the volume{example}"))


def expose(
    arguments: argparse.Namespace,
    volume: Volume,
    views: Sequence[View],
    poses: NDArray,
    spectrum: dpt.Spectrum | None,
    instruments: Sequence[dpt.Instrument],
) -> NDArray[np.float32]:
    """Return (V, rows, columns) of optical depth, or of the detector's signal for --signal."""
    Limit.RAYS.check(sum(view.pixels for view in views), "the stack of images", "split the views")
    options: dict[str, Any] = {
        name: getattr(arguments, name) for name in ("integration", "numerics", "device", "backend")
    }
    if arguments.samples is not None:
        options["samples_per_ray"] = arguments.samples
    if spectrum is not None:
        options |= model_from(arguments) | {"scatter": arguments.scatter, "seed": arguments.seed}
    with collect_warnings() as caught, progress_bar("rendering", len(views), unit="view") as report:
        options |= {"pose": poses, "callback": report}
        if spectrum is None:
            images = dpt.render(volume, views, **options)
        else:
            images = dpt.simulate(volume, views, spectrum, instruments=instruments, **options)
    others = [warning.message for warning in caught if warning.category is not MissWarning]
    for message in others:
        warn(message)
    if len(others) < len(caught):
        even = bool(np.ptp(images) <= 1e-6 * images.max())
        _explain_misses(
            volume.grid,
            views,
            poses,
            may_be_blank=even or arguments.seed is not None or bool(arguments.collimator),
        )
    elif not images.any():
        warn(ResultNotice("the output is zero everywhere; check the volume's values and units"))
    if spectrum is None or arguments.signal:
        return images
    open_beam = spectrum.open_beam(options["detector"])
    # A pixel that no photon reached counts as half of one; without noise, as the least that FP32 holds.
    floor = np.finfo(np.float32).tiny if arguments.seed is None else 0.5 * open_beam / spectrum.photons.sum()
    # A flat field is taken through the grid, so air keeps a depth of 0.
    flat = options["grid_transmission"][0] * open_beam
    return dpt.counts_to_depths(images, flat, floor=float(floor), out=images)


def whiten_shutters(depths: NDArray, views: Sequence[View], arguments: argparse.Namespace) -> None:
    """Set the collimator's shadow to the field's greatest depth, so that the field sets a picture's greys."""
    collimator = model_from(arguments)["collimator"]
    shares = [collimator.open_share(view) for view in views]
    inside = np.array([(share > 0) & (share >= min(share.max(), 0.999)) for share in shares])
    if inside.any():
        depths[~inside] = depths[inside].max()
