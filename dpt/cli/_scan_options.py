"""The flags by which commands open a scan."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from dpt.cli._messages import keywords_from
from dpt.cli._parsers import add_flags
from dpt.cli._view_options import add_geometry_options, add_image_options
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt.geometry import View
    from dpt.io import Scan

_LAYOUT_FLAGS = {
    "--scan-angles FIRST STEP": "in degrees; with --pixel-size and the distances, they need no --geometry",
    "--detector-radius MM": "of a cylindrical detector; the distance from the source, if it is centred there",
    "--rise-per-turn MM": "for a helix: how far the beam climbs the sample as the angle grows by 360 degrees",
    "--axis-tilt DEGREES": "for laminography: how far the top of the axis leans towards the source",
    "--axis {vertical,horizontal}": "how the rotation axis lies in the stored images (default: vertical)",
    "--axis-offset PIXELS": "the axis's column in the middle row, less the middle column; before binning",
    "--axis-roll DEGREES": "how far the axis leans in the images; positive if its column grows with the row",
    "--bin N": "average N x N pixels",
    "--every N": "use every Nth view",
}
_PLACING_FLAGS = {
    "--stack-step MM": "for several scans: how much higher in the sample each lies (default: as they say)",
    "--[no-]find-axis": "find the rotation axis from the images (default: if the file does not place it)",
}
_PHASE_FLAGS = {
    "--delta-over-beta RATIO": "the material's; applies Paganin's filter",
    "--energy KEV": "the beam's (default: as the file says)",
    "--distance MM": "from the sample to the detector (default: as the geometry or the file says)",
}


def add_scan_layout_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only scans have."""
    add_flags(parser, "scan", _LAYOUT_FLAGS)
    parser.set_defaults(axis="vertical", axis_offset=0.0, bin=1)


def add_scan_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `scan_from`, `place_views` and `phase_from`."""
    parser.add_argument("more_scans", nargs="*", metavar="SCAN", help="the same sample at other heights")
    add_scan_layout_options(parser)
    add_flags(parser, "placing the views", _PLACING_FLAGS)
    add_geometry_options(parser, for_scans=True)
    add_image_options(parser)
    add_flags(parser, "phase retrieval", _PHASE_FLAGS)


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
    from inspect import signature

    from dpt.io import open_scan

    keywords = keywords_from(arguments, *signature(open_scan).parameters)
    scan = open_scan([path, *getattr(arguments, "more_scans", ())], **keywords)
    if "delta_over_beta" in arguments:
        # What phase retrieval lacks is asked for now, and not after the other corrections.
        phase_from(arguments, scan)
    return scan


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


def as_stored(arguments: argparse.Namespace, views: Iterable[View]) -> list[View]:
    """Return the views of a scan for its images as they lie in their files, whatever --axis did to them."""
    if arguments.axis == "vertical" or arguments.detector_radius:
        return list(views)
    return [replace(v, u=v.v, v=v.u, spacing_mm=v.spacing_mm[::-1], shape=v.shape[::-1]) for v in views]
