"""The registration jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from numbers import Real
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_array, instance_of, one_of
from dpt._registration import starts
from dpt._registration.anatomy import Anatomy
from dpt._registration.bone import find_bone
from dpt._registration.calibration import ViewErrors
from dpt._registration.fitting import RigidBody
from dpt._registration.options import Images, Options
from dpt._registration.problem import make_poses, require_in_reach
from dpt._registration.result import Registration
from dpt._registration.starts import PickedPoints
from dpt._registration.targets import MIN_SIDE, BlankImageError, as_targets
from dpt._registration.tracking import Tracker, register_together
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import views_of_any_shape
from dpt.volumes import Volume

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


def _checked_volumes(volumes: Any) -> list[Volume]:
    if not np.iterable(volumes) or isinstance(volumes, str | np.ndarray):
        raise ContractError(f"volumes is a {type(volumes).__name__}; a dpt.Volume for each body is needed")
    if not (listed := list(volumes)):
        raise ContractError("volumes is empty; at least one dpt.Volume is needed")
    return listed


class _Job:
    """Checks a job's arguments, and registers its bodies in one frame after another."""

    def __init__(
        self,
        volumes: Sequence[Volume],
        views: View | Sequence[View],
        initial: Sequence[Initial],
        options: Options,
    ) -> None:
        self._views, self._options = views_of_any_shape("views", views), options
        if (side := min(min(view.shape) for view in self._views)) < MIN_SIDE:
            raise ContractError(f"a view has a side of {side} pixels; at least {MIN_SIDE} pixels are needed")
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
        device = resolve_device(options.device, backend=options.backend)

        def track(volume: Volume, start: Floats | starts.Start) -> Tracker:
            whole = Anatomy(volume, device, options.backend)
            body = RigidBody(whole, find_bone(whole) if options.match == "bone" else None)
            return Tracker(body, start, options, alone=len(volumes) == 1)

        self._trackers = list(map(track, volumes, checked))
        self._assembly = None
        first, searches = volumes[0], options.search_deg > 0 or options.search_mm != 0
        one_scan = all((volume.grid, volume.units) == (first.grid, first.units) for volume in volumes)
        if len(volumes) > 1 and one_scan and shared and searches:
            values = reduce(np.maximum, (volume.values for volume in volumes))
            self._assembly = track(replace(first, values=values), checked[0])
        # Parts of one scan may lie outside the field, and are then only distrusted.
        checks = [self._assembly] if self._assembly else self._trackers
        for index, tracker in enumerate(checks):
            if tracker.pose is not None:
                name = f"body {index}" if len(checks) > 1 else "the volume"
                require_in_reach(name, tracker.body.whole, self._views, tracker.pose, options.search_mm)

    def register(self, images: Images) -> list[Registration]:
        targets = as_targets(images, self._options.masks, self._views)
        if len(self._trackers) == 1:
            return [self._trackers[0].accept(self._trackers[0].find(targets))]
        results = register_together(self._trackers, targets, self._assembly)
        if any(result.trusted for result in results):
            # From here on each body follows its own track.
            self._assembly = None
        return results

    def register_frame(self, images: Images) -> list[Registration]:
        try:
            return self.register(images)
        except BlankImageError as blank:
            reason = f"the frame is blank: {str(blank).partition(';')[0]}"
            return [tracker.skip(self._views, reason) for tracker in self._trackers]


def register(
    volume: Volume,
    images: Images,
    views: View | Sequence[View],
    *,
    initial: Initial = None,
    masks: Images | None = None,
    search_deg: float = 30.0,
    search_mm: float | None = None,
    callback: Callable[[str], object] | None = None,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
    match: str = "bone",
    view_errors: ViewErrors | None = None,
    refine_views: bool = False,
) -> Registration:
    """Find the rigid pose at which a volume casts the given X-ray images.

    Args:
        volume: In any units. It may hold only some bones, as `Volume.select` leaves them.
        images: Optical depth (bone bright) with any positive gain and any offset: one (rows, columns) array
            for each view, in a stack or a sequence, or one array for one view.
        views: One view or several, of any shapes.
        initial: The 4x4 pose to start from, as `render` takes it. The default is the identity. "anywhere"
            needs no rotation or position. "ap", "pa" and "lateral" say roughly how the first view sees a
            patient whose CT is in LPS. `PickedPoints` give a few points and their pixels.
        masks: Like `images`, and True for the pixels to use. Instruments and collimators rarely need one.
        search_deg: How far a pose in `initial` may be off about each axis. 180 searches all rotations.
        search_mm: How far it may be off along each axis. The default is 50, but between a sixth of the width
            of the anatomy in view and all of it. With both at 0 the pose is only refined.
        callback: Called with the name of each stage as it begins.
        device: The default is CUDA when present, else the CPU.
        backend: The default is the fastest on the device.
        match: "bone" gives the pose of the bone, if the volume is a CT in HU that holds some. "all" matches
            all that the volume holds, which follows the organs if they have moved.
        view_errors: How well the views are calibrated. The default suits nominal distances.
        refine_views: Fit two or more views with the pose, and return them as `.refined_views`.

    Returns:
        The best pose found, even when it is not to be trusted: look at `.trusted` and `.reason`.

    Raises:
        ContractError: For a constant image, an empty volume, or a view that is nowhere near the volume.
    """
    options = Options(
        masks, search_deg, search_mm, callback, device, backend, match, view_errors, refine_views
    )
    return _Job([volume], views, [initial], options).register(images)[0]


def register_bodies(
    volumes: Sequence[Volume],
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
    volume: Volume, frames: Iterable[Images], views: View | Sequence[View], **options: Any
) -> Iterator[Registration]: ...


@overload
def register_sequence(
    volume: Sequence[Volume], frames: Iterable[Images], views: View | Sequence[View], **options: Any
) -> Iterator[list[Registration]]: ...


def register_sequence(
    volume: Volume | Sequence[Volume],
    frames: Iterable[Images],
    views: View | Sequence[View],
    *,
    initial: Initial | Sequence[Initial] = None,
    **options: Any,
) -> Iterator[Registration] | Iterator[list[Registration]]:
    """Register one frame after another, each from the last trusted pose, and yield the results.

    A frame is searched for only if optimising from that pose loses the match. `frames` holds the `images` of
    `register` for each moment, and is read as results are asked for. A blank frame gives an untrusted result.
    With a list of volumes, each frame gives a list, as in `register_bodies`. The rest is as in `register`.
    """
    instance_of("frames", frames, Iterable, "sequence of frames")
    if isinstance(volume, list | tuple):
        job = _Job(_checked_volumes(volume), views, _listed_starts(initial), Options(**options))
        return (job.register_frame(images) for images in frames)
    job = _Job([volume], views, [initial], Options(**options))  # type: ignore[list-item]
    return (job.register_frame(images)[0] for images in frames)
