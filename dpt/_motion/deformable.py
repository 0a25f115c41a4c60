"""`dpt.register_deformable`: a rigid fit, then Gauss-Newton steps on a B-spline field, coarse to fine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import maximum_filter, uniform_filter

from dpt._arguments import Floats, finite_array, real_array
from dpt._motion.bodies import Rigidity, sample_bodies
from dpt._motion.field import Field, Prior
from dpt._motion.matching import ImageMatch, coarsen
from dpt._registration.job import Initial, register
from dpt._registration.options import Images
from dpt._registration.problem import is_in_view, transform_points, triangulate
from dpt._registration.result import Registration
from dpt._registration.targets import as_targets
from dpt._runtime.devices import DeviceLike
from dpt._solvers.gauss_newton import LargeBlock, solve_step
from dpt.deformation import control_grid
from dpt.geometry import View
from dpt.geometry._views import views_of_any_shape
from dpt.io._common.reading import PathLike
from dpt.volumes import _WATER_PER_MM, Volume, looks_like_hu, require_volume

# For each level: voxels across the volume, Gauss-Newton steps, and the conjugate gradients in each.
_LEVELS = ((48, 4, 12), (80, 6, 15), (128, 14, 20))
# As shares of the volume's width: the control points' spacing, and the prior's sigma and length.
_SPACING, _SIGMA, _LENGTH = 1 / 20, 1 / 40, 1 / 7
# No tissue is squeezed to less than this share of its volume, which leaves a margin to folding.
_LEAST_VOLUME, _SMOOTHINGS = 0.2, 30
# Robust weights hold back the pixels that are still out of place, so steps fall short, in a steady direction.
_MOMENTUM = 0.5
_SAMPLES, _SAMPLE_ITERATIONS = 4, 40
_MIN_SIMILARITY = 0.9
_DETERMINED_MM = 3.0


@dataclass(frozen=True, eq=False, kw_only=True)
class DeformableRegistration:
    """A pose and a deformation, and how far to rely on them.

    Attributes:
        pose: The 4x4 matrix from the frame of `volume` to the world, as `render` takes it.
        trusted: False if the images are not explained, or cannot show where things are.
        reason: Why, and how much of the anatomy the views determine.
        similarity: For each view, the correlation of rendered and measured detail, up to 1.
        body_poses: For each label of `bodies`, the 4x4 matrix from the given volume to the world.
        rigid: The rigid fit that came first.
    """

    pose: Floats
    trusted: bool
    reason: str
    similarity: tuple[float, ...]
    body_poses: dict[int, Floats] = field(repr=False)
    rigid: Registration = field(repr=False)
    _given: Volume = field(repr=False)
    _field: Field = field(repr=False)
    _errors: list[Field] = field(repr=False)
    _device: DeviceLike = field(repr=False)

    @cached_property
    def volume(self) -> Volume:
        """The deformed volume, on the given one's grid and in its units. `pose` places it."""
        return self._field.apply(self._given, self._device)

    def _carry(self, points_mm: ArrayLike) -> Floats:
        points = real_array("points_mm", points_mm)
        return self._field.carry(finite_array("points_mm", points, (*points.shape[:-1], 3)))

    def map_points(self, points_mm: ArrayLike) -> Floats:
        """Return where points (N, 3) of the given volume were in the world when the images were taken."""
        return self._carry(points_mm) @ self.pose[:3, :3].T + self.pose[:3, 3]

    def uncertainty_mm(self, points_mm: ArrayLike) -> Floats:
        """Return the RMS error of `map_points` at each point. It is large where the views say little."""
        return _find_spread(self._errors, self._carry(points_mm))

    def save_field(self, path: PathLike) -> None:
        """Write a .nrrd displacement field, through which ITK and 3D Slicer resample the CT to `volume`."""
        self._field.save(path)


def _find_spread(errors: list[Field], points: Floats) -> Floats:
    return np.sqrt(np.mean([np.square(error.at(points)).sum(-1) for error in errors], axis=0))


class _Fit:
    """The field, with its prior and its rigid bodies. The unknowns are the prior's white noise."""

    def __init__(self, volume: Volume, bodies: dict[int, Floats]) -> None:
        grid, self._bodies = volume.grid, list(bodies.values())
        self.width_mm = float(np.prod(np.multiply(grid.shape[::-1], grid.spacing_mm))) ** (1 / 3)
        self.controls = control_grid(grid, _SPACING * self.width_mm)
        self._prior = Prior(self.controls, _SIGMA * self.width_mm, _LENGTH * self.width_mm)
        self.field = Field(grid, np.zeros(self._prior.shape))
        self._last_change = self.field.coefficients

    def _linearise(self, match: ImageMatch) -> tuple[NDArray, LargeBlock]:
        rigid, prior = [Rigidity(self.field, self._bodies)] if self._bodies else [], self._prior
        residuals = [match.compare(self.field.coefficients), *(body.residuals for body in rigid)]
        terms: list[Any] = [match, *rigid]

        def apply(white: NDArray) -> NDArray:
            change = prior.colour(white)
            return np.concatenate([term.apply(change) for term in terms])

        def transpose(seeds: NDArray) -> NDArray:
            parts = np.split(seeds, np.cumsum([len(each) for each in residuals]))
            return prior.transpose(
                np.asarray(sum(term.transpose(part) for term, part in zip(terms, parts, strict=False)))
            )

        return np.concatenate(residuals), LargeBlock(
            prior.whiten(self.field.coefficients), apply, transpose, np.copy
        )

    def step(self, match: ImageMatch, iterations: int) -> None:
        """Take a Gauss-Newton step, and smooth it wherever it would squeeze the tissue too far."""
        (residuals, block), start = self._linearise(match), self.field.coefficients
        values = self._prior.colour(solve_step(residuals, large=block, iterations=iterations).values)
        tried = Field(self.field.grid, values + _MOMENTUM * self._last_change)
        for _ in range(_SMOOTHINGS):
            squeezed = ~(tried.find_least_volumes() >= _LEAST_VOLUME)
            if not squeezed.any():
                self.field = tried
                break
            # These are the eight control points that act most on each interval.
            near = maximum_filter(np.pad(squeezed, (1, 2)), 2)
            tried.coefficients[near] = uniform_filter(tried.coefficients, (3, 3, 3, 1), mode="nearest")[near]
        self._last_change = self.field.coefficients - start

    def sample_errors(self, match: ImageMatch, iterations: int) -> list[Field]:
        """Return draws from the linearised posterior: what a fit leaves of fields drawn from the prior."""
        (residuals, block), random, errors = self._linearise(match), np.random.default_rng(0), []
        for truth in random.normal(size=(_SAMPLES, *block.values.shape)):
            seen = block.apply(truth) + random.normal(size=len(residuals))
            found = solve_step(
                seen,
                large=LargeBlock(0 * truth, block.apply, block.transpose, np.copy),
                iterations=iterations,
            )
            errors.append(Field(self.field.grid, self._prior.colour(truth - found.values)))
        return errors


def _judge(
    similarity: Sequence[float], errors: list[Field], coarse: Volume, views: Sequence[View], pose: Floats
) -> tuple[bool, str]:
    solid = np.argwhere(coarse.values > coarse.values.mean() / 2)[:, ::-1]
    points = solid @ coarse.grid.affine[:3, :3].T + coarse.grid.origin_mm
    seen = np.any([is_in_view(view, transform_points(pose, points)) for view in views], axis=0)
    share = (_find_spread(errors, points[seen]) < _DETERMINED_MM).sum() / max(seen.sum(), 1)
    known = f"they place {share:.0%} of the anatomy in view to {_DETERMINED_MM:g} mm"
    starts, rays = np.stack([view.rays(*np.divide(view.shape, 2)) for view in views], 1)
    if min(similarity) < _MIN_SIMILARITY:
        worst = int(np.argmin(similarity))
        return False, (
            f"the deformed volume matches view {worst} poorly (correlation {similarity[worst]:.2f}); "
            "the start, the view or the anatomy may be wrong"
        )
    if triangulate(starts, rays) is None:
        return False, "the views look one way, so motion along the beam is not determined"
    return True, f"the deformed volume matches the views; {known}, and the rest follows by smoothness"


def register_deformable(
    volume: Volume,
    images: Images,
    views: View | Sequence[View],
    *,
    initial: Initial = None,
    masks: Images | None = None,
    bodies: Volume | ArrayLike | None = None,
    callback: Callable[[str], object] | None = None,
    device: DeviceLike = None,
    **options: Any,
) -> DeformableRegistration:
    """Find the pose and the smooth deformation with which a CT casts two or a few X-ray images.

    Args:
        bodies: Labels of parts that stay rigid, such as vertebrae, with 0 for all else: whole numbers on the
            volume's grid, or a `Volume` on any grid in its frame.
        options: For the rigid fit. They, and the other arguments, are those of `register`.

    Returns:
        The best fit found, even when it is not to be trusted: look at `.trusted` and `.reason`.
    """
    parts, say = sample_bodies(bodies, require_volume(volume).grid), callback or (lambda stage: None)
    rigid = register(
        volume, images, views, initial=initial, masks=masks, callback=callback, device=device, **options
    )
    used = rigid.refined_views or views_of_any_shape("views", views)
    targets, fit = as_targets(images, masks, used), _Fit(volume, parts)
    is_physical = volume.units != "unknown" or looks_like_hu(volume.values)
    values = volume.attenuation() if is_physical else np.float32(volume.values) - volume.values.min()
    # Bone is what a CT in HU has beyond the densest soft tissue.
    layers = [values, np.maximum(values - 1.15 * _WATER_PER_MM, 0)][
        : 1 + (is_physical and volume.units != "per_mm")
    ]
    where, matches = {"device": device, "backend": options.get("backend")}, []
    for index, (across, steps, iterations) in enumerate(_LEVELS):
        say(f"deforming, level {index + 1} of {len(_LEVELS)}")
        coarse, *bone = (
            coarsen(Volume(layer, volume.grid, "unknown"), fit.width_mm / across) for layer in layers
        )
        matches.append(match := ImageMatch(coarse, targets, rigid.pose, fit.controls, **where))
        if bone:
            match.add_bone(fit.field.coefficients, bone[0].values)
        for _ in range(steps):
            fit.step(match, iterations)
    say("finding the uncertainty")
    match.compare(fit.field.coefficients)
    similarity, errors = (
        tuple(view.similarity for view in match.views),
        fit.sample_errors(matches[-2], _SAMPLE_ITERATIONS),
    )
    trusted, reason = _judge(similarity, errors, coarsen(coarse, fit.width_mm / 20), used, rigid.pose)
    poses = np.reshape(Rigidity(fit.field, list(parts.values())).poses if parts else [], (-1, 4, 4))
    return DeformableRegistration(
        pose=rigid.pose,
        trusted=trusted,
        reason=reason,
        similarity=similarity,
        body_poses=dict(zip(parts, rigid.pose @ poses, strict=True)),
        rigid=rigid,
        _given=volume,
        _field=fit.field,
        _errors=errors,
        _device=device,
    )
