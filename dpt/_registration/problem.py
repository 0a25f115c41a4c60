"""One registration problem: its centre and scales, which all come from the data, and its levels of detail.

Poses here are centred: their object frame has its origin in the middle of the anatomy that the views see.
A step (tx, ty, tz, rx, ry, rz) then turns about the anatomy, wherever the scanner put its own origin.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._registration.anatomy import Anatomy
from dpt._registration.operators import DeviceVolume
from dpt._registration.targets import Target, pitch_at
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import why_all_rays_miss

# The anatomy in view is about this many pixels across at the coarsest level. Each later level doubles it.
_COARSEST = 32
_LEVELS = 4
_USUAL_SEARCH_MM = 50.0


def transform_points(poses: Floats, points: Floats) -> Floats:
    """Return (..., N, 3): the points under each of the poses (..., 4, 4)."""
    return points @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]


def move_origin(pose: Floats, origin: Floats) -> Floats:
    """Return the same placement as a pose of the frame that has its origin at the object point `origin`."""
    moved = pose.copy()
    moved[:3, 3] += pose[:3, :3] @ origin
    return moved


def step_metric(points: Floats, weights: Floats | None = None) -> Floats:
    """Return M for which `step @ M @ step` is the mean square distance that a step moves the points."""
    turns = np.cross(np.eye(3)[None], points[:, None]).swapaxes(1, 2)
    moves = np.concatenate([np.broadcast_to(np.eye(3), turns.shape), turns], axis=2)
    return np.average(moves.swapaxes(1, 2) @ moves, axis=0, weights=weights)


def _is_in_view(view: View, points: Floats, margin: Floats | float = 0.0) -> NDArray[np.bool_]:
    pixels = view.project(points)
    return ((pixels >= -0.5 - margin) & (pixels <= np.array(view.shape) - 0.5 + margin)).all(axis=-1)


def _shadow_pixels(target: Target, points: Floats) -> float:
    """Return the area of an even ellipse with the moments of the points' shadow, or the image's if less."""
    pixels = target.view.project(points)
    pixels = pixels[np.isfinite(pixels).all(axis=1)]
    area = 4 * np.pi * np.sqrt(abs(np.linalg.det(np.cov(pixels.T)))) if len(pixels) > 2 else np.inf
    return max(min(float(area), float(target.weights.sum())), 1.0)


@dataclass(frozen=True)
class Level:
    """The volume and the targets at one resolution. `pixel_mm` is measured at the anatomy."""

    pixel_mm: float
    volume: DeviceVolume
    targets: list[Target]


class Problem:
    """The anatomy, the targets, and where to start.

    Attributes:
        initial: The initial pose, in the volume's own frame.
        centre: The origin of centred poses, in the volume's own frame.
        start: The initial pose, centred.
        points: The anatomy's points, centred.
        metric: The `step_metric` of the anatomy in view.
        size_mm: The side of a square as large as the anatomy's shadow in a view.
        finest_mm: The smallest pixel that the images and the voxels make worthwhile.
        pixels_mm: The pixel of each level, from coarse to fine. With few pixels the last ones are alike.
        search_mm: How far the start may be off along each axis.
    """

    def __init__(
        self, anatomy: Anatomy, targets: Sequence[Target], initial: Floats, search_mm: float | None
    ) -> None:
        self.anatomy, self.targets, self.initial = anatomy, targets, initial
        self._levels: dict[float, Level] = {}
        world = transform_points(initial, anatomy.points)
        view_counts = np.zeros(len(world))
        for index, target in enumerate(targets):
            seen = _is_in_view(target.view, world)
            if not seen.any():
                reach = max(_USUAL_SEARCH_MM, search_mm or 0)
                seen = _is_in_view(target.view, world, reach / pitch_at(target.view, world.mean(axis=0)))
            if not seen.any():
                reason = why_all_rays_miss(anatomy.grid, target.view, initial) or "its rays cross only air"
                raise ContractError(f"view {index} misses the volume at the initial pose: {reason}")
            view_counts += seen
        # The rest of the anatomy counts a little, so that a sliver in view still has a size.
        weights = view_counts**2 + 1e-3
        self.centre = np.average(anatomy.points, axis=0, weights=weights)
        self.start = move_origin(initial, self.centre)
        self.metric = step_metric(anatomy.points - self.centre, weights)
        self.points, self._hull = anatomy.points - self.centre, anatomy.hull - self.centre
        homogeneous = np.c_[self.points, np.ones(len(self.points))]
        self._moments = homogeneous.T @ homogeneous / len(homogeneous)

        self._pitches = [pitch_at(target.view, self.start[:3, 3]) for target in targets]
        areas = [
            _shadow_pixels(target, world) * pitch.prod()
            for target, pitch in zip(targets, self._pitches, strict=True)
        ]
        self.size_mm = float(np.exp(np.log(areas).mean() / 2))
        self.finest_mm = max(float(np.min(self._pitches)), min(anatomy.grid.spacing_mm) / 2)
        self.pixels_mm = [
            max(self.size_mm / _COARSEST / 2**index, self.finest_mm) for index in range(_LEVELS)
        ]
        usual = float(np.clip(_USUAL_SEARCH_MM, self.size_mm / 6, self.size_mm))
        self.search_mm = usual if search_mm is None else search_mm

    def level(self, pixel_mm: float) -> Level:
        if pixel_mm not in self._levels:
            volume = self.anatomy.volume_at(pixel_mm, self.centre)
            # Binning to a width h and then interpolating blur with the variances h^2 / 12 and h^2 / 6.
            blur = (
                float(np.mean(np.square(volume.grid.spacing_mm) - np.square(self.anatomy.grid.spacing_mm)))
                / 4
            )
            pairs = zip(self.targets, self._pitches, strict=True)
            self._levels[pixel_mm] = Level(
                pixel_mm, volume, [target.downsample(pitch, pixel_mm, blur) for target, pitch in pairs]
            )
        return self._levels[pixel_mm]

    def distance_mm(self, first: Floats, second: Floats) -> Floats:
        """Return the RMS distance in mm between the anatomy at two poses, or at stacks that broadcast."""
        difference = first - second
        return np.sqrt(np.abs(((difference @ self._moments) * difference).sum(axis=(-2, -1))))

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
