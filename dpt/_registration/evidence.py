"""What the images' disagreement with the model says about the pose and about the views.

Each block of patches measures a small step of its own. Those steps are regressed, view by view, on the pose,
the view's eight numbers, and a smooth field of displacements (a Gaussian process) that stands for anatomy
that is not rigid and for faults of the model. The sizes of the noise and of that field come from the data, by
restricted maximum likelihood. The views may be as stated or have one of several faults, and the error bars
are the Bayesian average over these explanations, since some of them look alike and put the pose elsewhere.
"""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from dpt._arguments import Floats
from dpt._registration.calibration import NUMBERS, Correction, beam_axes, distortion_modes
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.operators import NormalEquations
from dpt._registration.problem import PoseProblem
from dpt._registration.solver import apply_steps, split_sums
from dpt._solvers.gauss_newton import invert
from dpt.kernels.patch_constants import CORRELATION, SUPPORT

SURVEY = Similarity(cell=2, sharpness=0.7, exact=True)
# The field varies over this share of the anatomy's width, and is kept as so many modes.
_FIELD_LENGTH, _FIELD_MODES = 1 / 3, 12
# The faults that equipment has, as one sigma: distances that are only guessed, a C-arm that sags or rolls
# aside, and an image intensifier's distortion at the middle of an edge.
_LOOSE_DISTANCES, _SAG_MM, _SAG_RADIANS, _DISTORTION = 0.035, 8.0, 0.012, 0.03
# The prior probabilities of those faults, and that the views are ten times better than stated.
_P_LOOSE, _P_SAG, _P_HIDDEN_SAG, _P_DISTORTION, _P_BETTER = 0.15, 0.04, 0.09, 0.05, 0.3
# The first view defines the world, so a conflict is this much less likely to be its fault.
_FIRST_VIEW = 0.15
SIGNIFICANT = 0.95
Freedom = Literal["shown", "views", "all"]
_POSE, _VIEW = slice(0, 6), slice(6, 6 + NUMBERS)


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
        covariance: The mean square of the step to the truth, over all explanations.
        of_images: The covariance that would remain with exact views.
        step, numbers: What the chosen explanation adds to the pose, and takes the views' numbers to be.
        moved_pixels: How far that would move the images.
        fault: The probability that the views are not as stated.
        field_mm: The RMS distance of the anatomy's parts from any rigid pose, in the worst view.
    """

    covariance: Floats
    of_images: Floats
    step: Floats
    numbers: Floats
    moved_pixels: float
    fault: float
    field_mm: float


def edge_errors_mm(problem: PoseProblem, similarity: Floats | float) -> Floats:
    """Return how far a view's edges may be out of place together, as with a mask that is too wide."""
    voxel_mm = float(np.prod(problem.anatomy.grid.spacing_mm)) ** (1 / 3)
    return problem.anatomy.edge_voxels * voxel_mm * np.clip(1 - similarity, 0, 1) ** 1.5


def _measure_blocks(operator: NormalEquations, pose: Floats, probe: Floats) -> tuple[Floats, Floats, float]:
    """Return each block's gradient and curvature, and the similarity.

    Gauss-Newton takes all rendered detail to be in the image too, so its curvature is scaled to a secant.
    """
    sums, probed = (operator(each)[0] for each in (pose[None], apply_steps(pose, probe[None])))
    _, gradients, curvatures = split_sums(sums.reshape(-1, sums.shape[-1]))
    drop = probe @ (gradients.sum(axis=0) - split_sums(probed.sum(axis=(0, 1)))[1])
    scale = np.clip(drop / max(probe @ curvatures.sum(axis=0) @ probe, 1e-30), 0.2, 1.5)
    return gradients, scale * curvatures, sums[..., CORRELATION].sum() / max(sums[..., SUPPORT].sum(), 1e-9)


def _estimate_variances(fixed: Floats, field: Floats, values: Floats, least: float) -> tuple[float, float]:
    """Return the posterior means of the noise's variance and of the field's, for `values` of any `fixed`."""
    basis, sizes, _ = np.linalg.svd(fixed / np.maximum(np.linalg.norm(fixed, axis=0), 1e-30), False)
    basis = basis[:, sizes > 1e-6]
    values = values - basis @ (basis.T @ values)
    modes, gains, _ = np.linalg.svd(field - basis @ (basis.T @ field), False)
    ratios = 4.0 ** np.arange(-4, 6) / max(np.square(field).sum() / len(values), 1e-30)
    signals = np.outer(ratios, gains**2)
    # Four values' worth of the noise that the similarity suggests steadies an image with few blocks.
    squares = values @ values - signals / (1 + signals) @ (modes.T @ values) ** 2 + 4 * least
    count = len(values) - basis.shape[1] + 4
    shares = softmax(-(np.log1p(signals).sum(axis=1) + count * np.log(squares)) / 2)
    noises = squares / (count - 2)
    return float(shares @ noises), float(shares @ (ratios * noises))


def _fit_view(
    problem: PoseProblem,
    index: int,
    operator: NormalEquations,
    pose: Floats,
    own: Correction,
    pixel_mm: float,
) -> _ViewFit:
    view, turn, size = problem.views[index], pose[:3, :3], 6 + NUMBERS
    across = beam_axes(view, pose[:3, 3])[0][1:]
    probe = np.r_[0.07 * pixel_mm * across.sum(axis=0) @ turn, 0, 0, 0]
    gradients, curvatures, similarity = _measure_blocks(operator, pose, probe)
    # Each well-determined direction of each block is one measurement, with the same noise as the others.
    root = np.linalg.cholesky(problem.metric)
    whiten = np.linalg.inv(root)
    strengths, directions = np.linalg.eigh(whiten @ curvatures @ whiten.T)
    typical = np.square(strengths[:, -1]).sum() / max(strengths[:, -1].sum(), 1e-30)
    blocks, kept = np.nonzero(strengths > 0.005 * typical + 1e-12)
    if not len(blocks):
        return _ViewFit(np.zeros((size, size)), np.zeros(size), np.zeros((size, size)), 0.0)
    lengths, directions = np.sqrt(strengths[blocks, kept]), directions[blocks, :, kept]
    values = (directions @ whiten * gradients[blocks]).sum(axis=1) / lengths
    steps = lengths[:, None] * directions @ root.T

    shifts, shrink = steps[:, :3] @ turn.T, float(np.clip(view._depth(pose[:3, 3]), 1e-3, 1))
    used, blocks = np.unique(blocks, return_inverse=True)
    places = operator.block_centres()[used]
    distortions = np.einsum("ni,nki->nk", shifts, shrink * distortion_modes(view, places)[blocks])
    design = np.hstack([steps, steps @ own.view_steps(index, pose), distortions])
    kernel = np.exp(
        -cdist(places, places, "sqeuclidean") * (shrink / _FIELD_LENGTH / problem.size_mm) ** 2 / 2
    )
    powers, modes = (each[..., -_FIELD_MODES:] for each in np.linalg.eigh(kernel))
    modes = (modes * np.sqrt(np.maximum(powers, 0)))[blocks]
    field = np.hstack([modes * (shifts @ axis)[:, None] for axis in across])
    fixed = np.hstack([steps, distortions])
    noise, variance = _estimate_variances(fixed, field, values, 0.4 * max(1 - similarity, 0.01))

    # Displaced edges can imitate any step, and the less a step shows in an image, the longer it can be.
    lateral = max(np.square(shifts @ across.T).sum() / 2, 1e-30)
    imitations = np.linalg.qr(steps)[0] * edge_errors_mm(problem, similarity) * np.sqrt(lateral)
    random = np.hstack([field * np.sqrt(variance), imitations])
    inverse = invert(random.T @ random + noise * np.eye(random.shape[1]))
    both = np.c_[design, values]
    remains = both - random @ (inverse @ (random.T @ both))
    normal = design.T @ remains / noise
    # The field's posterior mean, less the part that a step of this view would explain.
    residuals = values - steps @ np.linalg.lstsq(normal[_POSE, _POSE], normal[_POSE, -1], 1e-12)[0]
    bent = random @ (inverse @ (random.T @ residuals))
    bent -= steps @ np.linalg.lstsq(steps, bent, 1e-9)[0]
    return _ViewFit(
        normal[:, :-1], normal[:, -1], design.T @ design / lateral, np.sqrt(bent @ bent / lateral)
    )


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
        listed = [(_P_LOOSE, 1, roots(loose))]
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
    problem: PoseProblem, pose: Floats, correction: Correction, pixel_mm: float, *, frees: Freedom = "shown"
) -> Evidence:
    """Survey a centred pose at one level. The problem's targets have had the `correction`.

    The chosen explanation is the one that is "shown" best. Or it frees the "views", and their distortion if
    that is shown, or "all".
    """
    operators = prepare_objective(problem, problem.level(pixel_mm), pose[None], SURVEY)
    fits = [
        _fit_view(problem, index, each, pose, correction, pixel_mm) for index, each in enumerate(operators)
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

    # Moving the pose along a beam takes strong evidence, as wrong distances look the same and do not move it.
    best = int(np.argmax(shares * (kinds < 2) if shares @ (kinds == 2) < SIGNIFICANT else shares))
    if frees != "shown":
        plain = len(shares) // 2
        best = plain * (2 if frees == "all" or best >= plain else 1) - 1
    numbers = (roots[best] @ solved[best] @ np.r_[-steps[best], 1][:, None])[..., 0]
    changes = np.c_[np.tile(basis @ steps[best], (len(fits), 1)), numbers - correction.numbers]
    moved_mm = np.sqrt(max(change @ fit.moves @ change for change, fit in zip(changes, fits, strict=True)))
    squares = np.tensordot(shares, covariances + steps[:, :, None] * steps[:, None], 1)
    return Evidence(
        covariance=basis @ squares @ basis.T,
        of_images=basis @ covariances[-1] @ basis.T,
        step=basis @ steps[best],
        numbers=numbers,
        moved_pixels=moved_mm / pixel_mm,
        fault=float(shares @ (kinds > 0)),
        field_mm=max(fit.field_mm for fit in fits),
    )
