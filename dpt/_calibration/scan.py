"""A scan in the form in which it is calibrated, and the checks that it can be."""

from __future__ import annotations

import numpy as np

from dpt._calibration.cameras import Arc, Cameras, fit_frame
from dpt._calibration.reduction import Reader, Stack, spread
from dpt._reconstruction.images import Images
from dpt._reconstruction.orbit import UnfitTrajectoryError
from dpt._reconstruction.rebinning import Rebinning, flatten_views
from dpt.contracts import ContractError
from dpt.geometry import View, pack_views, unpack_views

_FITTED_VIEWS = 128
_FEWEST_VIEWS, _FEWEST_COLUMNS = 24, 24
_WIDEST_GAP = np.radians(30)
# Coarse images of neighbouring views that correlate less than this are mostly noise.
_NOISE = 0.3


class UntrustedError(Exception):
    """The scan does not support a calibration. The message says why."""


def _check_coverage(cameras: Cameras) -> Arc:
    arc, (rows, columns) = Arc.of(cameras), cameras.shape
    if arc.length < np.pi - max(arc.step / 2, 1e-3):
        raise UntrustedError(
            f"the views cover {np.degrees(arc.length):.0f} degrees, and half a turn is needed"
        )
    if len(arc.order) < _FEWEST_VIEWS:
        raise UntrustedError(f"the scan has {len(arc.order)} angles, and {_FEWEST_VIEWS} are needed")
    if (gap := np.diff(arc.angles).max()) > _WIDEST_GAP:
        raise UntrustedError(f"the arc has a gap of {np.degrees(gap):.0f} degrees; an unbroken one is needed")
    if columns < _FEWEST_COLUMNS:
        raise UntrustedError(f"the images are {columns} pixels wide, and {_FEWEST_COLUMNS} are needed")
    try:
        travel = np.ptp(cameras.detectors.image_of(np.zeros(3))[0])
    except UnfitTrajectoryError:
        raise UntrustedError("the views do not go round the object, and half a turn is needed") from None
    if travel > max(rows / 2, 1):
        raise UntrustedError(
            f"the views travel {travel:.0f} rows along the axis, as in a helix; one orbit is needed"
        )
    return arc


def _correlate_neighbours(images: Stack) -> float:
    """Return how alike the rows of successive images are, from 0 for noise to 1."""
    rows = images - images.mean(axis=2, keepdims=True)
    return float(np.vdot(rows[1:], rows[:-1]) / (np.vdot(rows, rows) + 1e-30))


class Scan:
    """Flat images in the frame of their orbit. Those of a cylindrical detector are rebinned.

    Attributes:
        cameras: One for each view.
        fitted: The indices of the views that are fitted.
        levels: Their images, coarsest first.
    """

    def __init__(self, images: Images, views: tuple[View, ...]) -> None:
        self.views = views
        try:
            self._flat_views = flatten_views(views)
            self.frame = fit_frame(self._flat_views)
        except UnfitTrajectoryError as reason:
            raise ContractError(f"views cannot be calibrated, because {reason}") from None
        curved = bool(views[0].curvature)
        self.cameras = self.frame.to_cameras(self._flat_views, curved=curved)
        self.arc = _check_coverage(self.cameras)
        self.fitted = np.arange(len(views))
        if len(views) > _FITTED_VIEWS:
            # An arc's only opposite rays are at its ends.
            self.fitted = np.union1d(spread(len(views), _FITTED_VIEWS - 2), self.arc.order[[0, -1]])
        flat_images = Rebinning(views).wrap(images) if curved else images
        self.reader = Reader(flat_images, self.cameras, self.frame.transposed)
        self.levels = self.reader.read_levels(self.fitted)
        if not np.ptp(self.levels[0].images, axis=2).any():
            raise UntrustedError("the images are blank")
        if (
            _correlate_neighbours(self.levels[0].images[np.argsort(self.cameras.angles[self.fitted])])
            < _NOISE
        ):
            raise UntrustedError("no object stands out from the noise")

    def to_views(self, cameras: Cameras) -> tuple[View, ...]:
        """Return the scan's views, changed as `cameras` were."""
        vectors = self.frame.to_world(cameras)
        if cameras.curved:
            # Each flat view has moved as a rigid body, and takes its cylinder along.
            flat, given = (pack_views(views).reshape(-1, 4, 3) for views in (self._flat_views, self.views))
            sources = vectors[:, :1].copy()
            for rows in (flat, given, vectors):
                rows[:, 1] -= rows[:, 0]
            rays = given[:, 1:] @ np.linalg.solve(flat[:, 1:], vectors[:, 1:])
            vectors = np.concatenate([sources, sources + rays[:, :1], rays[:, 1:]], axis=1)
        return tuple(unpack_views(vectors.reshape(-1, 12), self.views))
