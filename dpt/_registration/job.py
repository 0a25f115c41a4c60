"""The registration jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_array, finite_number
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.problem import Problem
from dpt._registration.result import Registration
from dpt._registration.targets import Target, as_targets
from dpt._registration.verdict import judge
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import views_of_any_shape
from dpt.volumes import Volume

Images = ArrayLike | Sequence[ArrayLike]

# A frame that keeps this share of the last searched frame's similarity has not lost the anatomy.
_STILL_ON_TRACK = 0.9


def _register_by_search(problem: Problem, degrees: float, report: Callable[[str], object]) -> Registration:
    """Search, refine and judge. A doubt leads to one denser search, and trust to a check for mirroring."""
    report("searching")
    ranked = stages.search(problem, degrees)
    report("refining")
    refinement = stages.refine(problem, ranked)
    result = judge(problem, refinement, searched=True)
    if not result.trusted:
        report("searching further")
        poses = [refinement.middle.poses, stages.find_candidates(problem, degrees, stages.DENSE)]
        report("refining")
        refinement = stages.refine(problem, stages.rank(problem, np.concatenate(poses)))
        result = judge(problem, refinement, searched=True)
    report("checking")
    if result.trusted and (index := stages.find_mirrored_image(problem, refinement, degrees)) is not None:
        reason = (
            f"image {index} matches better when mirrored left to right; it may be flipped, or the start "
            "may face the wrong way (AP for PA)"
        )
        return replace(result, trusted=False, reason=reason)
    return result


@dataclass
class Tracker:
    """Registers one body in frame after frame.

    Attributes:
        pose: The last trusted pose, or the initial one.
        min_similarity: What each view must reach for a frame to need no search. None until one is trusted.
    """

    anatomy: Anatomy
    pose: Floats
    search_deg: float
    search_mm: float | None
    report: Callable[[str], object]
    min_similarity: Floats | None = None

    def register(self, targets: Sequence[Target]) -> Registration:
        problem = Problem(self.anatomy, targets, self.pose, self.search_mm)
        result = self._register_locally(problem)
        if result is None:
            result = _register_by_search(problem, self.search_deg, self.report)
            if result.trusted:
                self.min_similarity = _STILL_ON_TRACK * np.array(result.similarity)
        if result.trusted:
            self.pose = result.pose.copy()
        return result

    def _register_locally(self, problem: Problem) -> Registration | None:
        """Optimise from the last pose alone. Return None if a search is allowed and is needed."""
        may_search = self.search_deg > 0 or self.search_mm != 0
        if may_search and self.min_similarity is None:
            return None
        self.report("refining")
        refinement = stages.refine(problem, stages.rank(problem, stages.follow_start(problem)))
        tracked = self.min_similarity is not None and bool(
            (refinement.similarity >= self.min_similarity).all()
        )
        result = judge(problem, refinement, searched=False, tracked=tracked)
        return result if not may_search or (tracked and result.trusted) else None


def _initial_pose(initial: ArrayLike | None) -> Floats:
    pose = np.eye(4)
    if initial is not None:
        given = rigid_matrices("initial", finite_array("initial", initial, (4, 4), (1, 4, 4))).reshape(4, 4)
        # A rotation from FP32 is rigid only to rounding, which would stay in every result.
        pose[:3, :3], pose[:3, 3] = Rotation.from_matrix(given[:3, :3]).as_matrix(), given[:3, 3]
    return pose


def register_sequence(
    volume: Volume,
    frames: Iterable[Images],
    views: View | Sequence[View],
    *,
    initial: ArrayLike | None = None,
    masks: Images | None = None,
    search_deg: float = 30.0,
    search_mm: float | None = None,
    callback: Callable[[str], object] | None = None,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> Iterator[Registration]:
    """Register one frame after another, each from the last trusted pose, and yield the results.

    A frame is searched for only if optimising from that pose loses the match. `frames` holds the `images` of
    `register` for each moment, and is read as results are asked for. The other arguments are as there.
    """
    listed, start = views_of_any_shape("views", views), _initial_pose(initial)
    if not 0 <= finite_number("search_deg", search_deg) <= 180:
        raise ContractError(f"search_deg is {search_deg:g}; an angle from 0 to 180 is needed")
    if search_mm is not None and finite_number("search_mm", search_mm) < 0:
        raise ContractError(f"search_mm is {search_mm:g}; a distance that is not negative is needed")
    if not isinstance(frames, Iterable):
        raise ContractError(f"frames is a {type(frames).__name__}; a sequence of frames is needed")
    if callback is not None and not callable(callback):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    anatomy = Anatomy(volume, resolve_device(device, backend=backend), backend)
    tracker = Tracker(anatomy, start, search_deg, search_mm, callback or (lambda stage: None))
    return (tracker.register(as_targets(images, masks, listed)) for images in frames)


def register(
    volume: Volume,
    images: Images,
    views: View | Sequence[View],
    *,
    initial: ArrayLike | None = None,
    masks: Images | None = None,
    search_deg: float = 30.0,
    search_mm: float | None = None,
    callback: Callable[[str], object] | None = None,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> Registration:
    """Find the rigid pose at which a volume casts the given X-ray images.

    Args:
        volume: In any units. It may hold only some bones, as `Volume.select` leaves them.
        images: Optical depth (bone bright) with any positive gain and any offset: one (rows, columns) array
            for each view, in a stack or a sequence, or one array for one view.
        views: One view or several, of any shapes.
        initial: The 4x4 pose to start from, as `render` takes it. The default is the identity.
        masks: Like `images`, and True for the pixels to use. Instruments and collimators rarely need one.
        search_deg: How far `initial` may be off about each axis. 180 searches all rotations.
        search_mm: How far it may be off along each axis. The default is 50, but between a sixth of the width
            of the anatomy in view and all of it. With both at 0 there is no search, only refinement.
        callback: Called with the name of each stage as it begins.
        device: The default is CUDA when present, else the CPU.
        backend: The default is the fastest on the device.

    Returns:
        The best pose found, even when it is not to be trusted: look at `.trusted` and `.reason`.

    Raises:
        ContractError: For a constant image, an empty volume, or a view that is nowhere near the volume.
    """
    results = register_sequence(
        volume,
        [images],
        views,
        initial=initial,
        masks=masks,
        search_deg=search_deg,
        search_mm=search_mm,
        callback=callback,
        device=device,
        backend=backend,
    )
    return next(results)
