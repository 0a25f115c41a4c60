"""Reading a file of any kind for `dpt info`, and gathering what there is to say."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import dpt.io
from dpt._arguments import Floats
from dpt.cli import _descriptions as describe
from dpt.cli._scene_options import scene_from
from dpt.cli._view_options import radiograph_from, scan_from, views_from
from dpt.cli._volume_options import volume_from
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._volumes.volume_files import volume_format
from dpt.volumes import GridSpec


@dataclass
class Report:
    """What was read. The views, grid and pose are what can be drawn."""

    title: str
    lines: describe.Lines
    notices: list[str] = field(default_factory=list)
    views: Sequence[View] | None = None
    grid: GridSpec | None = None
    pose: Floats | None = None


def _volume(arguments: argparse.Namespace, sized: bool) -> Report:
    volume = volume_from(arguments, arguments.file, quiet=True)
    title = f"a volume ({volume_format(Path(arguments.file))})"
    report = Report(title, describe.describe_volume(volume, sized=sized), list(volume.notices))
    flags = ("geometry", "view", "angles", "orbit", "pose", "output", "detector_size", "pixel_size")
    if sized and any(
        getattr(arguments, name) is not None for name in (*flags, "source_to_detector", "source_to_isocentre")
    ):
        views, poses = scene_from(arguments, volume.grid)
        report.lines += describe.describe_views(views) + describe.describe_sight(volume.grid, views, poses)
        report.views, report.grid, report.pose = views, volume.grid, poses[0]
    return report


def _with_views(report: Report, views: Sequence[View] | None, sized: bool) -> Report:
    if views:
        report.lines += describe.describe_views(views, sized=sized)
        report.views = views if sized else None
    return report


def _radiograph(arguments: argparse.Namespace, sized: bool) -> Report:
    image = radiograph_from(arguments, arguments.file, arguments.geometry)
    report = Report("a radiograph", describe.describe_images(image.depths, "frame"), list(image.notices))
    return _with_views(report, image.views, sized)


def _scan(arguments: argparse.Namespace, sized: bool) -> Report:
    scan = scan_from(arguments, arguments.file)
    report = Report("a scan", describe.describe_images(scan.depths, "projection"), list(scan.notices))
    return _with_views(report, scan.views, sized)


def _geometry(arguments: argparse.Namespace, sized: bool) -> Report:
    return _with_views(Report("a geometry", []), views_from(arguments, arguments.file), sized)


_READERS: dict[str, Callable[[argparse.Namespace, bool], Report]] = {
    "volume": _volume,
    "radiograph": _radiograph,
    "scan": _scan,
    "geometry": _geometry,
    "pose": lambda arguments, _: Report("a pose", describe.describe_poses(dpt.io.load_pose(arguments.file))),
    "spectrum": lambda arguments, _: Report(
        "a spectrum", describe.describe_spectrum(dpt.io.load_spectrum(arguments.file))
    ),
    "structures": lambda arguments, _: Report(
        "a table of structures", describe.describe_structures(dpt.io.load_structures(arguments.file))
    ),
}
# A file that lacks these can still be described in part. Where a distance or a pitch will do, the distance is
# taken, since it suits pixels of any shape.
_STAND_INS = {
    "spacing": [1.0],
    "detector_size": [2, 2],
    "source_to_detector": 1000.0,
    "pixel_size": [1.0],
    "in_front": [0.0, 0.0, 0.0],
}


def _read(kind: str, arguments: argparse.Namespace, sized: bool) -> Report:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = _READERS[kind](arguments, sized)
    if sized:
        report.notices += (_unnamed(warning.message, arguments) for warning in caught)
    return report


def _unnamed(message: object, arguments: argparse.Namespace) -> str:
    return str(message).removeprefix(f"{arguments.file}: ").removeprefix(f"{Path(arguments.file)}: ")


def _read_in_part(kind: str, arguments: argparse.Namespace) -> Report:
    """Read a file, with stand-ins for the facts that its refusals ask for. The refusals become notices."""
    refusals: list[ContractError] = []
    while True:
        try:
            report = _read(kind, arguments, not refusals)
        except ContractError as refusal:
            refusals.append(refusal)
            unset = (name for name in _STAND_INS if getattr(arguments, name) is None)
            asked = next((name for name in unset if f"--{name.replace('_', '-')}" in str(refusal)), None)
            if asked is None or arguments.output:
                raise refusals[0] from None
            arguments = argparse.Namespace(**vars(arguments) | {asked: _STAND_INS[asked]})
        else:
            # A refusal that asks for two facts is followed by one that asks for the second again.
            last_flags = {str(refusal).rpartition("--")[2]: refusal for refusal in reversed(refusals)}
            report.notices += (_unnamed(refusal, arguments) for refusal in reversed(last_flags.values()))
            return report


def report_on(arguments: argparse.Namespace, kinds: Sequence[str]) -> Report:
    """Read the file as the first of `kinds` that it is. If it is none, the first one's refusal stands."""
    refusals = []
    for kind in kinds:
        try:
            return _read_in_part(kind, arguments)
        except ContractError as refusal:
            refusals.append(refusal)
    raise refusals[0]
