"""The flags by which commands open a scan."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from dpt.cli._view_options import _add_shared, _keywords, add_image_options
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt.geometry import View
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
        "--rise-per-turn",
        type=float,
        default=0.0,
        metavar="MM",
        help="for a helix: how far the beam climbs the sample as the angle grows by 360 degrees",
    )
    group.add_argument(
        "--axis-tilt",
        type=float,
        default=0.0,
        metavar="DEGREES",
        help="for laminography: how far the top of the axis leans towards the source",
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
    parser.add_argument(
        "more_scans", nargs="*", metavar="SCAN", help="more scans of a tall sample, at other heights"
    )
    parser.add_argument(
        "--stack-step",
        type=float,
        metavar="MM",
        help="for several scans: how much higher in the sample each lies (default: as their files say)",
    )
    group = parser.add_argument_group("phase retrieval")
    group.add_argument(
        "--delta-over-beta", type=float, metavar="RATIO", help="the material's; applies Paganin's filter"
    )
    group.add_argument("--energy", type=float, metavar="KEV", help="the beam's (default: as the file says)")
    group.add_argument(
        "--distance",
        type=float,
        metavar="MM",
        help="from the sample to the detector (default: as the geometry or the file says)",
    )


def phase_from(arguments: argparse.Namespace, scan: Scan, speaks: bool = False) -> Scan:
    """Return the scan with its phase retrieved, if the flags ask for that. Nothing is read yet."""
    if arguments.delta_over_beta is None:
        if arguments.energy is not None or arguments.distance is not None:
            raise ContractError("--energy and --distance are for phase retrieval; add --delta-over-beta")
        return scan
    from dpt.corrections import retrieve_phase

    beam = {"energy_kev": arguments.energy, "distance_mm": arguments.distance}
    retrieved = retrieve_phase(scan, delta_over_beta=arguments.delta_over_beta, **beam)
    if speaks:
        print(retrieved.findings[-1], flush=True)
    return retrieved


def scan_from(arguments: argparse.Namespace, path: str) -> Scan:
    """Open a scan as the flags say. It has the weights of --weights, if the command takes that flag."""
    from dpt.io import open_scan

    circle = ("scan_angles_deg", "detector_radius_mm", "source_to_isocentre_mm")
    layout = ("axis", "axis_offset_pixels", "axis_roll_deg", "binning", "every")
    keywords = _keywords(arguments, "geometry", "pixels", "flat", "dark", *circle, *layout)
    keywords |= {"rise_per_turn_mm": arguments.rise_per_turn, "axis_tilt_deg": arguments.axis_tilt}
    given = vars(arguments)
    paths = [path, *given.get("more_scans", ())]
    scan = open_scan(paths, stack_step_mm=given.get("stack_step"), weights=given.get("weights"), **keywords)
    if "delta_over_beta" in given:
        # What phase retrieval lacks is asked for now, and not after the other corrections.
        phase_from(arguments, scan)
    return scan


def as_stored(arguments: argparse.Namespace, views: Iterable[View]) -> list[View]:
    """Return the views of a scan for its images as they lie in their files, whatever --axis did to them."""
    if arguments.axis == "vertical" or arguments.detector_radius:
        return list(views)
    return [replace(v, u=v.v, v=v.u, spacing_mm=v.spacing_mm[::-1], shape=v.shape[::-1]) for v in views]
