"""Beam hardening and what lies outside the field, fitted together.

Both cup a volume, so each alone would take the other for its own. The volume is eliminated by filtered back
projection, and the residuals are its departures from uniform regions. A density that really rises outwards
departs too, but it leaves the air at zero, which hardening does not. So the air has the last word.
"""

from dataclasses import dataclass, field, replace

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
_MODEL_ERROR = 0.1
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


@dataclass(frozen=True)
class Solution:
    """The unknowns, the slices and dense depths that they give, and what the last step knew of them."""

    point: Floats
    slices: NDArray
    dense: NDArray | float = 0.0
    covariance: Floats = field(default_factory=lambda: np.diag(_DEVIATIONS**2))


class MaterialFit:
    """Fits a slab of a scan."""

    def __init__(self, scan: Scan, device: DeviceLike) -> None:
        self.fault: str | None = None
        self._blur = BLUR_VOXELS
        if not (is_circular(scan.trajectory) and suits_fdk(scan.trajectory)):
            self.fault = NEEDS_CIRCLE
            return
        slab = self._trial = _cut_slab(scan, device)
        self._outside = [STRETCH] if slab.extension else []
        if slab.depths.shape[2] < _FEWEST_COLUMNS:
            self.fault = f"that takes {_FEWEST_COLUMNS} columns"
        elif not suits_fdk(slab.views):
            self.fault = "the scan has too few views, or the object moves too far along the axis"
        elif slab.deepest > DEEPEST:
            self.fault = NEEDS_DEPTHS
        elif slab.deepest <= 10 * estimate_noise(slab.depths) + 1e-6:
            self.fault = "no object stands out from the noise near the orbit's plane"

    def _reconstruct(self, point: Floats, dense: NDArray | float) -> Solution:
        trial = self._trial
        depths = trial.linearise(make_beam(point), dense) if point[STRENGTH] else trial.depths
        return Solution(point, trial.reconstruct(depths, point[STRETCH]), dense)

    def _find_regions(self, solution: Solution) -> Regions:
        return Regions(self._trial.trim(solution.slices), self._blur, is_cut_off=bool(self._outside))

    def _measure(self, regions: Regions, solution: Solution) -> Floats:
        return regions.measure(self._trial.trim(solution.slices))

    def _differentiate(self, regions: Regions, solution: Solution, free: list[int]) -> Floats:
        values, rows = self._measure(regions, solution), []
        for index in free:
            step = _DIFFERENCES[index] * (1 if solution.point[index] < _BOUNDS[:, index].mean() else -1)
            changed = self._reconstruct(
                solution.point + step * (np.arange(len(_MEANS)) == index), solution.dense
            )
            rows.append((self._measure(regions, changed) - values) / step)
        return np.reshape(rows, (len(free), len(values)))

    def _solve(self, solution: Solution, *, hardens: bool, by_air: bool = False) -> Solution:
        """Take Gauss-Newton steps. The regions and the dense matter are found again for each."""
        for _ in range(_MOST_STEPS if hardens or self._outside else 0):
            regions, before, point = self._find_regions(solution), solution.point, solution.point.copy()
            if hardens and point[STRENGTH]:
                dense = self._trial.find_dense(solution.slices, regions.usual, make_beam(point))
                solution = solution if dense is None else self._reconstruct(point, self._trial.project(dense))
            free = [STRENGTH] * hardens + self._outside
            free += [SOFTNESS, *[DENSE] * bool(np.any(solution.dense))] if hardens and point[STRENGTH] else []
            values = self._measure(regions, solution)
            weights = regions.weigh(values, regions.is_air | (not by_air))
            # Only the tiles are independent, so together the cells count as so many measurements.
            weights *= len(np.unique(regions.tiles)) / max(int(np.count_nonzero(weights)), 1)
            rows = regions.deviate(self._differentiate(regions, solution, free), weights)
            precision = np.diag(_DEVIATIONS[free] ** -2.0)
            step = solve_step(
                -regions.deviate(values, weights), DenseJacobian(rows), precision, (point - _MEANS)[free]
            )
            largest = float(np.abs(step.change / _DIFFERENCES[free]).max())
            point[free] += step.change * min(1, 20 / max(largest, 1e-9))
            covariance = np.zeros((len(point), len(point)))
            sandwich = estimate_covariance(step.covariance, regions.add_by_tile(rows * step.residuals))
            covariance[np.ix_(free, free)] = sandwich + step.covariance @ precision @ step.covariance
            solution = replace(
                self._reconstruct(np.clip(point, *_BOUNDS), solution.dense), covariance=covariance
            )
            if np.linalg.norm((solution.point - before)[free] @ rows) < _SETTLED:
                break
        return solution

    def _compare(self, plain: Solution, hardened: Solution) -> tuple[Evidence, Evidence, Floats]:
        """Return the evidence for hardening in all cells and in air, and the unevenness before and after."""
        regions = self._find_regions(hardened)
        before, after = (self._measure(regions, solution) for solution in (plain, hardened))
        others, found = self._differentiate(regions, plain, self._outside), list[Evidence]()
        for is_used in (True, regions.is_air):
            weights = regions.weigh((before + after) / 2, is_used)
            pair, rivals = (
                regions.deviate(np.array([before, before - after]), weights),
                regions.deviate(others, weights),
            )
            residuals, effect = pair - pair @ np.linalg.pinv(rivals) @ rivals
            evidence = weigh_predictions(*regions.add_by_tile(effect * [residuals, effect]).T)
            # What the model lacks, such as a halo, is alike in many tiles, and may resemble the effect.
            lacking = FDK_ERROR**2 * weights.sum() + _LIKENESS**2 * np.sum(
                (residuals - evidence.confirmed * effect) ** 2
            )
            floor = np.sqrt(lacking / (effect @ effect + 1e-300))
            found.append(
                replace(evidence, error=float(np.hypot(evidence.error, floor))) if found else evidence
            )
        return (
            found[0],
            found[1],
            np.array([regions.measure_unevenness(values) for values in (before, after)]),
        )

    def measure_gain(self, point: Floats) -> float:
        return make_beam(point).measure_gain(self._trial.deepest)

    def run(self, *, hardens: bool, is_asserted: bool) -> tuple[Floats, Finding]:
        """Return the unknowns and the finding. If that is applied, its text is a clause on the evidence."""
        if self.fault or not (hardens or self._outside):
            return _MEANS, undetermined("hardening", self.fault or "as asked")
        plain = self._reconstruct(_MEANS, 0.0)
        if self._find_regions(plain).coverage < _LEAST_COVERAGE:
            is_texture = Regions(self._trial.trim(plain.slices), _TEXTURE_BLUR).coverage > 4 * _LEAST_COVERAGE
            self._blur = _TEXTURE_BLUR if is_texture else BLUR_VOXELS
        start, plain = plain, self._solve(plain, hardens=False)
        if not hardens:
            return plain.point, absent("hardening")
        if self._find_regions(plain).coverage < _LEAST_COVERAGE:
            return plain.point, undetermined("hardening", _NO_MATERIAL)
        hardened = self._solve(start, hardens=True)
        evidence, reason, doubt = Evidence(0, np.inf, 0, 0), "", None
        if hardened.point[STRENGTH]:
            evidence, in_air, (before, after) = self._compare(plain, hardened)
            reason = f"the materials' unevenness falls from {before:.1%} to {after:.1%}"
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
                evidence, reason = (
                    self._compare(plain, hardened)[1],
                    "the air round the object then reads zero",
                )
            elif not (has_say and in_air.differs_from(0)):
                reason += ", though in this scan a density that rises outwards would look the same"
                evidence = evidence if after < before else replace(evidence, gain=0)
                if self._outside and is_strong:
                    doubt = "the object is cut off, and its density may really rise outwards"
        gain, steps = self.measure_gain(hardened.point), np.diag(_DIFFERENCES) / 100
        slopes = np.linalg.solve(steps, [self.measure_gain(hardened.point + step) - gain for step in steps])
        error = float(np.sqrt(slopes @ hardened.covariance @ slopes + (_MODEL_ERROR * gain) ** 2))
        if (is_asserted and gain > 1e-6) or (
            evidence.is_shown and gain > max(_LEAST_GAIN, error) and not doubt
        ):
            return hardened.point, Finding("hardening", True, gain, reason, error)
        if not doubt and gain + 2 * error > _USUAL_GAIN:
            regions = self._find_regions(hardened)
            doubt = f"the scan allows anything up to {gain + 2 * error:.0%}"
            if regions.measure_unevenness(self._measure(regions, hardened)) > _UNEXPLAINED / 2:
                doubt = "the values vary within a material by more than any spectrum explains"
        return plain.point, undetermined("hardening", doubt) if doubt else absent("hardening")
