"""The registration jobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_array, finite_number
from dpt._registration.anatomy import Anatomy
from dpt._registration.covariance import covariance, uncertainty_mm
from dpt._registration.problem import Problem
from dpt._registration.result import Registration
from dpt._registration.shots import as_shots
from dpt._registration.stages import THOROUGH, Outcome, candidates, found, refined, shortlisted, tracked
from dpt._registration.verdict import doubt, mirror_doubt
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import cross_matrix, rigid_matrices
from dpt.geometry._views import views_of_any_shape
from dpt.volumes import Volume

Images = ArrayLike | Sequence[ArrayLike]

# A frame that keeps this share of the last searched frame's similarity has not lost the anatomy.
_STILL_ON_TRACK = 0.9


def _result(
    problem: Problem,
    outcome: Outcome,
    *,
    searched: bool,
    on_track: bool = False,
    also: Callable[[], str | None] = lambda: None,
) -> Registration:
    """Judge an outcome.

    `on_track` says that it follows on from a trusted frame. `also` is a costly check, made only if all
    others pass.
    """
    centred = covariance(problem, outcome.finest)
    spread_mm = uncertainty_mm(problem, centred)
    reason = doubt(problem, outcome, spread_mm, vouched=searched or on_track) or also()
    to_own_frame = np.eye(6)
    to_own_frame[:3, 3:] = cross_matrix(problem.centre)
    own = to_own_frame @ centred @ to_own_frame.T
    alone = ", and no other pose in the search comes close" if searched else ""
    return Registration(
        pose=problem.centred(outcome.finest.poses[0], -1),
        covariance=(own + own.T) / 2,
        trusted=reason is None,
        reason=reason or f"every image matches (similarity {outcome.similarity.min():.2f} or more){alone}",
        similarity=tuple(outcome.similarity.tolist()),
        uncertainty_mm=spread_mm,
    )


def _searched(problem: Problem, degrees: float, report: Callable[[str], object]) -> Registration:
    """Search, and if that leaves a doubt, search thoroughly."""
    report("searching")
    shortlist = found(problem, degrees)
    report("refining")
    outcome = refined(problem, shortlist)
    if not _result(problem, outcome, searched=True).trusted:
        report("searching further")
        poses = np.concatenate([outcome.middle.poses, candidates(problem, degrees, THOROUGH)])
        report("refining")
        outcome = refined(problem, shortlisted(problem, poses))
    report("checking")
    return _result(problem, outcome, searched=True, also=lambda: mirror_doubt(problem, outcome, degrees))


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

    A frame is searched for only if climbing from that pose loses the match. `frames` holds the `images` of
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
    report = callback or (lambda stage: None)

    def results(pose: Floats) -> Iterator[Registration]:
        to_keep: Floats | None = None
        for images in frames:
            problem = Problem(anatomy, as_shots(images, masks, listed), pose, search_mm)
            result, searches = None, search_deg > 0 or search_mm != 0
            if to_keep is not None or not searches:
                report("refining")
                outcome = refined(problem, shortlisted(problem, tracked(problem)))
                on_track = to_keep is not None and bool((outcome.similarity >= to_keep).all())
                result = _result(problem, outcome, searched=False, on_track=on_track)
                result = result if not searches or (on_track and result.trusted) else None
            if result is None:
                result = _searched(problem, search_deg, report)
                to_keep = _STILL_ON_TRACK * np.array(result.similarity) if result.trusted else to_keep
            pose = result.pose.copy() if result.trusted else pose
            yield result

    return results(start)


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
            of the anatomy in view and all of it. With both at 0 the pose only climbs from `initial`.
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
