"""Views, poses and radiographs, as the flags say."""

import argparse
from dataclasses import replace
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._limits import Limit
from dpt.cli._messages import defer_warnings, flag_of, keywords_from, with_flags
from dpt.contracts import ContractError, warn
from dpt.geometry import View, framing_views
from dpt.io import Radiograph, load_pose, load_radiographs, load_views
from dpt.volumes import GridSpec

# The detector's primary angle, and whether the picture is mirrored to put the patient's left on the right.
NAMED_VIEWS = {"ap": (180.0, True), "pa": (0.0, False), "lateral": (90.0, False)}
_READER_KEYWORDS = ("spacing_mm", "source_to_detector_mm", "detector_origin_mm", "in_front_mm", "layout")


def _refuse(arguments: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise ContractError(f"{flag_of(name)} {reason}")


def views_from(
    arguments: argparse.Namespace, path: str | None = None, *, centre_mm: ArrayLike | None = None
) -> tuple[View, ...]:
    """Return the views in `path`, by default --geometry. `centre_mm` is the centre of the volume, if any."""
    path = path or arguments.geometry
    _refuse(
        arguments, ("angles", "source_to_isocentre"), f"cannot be used with {path}, which places the views"
    )
    keywords = keywords_from(arguments, *_READER_KEYWORDS, "shape")
    return load_views(path, in_front_mm=keywords.pop("in_front_mm", centre_mm), **keywords)


def load_images(
    arguments: argparse.Namespace,
    paths: list[str],
    geometry: str | None,
    view: str | None,
    centre_mm: ArrayLike | None = None,
) -> list[Radiograph]:
    """Return images, which may lack views."""
    own = ("source_to_isocentre_mm", "angles_deg", "mirror", "pixels", "flat", "dark")
    keywords = keywords_from(arguments, *_READER_KEYWORDS, *own)
    if not view:
        return load_radiographs(paths, geometry=geometry, isocentre_mm=centre_mm, **keywords)
    for name in ("geometry", "angles", "mirror"):
        if getattr(arguments, name):
            raise ContractError(f"--view cannot be used with {flag_of(name)}")
    primary, keywords["mirror"] = NAMED_VIEWS[view]
    keywords["angles_deg"] = (primary, 0.0)
    # A named view says which way round the image is, so the reader's doubt about that is dropped.
    return [
        replace(image, notices=tuple(notice for notice in image.notices if "`mirror`" not in notice))
        for image in load_radiographs(paths, isocentre_mm=centre_mm, **keywords)
    ]


def radiographs_from(
    arguments: argparse.Namespace, paths: list[str], *, centre_mm: ArrayLike | None = None
) -> list[Radiograph]:
    """Return images that all have views.

    --geometry names one file for each image, or one file whose views belong to the frames of all in turn.
    """
    files, views = arguments.geometry or [None], arguments.view or [None]
    for given, what in ((files, "--geometry files"), (views, "names for --view")):
        if len(given) not in (1, len(paths)):
            raise ContractError(
                f"there are {len(paths)} images but {len(given)} {what}; give one, or one each"
            )
    groups = [paths] if len(files) == len(views) == 1 else [[path] for path in paths]
    with defer_warnings():
        images = [
            image
            for group, file, view in zip(groups, cycle(files), cycle(views))
            for image in load_images(arguments, group, file, view, centre_mm)
        ]
        for path, image in zip(paths, images, strict=True):
            if image.views is None:
                raise ContractError(f"{path}: {with_flags(image.notices[-1], arguments)}")
            for notice in image.notices:
                warn(f"{path}: {notice}")
    return images


def _frame_volume(arguments: argparse.Namespace, grid: GridSpec) -> tuple[View, ...]:
    _refuse(arguments, ("detector_origin", "layout", "in_front"), "has a meaning only with --geometry")
    if arguments.angles:
        _refuse(arguments, ("view",), "cannot be used with --angles")
    primary, mirror = (
        (arguments.angles[0], arguments.mirror) if arguments.angles else NAMED_VIEWS[arguments.view or "ap"]
    )
    secondary = arguments.angles[1] if arguments.angles else 0.0
    count = 1 if arguments.orbit is None else arguments.orbit
    if not 1 <= count <= Limit.VIEWS.most:
        raise ContractError(f"--orbit is {count}; a whole number from 1 to {Limit.VIEWS.most:,} is needed")
    return framing_views(
        grid,
        [(primary + 360 * index / count, secondary) for index in range(count)],
        mirror=mirror,
        source_to_isocentre_mm=arguments.source_to_isocentre,
        source_to_detector_mm=arguments.source_to_detector,
        shape=arguments.detector_size,
        spacing_mm=arguments.pixel_size,
        longest_side=1024 if count == 1 else 512,
    )


def scene_from(arguments: argparse.Namespace, grid: GridSpec) -> tuple[tuple[View, ...], NDArray]:
    """Return V views, and the volume's pose in each, (V, 4, 4).

    Views from angles are aimed at where the volume is before --pose moves it, so that the move shows.
    """
    if arguments.mirror and not arguments.angles:
        raise ContractError("--mirror has a meaning only with --angles")
    poses = (load_pose(arguments.pose) if arguments.pose else np.eye(4)).reshape(-1, 4, 4)
    if arguments.geometry:
        _refuse(arguments, ("view", "orbit"), "cannot be used with --geometry, which places the views")
        views = views_from(arguments, centre_mm=(poses[0] @ (*grid.centre_mm, 1))[:3])
    else:
        views = _frame_volume(arguments, grid)
    if len(views) == 1:
        views *= len(poses)
    if len(poses) not in (1, len(views)):
        raise ContractError(
            f"{arguments.pose} has {len(poses)} poses; 1 or {len(views)}, one per view, are needed"
        )
    return views, np.broadcast_to(poses, (len(views), 4, 4))
