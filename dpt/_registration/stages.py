"""From many rough poses to a ranked few: each stage optimises, and hands its best to a finer one."""

import numpy as np

from dpt._arguments import Floats
from dpt._registration.objective import Similarity
from dpt._registration.problem import USUAL_SEARCH_MM, PoseProblem
from dpt._registration.search import RANGE_FACTOR, SearchSettings, pose_lattice, search_shifts, shifted_share
from dpt._registration.significance import chance, closest_rival, is_clear
from dpt._registration.solver import Fits, optimise

# Small patches that count alike reach furthest. Large ones that reward a close match are the most exact.
WIDE = Similarity(cell=2, sharpness=0.3, judges=False)
MIDDLE = Similarity(cell=2, sharpness=0.5)
EXACT = Similarity(cell=4, sharpness=0.7, exact=True)

SPARSE, STANDARD, _ORGANS = SearchSettings(100, 12), SearchSettings(280, 24), SearchSettings(40, 6)
# For a pose that is nearly right, or a vertebra or a rib away from the right one.
NEARBY = SearchSettings(60, 12, pixel=0.7, detail=True)
# For anatomy that is faint among clutter, and shows only within a pixel or two of its pose.
DENSE = SearchSettings(800, 40, pixel=0.7, detail=True)
NEARBY_DEG = 8.0
# In pixels: rotations that move the anatomy less than this from each other would converge to the same pose.
_LEAST_STEP = 1.5

# Wrong poses stay below this similarity, unless the anatomy is nearly symmetric.
CONVINCING = 0.8
# A wrong pose seldom has this similarity over the whole of a volume.
FOUND = 0.3
# In standard deviations: how far beyond chance a search that is not over may yet get.
_UNSEARCHED = 2.0
# A pose that is a vertebra off scores less than some shift of itself, or at best about as much.
_MAX_SHIFTED_SHARE = 0.65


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
        gap = max(pixel_mm, problem.gap_mm * (settings is NEARBY))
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
    range_mm = problem.search_mm if range_mm is None else range_mm
    poses = pose_lattice(
        problem, start, degrees * problem.limits.turns, range_mm, _LEAST_STEP * pixel_mm, count
    )
    return shortlist(problem, pixel_mm, poses, range_mm, settings)


def find_look_alikes(problem: PoseProblem, pose: Floats) -> Floats:
    """Search near a centred pose, however narrow the caller's range is. A spine repeats itself."""
    return find_candidates(problem, NEARBY_DEG, NEARBY, pose, _nearby_mm(problem))


def stands_alone(problem: PoseProblem, pose: Floats) -> bool:
    """Whether no shift of a centred pose comes near it in any view. This costs one image for each."""
    level = problem.level(problem.pixels_mm[1])
    return shifted_share(problem, level, pose, _nearby_mm(problem), problem.gap_mm) < _MAX_SHIFTED_SHARE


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
    return optimise(problem, level, poses, MIDDLE, 6, 0.05)


def leaders(problem: PoseProblem, fits: Fits) -> Floats:
    """Return the best pose and its two closest rivals."""
    return fits.poses[problem.pick_distinct(fits.poses, problem.gap_mm, 3)]


def leads_clearly(problem: PoseProblem, fits: Fits) -> bool:
    """Whether no further search is likely to find a better pose."""
    unseen = chance(problem, fits.poses[0], fits.sigmas[0], _UNSEARCHED)
    return is_clear(fits.sigmas[0], closest_rival(problem, fits.poses, fits.sigmas), unseen)


def _rival_share(problem: PoseProblem, fits: Fits) -> float:
    return closest_rival(problem, fits.poses, fits.sigmas).significance / fits.significance[0]


def is_convincing(problem: PoseProblem, fits: Fits, similarity: float = CONVINCING) -> bool:
    return bool(fits.similarity.min() > similarity and _rival_share(problem, fits) < (similarity + 0.7) / 2)


def search(problem: PoseProblem, degrees: float) -> Fits:
    """Return the ranked poses of a sparse search and, unless its best stands out, of a denser one."""
    fits = rank(problem, problem.start[None], problem.confine(find_candidates(problem, degrees, SPARSE)))
    if is_convincing(problem, fits) or is_convincing(problem, fits, 0.45):
        return fits
    # Organs that have moved never match closely, and the bone is searched for on its own if they mislead.
    if problem.anatomy.bone and fits.similarity.min() > FOUND / 2 and _rival_share(problem, fits) < 0.7:
        found = find_candidates(problem, NEARBY_DEG, _ORGANS, fits.poses[0], problem.usual_search_mm / 3)
    else:
        found = find_candidates(problem, degrees, STANDARD)
    return rank(problem, fits.poses[:1], problem.confine(found))
