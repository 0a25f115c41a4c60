"""What the images' disagreement with the model says about the pose and about the views.

Each block of patches measures a small step of its own. Those steps are regressed, view by view, on the pose,
the view's eight numbers, and a smooth field of displacements (a Gaussian process) that stands for anatomy
that is not rigid and for faults of the model. The sizes of the noise and of that field come from the data, by
restricted maximum likelihood. The views may be as stated or have one of several faults, and the error bars
are the Bayesian average over these explanations, since some of them look alike and put the pose elsewhere.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from scipy.special import softmax

from dpt._arguments import Floats
from dpt._registration.calibration import NUMBERS, Correction, beam_axes, distortion_modes
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.problem import PoseProblem
from dpt._registration.solver import Fits, apply_steps, split_sums
from dpt._registration.stages import EXACT
from dpt.geometry import View
from dpt.kernels.patch_constants import BLOCK, CORRELATION, CURVATURE, MIN_CORRELATION, SUPPORT

SURVEY = Similarity(cell=2, sharpness=0.7, exact=True, whitens=False)
# The field varies over this share of the anatomy's width, and is a sum of so many bumps along each side.
_FIELD_LENGTH, _FIELD_BUMPS = 1 / 3, 5
# A field is unlikely to be much stronger than this share of that width. That matters if blocks are few.
_FIELD_SHARE = 0.03
# Interpolation moves all edges of a view together by about this share of a voxel, which no residual shows.
_VOXEL_SHARE = 0.008
# The faults that equipment has, as one sigma: distances that are only guessed, a C-arm that sags or rolls
# aside, and an image intensifier's distortion at the middle of an edge.
_LOOSE_DISTANCES, _SAG_MM, _SAG_RADIANS, _DISTORTION = 0.025, 9.0, 0.012, 0.03
# The prior probabilities of those faults, and that the views are ten times better than stated.
_P_LOOSE, _P_SAG, _P_HIDDEN_SAG, _P_DISTORTION, _P_BETTER = 0.15, 0.04, 0.09, 0.05, 0.3
# The first view defines the world, so a conflict is this much less likely to be its fault.
_FIRST_VIEW = 0.15
# Views are taken to be out of place only with this probability, since the caller said that they are not.
_MOVED = 0.75
# Four stated sigmas hold this many of those of the explanation that leaves the most doubt, and of distortion,
# unless it is less probable than the second value.
_FAULT_SIGMAS, _RULED_OUT = 2.4, 0.0027
Freedom = Literal["shown", "views", "all"]
# The columns of a view's regression. The last one holds the measurements.
_POSE, _VIEW, _FIELD = slice(0, 6), slice(6, 6 + NUMBERS), slice(6 + NUMBERS, -1)


@dataclass(frozen=True)
class _ViewFit:
    """One view's normal equations for a step and its numbers, with all other errors eliminated.

    Attributes:
        moves: The metric of those unknowns that gives the mean square of their displacements in mm.
        field_mm: The RMS displacement that is left, and is not noise.
    """

    normal: Floats
    gradient: Floats
    moves: Floats
    field_mm: float


@dataclass(frozen=True)
class Evidence:
    """Steps are from a centred pose.

    Attributes:
        covariance: The mean square of the step to the truth, with room for faults that cannot be ruled out.
        likely: The same with each explanation at its own probability.
        of_images: The covariance that would remain with exact views.
        step, numbers: What the chosen explanation adds to the pose, and takes the views' numbers to be.
        moved_pixels: How far that would move the images.
        fault: The probability that the views are not as stated.
        field_mm: The RMS distance of the anatomy's parts from any rigid pose, in the worst view.
    """

    covariance: Floats
    likely: Floats
    of_images: Floats
    step: Floats
    numbers: Floats
    moved_pixels: float
    fault: float
    field_mm: float


def _survey(problem: PoseProblem, pose: Floats, pixel_mm: float) -> Iterator[tuple[Floats, View]]:
    """Yield the sums of each view's blocks, and the part of the view that they cover.

    Gauss-Newton takes all rendered detail to be in the image too, so its curvature is scaled to a secant.
    """
    for operator, _ in prepare_objective(problem, problem.level(pixel_mm), pose[None], SURVEY):
        (window,) = operator.rendered.views
        across = beam_axes(window, pose[:3, 3])[0][1:]
        probe = np.r_[0.07 * pixel_mm * across.sum(axis=0) @ pose[:3, :3], 0, 0, 0]
        sums, probed = (operator(each)[0] for each in (pose[None], apply_steps(pose, probe[None])))
        _, gradients, curvatures = split_sums(np.sum([sums, probed], axis=(1, 2)))
        drop = probe @ (gradients[0] - gradients[1])
        sums[..., CURVATURE] *= np.clip(drop / max(probe @ curvatures[0] @ probe, 1e-30), 0.2, 1.5)
        yield sums, window


def _whitening(gram: Floats) -> Floats:
    """Return the combinations of some columns that are orthonormal, given the columns' products."""
    scales = 1 / np.sqrt(np.maximum(np.diag(gram), 1e-300))
    sizes, axes = np.linalg.eigh(gram * np.outer(scales, scales))
    return scales[:, None] * axes[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])


def _estimate_variances(gram: Floats, count: int, least: float, size_mm: float) -> tuple[float, float]:
    """Return the posterior means of the noise's variance and the field's, for any step and distortion."""
    fixed = np.r_[:6, _VIEW.stop - 2 : _VIEW.stop]
    taken = gram[_VIEW.stop :, fixed] @ _whitening(gram[np.ix_(fixed, fixed)])
    left = gram[_VIEW.stop :, _VIEW.stop :] - taken @ taken.T
    ratios = 4.0 ** np.arange(-4, 6) * count / max(np.trace(gram[_FIELD, _FIELD]), 1e-30)
    # One eigendecomposition would serve all ratios, but it wakes BLAS's threads.
    normals = np.eye(len(left) - 1) + ratios[:, None, None] * left[:-1, :-1]
    explained = ratios * (np.linalg.solve(normals, left[:-1, -1:])[..., 0] @ left[-1, :-1])
    # Four values' worth of the noise that the similarity suggests steadies an image with few blocks.
    squares, count = np.maximum(left[-1, -1] - explained, 0) + 4 * least, count - taken.shape[1] + 4
    noises = squares / (count - 2)
    logs = -(np.linalg.slogdet(normals)[1] + count * np.log(squares)) / 2
    shares = softmax(logs - 2 * np.log1p(ratios * noises / (_FIELD_SHARE * size_mm) ** 2))
    return float(shares @ noises), float(shares @ (ratios * noises))


def _bumps(places_mm: Floats, length_mm: float) -> Floats:
    """Return features of points (N, 2) whose products are near a Gaussian kernel of that length."""
    nodes = np.linspace(places_mm.min(axis=0), places_mm.max(axis=0), _FIELD_BUMPS).T
    widths = np.maximum(length_mm, nodes[:, 1:2] - nodes[:, :1])
    down, across = np.exp(-np.square((places_mm[..., None] - nodes) / widths)).swapaxes(0, 1)
    features = (down[:, :, None] * across[:, None]).reshape(len(places_mm), -1)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def _fit_view(
    problem: PoseProblem, index: int, sums: Floats, window: View, cell: int, pose: Floats, own: Correction
) -> _ViewFit:
    """`sums` are those of the blocks that cover a `window` of the view, with patches of 2 x 2 `cell`s."""
    view, size = problem.views[index], _VIEW.stop
    firsts = np.indices(sums.shape[:2]).reshape(2, -1).T * BLOCK * cell
    places = window.pixel_centre(*(firsts + np.minimum(firsts + (BLOCK + 1) * cell, window.shape)).T / 2)
    _, gradients, curvatures = split_sums(sums.reshape(len(places), -1))
    similarity = sums[..., CORRELATION].sum() / max(sums[..., SUPPORT].sum(), 1e-9)
    # Each well-determined direction of each block is one measurement, with the same noise as the others.
    root = np.linalg.cholesky(problem.metric)
    whiten = np.linalg.inv(root)
    strengths, directions = np.linalg.eigh(whiten @ curvatures @ whiten.T)
    typical = np.average(np.log(strengths[:, -1].clip(1e-30)), weights=sums[..., SUPPORT].ravel() + 1e-30)
    blocks, kept = np.nonzero(strengths > 0.008 * np.exp(typical) + 1e-12)
    if not len(blocks):
        return _ViewFit(np.zeros((size, size)), np.zeros(size), np.zeros((size, size)), 0.0)
    lengths, directions = np.sqrt(strengths[blocks, kept]), directions[blocks, :, kept]
    values = (directions @ whiten * gradients[blocks]).sum(axis=1) / lengths
    # A block that does not match has no gradient either, which is no evidence that it is in its place.
    # Where nearly all others match, it is only hidden.
    usual = min(similarity, MIN_CORRELATION) * sums[..., SUPPORT]
    shown = (
        (sums[..., CORRELATION] / np.maximum(usual, 1e-9)).ravel().clip(3 * similarity**2 + 1e-3).clip(0, 1)
    )
    steps = (lengths * shown[blocks])[:, None] * directions @ root.T

    shifts, shrink = steps[:, :3] @ pose[:3, :3].T, float(np.clip(view._depth(pose[:3, 3]), 1e-3, 1))
    across = beam_axes(view, pose[:3, 3])[0][1:].T
    distortions = np.einsum("ni,nki->nk", shifts, shrink * distortion_modes(view, places)[blocks])
    bumps = _bumps(shrink * places[blocks] @ across, _FIELD_LENGTH * problem.size_mm)
    field = [bumps * each[:, None] for each in (shifts @ across).T]
    columns = np.column_stack([steps, steps @ own.view_steps(index, pose), distortions, *field, values])
    # A matrix product this large would wake BLAS's threads, which then spin against the projector's.
    gram = np.einsum("ni,nj->ij", columns, columns)
    noise, variance = _estimate_variances(gram, len(values), 0.4 * max(1 - similarity, 0.01), problem.size_mm)

    lateral, unit = max(np.square(shifts @ across).sum() / 2, 1e-30), np.eye(len(gram))
    rigid = unit[:, _POSE] @ _whitening(gram[_POSE, _POSE])
    # The less a step shows in an image, the longer one the edges of voxels can imitate.
    edges_mm = _VOXEL_SHARE * np.prod(problem.anatomy.grid.spacing_mm) ** (1 / 3)
    random = np.hstack([unit[:, _FIELD] * np.sqrt(variance), rigid * edges_mm * np.sqrt(lateral)])
    fitted = random @ np.linalg.solve(
        random.T @ gram @ random + noise * np.eye(random.shape[1]), random.T @ gram
    )
    normal = (gram - gram @ fitted)[:size] / noise
    # The field's posterior mean, less the part that a step of this view would explain.
    step = np.linalg.lstsq(normal[_POSE, _POSE], normal[_POSE, -1], 1e-12)[0]
    bent = fitted[:, -1] - fitted[:, _POSE] @ step
    bent -= rigid @ (rigid.T @ gram @ bent)
    field_mm = float(np.sqrt(abs(bent @ gram @ bent) / lateral))
    return _ViewFit(normal[:, :size], normal[:, -1], gram[:size, :size] / lateral, field_mm)


def _list_explanations(problem: PoseProblem, centre: Floats, sigmas: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each explanation's prior probability, its kind, and a root of its covariance for each view.

    Kinds are 0 for views as stated, 1 for faults that the images determine, and 2 for views out of place.
    The last two explanations are not weighed: views that are free in every way, and exact ones.
    """
    count, frames = len(problem.views), [beam_axes(view, centre)[0] for view in problem.views]

    def roots(numbers: Floats) -> Floats:
        return np.tile(np.diag(np.r_[numbers, 0, 0]), (count, 1, 1))

    def sagging(shift_mm: float, radians: float) -> Floats:
        return np.repeat([0, shift_mm, radians], (1, 2, 3))

    loose = np.maximum(sigmas, [_LOOSE_DISTANCES, 0, 0, 0, 0, 0])
    # One view cannot show that its distances are off, so what is stated of them is doubted in proportion.
    doubted = np.minimum(loose, sigmas * (5, 1, 1, 1, 1, 1))
    listed = [(1 - _P_LOOSE, 0, roots(sigmas)), (_P_LOOSE, 0, roots(doubted))]
    if count > 1:
        # A magnification stands for two distances only nearly, which leaves a small conflict too.
        nearly = np.hypot(loose, 0.1 * sagging(_SAG_MM, 2 * _SAG_RADIANS))
        listed = [(_P_LOOSE / 2, 1, roots(each)) for each in (loose, nearly)]
        for share, base in ((_P_BETTER, sigmas / 10), (1 - _P_BETTER - _P_LOOSE, sigmas)):
            listed.append((share * (1 - _P_SAG - _P_HIDDEN_SAG), 0, roots(base)))
            for scale in (0.05, 0.15, 0.5):
                both = np.hypot(base, scale * sagging(_SAG_MM, 2 * _SAG_RADIANS))
                listed.append((share * _P_SAG / 10, 2, roots(both)))
            for index, radians in product(range(count) if count < 5 else (), (0, _SAG_RADIANS, None)):
                own, chance = roots(base), share / (count - 1) * (1 if index else _FIRST_VIEW)
                if radians is not None:
                    own[index] = roots(np.hypot(base, sagging(_SAG_MM, radians)))[0]
                    listed.append((chance * _P_SAG * 0.3, 2, own))
                elif count == 2:
                    # A shift along the other view's beam changes nothing but the magnifications.
                    hidden = frames[index][1:] @ frames[1 - index][0]
                    own[index, 1:3, 6] = _SAG_MM * hidden / max(np.linalg.norm(hidden), 1e-9)
                    listed.append((chance * _P_HIDDEN_SAG, 2, own))
    listed.append((0.0, 2, roots(np.hypot(loose, sagging(3, 0.02)))))
    chances, kinds, plain = (np.array(each) for each in zip(*listed, strict=True))
    distorting = np.eye(NUMBERS, NUMBERS + 2, 2) * _DISTORTION * (np.arange(NUMBERS) >= 6)[:, None]
    plain = np.pad(plain, [(0, 0)] * 3 + [(0, 2)])
    return (
        np.r_[chances * (1 - _P_DISTORTION), chances * _P_DISTORTION, 0],
        np.r_[kinds, np.maximum(kinds, 1), 0],
        np.concatenate([plain, plain + distorting, 0 * plain[:1]]),
    )


def weigh_evidence(
    problem: PoseProblem,
    pose: Floats,
    correction: Correction,
    pixel_mm: float,
    *,
    frees: Freedom = "shown",
    close: Fits | None = None,
) -> Evidence:
    """Survey a centred pose at one level. The problem's targets have had the `correction`.

    The chosen explanation is the one that is "shown" best. Or it frees the "views", and their distortion if
    that is shown, or "all". `close` is a fit at this pose that matches so well that its own sums will do.
    """
    surveys, cell = _survey(problem, pose, pixel_mm), (SURVEY if close is None else EXACT).cell
    if close is not None:
        surveys = ((blocks[0], own[0]) for blocks, own in zip(close.blocks, close.windows, strict=True))
    fits = [
        _fit_view(problem, index, *survey, cell, pose, correction) for index, survey in enumerate(surveys)
    ]
    normals, basis = np.array([fit.normal for fit in fits]), problem.basis
    # The priors are about the stated views, so the equations are moved there.
    gradients = np.array([fit.gradient for fit in fits]) + np.einsum(
        "vij,vj->vi", normals[:, :, _VIEW], correction.numbers
    )
    chances, kinds, roots = _list_explanations(problem, pose[:3, 3], correction.sigmas)
    # Each view's numbers are eliminated from its own equations, under every explanation at once.
    own = roots.swapaxes(2, 3) @ normals[:, _VIEW, _VIEW] @ roots + np.eye(roots.shape[-1])
    right = roots.swapaxes(2, 3) @ np.dstack([normals[:, _VIEW, _POSE] @ basis, gradients[:, _VIEW]])
    solved = np.linalg.solve(own, right)
    taken = (right.swapaxes(2, 3) @ solved).sum(axis=1)
    # A direction that the images do not show gets a vast but finite variance.
    normal = (
        basis.T @ (normals[:, _POSE, _POSE].sum(axis=0) + 1e-8 * problem.metric) @ basis - taken[:, :-1, :-1]
    )
    gradient = gradients[:, _POSE].sum(axis=0) @ basis - taken[:, :-1, -1]
    covariances = np.linalg.inv(normal)
    steps = np.einsum("hij,hj->hi", covariances, gradient)
    logs = taken[:, -1, -1] + (steps * gradient).sum(axis=1)
    logs -= np.linalg.slogdet(own)[1].sum(axis=1) + np.linalg.slogdet(normal)[1]
    shares = softmax(np.where(chances > 0, logs / 2 + np.log(np.maximum(chances, 1e-300)), -np.inf))

    # Views that are out of place move the pose along a beam. Wrong distances look the same, and do not.
    best = int(np.argmax(shares * ((kinds == 2) == (shares @ (kinds == 2) > _MOVED))))
    found = np.einsum("hvij,hj->hvi", roots @ solved, np.c_[-steps, np.ones(len(steps))])
    # A distortion of less than half a pixel cannot be told from a wrong perspective.
    plain = len(shares) // 2
    is_distorted = np.abs(found[best, :, 6:]).max() * problem.size_mm > pixel_mm or frees == "all"
    best = (best % plain if frees == "shown" else plain - 1) + plain * is_distorted
    numbers = found[best]
    changes = np.c_[np.tile(basis @ steps[best], (len(fits), 1)), numbers - correction.numbers]
    moved_mm = np.sqrt(max(change @ fit.moves @ change for change, fit in zip(changes, fits, strict=True)))
    metric = basis.T @ problem.metric @ basis
    squares = covariances + steps[:, :, None] * steps[:, None]
    likely = np.average(squares, axis=0, weights=shares)
    # An average has too thin a tail to hold an unlikely fault of the views that the images cannot rule out.
    sizes, variances = (np.einsum("hij,ij->h", each, metric) for each in (squares, covariances))
    reaches = np.sqrt(np.abs(sizes - variances)) + _FAULT_SIGMAS * np.sqrt(np.abs(variances))
    needed = np.square(reaches / 4) / sizes * (shares > _RULED_OUT)
    first = plain * int(shares[plain:].sum() > 0.5)
    doubted = {first + (needed * sizes)[first : first + plain].argmax(), plain + shares[plain:].argmax()}
    room = sum(max(needed[index] - shares[index], 0) * (squares[index] - likely) for index in doubted)
    return Evidence(
        covariance=basis @ (likely + room) @ basis.T,
        likely=basis @ likely @ basis.T,
        of_images=basis @ covariances[-1] @ basis.T,
        step=basis @ steps[best],
        numbers=numbers,
        moved_pixels=moved_mm / pixel_mm,
        fault=float(shares @ (kinds > 0)),
        field_mm=max(fit.field_mm for fit in fits),
    )
