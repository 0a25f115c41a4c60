"""The flags by which commands open a scan."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from dpt.cli._view_options import _add_shared, _keywords, add_image_options

if TYPE_CHECKING:
    from dpt.io import Scan


def add_scan_layout_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only scans have."""
    group = parser.add_argument_group("scan")
    group.add_argument(
        "--scan-angles",
        type=float,
        nargs=2,
        metavar=("FIRST", "STEP"),
        help="in degrees; with --pixel-size and the distances, a circular scan without a geometry file",
    )
    group.add_argument(
        "--detector-radius",
        type=float,
        metavar="MM",
        help="for a cylindrical detector; the distance from the source, if it is centred there",
    )
    group.add_argument(
        "--axis",
        choices=("vertical", "horizontal"),
        default="vertical",
        help="how the rotation axis lies in the images; horizontal transposes them (default: vertical)",
    )
    group.add_argument(
        "--axis-offset",
        type=float,
        default=0.0,
        metavar="PIXELS",
        help="the axis's column in the middle row, less the middle column; before binning",
    )
    group.add_argument(
        "--axis-roll",
        type=float,
        default=0.0,
        metavar="DEGREES",
        help="how far the axis leans in the images; positive if its column grows with the row",
    )
    group.add_argument("--bin", type=int, default=1, metavar="N", help="average N x N pixels")
    group.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth view")


def add_scan_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `scan_from`."""
    add_scan_layout_options(parser)
    _add_shared(parser)
    add_image_options(parser)


def scan_from(arguments: argparse.Namespace, path: str) -> Scan:
    """Open a scan as the flags say. It has the weights of --weights, if the command takes that flag."""
    from dpt.io import open_scan

    circle = ("scan_angles_deg", "detector_radius_mm", "source_to_isocentre_mm")
    layout = ("axis", "axis_offset_pixels", "axis_roll_deg", "binning", "every")
    keywords = _keywords(arguments, "geometry", "pixels", "flat", "dark", *circle, *layout)
    return open_scan(path, weights=getattr(arguments, "weights", None), **keywords)
