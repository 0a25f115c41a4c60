"""Beam hardening and what lies outside the field, fitted together.

Both cup a volume, so each alone would take the other for its own. The volume is eliminated by filtered back
projection, and the residuals are its departures from uniform regions. A density that really rises outwards
departs too, but it leaves the air at zero, which hardening does not. So the air has the last word.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, ceil_div, finite_tuple
from dpt._model.alignment import is_circular
from dpt._model.beam import Beam
from dpt._model.finding import DEEPEST, NEEDS_DEPTHS, Finding, absent, undetermined
from dpt._model.regions import BLUR_VOXELS, FDK_ERROR, Regions
from dpt._model.statistics import estimate_noise
from dpt._model.trials import NEEDS_CIRCLE, Trial, suits_fdk
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._solvers.evidence import Evidence, weigh_predictions
from dpt._solvers.gauss_newton import DenseJacobian, estimate_covariance, solve_step
from dpt.contracts import ContractError

_VIEWS, _BANDS, _COLUMNS, _FEWEST_COLUMNS = 200, 6, 144, 32
# Further from the orbit's plane, FDK's own shading would be taken for a flaw.
_STEEPEST_CONE = np.radians(3)
# A fine texture, such as a stack of foils, is judged as one material after a blur of so many voxels.
_TEXTURE_BLUR = 4.0
_LEAST_COVERAGE = 0.08
_NO_MATERIAL = "no material near the orbit's plane is thick and uniform enough"
# A fit has settled when a step is under so many standard errors.
_MOST_STEPS, _SETTLED = 7, 0.4
# The unknowns are those of `Beam.of_shape`, as light squared, log(dense / light) and softness, and the
# stretch of `estimate_extension`. Each has a prior, bounds, and a step for its derivative.
STRENGTH, DENSE, SOFTNESS, STRETCH = range(4)
_MEANS = np.array([0, 0.5, -0.2, 0.1])
_DEVIATIONS = np.array([3, 0.4, 0.6, 0.15])
_BOUNDS = np.array([[0, 0, -2, -1.5], [4, 1.5, 2, 1]])
_DIFFERENCES = np.array([0.04, 0.1, 0.2, 0.05])
# Raising the deepest rays by a smaller share than this changes nothing visible.
_LEAST_GAIN, _USUAL_GAIN = 0.03, 0.15
# Three energies and two materials stand for a real beam and object to about this share of the gain.
_MODEL_ERROR = 0.15
# The air overrules the materials if it confirms less than this share of what they suggest.
_CONFIRMED = 0.85
_LIKENESS = 0.2
# No real beam leaves a material more uneven than this once it is fitted.
_UNEXPLAINED = 0.08
# Only a bare tube or a heavy element is stronger.
_USUAL_STRENGTH = 0.7


def check_beam_shape(numbers: ArrayLike) -> tuple[float, ...]:
    shape = finite_tuple("beam", numbers, STRETCH)
    if not np.allclose(np.clip(shape, *_BOUNDS[:, :STRETCH]), shape):
        raise ContractError(f"beam is {shape}, which no spectrum gives")
    return shape


def make_beam(point: Floats) -> Beam:
    light = np.sqrt(point[STRENGTH])
    return Beam.of_shape(light, light * np.exp(point[DENSE]), point[SOFTNESS])


def _cut_slab(scan: Scan, device: DeviceLike) -> Trial:
    """Return a reduced copy of the rows about the orbit's plane."""
    views, (_, height, width) = scan.trajectory, scan.depths.shape
    reach = min(height, 2 * _BANDS * ceil_div(width, _COLUMNS)) / 2
    if not views.parallel:
        distance = np.linalg.norm(views.middles[0] - views.beams[0])
        reach = max(min(reach, _STEEPEST_CONE * distance / np.linalg.norm(views.row_steps[0])), 1)
    middle = np.median(views.middle_row()) + 0.5
    rows = slice(max(round(middle - reach), 0), min(round(middle + reach), height))
    count = rows.stop - rows.start
    reduction = ceil_div(len(views), _VIEWS), count // _BANDS or count, ceil_div(width, _COLUMNS)
    return Trial(scan.select(rows=rows), reduction, device)


def fit_materials(scan: Scan, device: DeviceLike, hardens: bool, is_asserted: bool) -> tuple[Floats, Finding]:
    """Return the unknowns and the finding. If that is applied, its text is a clause on the evidence."""
    if not (is_circular(scan.trajectory) and suits_fdk(scan.trajectory)):
        return _MEANS, undetermined("hardening", NEEDS_CIRCLE)
    slab = _cut_slab(scan, device)
    if slab.depths.shape[2] < _FEWEST_COLUMNS:
        fault = f"that takes {_FEWEST_COLUMNS} columns"
    elif not suits_fdk(slab.views):
        fault = "the scan has too few views, or the object moves too far along the axis"
    elif slab.deepest > DEEPEST:
        fault = NEEDS_DEPTHS
    elif slab.deepest <= 10 * estimate_noise(slab.depths) + 1e-6:
        fault = "no object stands out from the noise near the orbit's plane"
    else:
        return _Fit(slab).run(hardens, is_asserted)
    return _MEANS, undetermined("hardening", fault)


class _Solution(NamedTuple):
    """The unknowns, the volume and the dense depths that they give, and the standard error of the gain."""

    point: Floats
    volume: NDArray
    dense: NDArray | float
    error: float = 0.0


class _Fit:
    def __init__(self, slab: Trial) -> None:
        self._slab, self._blur, self._outside = slab, BLUR_VOXELS, [STRETCH] if slab.extension else []

    def _reconstruct(self, point: Floats, dense: NDArray | float) -> _Solution:
        depths = self._slab.linearise(make_beam(point), dense) if point[STRENGTH] else self._slab.depths
        return _Solution(point, self._slab.reconstruct(depths, point[STRETCH]), dense)

    def _find_regions(self, solution: _Solution) -> Regions:
        return Regions(self._slab.trim(solution.volume), self._blur, is_cut_off=bool(self._outside))

    def _measure(self, regions: Regions, solution: _Solution) -> Floats:
        """Return the cells' values, and last the share by which the deepest rays are raised."""
        gain = make_beam(solution.point).measure_gain(self._slab.deepest)
        return np.append(regions.measure(self._slab.trim(solution.volume)), gain)

    def _differentiate(self, regions: Regions, solution: _Solution, free: list[int]) -> Floats:
        steps = np.diag(_DIFFERENCES * np.where(solution.point < _BOUNDS.mean(axis=0), 1, -1))[free]
        changed = (self._reconstruct(solution.point + step, solution.dense) for step in steps)
        values = np.array([self._measure(regions, one) for one in (solution, *changed)])
        return (values[1:] - values[0]) / steps.sum(axis=1, keepdims=True)

    def _solve(self, solution: _Solution, *, hardens: bool, by_air: bool = False) -> _Solution:
        """Take Gauss-Newton steps. The regions and the dense matter are found again for each."""
        for _ in range(_MOST_STEPS if hardens or self._outside else 0):
            regions, point = self._find_regions(solution), solution.point
            free = [STRENGTH] * hardens + self._outside
            if hardens and point[STRENGTH]:
                dense = self._slab.find_dense(solution.volume, regions.usual, make_beam(point))
                solution = solution if dense is None else self._reconstruct(point, self._slab.project(dense))
                free += [SOFTNESS, DENSE] if np.any(solution.dense) else [SOFTNESS]
            values = self._measure(regions, solution)[:-1]
            slopes = self._differentiate(regions, solution, free)
            weights = regions.weigh(values, regions.is_air | (not by_air))
            # Only the tiles are independent, so together the cells count as so many measurements.
            weights *= len(np.unique(regions.tiles)) / max(int(np.count_nonzero(weights)), 1)
            rows, residuals = regions.deviate(slopes[:, :-1], weights), -regions.deviate(values, weights)
            precision = np.diag(_DEVIATIONS[free] ** -2.0)
            step = solve_step(residuals, DenseJacobian(rows), precision, (point - _MEANS)[free])
            change = step.change / max(np.abs(step.change / _DIFFERENCES[free]).max() / 20, 1)
            covariance = estimate_covariance(step.covariance, regions.add_by_tile(rows * step.residuals))
            covariance += step.covariance @ precision @ step.covariance
            solution = self._reconstruct(np.clip(point + change @ np.eye(4)[free], *_BOUNDS), solution.dense)
            solution = solution._replace(error=float(slopes[:, -1] @ covariance @ slopes[:, -1]) ** 0.5)
            if np.linalg.norm((solution.point - point)[free] @ rows) < _SETTLED:
                break
        return solution

    def _compare(self, plain: _Solution, hardened: _Solution) -> tuple[Evidence, Evidence, list[float]]:
        """Return the evidence for hardening in all cells and in air, and the unevenness before and after."""
        regions, found = self._find_regions(hardened), []
        before, after = (self._measure(regions, solution)[:-1] for solution in (plain, hardened))
        others = self._differentiate(regions, plain, self._outside)[:, :-1]
        for is_used in (True, regions.is_air):
            weights = regions.weigh((before + after) / 2, is_used)
            pair, rivals = np.split(
                regions.deviate(np.vstack([before, before - after, others]), weights), [2]
            )
            residuals, effect = pair - pair @ np.linalg.pinv(rivals) @ rivals
            found.append(weigh_predictions(*regions.add_by_tile(effect * [residuals, effect]).T))
        # What the model lacks, such as a halo, is alike in many tiles of air, and may resemble the effect.
        left = _LIKENESS * (residuals - found[1].confirmed * effect)
        floor = (FDK_ERROR**2 * weights.sum() + left @ left) / (effect @ effect + 1e-300)
        in_air = replace(found[1], error=float(found[1].error ** 2 + floor) ** 0.5)
        return found[0], in_air, [regions.measure_unevenness(values) for values in (before, after)]

    def run(self, hardens: bool, is_asserted: bool) -> tuple[Floats, Finding]:
        start = self._reconstruct(_MEANS, 0.0)
        if self._find_regions(start).coverage < _LEAST_COVERAGE:
            is_texture = Regions(self._slab.trim(start.volume), _TEXTURE_BLUR).coverage > 4 * _LEAST_COVERAGE
            self._blur = _TEXTURE_BLUR if is_texture else BLUR_VOXELS
        plain = self._solve(start, hardens=False)
        if not hardens or self._find_regions(plain).coverage < _LEAST_COVERAGE:
            return plain.point, undetermined("hardening", _NO_MATERIAL)
        hardened = self._solve(start, hardens=True)
        evidence, in_air, (before, after) = self._compare(plain, hardened)
        reason, doubt = f"the materials' unevenness falls from {before:.1%} to {after:.1%}", None
        # A density that rises outwards gives a factor from 0 to 1. One far from that has another cause.
        has_say = -0.5 < in_air.confirmed < 2
        # An unusually strong hardening is doubted as soon as the air can tell it from none.
        is_strong = hardened.point[STRENGTH] > _USUAL_STRENGTH
        is_doubted = in_air.differs_from(1) or (is_strong and in_air.error < 0.5)
        is_thin = self._find_regions(hardened).coverage < _LEAST_COVERAGE / 2
        if is_thin or (self._outside and self._blur == _TEXTURE_BLUR):
            doubt = _NO_MATERIAL
        elif hardened.point[STRENGTH] == _BOUNDS[1, STRENGTH] or (is_strong and after > _UNEXPLAINED):
            doubt = "the values rise outwards by more than any spectrum explains"
        elif has_say and is_doubted and in_air.confirmed < _CONFIRMED:
            hardened = self._solve(plain, hardens=True, by_air=True)
            _, evidence, (_, after) = self._compare(plain, hardened)
            reason = "the air round the object then reads zero"
        elif not (has_say and in_air.differs_from(0)):
            reason += ", though in this scan a density that rises outwards would look the same"
            evidence = evidence if after < before else replace(evidence, gain=0)
            # A wrong guess of the outside cups all tiles alike, so hardening must explain most cupping.
            if self._outside and evidence.is_shown and after > before / 2:
                doubt = "the object is cut off, and what lies outside could cup it as much"
            if self._outside and is_strong:
                doubt = "the object is cut off, and its density may really rise outwards"
        gain = make_beam(hardened.point).measure_gain(self._slab.deepest)
        error = float(np.hypot(hardened.error, _MODEL_ERROR * gain + _LEAST_GAIN / 10))
        is_shown = evidence.is_shown and gain > max(_LEAST_GAIN, error) and not doubt
        if is_shown or (is_asserted and gain > 1e-6):
            return hardened.point, Finding("hardening", True, gain, reason, error)
        if not doubt and gain + 2 * error > _USUAL_GAIN:
            doubt = f"the scan allows anything up to {gain + 2 * error:.0%}"
            if after > _UNEXPLAINED / 2:
                doubt = "the values vary within a material by more than any spectrum explains"
        return plain.point, undetermined("hardening", doubt) if doubt else absent("hardening")
