"""The flags by which commands take a geometry file, and what geometry and image files lack."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

from dpt.cli._messages import RENAMED, defer_warnings, flag_of, with_flags
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dpt.geometry import View
    from dpt.io import Radiograph, Scan

# The detector's primary angle, and whether the picture is mirrored to put the patient's left on the right.
NAMED_VIEWS = {"ap": (180.0, True), "pa": (0.0, False), "lateral": (90.0, False)}


def _number_or_path(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _add_shared(parser: argparse.ArgumentParser, *, several: bool = False) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("geometry")
    group.add_argument(
        "--geometry",
        metavar="FILE",
        action="append" if several else "store",
        help="views as dpt's .json, RTK .xml, Nikon .xtekct, a K R t calibration, matrices or ASTRA vectors"
        + ("; repeat it to give one for each image" if several else ""),
    )
    group.add_argument(
        "--pixel-size",
        type=float,
        nargs="+",
        metavar="MM",
        help="the pitch at the detector: one number, or that of columns and then of rows",
    )
    group.add_argument("--source-to-detector", type=float, metavar="MM", help="distance along the beam")
    group.add_argument("--source-to-isocentre", type=float, metavar="MM", help="distance along the beam")
    group.add_argument(
        "--detector-origin",
        type=float,
        nargs=2,
        metavar=("X", "Y"),
        help="for RTK: the origin of the projection images in mm (default: they are centred)",
    )
    group.add_argument(
        "--layout", choices=("matrices", "cone_vec", "parallel3d_vec"), help="what rows of 12 numbers are"
    )
    group.add_argument(
        "--in-front",
        type=float,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help="for matrices: a point in front of the source (default: the middle of the scene)",
    )
    return group


def add_image_options(parser: argparse.ArgumentParser) -> None:
    """Add --pixels, --flat and --dark."""
    group = parser.add_argument_group("image values")
    group.add_argument(
        "--pixels",
        choices=("counts", "depth", "log_counts", "scaled_depth"),
        help="what the values are; the last two are processed pictures, with bone dark and with bone bright",
    )
    for flag, beam in (("--flat", "the open beam"), ("--dark", "the beam off")):
        group.add_argument(
            flag,
            type=_number_or_path,
            metavar="PATH|N",
            help=f"the counts with {beam}: an image, a folder of them or a number",
        )


def _add_angles(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--angles",
        type=float,
        nargs=2,
        metavar=("LAO", "CRANIAL"),
        help="where the detector is, in degrees; 0 0 is in front of the patient (PA)",
    )


def add_geometry_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `views_from`. A command may also build views of its own from them.

    They are --geometry, --detector-size, --pixel-size, --source-to-detector, --source-to-isocentre, --angles,
    --detector-origin, --layout and --in-front. All default to None.
    """
    group = _add_shared(parser)
    group.add_argument("--detector-size", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="in pixels")
    _add_angles(group)


def add_radiograph_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `radiographs_from`. Here --geometry and --view may be repeated."""
    group = _add_shared(parser, several=True)
    _add_angles(group)
    group.add_argument(
        "--view",
        type=str.lower,
        choices=tuple(NAMED_VIEWS),
        action="append",
        help="in place of --angles, as `dpt render` shows it; repeat it to give one for each image",
    )
    add_mirror_option(group)
    add_image_options(parser)


def add_mirror_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--mirror",
        action="store_true",
        help="with --angles: the image is as seen from the source, as an AP view is hung",
    )


def _keywords(arguments: argparse.Namespace, *extra: str) -> dict[str, Any]:
    """Return the flags' values for the keywords that all readers take, and for `extra`."""
    shared = ("spacing_mm", "source_to_detector_mm", "detector_origin_mm", "in_front_mm", "layout")
    return {keyword: getattr(arguments, RENAMED.get(keyword, keyword)) for keyword in (*shared, *extra)}


def views_from(
    arguments: argparse.Namespace, path: str | None = None, *, centre_mm: ArrayLike | None = None
) -> tuple[View, ...]:
    """Return the views in `path`, by default --geometry. `centre_mm` is the centre of the volume, if any."""
    from dpt.io import load_views

    path = path or arguments.geometry
    for name in ("angles", "source_to_isocentre"):
        if getattr(arguments, name) is not None:
            raise ContractError(f"{flag_of(name)} cannot be used with {path}, which places the views")
    keywords = _keywords(arguments, "shape")
    keywords["in_front_mm"] = arguments.in_front or centre_mm
    return load_views(path, **keywords)


def load_images(
    arguments: argparse.Namespace,
    paths: list[str],
    geometry: str | None,
    view: str | None,
    centre_mm: ArrayLike | None = None,
) -> list[Radiograph]:
    """Return images, which may lack views."""
    from dpt.io import load_radiographs

    keywords = _keywords(
        arguments, "source_to_isocentre_mm", "angles_deg", "mirror", "pixels", "flat", "dark"
    )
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
                warnings.warn(f"{path}: {notice}", stacklevel=1)
    return images


def add_trajectory_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `place_views`."""
    group = parser.add_argument_group("rotation axis")
    group.add_argument(
        "--find-axis",
        action=argparse.BooleanOptionalAction,
        help="find the rotation axis from the images (default: if the file does not place it)",
    )


def place_views(arguments: argparse.Namespace, scan: Scan, speaks: bool) -> Scan:
    """Return the scan with the views that its images show."""
    import dpt

    if not arguments.find_axis and (scan.places_axis or arguments.find_axis is False or arguments.auto):
        return replace(scan, places_axis=True) if arguments.find_axis is False else scan
    try:
        axis = dpt.find_axis(scan)
    except ContractError:
        if arguments.find_axis:
            raise
        # The reconstruction says that the axis is in doubt, or why it cannot take the views.
        return scan
    if not arguments.find_axis and not axis.is_significant:
        return replace(scan, places_axis=abs(axis.shift_pixels) <= 1)
    if speaks:
        offset = arguments.axis_offset + axis.shift_pixels * arguments.bin
        print(
            f"The rotation axis is at column {axis.column:.2f}, {axis.shift_pixels:+.2f} from the geometry's "
            f"(--axis-offset {offset:.2f})"
        )
    return replace(scan, views=axis.views, places_axis=True)
