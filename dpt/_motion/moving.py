"""`dpt.reconstruct_moving`: the signal, motion and volume of a breathing scan, from coarse to fine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, instance_of
from dpt._limits import Limit
from dpt._motion.breathing import COARSEST, FEWEST_BREATHS, LEAST_SHIFT, Room, count_breaths
from dpt._motion.field import Field, check_points, locate
from dpt._motion.modes import Motion
from dpt._motion.planning_ct import PlacedPrior, place_prior
from dpt._motion.states import MovingScan
from dpt._reconstruction.boxes import cover, resample
from dpt._reconstruction.field_of_view import grid_for, require_overlap
from dpt._reconstruction.memory import free_host_bytes
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan, as_scan
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.reading import PathLike
from dpt.volumes import GridSpec, Volume, require_volume

# For each level: voxels across the room, states, and rounds.
_LEVELS = ((COARSEST, 12, 5), (80, 16, 3), (128, 20, 2))
_STATES, _PASSES = 24, 3
# The least motion that a still scan's errors do not mimic, as an RMS in the coarsest voxels.
_LEAST_MOTION = 0.15
# A view whose misfit is this many times the median one holds something that the model lacks.
_WORST_MISFIT = 3.0
_BYTES_PER_VOXEL = 80


@dataclass(frozen=True, eq=False, kw_only=True)
class MovingReconstruction:
    """A volume and its motion, and how far to rely on them.

    Attributes:
        breathing: (V,), each view's depth of breath, in mm at the edges that move most. Its mean is 0, and it
            rises as air comes in. It is all 0 for a still scan.
        trusted: False if the scan cannot show the motion, or the prior is of other anatomy.
        reason: Why.
    """

    breathing: Floats = field(repr=False)
    trusted: bool
    reason: str
    _grid: GridSpec = field(repr=False)
    # The reference and its motion on the grid with a margin, and the motion of all that the rays cross.
    _padded: NDArray = field(repr=False)
    _motion: Motion = field(repr=False)
    _whole: Motion = field(repr=False)
    _prior: PlacedPrior | None = field(repr=False)
    _device: DeviceLike = field(repr=False)

    def volume(self, view: int | None = None) -> Volume:
        """Return the volume in 1/mm when a view was taken, or else the reference: the mean position."""
        box = np.ix_(*(np.rint(indices).astype(int) for indices in locate(self._motion.grid, self._grid)))
        return Volume(self._motion.at(view).apply(self._padded, self._device)[box], self._grid, "per_mm")

    def map_points(self, points_mm: ArrayLike, view: int | None) -> Floats:
        """Return where points (N, 3) of the prior, or else of the reference, were when a view was taken."""
        points = check_points(points_mm)
        return self._whole.at(view).carry(self._prior.carry(points) if self._prior else points)

    def save_field(self, path: PathLike, view: int) -> None:
        """Write a .nrrd displacement field, through which ITK resamples `volume()` to `volume(view)`."""
        self._motion.at(view).save(path)


def _measure(motion: Motion, tensors: Floats) -> float:
    """Return the RMS over time of how far the edges that move most do so, across themselves, in mm."""
    traces = np.einsum("...ii", tensors)
    squares = np.einsum("...i,...ij,...j", motion.modes[0], tensors, motion.modes[0])
    return float(np.sqrt(np.max(squares / (traces + 0.1 * traces.max() + 1e-30))))


def _judge(breathing: Floats, misfits: Floats, folds: bool, prior: PlacedPrior | None) -> tuple[bool, str]:
    breaths, worst = count_breaths(breathing), int(np.argmax(misfits))
    if prior and not prior.matches:
        return False, (
            f"the prior does not match the scan (correlation {prior.similarity:.2f}) and was left out of the "
            "volume; it may be of other anatomy or turned by over 30 degrees, or scatter may be strong"
        )
    if not breathing.any():
        return True, "the scan shows no motion"
    if breaths is None:
        return False, "the motion jumps from view to view; the views may be out of order, or too slow for it"
    if breaths < FEWEST_BREATHS:
        return False, f"too few breaths: the scan holds about {breaths}, and {FEWEST_BREATHS} are needed"
    if misfits[worst] > _WORST_MISFIT * np.median(misfits):
        return False, f"breathing does not explain view {worst}; the patient may have coughed or shifted"
    if folds:
        return False, "the motion folds the tissue at the deepest or shallowest breath"
    return True, f"{breaths} breaths, over a range of {np.ptp(breathing):.1f} mm, explain all views alike"


def reconstruct_moving(
    depths: Scan | ArrayLike,
    views: Iterable[View] | GridSpec | None = None,
    grid: GridSpec | None = None,
    *,
    prior: Volume | None = None,
    callback: Callable[[int, int], object] | None = None,
    device: DeviceLike = None,
) -> MovingReconstruction:
    """Find the breathing in a scan from its projections alone, and a sharp volume at each moment.

    Args:
        depths: A scan, or optical depths, (V, rows, columns), in order of time.
        views: One for each image, round an axis. A scan brings its own, and the grid may take this place.
        grid: Where the voxels are. By default it holds the field of view, at the detector's resolution.
        prior: An earlier CT of the patient, at any depth of breath. It is aligned to the scan first.
        callback: Called with the steps done and their total.
        device: By default CUDA when present, else the CPU.

    Returns:
        The best fit found, even when it is not to be trusted: look at `.trusted` and `.reason`.
    """
    if isinstance(views, GridSpec):
        views, grid = None, views
    scan = as_scan(depths, views, uses_masks=True)
    grid = grid_for(scan.views) if grid is None else instance_of("grid", grid, GridSpec)
    require_overlap(grid, scan.views)
    if _BYTES_PER_VOXEL * Limit.VOXELS.check(grid.voxels, "the grid") > free_host_bytes():
        raise ContractError(f"the grid's {grid.voxels:,} voxels do not fit in memory; use larger or fewer")
    if prior is not None:
        prior = Volume(require_volume(prior, "prior").attenuation(), prior.grid, "per_mm")
    room, say = Room(scan, grid), callback or (lambda done, total: None)
    finest = max(min(grid.spacing_mm), *scan.trajectory.pixel_mm)
    plan = [row for row in _LEVELS if row[0] == COARSEST or room.width_mm / row[0] > 0.75 * finest]
    done, total, size = 0, sum(row[2] for row in plan) + 2, np.inf

    level, values = room.start(device)
    shifts, (mode,), voxel_mm = level.motion.signals[:, 0], level.motion.modes, min(level.grid.spacing_mm)
    # The second signal starts as the rate of the first, which lets the way in differ from the way out.
    signals = np.column_stack([shifts, np.gradient(shifts)])
    level.motion = replace(level.motion, signals=signals, modes=np.array([mode, 0 * mode]))
    for index, (across, states, rounds) in enumerate(plan):
        if index:
            finer = room.make_grid(room.width_mm / across)
            values = resample(values, level.grid, finer)
            level = MovingScan(room.scan, replace(level.motion, grid=finer), states, device, is_final=False)
            level.fit_signals(values, 0)
            values = level.fit_volume(values, 2)
        seen = room.find_seen(level.grid)
        for _ in range(rounds if size else 0):
            values, tensors, misfits = level.refine(values, seen, 2 if index else 1)
            size = _measure(level.motion, tensors)
            say(done := done + 1, total)
            # Further rounds would begin to fit a still scan's errors.
            if done == 1 and size < _LEAST_MOTION * voxel_mm and shifts.std() < LEAST_SHIFT * voxel_mm:
                level.motion, size = replace(level.motion, signals=0 * level.motion.signals), 0.0
                level.group()
                break
    motion, reference = level.motion, Volume(values, level.grid, "per_mm")
    placed = place_prior(prior, reference, seen, scan, device) if prior else None
    say(total - 1, total)

    ends = [motion.at(int(end(motion.signals[:, 0]))) for end in (np.argmin, np.argmax)]
    reach_mm = max(np.abs(end.coefficients).max() for end in ends)
    margins = np.ceil(reach_mm / np.array(grid.spacing_mm[::-1])) + 2
    padded = cover(grid, grid.shape + 2 * margins, -margins, grid.shape + margins)
    modes = np.array([Field(motion.grid, mode).transfer(padded).coefficients for mode in motion.modes])
    fine = MovingScan(room.scan, Motion(padded, motion.signals, modes), _STATES, device, is_final=True)
    # Each coarse voxel counts as outside by the share of it that the fine grid does not cover.
    halves = np.divide(level.grid.spacing_mm, padded.spacing_mm)[::-1] / 2
    z, y, x = (
        np.clip((np.minimum(at + 0.5, size - 0.5 - at) + half) / (2 * half), 0, 1)
        for at, size, half in zip(locate(padded, level.grid), padded.shape, halves, strict=True)
    )
    sharp = resample(values, level.grid, padded)
    fine.fit_signals(sharp, 0)
    fine.take_off(level, values * (1 - z[:, None, None] * y[:, None] * x))
    base = placed.render(padded) if placed and placed.matches else np.zeros((), np.float32)
    # Total variation acts on what differs from the prior, which keeps its detail.
    if base.ndim:
        fine.take_off(fine, base)
    sharp = base + fine.fit_volume(sharp - base, _PASSES)
    say(total, total)

    masses = [(seen * end.apply(values, device)).sum() for end in ends]
    breathing = size * motion.signals[:, 0] * (1 if masses[1] < masses[0] else -1)
    folds = min(end.find_least_volumes().min() for end in ends) <= 0
    trusted, reason = _judge(breathing, misfits, folds, placed)
    return MovingReconstruction(
        breathing=breathing,
        trusted=trusted,
        reason=reason,
        _padded=np.maximum(sharp, 0),
        _grid=grid,
        _motion=fine.motion,
        _whole=motion,
        _prior=placed,
        _device=device,
    )
