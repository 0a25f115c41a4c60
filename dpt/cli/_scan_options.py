"""Opening a scan, and placing its views, as the flags say."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from inspect import signature

import dpt
from dpt.cli._messages import keywords_from
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io import Scan, open_scan


def phase_from(arguments: argparse.Namespace, scan: Scan, speaks: bool = False) -> Scan:
    """Return the scan with its phase retrieved, if the flags ask for that. Nothing is read yet."""
    if arguments.delta_over_beta is None:
        if arguments.energy is not None or arguments.distance is not None:
            raise ContractError("--energy and --distance are for phase retrieval; add --delta-over-beta")
        return scan
    beam = {"energy_kev": arguments.energy, "distance_mm": arguments.distance}
    retrieved = dpt.corrections.retrieve_phase(scan, delta_over_beta=arguments.delta_over_beta, **beam)
    if speaks:
        print(retrieved.findings[-1], flush=True)
    return retrieved


def scan_from(arguments: argparse.Namespace, path: str) -> Scan:
    """Open a scan as the flags say. It has the weights of --weights, if the command takes that flag."""
    keywords = keywords_from(arguments, *signature(open_scan).parameters)
    scan = open_scan([path, *getattr(arguments, "more_scans", ())], **keywords)
    if "delta_over_beta" in arguments:
        # What phase retrieval lacks is asked for now, and not after the other corrections.
        phase_from(arguments, scan)
    return scan


def place_views(arguments: argparse.Namespace, scan: Scan, speaks: bool) -> Scan:
    """Return the scan with the views that its images show."""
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
