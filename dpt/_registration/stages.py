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
from dpt._registration.solver import Fits, optimise, scatter_mm, weakest_moves

# Small patches that count alike reach furthest. Large ones that reward a close match are the most exact.
WIDE = Similarity(cell=2, sharpness=0.3)
MIDDLE = Similarity(cell=2, sharpness=0.5)
EXACT = Similarity(cell=4, sharpness=0.7, exact=True)

SPARSE, STANDARD = SearchSettings(100, 12), SearchSettings(280, 24)
# For a pose that is nearly right, or a vertebra or a rib away from the right one.
NEARBY = SearchSettings(60, 12, pixel=0.7, detail=True)
# For anatomy that is faint among clutter, and shows only within a pixel or two of its pose.
DENSE = SearchSettings(800, 20, pixel=0.7, detail=True)
NEARBY_DEG = 8.0
# In pixels: rotations that move the anatomy less than this from each other would converge to the same pose.
_LEAST_STEP = 1.5

# Wrong poses stay below this similarity, unless the anatomy is nearly symmetric.
CONVINCING = 0.8
# A pose is clear if it is so many times as likely as any rival, with only this share of its significance.
# The rest allows for look-alikes, which match by more than chance.
_ODDS, _LEAD_SHARE = 20, 0.85
# A wrong pose seldom has this similarity over the whole of a volume.
FOUND = 0.3
# In standard deviations: the length of what chance gives a fitted pose, along each direction that is free,
# and how much further a search that is not over may yet get.
_CHANCE, _UNSEARCHED = 2.0, 3.0
# Each view must show the anatomy by itself.
_MIN_SIGMAS, _MIN_SHARE_OF_BEST_VIEW = 2.5, 0.25
# A scatter under this share of the anatomy's width is less than a view's calibration leaves.
_CLOSE_ENOUGH = 1 / 7500
# Below this similarity, still smaller pixels would show only more noise.
_NOISY = 0.3
# A pose that is a vertebra off scores less than some shift of itself, or at best about as much.
_MAX_SHIFTED_SHARE = 0.65


@dataclass(frozen=True, order=True)
class Rival:
    """Another pose: its significance, its distance from the answer, and whether the range rules it out."""

    significance: float = 0.0
    mm: float = 0.0
    is_outside: bool = False


@dataclass(frozen=True)
class Refinement:
    """The fits of the last three levels, the best pose's significance in each view, and its closest rival."""

    middle: Fits
    fine: Fits
    finest: Fits
    sigmas: Floats
    rival: Rival

    @property
    def similarity(self) -> Floats:
        """One number per view. The finest level is left out, as noise dominates it in a real image."""
        return (self.middle.similarity + self.fine.similarity) / 2

    @property
    def significance(self) -> float:
        return float(self.sigmas.sum() / np.sqrt(len(self.sigmas)))

    @property
    def is_clear(self) -> bool:
        return not self.rival.is_outside and is_clear(self.sigmas, self.similarity, self.rival.significance)


def is_clear(sigmas: Floats, similarity: Floats, rival: float) -> bool:
    """Whether every view matches a pose, and a rival's significance does not come close."""
    log_odds = ((_LEAD_SHARE * sigmas.sum()) ** 2 / len(sigmas) - rival**2) / 2
    is_even = similarity.min() >= _MIN_SHARE_OF_BEST_VIEW * similarity.max()
    return bool(log_odds >= np.log(_ODDS) and sigmas.min() >= _MIN_SIGMAS and is_even)


def shortlist(
    problem: PoseProblem, pixel_mm: float, poses: Floats, range_mm: float, settings: SearchSettings
) -> Floats:
    """Shift the poses, optimise the most promising at one coarse level, and return the best distinct few."""
    poses = search_shifts(problem, problem.level(pixel_mm), poses, range_mm, settings)
    # A field that is far larger than the anatomy is searched with pixels too large to tell poses apart.
    level = problem.level(pixel_mm := min(pixel_mm, 1.2 * problem.pixels_mm[0]))
    # A pose that ends outside the caller's range is only a rival, so each is also tried from inside it.
    if not (inside := problem.allows(poses)).all():
        poses = np.r_[problem.confine(poses), poses[~inside][: settings.starts // 3]]
    for iterations, share in ((4, 3), (5, 6)):
        poses = problem.keep_vacant(optimise(problem, level, poses, WIDE, iterations, 0.05).poses)
        inside, count = (
            problem.allows(poses),
            int(np.clip(settings.starts // share, 3 + (settings is NEARBY), 96 // share)),
        )
        groups = ((poses[inside], count), (poses[~inside], 1))
        # Near a pose that is known, the search is for other answers.
        gap = max(pixel_mm, gap_mm(problem) * (settings is NEARBY))
        poses = np.concatenate([own[problem.pick_distinct(own, gap, most)] for own, most in groups])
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
    pixel_mm = max(problem.pixels_mm[0] * settings.pixel, problem.finest_mm)
    # A range beyond the usual one gets more rotations, though not in proportion to its volume.
    count = settings.rotations * max(degrees / 30, 1) ** 2
    turns = rotation_lattice(problem.metric, degrees * problem.limits.turns, _LEAST_STEP * pixel_mm, count)
    poses = make_poses(start[:3, :3] @ turns, start[:3, 3])
    return shortlist(problem, pixel_mm, poses, problem.search_mm if range_mm is None else range_mm, settings)


def find_look_alikes(problem: PoseProblem, pose: Floats, settings: SearchSettings = NEARBY) -> Floats:
    """Search near a centred pose, however narrow the caller's range is. A spine repeats itself."""
    return find_candidates(problem, NEARBY_DEG, settings, pose, _nearby_mm(problem))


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
    return fits.poses[problem.pick_distinct(fits.poses, gap_mm(problem), 3)]


def chance(problem: PoseProblem) -> float:
    """Return the significance that a fitted pose may have where the images show something else."""
    return _CHANCE * np.sqrt(problem.basis.shape[1])


def closest_rival(problem: PoseProblem, fits: Fits) -> Rival:
    """Return the best fit that is another answer than the first, or else chance."""
    apart = problem.distance_mm(fits.poses, fits.poses[0])
    others = (
        Rival(*each) for each in zip(fits.significance, apart, strict=True) if each[1] > gap_mm(problem)
    )
    return max([Rival(chance(problem)), *others])


def leads_clearly(problem: PoseProblem, fits: Fits) -> bool:
    """Whether no further search is likely to find a better pose."""
    rival = max(closest_rival(problem, fits).significance, chance(problem) + _UNSEARCHED)
    return is_clear(fits.sigmas[0], fits.similarity, rival)


def is_convincing(problem: PoseProblem, fits: Fits, similarity: float = CONVINCING) -> bool:
    share = closest_rival(problem, fits).significance / max(fits.significance[0], 1e-9)
    return bool(fits.similarity.min() > similarity and share < (similarity + 0.7) / 2)


def gap_mm(problem: PoseProblem) -> float:
    """Closer poses count as the same answer, whose spread the covariance describes."""
    return min(8.0, problem.size_mm / 6)


def search(problem: PoseProblem, degrees: float) -> Fits:
    """Return the ranked poses of a sparse search and, unless its best stands out, of a denser one."""
    fits = rank(problem, problem.start[None], problem.confine(find_candidates(problem, degrees, SPARSE)))
    if is_convincing(problem, fits) or is_convincing(problem, fits, 0.45):
        return fits
    return rank(problem, fits.poses[:1], problem.confine(find_candidates(problem, degrees, STANDARD)))


def refine(problem: PoseProblem, middle: Fits) -> Refinement:
    """Take the best pose to the finest level, and its closest rival to the fine level if it has a chance."""
    # A faint match has several peaks close together, at each of which only a part of the anatomy fits.
    for pixels in (3, 1.5) if problem.whitens and middle.significance[0] < 3 * chance(problem) else ():
        moved = weakest_moves(problem, middle, 4, pixels * problem.pixels_mm[1])
        middle = rank(problem, leaders(problem, middle), moved)
    rival = closest_rival(problem, middle)
    poses = leaders(problem, middle)[: 1 + int(rival.significance > middle.significance[0] / 2)]
    finest = fine = optimise(problem, problem.level(problem.pixels_mm[2]), poses, EXACT, 6, 0.02)
    if scatter_mm(problem, fine) > _CLOSE_ENOUGH * problem.size_mm and fine.similarity.max() > _NOISY:
        level, plain = problem.level(problem.pixels_mm[3]), replace(EXACT, whitens=False)
        finest = optimise(problem, level, fine.poses[:1], plain, 10, 0.01)
    if len(poses) == 1:
        return Refinement(middle, fine, finest, middle.sigmas[0], rival)
    # Both levels judge the two, in the order that the finer one gives.
    order = problem.distance_mm(middle.poses[:, None], fine.poses).argmin(axis=0)
    both = replace(fine, sigmas=(middle.sigmas[order] + fine.sigmas) / 2)
    return Refinement(middle, fine, finest, both.sigmas[0], closest_rival(problem, both))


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
    return best if is_news and found[best] > max(FOUND, 1.2 * found[second]) else None


def find_mirrored_image(problem: PoseProblem, poses: Floats, degrees: float) -> int | None:
    """Return the index of a poorly matching image that matches better when mirrored, a common mistake."""
    middle, alone = rank(problem, poses), len(problem.targets) == 1
    for index in np.argsort(middle.similarity)[:2]:
        convincing = middle.similarity[index] > CONVINCING
        if convincing and not alone:
            break
        target = problem.targets[index]
        mirrored = target.flip(1)
        other = problem.with_targets([mirrored], problem.initial)
        # A search of all rotations answers a mirrored image by turning the patient over.
        turned = _turned_over(other, other.centred(problem.uncentred(middle.poses[0])))
        found = [find_candidates(other, degrees, STANDARD if alone and not convincing else SPARSE)]
        if alone and not convincing and problem.limits.turns:
            found.append(find_candidates(other, NEARBY_DEG, SPARSE, turned))
        fits = rank(other, *found)
        # An image that is freed from the other views gains a little by that alone.
        own = middle.sigmas[0, index] * (1 if alone else 1.1)
        if fits.sigmas[0, 0] > own + 2 and fits.similarity[0] > FOUND:
            return int(index)
    return None
