"""From many rough poses to one exact pose: each stage optimises, and hands its best few to a finer one."""

from dataclasses import dataclass, replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration.objective import Similarity
from dpt._registration.problem import USUAL_SEARCH_MM, PoseProblem, make_poses
from dpt._registration.search import (
    RANGE_FACTOR,
    SearchSettings,
    rotation_lattice,
    search_shifts,
    shifted_share,
)
from dpt._registration.solver import Fits, optimise, scatter_mm
from dpt.kernels.patch_constants import SCORE

# Small patches that count alike reach furthest. Large ones that reward a close match are the most exact.
WIDE = Similarity(cell=2, sharpness=0.3)
MIDDLE = Similarity(cell=2, sharpness=0.5)
EXACT = Similarity(cell=4, sharpness=0.7, exact=True)

SPARSE = SearchSettings(step_deg=22, starts=12)
STANDARD = SearchSettings(step_deg=15.5, starts=32)
# For anatomy that is faint among clutter.
DENSE = SearchSettings(step_deg=12, starts=96, pixel=0.7, detail=2.0)
# For a pose that is nearly right, or a vertebra or a rib away from the right one.
NEARBY = SearchSettings(step_deg=15.5, starts=12, pixel=0.7, detail=2.0)
# The same with smaller steps and pixels, at which ribs and discs stand out from the organs.
CLOSE = SearchSettings(step_deg=9, starts=18, pixel=0.5, detail=2.0)
_NEARBY_DEG = 8.0

# Wrong poses stay below this similarity, unless the anatomy is nearly symmetric.
CONVINCING = 0.8
_MIN_SIMILARITY, _MIN_SHARE_OF_BEST_VIEW = 0.15, 0.4
# The share of the best score that a rival may have, at two similarities: a faint match needs a longer lead.
_SIMILARITIES, _RIVAL_LIMITS = (_MIN_SIMILARITY, 0.6), (0.65, 0.85)
# A scatter under this share of the anatomy's width is less than a view's calibration leaves.
_CLOSE_ENOUGH = 1 / 7500
# Below this similarity, still smaller pixels would show only more noise.
_NOISY = 0.3
# A rival with less of the best score than this has no chance at a finer level.
_MIN_RIVAL_SHARE = 0.45
# Any pose may reach this share of the best score in a view, so a lower one says no more.
_CHANCE = 0.25
# A pose that is a vertebra off scores less than some shift of itself, or at best about as much.
_MAX_SHIFTED_SHARE = 0.65


@dataclass(frozen=True)
class Refinement:
    """The fits of the last three levels, and the best other pose.

    Attributes:
        rival: Its score as a share of the best, or 0 if every start ended at the best.
        rival_mm: How far it is from the best.
        rival_is_outside: Whether it lies beyond the caller's range, and so could not be the answer.
    """

    middle: Fits
    fine: Fits
    finest: Fits
    rival: float
    rival_mm: float
    rival_is_outside: bool = False

    @property
    def similarity(self) -> Floats:
        """One number per view. The finest level is left out, as noise dominates it in a real image."""
        return (self.middle.similarity + self.fine.similarity) / 2

    @property
    def is_clear(self) -> bool:
        return is_clear(self.similarity, self.rival)


def is_clear(similarity: Floats, rival: float) -> bool:
    """Whether every view matches, and no rival comes close."""
    least = max(_MIN_SIMILARITY, _MIN_SHARE_OF_BEST_VIEW * similarity.max())
    most = np.interp(similarity.mean(), _SIMILARITIES, _RIVAL_LIMITS)
    return bool(similarity.min() >= least and rival <= most)


def shortlist(
    problem: PoseProblem,
    pixel_mm: float,
    poses: Floats,
    range_mm: float,
    settings: SearchSettings,
    *,
    is_confined: bool = False,
) -> Floats:
    """Shift the poses, optimise the most promising at one coarse level, and return the best distinct few."""
    level = problem.level(pixel_mm)
    settings = replace(settings, detail=0) if problem.whitens else settings
    poses = search_shifts(problem, level, poses, range_mm, settings)
    poses = problem.confine(poses) if is_confined else poses
    for iterations, share in ((4, 3), (5, 6)):
        poses = problem.keep_vacant(optimise(problem, level, poses, WIDE, iterations, 0.05).poses)
        poses = poses[problem.pick_distinct(poses, level.pixel_mm, max(settings.starts // share, 3))]
    return poses


def find_candidates(
    problem: PoseProblem,
    degrees: float,
    settings: SearchSettings,
    start: Floats | None = None,
    range_mm: float | None = None,
) -> Floats:
    """Search around a centred pose, by default the problem's start and within its range."""
    start = problem.start if start is None else start
    turns = (
        rotation_lattice(problem.metric, degrees, settings.step_deg)
        if problem.limits.turns
        else np.eye(3)[None]
    )
    poses = make_poses(start[:3, :3] @ turns, start[:3, 3])
    pixel_mm = max(problem.pixels_mm[0] * settings.pixel, problem.finest_mm)
    if range_mm is not None:
        return shortlist(problem, pixel_mm, poses, range_mm, settings)
    return shortlist(problem, pixel_mm, poses, problem.search_mm, settings, is_confined=True)


def find_look_alikes(problem: PoseProblem, pose: Floats, settings: SearchSettings = NEARBY) -> Floats:
    """Search near a centred pose, however narrow the caller's range is. A spine repeats itself."""
    return find_candidates(problem, _NEARBY_DEG, settings, pose, _nearby_mm(problem))


def stands_alone(problem: PoseProblem, pose: Floats) -> bool:
    """Whether no shift of a centred pose comes near it in any view. This costs one image for each."""
    level = problem.level(problem.pixels_mm[1])
    return shifted_share(problem, level, pose, _nearby_mm(problem), gap_mm(problem)) < _MAX_SHIFTED_SHARE


def views_conflict(problem: PoseProblem, fits: Fits) -> bool:
    """Whether one of several views would match clearly better if its image were shifted a few pixels."""
    # An outline that is shifted matches so poorly that it needs no such test.
    if len(problem.targets) == 1 or problem.anatomy.is_metal or fits.similarity.min() > CONVINCING:
        return False
    level = problem.level(problem.pixels_mm[2])
    return 1.1 < shifted_share(problem, level, fits.poses[0], 6 * level.pixel_mm, 0) < np.inf


def _nearby_mm(problem: PoseProblem) -> float:
    return max(min(USUAL_SEARCH_MM, 1.2 * problem.size_mm) / RANGE_FACTOR, problem.size_mm / 12)


def follow_start(problem: PoseProblem) -> Floats:
    """Return the start as optimised at the coarsest level, and the start itself in case that misleads."""
    level = problem.level(problem.pixels_mm[0])
    optimised = optimise(problem, level, problem.start[None], WIDE, 12, 0.05).poses
    poses = np.concatenate([optimised, problem.start[None]])
    return poses[problem.pick_distinct(poses, level.pixel_mm, 2)]


def rank(problem: PoseProblem, *groups: Floats) -> Fits:
    """Optimise poses at the middle level, where their scores can be compared."""
    level, poses = problem.level(problem.pixels_mm[1]), problem.keep_vacant(np.concatenate(groups))
    poses = poses[problem.pick_distinct(poses, level.pixel_mm / 2, len(poses))]
    return optimise(problem, level, poses, MIDDLE, 6, 0.03)


def leaders(problem: PoseProblem, fits: Fits) -> Floats:
    """Return the best pose and its two closest rivals."""
    return fits.poses[[0, *_rivals(problem, fits)]]


def rival_share(problem: PoseProblem, fits: Fits) -> float:
    """Return the score of the best other answer as a share of the best, or 0 if there is none."""
    return max((_score_share(fits, index) for index in _rivals(problem, fits)), default=0.0)


def leads_clearly(problem: PoseProblem, fits: Fits) -> bool:
    return is_clear(fits.similarity, rival_share(problem, fits))


def is_convincing(problem: PoseProblem, fits: Fits) -> bool:
    if problem.anatomy.is_metal:
        # No tissue matches the whole of an outline, and its near rivals are weighed later.
        return bool(fits.similarity.min() > 0.6 and stands_alone(problem, fits.poses[0]))
    return bool(fits.similarity.min() > CONVINCING and rival_share(problem, fits) < 0.7)


def _score_share(fits: Fits, index: int) -> float:
    """A pose that moves along one beam keeps that view's score, so the views are also weighted equally."""
    best, own = np.array([blocks[[0, index], ..., SCORE].sum(axis=(1, 2)) for blocks in fits.blocks]).T
    if best.sum() <= 0:
        return 1.0
    by_view = np.exp(np.log(np.maximum(own / best, _CHANCE)).mean()) if best.min() > 0 else np.inf
    return float(min(own.sum() / best.sum(), by_view))


def _rivals(problem: PoseProblem, fits: Fits) -> list[int]:
    """Return the indices of the next two fits that are other answers than the best."""
    return problem.pick_distinct(fits.poses, gap_mm(problem), 3)[1:]


def gap_mm(problem: PoseProblem) -> float:
    """Closer poses count as the same answer, whose spread the covariance describes."""
    return min(8.0, problem.size_mm / 6)


def search(problem: PoseProblem, degrees: float) -> Fits:
    """Return the ranked poses of a sparse search and, unless its best stands out, of a denser one."""
    fits = rank(problem, problem.start[None], find_candidates(problem, degrees, SPARSE))
    if is_convincing(problem, fits) or (fits.similarity.min() > 0.45 and rival_share(problem, fits) < 0.55):
        return fits
    return rank(problem, fits.poses[:1], find_candidates(problem, degrees, STANDARD))


def refine(problem: PoseProblem, middle: Fits) -> Refinement:
    """Take the best pose to the finest level, and its closest rival to the fine level if it has a chance."""
    indices = _rivals(problem, middle)
    close = [index for index in indices[:1] if _score_share(middle, index) > _MIN_RIVAL_SHARE]
    fine = optimise(problem, problem.level(problem.pixels_mm[2]), middle.poses[[0, *close]], EXACT, 6, 0.02)
    finest = fine
    if scatter_mm(problem, fine) > _CLOSE_ENOUGH * problem.size_mm and fine.similarity.max() > _NOISY:
        finest = optimise(problem, problem.level(problem.pixels_mm[3]), fine.poses[:1], EXACT, 10, 0.01)

    rivals = [
        (_score_share(middle, index), float(problem.distance_mm(*middle.poses[[0, index]])))
        for index in indices
    ]
    if close and (apart_mm := float(problem.distance_mm(*fine.poses))) > gap_mm(problem):
        rivals[0] = ((rivals[0][0] + 2 * _score_share(fine, 1)) / 3, apart_mm)
    elif close:
        # It was only on its way to the best.
        del rivals[0]
    return Refinement(middle, fine, finest, *(rivals[0] if rivals else (0.0, 0.0)))


def _turned_over(problem: PoseProblem, pose: Floats) -> Floats:
    """Return the pose at which a symmetric anatomy would cast the mirror image in the first view."""
    view = problem.views[0]
    aside = ((pose[:3, 3] - view.centre_mm) @ view._across) * view._across
    return make_poses((2 * np.outer(view.v, view.v) - np.eye(3)) @ pose[:3, :3], pose[:3, 3] - 2 * aside)


def name_mistake(problem: PoseProblem, index: int, degrees: float) -> str | None:
    """Return what is wrong with an image that matches poorly, if a common mistake explains it."""
    target = problem.targets[index]
    trials = {
        "its bone is dark; optical depth is needed": replace(target, image=-target.image),
        "it is upside down": target.flip(0),
        "it is mirrored left to right": target.flip(1),
    }
    for other, own in enumerate(problem.targets[:4]):
        if other != index and own.view.shape == target.view.shape:
            trials[f"it belongs to view {other}"] = replace(target, view=own.view)
    trials["it matches alone, so the views contradict each other or the patient has moved"] = target
    found = {}
    for mistake, trial in trials.items():
        alone = problem.with_targets([trial], problem.initial)
        found[mistake] = rank(alone, alone.start[None], find_candidates(alone, degrees, SPARSE)).similarity[0]
    second, best = sorted(found, key=found.__getitem__)[-2:]
    is_news = len(problem.targets) > 1 or trials[best] is not target
    return best if is_news and found[best] > max(0.3, 1.2 * found[second]) else None


def find_mirrored_image(problem: PoseProblem, middle: Fits, degrees: float) -> int | None:
    """Return the index of a poorly matching image that matches better when mirrored, a common mistake."""
    alone = len(problem.targets) == 1
    for index in np.argsort(middle.similarity)[:2]:
        convincing = middle.similarity[index] > CONVINCING
        if convincing and not alone:
            break
        target = problem.targets[index]
        mirrored = target.flip(1)
        other = problem.with_targets([mirrored], problem.initial)
        # A search of all rotations answers a mirrored image by turning the patient over.
        turned = _turned_over(other, other.centred(problem.uncentred(middle.poses[0])))
        poses = [find_candidates(other, degrees, STANDARD if alone and not convincing else SPARSE)]
        if alone and not convincing and problem.limits.turns:
            poses.append(find_candidates(other, _NEARBY_DEG, SPARSE, turned))
        fits = rank(other, *poses)
        # An image that is freed from the other views gains a little by that alone.
        if fits.scores[0] > (1.04 if alone else 1.15) * middle.best_by_view[index, SCORE]:
            return int(index)
    return None
