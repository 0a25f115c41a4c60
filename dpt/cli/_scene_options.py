"""The flags that place a volume and the views of it, for `dpt render` and `dpt info`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from dpt._limits import Limit
from dpt.cli._parsers import add_flags
from dpt.cli._view_options import NAMED_VIEWS, add_geometry_options, add_mirror_option, views_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dpt.geometry import View
    from dpt.volumes import GridSpec


def add_scene_options(parser: argparse.ArgumentParser) -> None:
    flags = {
        "--view {ap,pa,lateral}": "ap (the default) and pa have the patient's left on the right; "
        "lateral faces left",
        "--orbit N": "N views in a full turn about the patient's long axis",
        "--pose FILE": "moves the volume: dpt's .json, an ITK .tfm or a 4x4 matrix",
    }
    group = add_flags(
        parser, "view", flags, "Distances and sizes that are left out are chosen to frame the volume."
    )
    add_mirror_option(group)
    add_geometry_options(parser)


def _refuse(arguments: argparse.Namespace, flags: tuple[str, ...], reason: str) -> None:
    for flag in flags:
        if getattr(arguments, flag[2:].replace("-", "_")) is not None:
            raise ContractError(f"{flag} {reason}")


def _frame_volume(arguments: argparse.Namespace, grid: GridSpec) -> tuple[View, ...]:
    from dpt.geometry import framing_views

    _refuse(arguments, ("--detector-origin", "--layout", "--in-front"), "has a meaning only with --geometry")
    if arguments.angles:
        _refuse(arguments, ("--view",), "cannot be used with --angles")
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
    import numpy as np

    from dpt.io import load_pose

    if arguments.mirror and not arguments.angles:
        raise ContractError("--mirror has a meaning only with --angles")
    poses = (load_pose(arguments.pose) if arguments.pose else np.eye(4)).reshape(-1, 4, 4)
    if arguments.geometry:
        _refuse(arguments, ("--view", "--orbit"), "cannot be used with --geometry, which places the views")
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
