"""`dpt.register_deformable`: a rigid fit, then Gauss-Newton steps on a B-spline field, coarse to fine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import binary_dilation

from dpt._arguments import Floats
from dpt._motion.bodies import Rigidity, sample_bodies
from dpt._motion.field import BLUR, Deformer, Field, check_points, coarsen, measure_width
from dpt._motion.fitting import FieldFit, find_bone
from dpt._motion.matching import Detail, Match
from dpt._registration.job import Initial, register
from dpt._registration.options import Images
from dpt._registration.problem import is_in_view, transform_points, triangulate
from dpt._registration.result import Registration
from dpt._registration.targets import Target, as_targets, pitch_at
from dpt._runtime.devices import DeviceLike
from dpt._solvers.projector import Projector
from dpt.geometry import View
from dpt.geometry._vectors import normalise
from dpt.geometry._views import views_of_any_shape
from dpt.io._common.reading import PathLike
from dpt.volumes import GridSpec, Volume, looks_like_hu, require_volume

# For each level: voxels across the volume, Gauss-Newton steps, and the conjugate gradients in each.
_LEVELS = ((40, 6, 12), (64, 5, 15), (96, 4, 15), (144, 5, 15))
_SAMPLE_ITERATIONS = 40
# At 30 keV, bone's excess over water is about three times that in a CT.
_MOST_BONE = 2.0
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
        return replace(self._given, values=self._field.apply(self._given.values, self._device), notices=())

    def map_points(self, points_mm: ArrayLike) -> Floats:
        """Return where points (N, 3) of the given volume were in the world when the images were taken."""
        return self._field.carry(check_points(points_mm)) @ self.pose[:3, :3].T + self.pose[:3, 3]

    def uncertainty_mm(self, points_mm: ArrayLike) -> Floats:
        """Return the RMS error of `map_points` at each point. It is large where the views say little."""
        return _find_spread(self._errors, self._field.carry(check_points(points_mm)))

    def save_field(self, path: PathLike) -> None:
        """Write a .nrrd displacement field, through which ITK and 3D Slicer resample the CT to `volume`."""
        self._field.save(path)


def _find_spread(errors: list[Field], points: Floats) -> Floats:
    return np.sqrt(np.mean([np.square(error.at(points)).sum(-1) for error in errors], axis=0))


def _prepare_view(target: Target, grid: GridSpec, values: NDArray, pose: Floats, where: Any) -> Detail:
    """Return an image at the volume's resolution, with the pixels in and near its shadow."""
    voxel_mm, centre = float(np.mean(grid.spacing_mm)), pose[:3] @ [*grid.centre_mm, 1]
    # The model is blurred by its coarsening, and by being interpolated twice.
    target = target.downsample(pitch_at(target.view, centre), voxel_mm, (BLUR**2 + 1 / 3) * voxel_mm**2)
    projector = Projector(grid, [target.view], *where)
    projector.aim(pose=pose)
    # The patient goes on past the CT's faces, so those that the rays graze cast edges that are not there.
    beam, cuts = target.view.rays(*np.divide(target.view.shape, 2))[1] @ pose[:3, :3], np.zeros_like(values)
    cosines = normalise(np.linalg.inv(grid.affine[:3, :3]).astype(float)) @ normalise(beam)
    for axis in 2 - np.flatnonzero(np.abs(cosines) < 0.5):
        cuts.swapaxes(0, axis)[[0, -1]] = values.swapaxes(0, axis)[[0, -1]] > values.mean()
    shadow, cut = projector.apply(values)[0], projector.apply(cuts)[0]
    near, is_cut = (binary_dilation(mask, iterations=3) for mask in (shadow > 0.02 * shadow.max(), cut > 0))
    return Detail(target.image, target.weights * (near & ~is_cut), projector)


def _weigh_bone(view: Detail, deformed: Sequence[NDArray]) -> float:
    """Return how much more an image shows of the bone than the CT has. X-rays are softer than a CT's."""
    assert view.projector
    whole, bone = (view.projector.apply(layer)[0] for layer in deformed)
    view.compare(whole)
    rows = np.sqrt(view.weights) * np.array([view.sharpen(whole), view.sharpen(bone), view.measured])
    gain, extra = np.linalg.lstsq(rows[:2].reshape(2, -1).T, rows[2].ravel())[0]
    return float(np.clip(extra / gain, 0, _MOST_BONE)) if gain > 0 else 0.0


def _judge(
    similarity: Sequence[float], errors: list[Field], points: Floats, views: Sequence[View], pose: Floats
) -> tuple[bool, str]:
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
    targets, width_mm = as_targets(images, masks, used), measure_width(volume.grid)
    is_physical = volume.units != "unknown" or looks_like_hu(volume.values)
    values = volume.attenuation() if is_physical else np.float32(volume.values) - volume.values.min()
    grid, *layers = finest = coarsen(volume.grid, width_mm / _LEVELS[-1][0], values, find_bone(values))
    pyramid = [coarsen(grid, width_mm / across, *layers) for across, *_ in _LEVELS[:-1]] + [finest]
    fit = FieldFit(Volume(layers[0], grid, "unknown"), list(parts.values()))
    where, matches = (device, options.get("backend")), []
    for index, (_, steps, iterations) in enumerate(_LEVELS):
        say(f"deforming, level {index + 1} of {len(_LEVELS)}")
        grid, coarse, bone = pyramid[index]
        details = [_prepare_view(target, grid, coarse, rigid.pose, where) for target in targets]
        deformed = [Field(grid, fit.field.coefficients).apply(layer, device) for layer in (coarse, bone)]
        coarse = coarse + np.float32(np.mean([_weigh_bone(view, deformed) for view in details])) * bone
        matches.append(match := Match(Deformer(grid, fit.field.controls, *where), coarse, details))
        fit.improve(match, steps, iterations)
    say("finding the uncertainty")
    match.compare(fit.field.coefficients)
    similarity = tuple(view.similarity for view in details)
    errors = fit.sample_errors(matches[1], _SAMPLE_ITERATIONS)
    grid, coarse = coarsen(grid, width_mm / 20, coarse)
    solid = transform_points(grid.affine, np.argwhere(coarse.mean() / 2 < coarse.T).astype(float))
    trusted, reason = _judge(similarity, errors, solid, used, rigid.pose)
    poses = Rigidity(fit.field, list(parts.values())).poses if parts else np.zeros((0, 4, 4))
    return DeformableRegistration(
        pose=rigid.pose,
        trusted=trusted,
        reason=reason,
        similarity=similarity,
        body_poses=dict(zip(parts, rigid.pose @ poses, strict=True)),
        rigid=rigid,
        _given=volume,
        _field=Field(volume.grid, fit.field.coefficients),
        _errors=errors,
        _device=device,
    )
