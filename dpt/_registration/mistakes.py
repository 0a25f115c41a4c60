"""Common mistakes in the images, which are told by searching again with each undone."""

from dataclasses import replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration.calibration import beam_axes
from dpt._registration.problem import PoseProblem, make_poses, reflect_twice
from dpt._registration.search import SearchSettings
from dpt._registration.stages import (
    CONVINCING,
    FOUND,
    NEARBY_DEG,
    SPARSE,
    STANDARD,
    find_candidates,
    rank,
    shortlist,
)

_REFLECTED = SearchSettings(7, 6)


def _search_mirrored(problem: PoseProblem, pose: Floats, degrees: float, *, alone: bool) -> Floats:
    """Return candidates for a mirrored image, given the centred pose that suits it as it was.

    A wrong pose matches well only if it is seen from behind, or if the anatomy is nearly symmetric. Either
    way the right one is that pose reflected twice: in the image, and in depth or in a plane of the anatomy.
    """
    view, axes = problem.views[0], problem.anatomy.grid.affine[:3, :3].T
    frame = beam_axes(view, pose[:3, 3])[0]
    principal = np.linalg.eigh(np.cov(problem.points.T))[1].T
    normals = np.r_[frame[:1] @ pose[:3, :3], principal, axes / np.linalg.norm(axes, axis=1)[:, None]]
    aside = ((pose[:3, 3] - view.centre_mm) @ frame[1]) * frame[1]
    poses = make_poses(reflect_twice(pose[:3, :3], frame[1], normals), pose[:3, 3] - 2 * aside)
    if not alone:
        # Other views rule out a pose from behind, which is more than a quarter turn away.
        poses = np.r_[[pose], poses[np.einsum("kij,ij->k", poses[:, :3, :3], pose[:3, :3]) > 1]]
    found = [shortlist(problem, problem.pixels_mm[0], poses, problem.usual_search_mm, _REFLECTED)]
    if degrees:
        found.append(find_candidates(problem, degrees, STANDARD))
    if degrees and alone:
        found.append(find_candidates(problem, NEARBY_DEG, SPARSE, poses[0]))
    return np.concatenate(found)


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


def find_mirrored_image(
    problem: PoseProblem, poses: Floats, degrees: float, *, is_weak: bool
) -> tuple[int, Floats] | None:
    """Return a poorly matching image that matches better when mirrored, and the uncentred pose for that.

    The `poses` are the answer's. If that `is_weak`, a faint match could beat it, so the range is searched.
    """
    middle, alone = rank(problem, poses), len(problem.targets) == 1
    for index in np.argsort(middle.similarity)[:2]:
        if middle.similarity[index] > CONVINCING and not alone:
            break
        other = problem.with_targets([problem.targets[index].flip(1)], problem.initial)
        pose = other.centred(problem.uncentred(middle.poses[0]))
        fits = rank(other, _search_mirrored(other, pose, degrees * is_weak, alone=alone))
        # An image that is freed from the other views gains a little by that alone.
        own = middle.sigmas[0, index] * (1 if alone else 1.1)
        if fits.sigmas[0, 0] > own + 2 and fits.similarity[0] > FOUND:
            return int(index), other.uncentred(fits.poses[0])
    return None
