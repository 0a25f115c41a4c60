"""From a CT volume and a spectrum to images of scatter."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import MAX_ELEMENTS, Floats, one_of
from dpt._reference.transport import deviate
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import DeviceLike
from dpt._simulation.instruments import Instrument, as_instruments
from dpt._simulation.scatter_instruments import InstrumentVoxels
from dpt._simulation.scatter_smoothing import enlarge, smooth
from dpt._simulation.scatter_voxels import bin_densities, choose_factors
from dpt._spectrum import Spectrum
from dpt.backends import Backend
from dpt.contracts import ContractError, ResultNotice, warn
from dpt.geometry import View
from dpt.geometry._placement import has_virtual_detector, poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.projection._batches import Callback
from dpt.spectral._densities import Decomposition, LabelMaterials
from dpt.transport import Collimator, TransportSpec, TransportWorkspace
from dpt.transport._engines import make_keys
from dpt.transport._spec import METHODS
from dpt.transport._workspace import checked_histories
from dpt.volumes import Volume

# Scatter is smooth, so the forced estimator needs few voxels, and few cells along a side of the detector.
_FORCED_VOXELS, _FORCED_CELLS = 1 << 19, 64
# By default histories are added until the RMS standard error is this share of the mean signal.
_DEFAULT_ERROR = 0.0125
# The analogue estimator is not smoothed, so its error is taken over this many blocks along a side.
_ANALOGUE_BLOCKS = 16
_FIRST_HISTORIES, _MOST_GROWTH, _MOST_WITHOUT_SCORE, _MOST_BY_DEFAULT = 1 << 16, 16, 1 << 24, 1 << 29
_MOST_TALLIES = 1 << 23


@dataclass(frozen=True, eq=False)
class Scatter:
    """What `dpt.simulate_scatter` returns. For a sequence of views, every attribute begins with their axis.

    Attributes:
        signal: (rows, columns) in keV or photons. It adds to the image of `dpt.simulate`.
        standard_error: Of each pixel's signal, from noise and from what smoothing takes away.
        histories: How many photons were followed.
        energy_kev: The mean energy of the scattered photons that reach the detector, or 0 if none does.
        energy_spread_kev: The standard deviation of their energies.
        instruments: How many were in the scene.
    """

    signal: NDArray[np.float32] = field(repr=False)
    standard_error: NDArray[np.float32] = field(repr=False)
    histories: NDArray[np.int64]
    energy_kev: Floats
    energy_spread_kev: Floats
    instruments: int | NDArray[np.int64] = 0


class _Estimate(NamedTuple):
    """One view's image and standard error, the error that the default is held to, and its energies."""

    image: Floats
    error: Floats
    relative_error: float
    moments: Floats


def _sum_blocks(images: Floats) -> Floats:
    for axis in (-2, -1):
        count = images.shape[axis]
        blocks = min(count, _ANALOGUE_BLOCKS)
        images = np.add.reduceat(images, np.arange(blocks) * count // blocks, axis)
    return images


def _estimate(workspace: TransportWorkspace, view: int, histories: int) -> _Estimate:
    sums, moments = workspace._engine.read(view)
    sums = sums.reshape(-1, *workspace.shape[1:]) * workspace._problem.signals[view]
    image, deviations = deviate(sums, histories)
    if workspace.spec.method == "forced":
        beam = workspace._problem.beams[view]
        image, error = judged = smooth(image, deviations, (beam.size / beam.pixels)[::-1])
    else:
        error = np.linalg.norm(deviations, axis=0)
        judged = _sum_blocks(image), np.linalg.norm(_sum_blocks(deviations), axis=0)
    relative = np.sqrt(np.mean(judged[1] ** 2)) / judged[0].mean() if image.any() else math.inf
    return _Estimate(image, error, float(relative), moments)


def _follow_view(
    workspace: TransportWorkspace, densities: wp.array, view: int, key: int, histories: int | None
) -> tuple[_Estimate, int]:
    """Follow the histories given, or as many as the default error takes. Returns their number too."""
    workspace._engine.begin(densities, view)
    done, wanted = 0, histories or _FIRST_HISTORIES
    while done < wanted:
        workspace._engine.follow(densities, view, key, range(done, wanted))
        done = wanted
        estimate = _estimate(workspace, view, done)
        if histories is None and estimate.relative_error > _DEFAULT_ERROR:
            # More histories also allow less smoothing, so the error falls more slowly than their root.
            growth = min(1.05 * (estimate.relative_error / _DEFAULT_ERROR) ** 2.2, _MOST_GROWTH)
            most = _MOST_BY_DEFAULT if estimate.image.any() else _MOST_WITHOUT_SCORE
            wanted = min(int(done * growth), most)
    return estimate, done


def _warn_of_limits(workspace: TransportWorkspace, errors: Floats, by_default: bool, signal: NDArray) -> None:
    middle = np.array(workspace.grid.shape[::-1]) / 2
    notices = []
    if any(b.lead_mm and (b.corner + b.to_frame @ middle)[2] < 1e-3 for b in workspace._problem.beams):
        notices.append(
            "a parallel view's detector is not behind the volume's middle; its distance does not matter to "
            "the primary beam, but it does to scatter, so put it where it really is"
        )
    worst = errors[np.isfinite(errors)].max(initial=0)
    if by_default and worst > _DEFAULT_ERROR:
        notices.append(
            f"the scatter's standard error is still {worst:.1%} after {_MOST_BY_DEFAULT:,} histories, since "
            "so little of it reaches the detector; pass histories= for more"
        )
    if workspace.spec.method == "analogue" and signal.any() and (unreached := np.mean(signal == 0)) > 0.05:
        notices.append(
            f"no scattered photon reached {unreached:.0%} of the pixels, whose standard error of 0 is then "
            "no bound; bin the views, or follow more histories"
        )
    for notice in notices:
        warn(ResultNotice(notice))


def simulate_scatter(
    volume: Volume,
    views: View | Sequence[View],
    spectrum: Spectrum,
    *,
    pose: ArrayLike | None = None,
    detector: str = "integrating",
    labels: Volume | None = None,
    materials: LabelMaterials | None = None,
    instruments: Instrument | Iterable[Instrument] = (),
    method: str = "forced",
    histories: int | None = None,
    seed: int = 0,
    collimator: Collimator | None = None,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
    callback: Callback | None = None,
) -> Scatter:
    """Return the expected signal of the photons that scatter in a CT volume. Needs the extra `spectral`.

    Photons are absorbed, or undergo Rayleigh and Compton scatter any number of times. Electrons and
    fluorescence are not followed, and outside the grid is vacuum, but for instruments. Every pixel gets the
    same open beam and absorbs all that crosses its front. The other arguments are those of `dpt.simulate`.

    Args:
        method: "forced" sends weighted photons from the collisions to the detector. It bins the volume to
            at most 2^19 voxels, and smooths the image as far as its noise calls for. "analogue" counts the
            photons that happen to reach each pixel, through the volume as it is.
        histories: The photons followed for each view. By default they are added until the RMS standard error
            is 1.25% of the mean signal: of the pixels if forced, and of 16x16 blocks of them if analogue.
        seed: The same one gives the same result, whatever the number of threads.
        collimator: A `dpt.transport.Collimator`. By default the beam covers just the detector.
        callback: Called as `callback(views_done, views)` after each view.
    """
    listed = as_views("views", views)
    poses, keys = poses_for_views(pose, len(listed)), make_keys(seed, len(listed))
    forced = one_of("method", method, METHODS) == "forced"
    histories = None if histories is None else checked_histories(histories)
    parts = Decomposition(volume, labels, materials)
    if has_virtual_detector(Volume(volume.values, volume.grid, "hu"), listed, poses):
        raise ContractError(
            "the views' detector lies inside the object; scatter depends on its distance, so views with the "
            "detector where it really is are needed"
        )
    factors = choose_factors(volume, _FORCED_VOXELS if forced else MAX_ELEMENTS)
    solids = as_instruments(instruments, len(listed))
    voxels = InstrumentVoxels(solids, *bin_densities(parts, volume.grid, factors))
    shape = listed[0].shape
    cells = tuple(min(size, _FORCED_CELLS) for size in shape) if forced else shape
    batches = min(max(_MOST_TALLIES // math.prod(cells), 4), 32)
    spec = TransportSpec(
        spectrum, voxels.materials, detector=detector, method=method, batches=batches, active_densities=False
    )
    if spectrum.open_beam(detector) > np.finfo(np.float32).max:
        raise ContractError(f"the spectrum has {sum(spec.photons):g} photons, too many for an FP32 signal")
    workspace = TransportWorkspace(voxels.grid, listed, spec, pose, collimator, cells, device, None, backend)

    signal, error = np.empty((2, len(listed), *shape), np.float32)
    counts, relative_errors = np.empty(len(listed), np.int64), np.empty(len(listed))
    moments = np.empty((len(listed), 3))
    for view, key in enumerate(keys):
        if view == 0 or voxels.moving:
            densities = to_device(voxels.densities(view), workspace.device)
            workspace._engine.load(densities, workspace._status(True))
            workspace._finish(True)
        estimate, counts[view] = _follow_view(workspace, densities, view, key, histories)
        signal[view], error[view] = enlarge(estimate.image, estimate.error, shape) if forced else estimate[:2]
        relative_errors[view], moments[view] = estimate.relative_error, estimate.moments
        if callback is not None:
            callback(view + 1, len(listed))
    _warn_of_limits(workspace, relative_errors, histories is None, signal)
    warn_of_misses(volume.grid, listed, poses, ~signal.any(axis=(1, 2)))
    mean, square = (moments[:, 1:] / np.where(moments[:, :1] > 0, moments[:, :1], 1)).T
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    results: tuple[Any, ...] = signal, error, counts, mean, spread, np.full(len(listed), len(solids))
    return Scatter(*(result[0] if isinstance(views, View) else result for result in results))
