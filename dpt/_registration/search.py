"""The search for starting poses: a lattice of rotations, rendered once per view and tried at every shift.

Moving the anatomy across the beam only shifts its image, near enough, so translations need no rendering:
they are scored by the cross-correlation of normalised gradient fields.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._reference.registration import edge_weights, edges
from dpt._registration.problem import PoseProblem, PyramidLevel, beam_through, make_poses
from dpt._registration.targets import Target, crop_view, pitch_at, typical_edge
from dpt.geometry import View

Scores = NDArray[np.float32]

# The search reaches this much further than the range stated for each axis. Errors on three axes add up, and
# turning about another point than the anatomy's centre moves it too.
RANGE_FACTOR = 1.65
# An edge has half its unit length squared when its square is this share of the typical one.
_FLOOR, _FAINT_FLOOR = 0.3, 1.5
# In pixels: edges that are smooth over this length are no detail.
_DETAIL = 1.7
# The fewest shifts of a rotation in one view that are followed along their rays through the other views.
_PEAKS = 3
_LEADING_VIEWS = 3
# In pixels: starts that are closer would converge to the same pose.
_GAP = 2.0
# The range of one view's magnification. The least allows for distances that are only guessed.
_LEAST_ZOOM, _MOST_ZOOM = 0.04, 0.15
# Bounds the memory of a wide search.
_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class SearchSettings:
    """How thorough a search is.

    Attributes:
        rotations: About the most that are rendered.
        starts: How many poses to return.
        pixel: Its pixels, as a share of those of the coarsest level.
        detail: Whether to ignore measured edges that are smooth, as those of other anatomy mostly are.
    """

    rotations: int
    starts: int
    pixel: float = 1.0
    detail: bool = False


def pose_lattice(
    problem: PoseProblem, start: Floats, degrees: float, range_mm: float, least_mm: float, count: float
) -> Floats:
    """Return a body-centred lattice of about `count` poses, or fewer, around a centred one.

    They are turned and, as a single view's shifts do not cover that, moved along its beam. A step along any
    axis moves the images equally far, and by at least `least_mm`.
    """
    view, radius = problem.views[0], min(np.radians(degrees) * RANGE_FACTOR, np.pi)
    squared_levers, axes = np.linalg.eigh(problem.image_metric(start)[3:, 3:])
    levers = np.sqrt(squared_levers.clip(squared_levers[-1] / 16))
    beam, zoom = np.zeros(3), 1e-9
    if len(problem.views) == 1 and not view.parallel:
        beam = beam_through(view, start[:3, 3])
        share = np.clip(range_mm / np.linalg.norm(beam), _LEAST_ZOOM, _MOST_ZOOM)
        zoom, beam = share * levers[-1], share * beam
    turning = 8 * np.pi / 3 * radius**3 * levers.prod() / count
    step_mm = max(turning ** (1 / 3), (2 * zoom * turning) ** (1 / 4), least_mm)
    steps = step_mm / np.r_[levers, zoom]
    counts = np.ceil(np.r_[[radius] * 3, 1] / steps) * (1, 1, 1, zoom > step_mm / 2)
    cubic = np.stack(np.meshgrid(*(np.arange(-n, n + 1) for n in counts)), axis=-1).reshape(-1, 4)
    vectors = np.vstack([cubic, cubic + 0.5 * (counts > 0)]) * steps
    vectors = vectors[(np.linalg.norm(vectors[:, :3], axis=1) <= radius) & (np.abs(vectors[:, 3]) <= 1)]
    turns = Rotation.from_rotvec(vectors[:, :3] @ axes.T).as_matrix()
    return make_poses(start[:3, :3] @ turns, start[:3, 3] + vectors[:, 3:] * beam)


def all_rotations(metric: Floats, step_deg: float) -> Floats:
    """Return (K, 3, 3): even directions for the anatomy's long axis, each with even turns about that axis.

    A lattice of rotation vectors would crowd its points near half a turn, and lose track of that axis.
    """
    squared_levers, axes = np.linalg.eigh(metric[3:, 3:])
    slender = float(np.clip((squared_levers[1:].mean() / squared_levers[0]) ** 0.25, 1, 2.5))
    tilt, roll = np.radians(step_deg) * slender ** np.array([-1 / 3, 2 / 3])
    count, rolls = int(np.ceil(4 * np.pi / tilt**2)), int(np.ceil(2 * np.pi / roll))
    index, golden = np.repeat(np.arange(count), rolls), (np.sqrt(5) - 1) / 2
    around = 2 * np.pi * golden * index
    # The turns of neighbouring directions fall between each other.
    turns = 2 * np.pi * (np.tile(np.arange(rolls), count) + index * np.sqrt(2)) / rolls
    angles = np.c_[around, np.arccos(1 - (2 * index + 1) / count), turns - around]
    return Rotation.from_euler("XYX", angles).as_matrix() @ (axes * np.sign(np.linalg.det(axes))).T


class _ShiftedView:
    """Scores poses at every shift in one view. The middle of a map is no shift."""

    def __init__(
        self,
        problem: PoseProblem,
        level: PyramidLevel,
        target: Target,
        poses: Floats,
        range_mm: float,
        detail: bool,
    ) -> None:
        target, floor = (target.whitened, _FAINT_FLOOR) if problem.whitens else (target, _FLOOR)
        self.view, self._volume, shape = target.view, level.volume, np.array(target.view.shape)
        middle = poses[len(poses) // 2]
        self.centre = target.view.project(middle[:3, 3])
        wanted = RANGE_FACTOR * range_mm / pitch_at(target.view, problem.start[:3, 3])
        # Beyond this the anatomy's centre would be far outside the image.
        useful = shape + np.abs(np.nan_to_num(self.centre) - shape / 2)
        self.reach = np.ceil(np.minimum(wanted, useful)).astype(int)
        low, high = problem.shadow_bounds(target.view, poses[:: 1 + len(poses) // 64])
        first = np.clip(np.floor(low.min(axis=0)), -self.reach, shape + self.reach).astype(int)
        last = np.clip(np.ceil(high.max(axis=0)) + 1, first + 2, shape + self.reach + 2).astype(int)
        self._window = crop_view(target.view, first, last - first)
        self.values_per_pose = self._window.pixels + int(np.prod(2 * self.reach + 1))

        image, weights = target.cut_pixels(first - self.reach, last - first + 2 * self.reach)
        self._edges = edges(image)
        if detail or problem.whitens:
            self._edges -= gaussian_filter(self._edges, (0, _DETAIL, _DETAIL))
        squares = np.square(self._edges).sum(axis=0) + floor * typical_edge(image, weights)
        self._edges *= edge_weights(weights) / np.sqrt(squares)
        rendered = level.volume.render([self._window], middle[None])[0]
        self._floor = floor * max(typical_edge(rendered), level.volume.least_edge**2)

    def score(self, poses: Floats) -> Scores:
        return self._volume.score_shifts([self._window] * len(poses), poses, self._edges, self._floor)

    def look_up(self, maps: Scores, centres: Floats, points: Floats) -> Scores:
        """Return the score of moving each pose's centre to its world points, (K, peaks, depths, 3)."""
        shifts = self.view.project(points) - self.view.project(centres)[:, None, None]
        at = np.rint(np.nan_to_num(shifts, nan=1e6)) + self.reach
        inside = np.clip(at, 0, 2 * self.reach).astype(int)
        scores = maps[np.arange(len(maps))[:, None, None], inside[..., 0], inside[..., 1]]
        return np.where((at[..., 0] == inside[..., 0]) & (at[..., 1] == inside[..., 1]), scores, 0)


def shifted_share(
    problem: PoseProblem, level: PyramidLevel, pose: Floats, range_mm: float, gap_mm: float
) -> float:
    """Return the best score of a pose shifted by over `gap_mm`, as a share of its own, in the worst view."""
    shares = []
    for target in level.targets:
        view = _ShiftedView(problem, level, target, pose[None], range_mm, detail=True)
        scores = view.score(pose[None])[0]
        pixels = np.hypot(*(np.indices(scores.shape) - view.reach[:, None, None]))
        own, others = scores[pixels < 1.5].max(), scores[pixels > max(gap_mm / level.pixel_mm, 2.5)]
        shares.append(float(others.max() / own) if own > 0 and others.size else np.inf)
    return max(shares)


def _find_peaks(maps: Scores, count: int) -> tuple[NDArray[np.int_], Scores]:
    """Return the (row, column) and the height of each map's highest points that are not neighbours."""
    left, each = maps.copy(), np.arange(len(maps))
    places, heights = [], []
    for _ in range(count):
        row, column = np.unravel_index(left.reshape(len(maps), -1).argmax(axis=1), maps.shape[1:])
        places.append(np.stack([row, column], axis=-1))
        heights.append(maps[each, row, column])
        rows = np.clip(row[:, None] + np.arange(-2, 3), 0, maps.shape[1] - 1)
        columns = np.clip(column[:, None] + np.arange(-2, 3), 0, maps.shape[2] - 1)
        left[each[:, None, None], rows[:, :, None], columns[:, None]] = -np.inf
    return np.stack(places, axis=1), np.stack(heights, axis=1)


def _along_rays(view: View, pixels: Floats, centre: Floats, depths: Floats) -> Floats:
    """Return (..., depths, 3): points on the pixels' rays, counted from where each passes `centre`."""
    starts, rays = view.rays(pixels[..., 0], pixels[..., 1])
    rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    nearest = starts + rays * ((centre - starts) * rays).sum(axis=-1, keepdims=True)
    return nearest[..., None, :] + depths[:, None] * rays[..., None, :]


def search_shifts(
    problem: PoseProblem, level: PyramidLevel, poses: Floats, range_mm: float, settings: SearchSettings
) -> Floats:
    """Shift each pose by up to `range_mm` on each axis. Return distinct ones that match well, best first."""
    views = [_ShiftedView(problem, level, each, poses, range_mm, settings.detail) for each in level.targets]
    # Steps of 0, 1, -1, 2... pixels, so that the nearest wins a tie. One view cannot tell depths apart here.
    count = 2 * max(int(view.reach.max()) for view in views) + 1 if len(views) > 1 else 1
    depths = (np.arange(count) + 1) // 2 * (-1.0) ** np.arange(count) * level.pixel_mm

    peaks = max(_PEAKS, settings.starts // len(poses))
    candidates, totals = [poses[:1]], [np.array([-np.inf])]
    at_once = max(1, _SCORES_AT_ONCE // sum(view.values_per_pose for view in views))
    for first in range(0, len(poses), at_once):
        batch = poses[first : first + at_once]
        maps, centres = [view.score(batch) for view in views], batch[:, :3, 3]
        for leader, own in list(zip(views, maps, strict=True))[:_LEADING_VIEWS]:
            if np.isnan(pixels := leader.view.project(centres)).any():
                continue
            places, heights = _find_peaks(own, peaks)
            points = _along_rays(
                leader.view, pixels[:, None] + places - leader.reach, centres[:, None], depths
            )
            total = np.repeat(heights[..., None], count, axis=2)
            for view, others in zip(views, maps, strict=True):
                if view is not leader:
                    total += view.look_up(others, centres, points)
            moved = np.repeat(batch, peaks, axis=0)
            moved[:, :3, 3] = points.reshape(-1, count, 3)[
                np.arange(len(moved)), total.argmax(axis=2).ravel()
            ]
            candidates.append(moved)
            totals.append(total.max(axis=2).ravel())
    best = np.concatenate(candidates)[
        np.argsort(-np.concatenate(totals), kind="stable")[: 20 * settings.starts]
    ]
    best = problem.keep_vacant(best)
    return best[problem.pick_distinct(best, _GAP * level.pixel_mm, settings.starts)]
