"""One registration problem: its centre and scales, which all come from the data, and its levels of detail.

Poses here are centred: their object frame has its origin in the middle of the anatomy that the views see.
A step (tx, ty, tz, rx, ry, rz) then turns about the anatomy, wherever the scanner put its own origin.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration.anatomy import Anatomy
from dpt._registration.operators import DeviceVolume
from dpt._registration.targets import Target, crop_view, pitch_at
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import why_all_rays_miss

# The anatomy in view is about this many pixels across at the coarsest level. Each later level doubles it.
_COARSEST = 32
_LEVELS = 4
USUAL_SEARCH_MM = 50.0
# The weight of depth in the distance between two poses that one view sees.
_DEPTH_WEIGHT = 0.2
# In radians. What subtends less shows no depth in one view, so if it cannot turn, its depth is held.
_MIN_ANGLE = 0.1
# A range of 0 degrees still lets a refinement turn this far.
_SPARE_DEG = 2.0
# Bodies that touch share a few coarse voxels. With more of one inside the other, they are in the same place.
MAX_OVERLAP = 0.25


def transform_points(poses: Floats, points: Floats) -> Floats:
    """Return (..., N, 3): the points under each of the poses (..., 4, 4)."""
    return points @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]


def make_poses(rotations: Floats, translations: Floats) -> Floats:
    """Return (..., 4, 4) for rotations (..., 3, 3) and translations that broadcast against them."""
    poses = np.tile(np.eye(4), (*rotations.shape[:-2], 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = rotations, translations
    return poses


def move_origin(pose: Floats, origin: Floats) -> Floats:
    """Return the same placement as a pose of the frame that has its origin at the object point `origin`."""
    return make_poses(pose[..., :3, :3], pose[..., :3, 3] + pose[..., :3, :3] @ origin)


def point_moves(points: Floats) -> Floats:
    """Return (N, 3, 6): how a step moves each point."""
    turns = np.cross(np.eye(3)[None], points[:, None]).swapaxes(1, 2)
    return np.concatenate([np.broadcast_to(np.eye(3), turns.shape), turns], axis=2)


def step_metric(points: Floats, weights: Floats | None = None) -> Floats:
    """Return M for which `step @ M @ step` is the mean square distance that a step moves the points."""
    moves = point_moves(points)
    return np.average(moves.swapaxes(1, 2) @ moves, axis=0, weights=weights)


def is_in_view(view: View, points: Floats, margin: Floats | float = 0.0) -> NDArray[np.bool_]:
    pixels = view.project(points)
    return ((pixels >= -0.5 - margin) & (pixels <= np.array(view.shape) - 0.5 + margin)).all(axis=-1)


def beam_through(view: View, points: Floats) -> Floats:
    """Return the rays through world points (..., 3): from the source, or a parallel beam's direction."""
    return np.array(view._beam) if view.parallel else points - view._beam


def reflect_twice(rotation: Floats, world_normal: Floats, own_normals: Floats) -> Floats:
    """Return (K, 3, 3): a rotation reflected in one plane of the world and in each of the body's own."""
    normals = np.r_[[world_normal], own_normals]
    world, *own = np.eye(3) - 2 * normals[:, :, None] * normals[:, None]
    return world @ rotation @ own


def across_rays(rays: Floats) -> Floats:
    """Return the matrices (..., 3, 3) that take an offset to its part across each ray."""
    return np.eye(3) - rays[..., :, None] * rays[..., None, :] / np.square(rays).sum(axis=-1)[..., None, None]


def triangulate(starts: Floats, rays: Floats) -> Floats | None:
    """Return the point nearest to some lines, or None if they are within about 15 degrees of each other."""
    across = across_rays(rays)
    if np.linalg.eigvalsh(across.sum(axis=0))[0] < 0.03:
        return None
    return np.linalg.solve(across.sum(axis=0), np.einsum("vij,vj->i", across, starts))


def _in_reach(view: View, points: Floats, search_mm: float | None) -> NDArray[np.bool_]:
    """Return which world points are in view or, if none is, which a search could bring there."""
    if (seen := is_in_view(view, points)).any():
        return seen
    reach_mm = max(USUAL_SEARCH_MM, search_mm or 0)
    return is_in_view(view, points, reach_mm / pitch_at(view, points.mean(axis=0)))


def require_in_reach(
    name: str, anatomy: Anatomy, views: Sequence[View], initial: Floats, search_mm: float | None
) -> None:
    """Refuse a caller's start that a view is nowhere near. A fitted pose there is only distrusted."""
    for index, view in enumerate(views):
        if not _in_reach(view, transform_points(initial, anatomy.points), search_mm).any():
            reason = why_all_rays_miss(anatomy.grid, view, initial) or "its rays cross only air"
            raise ContractError(f"view {index} misses {name} at the initial pose: {reason}")


def _shadow_pixels(target: Target, points: Floats) -> float:
    """Return the area of an even ellipse with the moments of the points' shadow, or the image's if less."""
    pixels = target.view.project(points)
    pixels = pixels[np.isfinite(pixels).all(axis=1)]
    area = 4 * np.pi * np.sqrt(abs(np.linalg.det(np.cov(pixels.T)))) if len(pixels) > 2 else np.inf
    return max(min(float(area), float(target.weights.sum())), 1.0)


@dataclass(frozen=True)
class Placed:
    """Something else in the images, at a pose in its own frame.

    Attributes:
        sign: -1 takes its shadow out of the others', which makes soft tissue of a CT and its bone.
        solid: Whether it keeps the anatomy out of its place.
    """

    anatomy: Anatomy
    pose: Floats
    sign: float = 1.0
    solid: bool = True

    def overlap(self, anatomy: Anatomy, poses: Floats) -> Floats:
        """Return, for each pose of another body, the larger share of either that is inside the other."""
        if self.anatomy.is_metal != anatomy.is_metal:
            # An implant belongs inside its bone.
            return np.zeros(poses.shape[:-2])
        relative = np.linalg.inv(self.pose) @ poses
        inside = self.anatomy.contains(transform_points(relative, anatomy.points[::10]))
        around = anatomy.contains(transform_points(np.linalg.inv(relative), self.anatomy.points[::10]))
        return np.maximum(inside.mean(axis=-1), around.mean(axis=-1))


@dataclass(frozen=True)
class Limits:
    """What the caller allows of a pose.

    Attributes:
        turns: Whether its rotation may change.
        anchor: The pose, in the volume's own frame, from which it may be so many `degrees` and `mm` on each
            axis. Those that are None were not stated.
        usual_degrees: How far it is likely to be turned from there, whether or not that was stated.
        expected: Where the body is if it has kept its place in an assembly that matches the images.
    """

    turns: bool = True
    anchor: Floats = field(default_factory=lambda: np.eye(4))
    degrees: float | None = None
    mm: float | None = None
    usual_degrees: float = np.inf
    expected: Floats | None = None


@dataclass(frozen=True)
class PyramidLevel:
    """The volume and the targets at one resolution. `pixel_mm` is measured at the anatomy."""

    pixel_mm: float
    volume: DeviceVolume
    targets: list[Target]


class PoseProblem:
    """The anatomy, the targets, and where to start.

    Attributes:
        others: What else is in the images. The levels' targets are without its edges.
        initial: The initial pose, in the volume's own frame.
        centre: The origin of centred poses, in the volume's own frame.
        start: The initial pose, centred.
        points: The anatomy's points, centred.
        metric: The `step_metric` of the anatomy in view.
        size_mm: The side of a square as large as the anatomy's shadow in a view.
        finest_mm: The smallest pixel that the images and the voxels make worthwhile.
        pixels_mm: The pixel of each level, from coarse to fine. With few pixels the last ones are alike.
        search_mm: How far the start may be off along each axis.
        gap_mm: Closer poses count as the same answer, whose spread the covariance describes.
        basis: (6, N), the steps that are free.
        whitens: Whether the targets are `whitened`, which suits anatomy that is faint in them.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        targets: Sequence[Target],
        initial: Floats,
        search_mm: float | None,
        others: Sequence[Placed],
        limits: Limits,
    ) -> None:
        self.anatomy, self.targets, self.initial, self.others = anatomy, targets, initial, others
        self.views, self.limits = [target.view for target in targets], limits
        self.levels: dict[float, PyramidLevel] = {}
        world = transform_points(initial, anatomy.points)
        seen = ((target.sees(world), target.view) for target in targets)
        view_counts = np.sum(
            [own if own.any() else _in_reach(view, world, search_mm) for own, view in seen], axis=0
        )
        # The rest of the anatomy counts a little, so that a sliver in view still has a size.
        weights = view_counts**2 + 1e-3
        self._weights = weights
        self.centre = np.average(anatomy.points, axis=0, weights=weights)
        self.start = move_origin(initial, self.centre)
        self.metric = step_metric(anatomy.points - self.centre, weights)
        self.points, self._hull = anatomy.points - self.centre, anatomy.hull - self.centre
        homogeneous = np.c_[self.points, np.ones(len(self.points))]
        self._moments = homogeneous.T @ homogeneous / len(homogeneous)

        self.pitches = [pitch_at(target.view, self.start[:3, 3]) for target in targets]
        areas = [
            _shadow_pixels(target, world) * pitch.prod()
            for target, pitch in zip(targets, self.pitches, strict=True)
        ]
        self.size_mm = float(np.exp(np.log(areas).mean() / 2))
        self.finest_mm = max(float(np.min(self.pitches)), min(anatomy.grid.spacing_mm) / 2)
        self.pixels_mm = [
            max(self.size_mm / _COARSEST / 2**index, self.finest_mm) for index in range(_LEVELS)
        ]
        self.usual_search_mm = float(np.clip(USUAL_SEARCH_MM, self.size_mm / 6, self.size_mm))
        self.search_mm = self.usual_search_mm if search_mm is None else search_mm
        self.gap_mm = min(8.0, self.size_mm / 6)
        self.basis = np.eye(6)[:, : 6 if limits.turns else 3]
        view = self.views[0]
        beam = beam_through(view, self.start[:3, 3])
        is_small = view.parallel or self.size_mm < _MIN_ANGLE * np.linalg.norm(beam)
        if not limits.turns and len(targets) == 1 and is_small:
            self.basis = self.basis @ np.linalg.svd([beam @ initial[:3, :3]])[2][1:].T
        self.whitens = False

    def with_targets(
        self, targets: Sequence[Target], initial: Floats, others: Sequence[Placed] = ()
    ) -> "PoseProblem":
        """Return a problem with the same pixels and whitening, which makes the scores comparable."""
        other = PoseProblem(self.anatomy, targets, initial, self.search_mm, others, self.limits)
        other.pixels_mm, other.whitens = self.pixels_mm, self.whitens
        return other

    def as_faint(self) -> "PoseProblem":
        """Return the problem in whitened images, with pixels that show the anatomy's detail."""
        other, share = copy(self), np.clip(self.anatomy.detail_mm / self.pixels_mm[1], 0.6, 1)
        other.whitens = not self.anatomy.is_metal
        other.pixels_mm = [max(share * pixel_mm, self.finest_mm) for pixel_mm in self.pixels_mm]
        return other

    def image_metric(self, pose: Floats) -> Floats:
        """Return the part of the `metric` that lies across the beams at a centred pose, on average."""
        beams = [beam_through(view, pose[:3, 3]) for view in self.views]
        moves = point_moves(self.points[::4])
        across = across_rays(np.array(beams) @ pose[:3, :3]).mean(axis=0)
        return np.average(moves.swapaxes(1, 2) @ across @ moves, axis=0, weights=self._weights[::4])

    def confine(self, poses: Floats, share: float = 1.0) -> Floats:
        """Return the nearest centred poses (K, 4, 4) within the stated range, or a share of it."""
        limits, rotations, places = self.limits, poses[:, :3, :3], poses[:, :3, 3]
        anchor = self.centred(limits.anchor)
        if limits.degrees is not None:
            turns = Rotation.from_matrix(anchor[:3, :3].T @ rotations).as_rotvec(degrees=True)
            most = share * (np.sqrt(3) * limits.degrees + _SPARE_DEG)
            turns *= most / np.maximum(np.linalg.norm(turns, axis=1, keepdims=True), most)
            rotations = anchor[:3, :3] @ Rotation.from_rotvec(turns, degrees=True).as_matrix()
        if limits.mm is not None:
            # The caller may have turned the start about the middle of the volume, and not of what is in view.
            lever = (rotations - anchor[:3, :3]) @ (self.anatomy.grid.centre_mm - self.centre)
            most_mm = share * (1.05 * limits.mm + self.pixels_mm[1] + np.abs(lever))
            shifts = places - anchor[:3, 3]
            # The axes may be the volume's as well as the world's.
            is_inside = (np.abs(shifts @ anchor[:3, :3]) <= most_mm).all(axis=1, keepdims=True)
            places = np.where(is_inside, places, anchor[:3, 3] + shifts.clip(-most_mm, most_mm))
        return poses if limits.degrees is limits.mm is None else make_poses(rotations, places)

    def expects(self, pose: Floats) -> bool:
        """Whether a centred pose is where an assembly puts the body."""
        expected = self.limits.expected
        return expected is not None and bool(self.distance_mm(pose, self.centred(expected)) < self.gap_mm)

    def allows(self, poses: Floats, share: float = 1.0) -> NDArray[np.bool_]:
        return np.abs(self.confine(poses, share) - poses).max(axis=(1, 2)) < 1e-6

    def centred(self, poses: Floats) -> Floats:
        """Return poses of the volume's own frame as centred ones."""
        return move_origin(poses, self.centre)

    def uncentred(self, poses: Floats) -> Floats:
        """Return centred poses in the volume's own frame."""
        return move_origin(poses, -self.centre)

    def keep_vacant(self, poses: Floats) -> Floats:
        """Return the poses that are not in another body's place, or all if all are."""
        vacant = np.ones(len(poses), bool)
        for other in self.others:
            if other.solid:
                vacant &= other.overlap(self.anatomy, self.uncentred(poses)) <= MAX_OVERLAP
        return poses[vacant] if vacant.any() else poses

    def level(self, pixel_mm: float) -> PyramidLevel:
        if pixel_mm not in self.levels:
            volume = self.anatomy.volume_at(pixel_mm, self.centre)
            # Binning to a width h and then interpolating blur with the variances h^2 / 12 and h^2 / 6.
            blur = np.mean(np.square(volume.grid.spacing_mm) - np.square(self.anatomy.grid.spacing_mm)) / 4
            blur += (self.anatomy.blur_pixels * pixel_mm) ** 2
            pairs = zip(self.targets, self.pitches, strict=True)
            targets = [target.downsample(pitch, pixel_mm, blur) for target, pitch in pairs]
            if self.others:
                targets = [self._explain_others(target, volume, pixel_mm) for target in targets]
            self.levels[pixel_mm] = PyramidLevel(pixel_mm, volume, targets)
        return self.levels[pixel_mm]

    def _explain_others(self, target: Target, volume: DeviceVolume, pixel_mm: float) -> Target:
        hulls = np.vstack([transform_points(other.pose, other.anatomy.hull) for other in self.others])
        pixels, shape = target.view.project(hulls), np.array(target.view.shape)
        first = np.clip(np.nan_to_num(pixels.min(axis=0), nan=0) - 4, 0, shape).astype(int)
        last = np.clip(np.nan_to_num(pixels.max(axis=0), nan=1e6) + 5, 0, shape).astype(int)
        if (last - first).min() < 4:
            return target
        window = [crop_view(target.view, first, last - first)]
        shadows, hidden = [], np.zeros(target.view.shape, bool)
        for other in self.others:
            shadow = other.anatomy.volume_at(pixel_mm, np.zeros(3)).render(window, other.pose[None])[0]
            if other.anatomy.is_metal:
                hidden[first[0] : last[0], first[1] : last[1]] |= maximum_filter(shadow > 0.1, 3)
            else:
                shadows.append(np.float32(other.sign * other.anatomy.unit / self.anatomy.unit) * shadow)
        target = replace(target, weights=target.weights * ~hidden)
        if not shadows:
            return target
        return target.explain_away(first, np.sum(shadows, axis=0), volume.render(window, self.start[None])[0])

    def distance_mm(self, first: Floats, second: Floats) -> Floats:
        """Return the RMS distance in mm between the anatomy at two poses, or at stacks that broadcast.

        A shift along the beam of a single view counts for little, since it hardly changes the image.
        """
        difference = first - second
        squares = ((difference @ self._moments) * difference).sum(axis=(-2, -1))
        if len(self.targets) == 1:
            view, middle = self.views[0], (first + second)[..., :3, :] @ self._moments[3] / 2
            beam = beam_through(view, middle)
            along = (difference[..., :3, :] @ self._moments[3] * beam).sum(axis=-1)
            squares -= (1 - _DEPTH_WEIGHT**2) * along**2 / np.maximum(np.square(beam).sum(axis=-1), 1e-12)
        return np.sqrt(np.abs(squares))

    def apart_in_images_mm(self, first: Floats, second: Floats) -> Floats:
        """Return (..., V), the mean distance across each view's rays between poses that broadcast."""
        here, there = (transform_points(poses, self.points[::20]) for poses in (first, second))
        shifts = [
            np.nan_to_num(view.project(here) - view.project(there)) * pitch
            for view, pitch in zip(self.views, self.pitches, strict=True)
        ]
        return np.moveaxis(np.linalg.norm(shifts, axis=-1).mean(axis=-1), 0, -1)

    def pick_distinct(self, poses: Floats, gap_mm: float, count: int) -> list[int]:
        """Return the indices of the first `count` poses that are more than `gap_mm` from all kept before."""
        left, kept = np.arange(len(poses)), list[int]()
        while len(left) and len(kept) < count:
            kept.append(int(left[0]))
            left = left[self.distance_mm(poses[left], poses[left[0]]) > gap_mm]
        return kept

    def shadow_bounds(self, view: View, poses: Floats) -> tuple[Floats, Floats]:
        """Return the least and the greatest (row, column) of the anatomy at each pose."""
        pixels = view.project(transform_points(poses, self._hull))
        # What reaches past the source has a shadow without bounds.
        return np.nan_to_num(pixels.min(axis=1), nan=-1e6), np.nan_to_num(pixels.max(axis=1), nan=1e6)
