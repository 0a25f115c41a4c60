"""The registration jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from numbers import Real
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_array, one_of
from dpt._registration import starts
from dpt._registration.anatomy import Anatomy
from dpt._registration.bone import find_bone
from dpt._registration.calibration import ViewErrors
from dpt._registration.metal import Metal, is_metal
from dpt._registration.options import Images, Options
from dpt._registration.problem import make_poses, require_in_reach
from dpt._registration.result import Registration
from dpt._registration.starts import PickedPoints
from dpt._registration.targets import MIN_SIDE, BlankImageError, as_targets
from dpt._registration.tracking import Tracker, register_together
from dpt._registration.verdict import without_evidence
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._mesh import Mesh
from dpt.geometry._placement import move_virtual_detector
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import views_of_any_shape
from dpt.volumes import Volume

Shape = Volume | Mesh
FrameViews = View | Sequence[View] | Sequence[Sequence[View]]
Initial = ArrayLike | str | PickedPoints | None


def _checked_start(initial: Any, views: Sequence[View]) -> Floats | starts.Start:
    if isinstance(initial, str):
        return one_of("initial", initial, starts.NAMES)
    if isinstance(initial, PickedPoints):
        return starts.Picks(initial, views)
    if initial is None:
        return np.eye(4)
    given = rigid_matrices("initial", finite_array("initial", initial, (4, 4), (1, 4, 4))).reshape(4, 4)
    # A rotation from FP32 is rigid only to rounding, which would stay in every result.
    return make_poses(Rotation.from_matrix(given[:3, :3]).as_matrix(), given[:3, 3])


def _listed_starts(initial: Any) -> list[Initial]:
    """Return one start for all bodies, or one for each. A lone pose is told by its rows of numbers."""
    listed = [] if isinstance(initial, str) or not np.iterable(initial) else list(initial)
    rows = all(np.iterable(row) and all(isinstance(one, Real) for one in row) for row in listed)
    return [initial] if rows else listed


def _checked_volumes(volumes: Any) -> list[Shape]:
    if not np.iterable(volumes) or isinstance(volumes, str | np.ndarray):
        raise ContractError(f"volumes is a {type(volumes).__name__}; a dpt.Volume for each body is needed")
    if not (listed := list(volumes)):
        raise ContractError("volumes is empty; at least one dpt.Volume is needed")
    return listed


def _checked_views(views: View | Iterable[View]) -> list[View]:
    listed = views_of_any_shape("views", views)
    if (side := min(min(view.shape) for view in listed)) < MIN_SIDE:
        raise ContractError(f"a view has a side of {side} pixels; at least {MIN_SIDE} pixels are needed")
    return listed


def _pair_with_views(frames: Iterable[Images], views: list[Any]) -> Iterator[tuple[Images, list[View]]]:
    """`views` holds those that all frames share, or a list for each, or one for each frame of one image."""
    for index, images in enumerate(frames):
        is_one_image = getattr(images, "ndim", None) == 2
        if isinstance(views[0], View) and not (is_one_image and len(views) > 1):
            yield images, views
        elif index < len(views):
            yield images, _checked_views(views[index])
        else:
            raise ContractError(f"views ends after {len(views)} frames; views for every frame are needed")


class _Job:
    """Checks a job's arguments, and registers its bodies in one frame after another."""

    def __init__(
        self,
        volumes: Sequence[Shape],
        views: View | Sequence[View],
        initial: Sequence[Initial],
        options: Options,
    ) -> None:
        self._views, self._options = _checked_views(views), options
        if options.refine_views and len(self._views) < 2:
            raise ContractError("refine_views needs two or more views; an error of one only moves the pose")
        if options.refine_views and len(volumes) > 1:
            raise ContractError(
                "refine_views needs one body; register the largest, and use its refined_views"
            )
        shared = len(initial) == 1
        given = [*initial] * len(volumes) if shared else initial
        if len(given) != len(volumes):
            raise ContractError(
                f"initial has {len(given)} starts for {len(volumes)} bodies; give one, or one each"
            )
        if shared and len(volumes) > 1 and isinstance(given[0], PickedPoints):
            raise ContractError(
                "initial is one set of picked points; a list with a start for each body is needed"
            )
        checked = [_checked_start(one, self._views) for one in given]
        if options.free != "all" and any(isinstance(one, str) and one != "anywhere" for one in checked):
            raise ContractError(
                "`free` holds the rotation, which a view's name leaves open; give `initial` as a pose"
            )
        device = resolve_device(options.device, backend=options.backend)

        def track(volume: Shape, start: Floats | starts.Start) -> Tracker:
            kind: Any = Metal if is_metal(volume) else Anatomy
            body = kind(volume, device, options.backend)
            if options.match == "bone" and not body.is_metal:
                # The copy shares the pyramid, and avoids a cycle that would keep it in memory after the job.
                body.bone = find_bone(copy(body))
            return Tracker(body, start, options, alone=len(volumes) == 1)

        self._trackers, self._first = list(map(track, volumes, checked)), volumes[0]
        self._assembly = None
        scans = [one for one in volumes if isinstance(one, Volume)]
        one_scan = len(scans) == len(volumes) and len({(one.grid, one.units) for one in scans}) == 1
        if len(volumes) > 1 and one_scan and shared and options.searches:
            values = reduce(np.maximum, (one.values for one in scans))
            self._assembly = track(replace(scans[0], values=values), checked[0])
        # Parts of one scan may lie outside the field, and are then only distrusted.
        checks = [self._assembly] if self._assembly else self._trackers
        for index, tracker in enumerate(checks):
            if tracker.pose is not None:
                name = f"body {index}" if len(checks) > 1 else "the volume"
                require_in_reach(name, tracker.body, self._views, tracker.pose, options.search_mm)

    def register(self, images: Images, views: list[View] | None = None) -> list[Registration]:
        has_metal = any(tracker.body.is_metal for tracker in self._trackers)
        views = views or self._views
        if isinstance(self._first, Volume):
            views = list(
                move_virtual_detector(self._first, views, self._trackers[0].likely_pose(views)[None])
            )
        targets = as_targets(images, self._options.masks, views, has_metal=has_metal)
        if len(self._trackers) == 1:
            return [self._trackers[0].accept(self._trackers[0].find(targets))]
        results = register_together(self._trackers, targets, self._assembly)
        if any(result.trusted for result in results):
            # From here on each body follows its own track.
            self._assembly = None
        return results

    def register_frame(self, images: Images, views: list[View]) -> list[Registration]:
        try:
            return self.register(images, views)
        except BlankImageError as blank:
            reason = f"the frame is blank: {str(blank).partition(';')[0]}"
            return [
                without_evidence(tracker.likely_pose(views), len(views), reason) for tracker in self._trackers
            ]


def register(
    volume: Shape,
    images: Images,
    views: View | Sequence[View],
    *,
    initial: Initial = None,
    masks: Images | None = None,
    search_deg: float | None = None,
    search_mm: float | None = None,
    callback: Callable[[str], object] | None = None,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
    match: str = "bone",
    view_errors: ViewErrors | None = None,
    refine_views: bool = False,
    free: str = "all",
) -> Registration:
    """Find the rigid pose at which a volume or a mesh casts the given X-ray images.

    Args:
        volume: In any units. It may hold only some bones, as `Volume.select` leaves them. A `Mesh` is a
            dense body, such as an implant, and is matched mostly by its outline.
        images: Optical depth (bone bright) with any positive gain and any offset: one (rows, columns) array
            for each view, in a stack or a sequence, or one array for one view.
        views: One view or several, of any shapes.
        initial: The 4x4 pose to start from, as `render` takes it. The default is the identity. "anywhere"
            needs no rotation or position. "ap", "pa" and "lateral" say roughly how the first view sees a
            patient whose CT is in LPS. `PickedPoints` give a few points and their pixels.
        masks: Like `images`, and True for the pixels to use. By default these are found in each image: all
            that is inside the collimator's opening, and is not burnt-in text.
        search_deg: How far a pose in `initial` may be off about each axis. The default is 30, and 180
            searches all rotations.
        search_mm: How far it may be off along each axis. The default is 50, but between a sixth of the width
            of the anatomy in view and all of it. A range that is stated is kept, except that with both at 0
            the pose is only refined.
        callback: Called with the name of each stage as it begins.
        device: The default is CUDA when present, else the CPU.
        backend: The default is the fastest on the device.
        match: "bone" gives the pose of the bone, if the volume is a CT in HU that holds some. "all" matches
            all that the volume holds, which follows the organs if they have moved.
        view_errors: How well the views are calibrated. The default suits nominal distances.
        refine_views: Fit two or more views with the pose, and return them as `.refined_views`.
        free: "translation" holds the rotation of `initial`, as a tumour or a couch's shift needs.

    Returns:
        The best pose found, even when it is not to be trusted: look at `.trusted` and `.reason`.

    Raises:
        ContractError: For a constant image, an empty volume, or a view that is nowhere near the volume.
    """
    options = Options(
        masks, search_deg, search_mm, callback, device, backend, match, view_errors, refine_views, free
    )
    return _Job([volume], views, [initial], options).register(images)[0]


def register_bodies(
    volumes: Sequence[Shape],
    images: Images,
    views: View | Sequence[View],
    *,
    initial: Initial | Sequence[Initial] = None,
    **options: Any,
) -> list[Registration]:
    """Find the poses of several rigid bodies in the same images, and return a result for each.

    The bodies explain each other's edges, and cannot take the same place. `volumes` holds one for each, in
    the same units. `initial` is one start for all, or a list with one for each. The rest is as in `register`.
    """
    return _Job(_checked_volumes(volumes), views, _listed_starts(initial), Options(**options)).register(
        images
    )


@overload
def register_sequence(
    volume: Shape, frames: Iterable[Images], views: FrameViews, **options: Any
) -> Iterator[Registration]: ...


@overload
def register_sequence(
    volume: Sequence[Shape], frames: Iterable[Images], views: FrameViews, **options: Any
) -> Iterator[list[Registration]]: ...


def register_sequence(
    volume: Shape | Sequence[Shape],
    frames: Iterable[Images],
    views: FrameViews,
    *,
    initial: Initial | Sequence[Initial] = None,
    **options: Any,
) -> Iterator[Registration] | Iterator[list[Registration]]:
    """Register one frame after another, each from the last trusted pose, and yield the results.

    A frame is searched for only if optimising from that pose loses the match. `frames` holds the `images` of
    `register` for each moment, and is read as results are asked for. A blank frame gives an untrusted result.
    `views` are shared by all frames, or hold a list for each, as while a gantry turns.
    With a list of volumes, each frame gives a list, as in `register_bodies`. The rest is as in `register`.
    """
    if not np.iterable(frames):
        raise ContractError(f"frames is a {type(frames).__name__}; a sequence of frames is needed")
    listed: list[Any] = list(views) if isinstance(views, Iterable) else [views]
    first: Any = listed[0] if listed and isinstance(listed[0], Iterable) else listed
    if isinstance(volume, list | tuple):
        job = _Job(_checked_volumes(volume), first, _listed_starts(initial), Options(**options))
        return (job.register_frame(*frame) for frame in _pair_with_views(frames, listed))
    job = _Job([volume], first, [initial], Options(**options))  # type: ignore[list-item]
    return (job.register_frame(*frame)[0] for frame in _pair_with_views(frames, listed))
