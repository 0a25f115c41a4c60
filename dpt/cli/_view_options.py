"""The flags by which commands take a geometry file, and what geometry and image files lack."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING

from dpt.cli._messages import defer_warnings, flag_of, keywords_from, with_flags
from dpt.cli._parsers import add_flag, add_flags
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dpt.geometry import View
    from dpt.io import Radiograph

# The detector's primary angle, and whether the picture is mirrored to put the patient's left on the right.
NAMED_VIEWS = {"ap": (180.0, True), "pa": (0.0, False), "lateral": (90.0, False)}
_GEOMETRY = "views as dpt's .json, RTK .xml, Nikon .xtekct, a K R t calibration, matrices or ASTRA vectors"
_READER_FLAGS = {
    "--pixel-size MM...": "the pitch at the detector: one number, or that of columns and then of rows",
    "--source-to-detector MM": "distance along the beam",
    "--source-to-isocentre MM": "distance along the beam",
    "--detector-origin X Y": "for RTK: the origin of the projections in mm (default: they are centred)",
    "--layout {matrices,cone_vec,parallel3d_vec}": "what rows of 12 numbers are",
    "--in-front X Y Z": "for matrices: a point in front of the source (default: the middle of the scene)",
}
_READER_KEYWORDS = ("spacing_mm", "source_to_detector_mm", "detector_origin_mm", "in_front_mm", "layout")
_ANGLES = {"--angles LAO CRANIAL": "where the detector is, in degrees; 0 0 is in front of the patient (PA)"}


def _number_or_path(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def add_image_options(parser: argparse.ArgumentParser) -> None:
    """Add --pixels, --flat and --dark."""
    kinds = "what the values are; the last two are processed pictures, with bone dark and with bone bright"
    group = add_flags(parser, "image values", {"--pixels {counts,depth,log_counts,scaled_depth}": kinds})
    for flag, beam in (("--flat", "the open beam"), ("--dark", "the beam off")):
        meaning = f"the counts with {beam}: an image, a folder of them or a number"
        add_flag(group, f"{flag} PATH|N", meaning, type=_number_or_path)


def add_geometry_options(parser: argparse.ArgumentParser, *, for_scans: bool = False) -> None:
    """Add the flags for `views_from`, from which a command may also build views. All default to None."""
    own = {} if for_scans else {"--detector-size ROWS COLUMNS": "in pixels", **_ANGLES}
    add_flags(parser, "geometry", {"--geometry FILE": _GEOMETRY, **_READER_FLAGS, **own})


def add_radiograph_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `radiographs_from`. Here --geometry and --view may be repeated."""
    group = add_flags(parser, "geometry", _READER_FLAGS | _ANGLES)
    named = "in place of --angles, as `dpt render` shows it"
    for usage, meaning in (("--geometry FILE", _GEOMETRY), ("--view {ap,pa,lateral}", named)):
        add_flag(group, usage, f"{meaning}; repeat it to give one for each image", action="append")
    add_mirror_option(group)
    add_image_options(parser)


def add_mirror_option(group: argparse._ArgumentGroup) -> None:
    add_flag(group, "--mirror", "with --angles: the image is as seen from the source, as an AP view is hung")


def views_from(
    arguments: argparse.Namespace, path: str | None = None, *, centre_mm: ArrayLike | None = None
) -> tuple[View, ...]:
    """Return the views in `path`, by default --geometry. `centre_mm` is the centre of the volume, if any."""
    from dpt.io import load_views

    path = path or arguments.geometry
    for name in ("angles", "source_to_isocentre"):
        if getattr(arguments, name) is not None:
            raise ContractError(f"{flag_of(name)} cannot be used with {path}, which places the views")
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
    from dpt.io import load_radiographs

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
                warnings.warn(f"{path}: {notice}", stacklevel=1)
    return images
