"""`dpt info`: reading a file of any kind, and saying what dpt finds in it."""

import argparse
import csv
import json
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import dpt.io
from dpt.cli import _descriptions as describe
from dpt.cli._messages import (
    RENAMED,
    RENAMED_FOR_VOLUMES,
    collect_warnings,
    keywords_from,
    name_of,
    printable,
    with_flags,
)
from dpt.cli._outputs import check_output, new_figure, save_figure
from dpt.cli._scan_options import scan_from
from dpt.cli._view_options import load_images, scene_from, views_from
from dpt.cli._volume_options import reading_volume, volume_from
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._volumes.volume_files import read_volume
from dpt.volumes import GridSpec

# A volume is described from about this many of its voxels, so that one of any size can be.
_DESCRIBED_VOXELS = 2**26
_WIDTH = 110


@dataclass
class Report:
    """What was read. The views, grid and pose are what can be drawn."""

    title: str
    lines: describe.Lines
    notices: list[str] = field(default_factory=list)
    views: Sequence[View] | None = None
    grid: GridSpec | None = None
    pose: NDArray | None = None


def _volume(arguments: argparse.Namespace, sized: bool) -> Report:
    with reading_volume(arguments) as keywords:
        volume, grid, segments = read_volume(arguments.file, **keywords, most_voxels=_DESCRIBED_VOXELS)
    if segments or arguments.keep:
        volume = volume_from(arguments, arguments.file)
    title = f"a volume ({dpt.io.identify(arguments.file).format})"
    report = Report(title, describe.describe_volume(grid, volume, sized=sized), list(volume.notices))
    flags = ("geometry", "view", "angles", "orbit", "pose", "output", "detector_size", "pixel_size")
    if sized and keywords_from(arguments, *flags, "source_to_detector", "source_to_isocentre"):
        views, poses = scene_from(arguments, grid)
        report.lines += describe.describe_views(views) + describe.describe_sight(grid, views, poses)
        report.views, report.grid, report.pose = views, grid, poses[0]
    return report


def _with_views(report: Report, views: Sequence[View] | None, sized: bool) -> Report:
    if views:
        report.lines += describe.describe_views(views, sized=sized)
        report.views = views if sized else None
    return report


def _radiograph(arguments: argparse.Namespace, sized: bool) -> Report:
    (image,) = load_images(arguments, [arguments.file], arguments.geometry, arguments.view)
    report = Report("a radiograph", describe.describe_images(image.depths, "frame"), list(image.notices))
    return _with_views(report, image.views, sized)


def _scan(arguments: argparse.Namespace, sized: bool) -> Report:
    try:
        with scan_from(arguments, arguments.file) as scan:
            report = Report("a scan", describe.describe_images(scan.depths, "projection"), list(scan.notices))
        return _with_views(report, scan.views, sized)
    except dpt.io.MissingArgumentError as request:
        if "scan_angles_deg" not in request.missing or arguments.output:
            raise
        # Any circle will do for describing the images, and what is said about it is dropped.
        circle = {"scan_angles": (0, 1), "pixel_size": 1, "source_to_isocentre": 1, "source_to_detector": 2}
        report = _scan(argparse.Namespace(**vars(arguments) | circle), sized)
        return Report(report.title, report.lines[:2], [*report.notices, str(request)])


def _geometry(arguments: argparse.Namespace, sized: bool) -> Report:
    return _with_views(Report("a geometry", []), views_from(arguments, arguments.file), sized)


def _record(arguments: argparse.Namespace, _: bool) -> Report:
    """Describe a picture, a table of poses, or the header of a recipe, a checkpoint or a draft."""
    path = Path(arguments.file)
    try:
        if path.suffix.lower() in (".gif", ".png"):
            with Image.open(path) as film:
                frames = f"{count} frames of " if (count := getattr(film, "n_frames", 1)) > 1 else ""
            return Report(
                "a picture, for looking at", [("size", f"{frames}{film.height} rows x {film.width} columns")]
            )
        if path.suffix.lower() == ".csv":
            heading, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
            return Report("a table of poses", [("frames", str(len(rows))), ("names", ", ".join(heading))])
        if path.suffix.lower() == ".json":
            record = json.loads(path.read_bytes())
        else:
            with np.load(path / "record.npz" if path.is_dir() else path) as archive:
                record = json.loads(archive["header"].tobytes())
        title, entries = f"a record ({record.pop('format')})", record.pop("job", {}) | record
    except (OSError, ValueError, LookupError, AttributeError, TypeError, EOFError, BadZipFile) as error:
        raise ContractError(f"{path}: it is damaged, or is not a file that dpt wrote ({error})") from error
    return Report(title, [(key, textwrap.shorten(json.dumps(value), 200)) for key, value in entries.items()])


_READERS: dict[str, Callable[[argparse.Namespace, bool], Report]] = {
    "volume": _volume,
    "radiograph": _radiograph,
    "scan": _scan,
    "geometry": _geometry,
    "record": _record,
    "pose": lambda arguments, _: Report("a pose", describe.describe_poses(dpt.io.load_pose(arguments.file))),
    "spectrum": lambda arguments, _: Report(
        "a spectrum", describe.describe_spectrum(dpt.io.load_spectrum(arguments.file))
    ),
    "structures": lambda arguments, _: Report(
        "a table of structures", describe.describe_structures(dpt.io.load_structures(arguments.file))
    ),
    "mesh": lambda arguments, _: Report(
        "a closed mesh", describe.describe_mesh(dpt.io.load_mesh(arguments.file))
    ),
}
# A file that lacks these can still be described in part. Where a distance or a pitch will do, the distance is
# taken, since it suits pixels of any shape.
_PLACEHOLDERS = {
    "spacing": [1.0],
    "detector_size": [2, 2],
    "source_to_detector": 1000.0,
    "pixel_size": [1.0],
    "in_front": [0.0, 0.0, 0.0],
}


def _tidy(message: object, arguments: argparse.Namespace) -> str:
    """Return a notice in terms of flags, without the file's name."""
    text = with_flags(message, arguments)
    return text.removeprefix(f"{arguments.file}: ").removeprefix(f"{Path(arguments.file)}: ")


def _read_in_part(kind: str, arguments: argparse.Namespace) -> Report:
    """Read a file, with placeholders for the arguments that it lacks. Requests for them become notices."""
    requests: list[dpt.io.MissingArgumentError] = []
    while True:
        try:
            with collect_warnings() as caught:
                report = _READERS[kind](arguments, not requests)
        except dpt.io.MissingArgumentError as request:
            # A request for two arguments is followed by one that asks for the second again.
            if not any(set(request.missing) <= set(earlier.missing) for earlier in requests):
                requests.append(request)
            renamed = RENAMED | RENAMED_FOR_VOLUMES if kind == "volume" and not arguments.spacing else RENAMED
            asked = {name_of(keyword, arguments, renamed) for keyword in request.missing}
            unset = [name for name in _PLACEHOLDERS if name in asked and getattr(arguments, name) is None]
            if not unset or arguments.output or (kind == "volume" and arguments.geometry):
                raise requests[0] from None
            arguments = argparse.Namespace(**vars(arguments) | {unset[0]: _PLACEHOLDERS[unset[0]]})
        except ContractError as refusal:
            raise (requests[0] if requests else refusal) from None
        else:
            notices = [*report.notices, *(requests or (warning.message for warning in caught))]
            report.notices = list(dict.fromkeys(_tidy(notice, arguments) for notice in notices))
            return report


def _likely_kinds(arguments: argparse.Namespace) -> Sequence[str]:
    """Return what the file may hold, the likeliest first. Bare images are what the flags speak of."""
    try:
        file_type = dpt.io.identify(arguments.file)
    except ContractError:
        # With a geometry from elsewhere, any folder may hold projections.
        if arguments.geometry and Path(arguments.file).is_dir():
            return ["scan"]
        raise
    kinds = file_type.kinds
    # Trying a long table as each kind in turn would only delay its refusal.
    if file_type.format == "text" and Path(arguments.file).stat().st_size > 2**20:
        return kinds[:1]
    if "scan" in kinds and not arguments.spacing:
        # A large stack with a geometry is opened as a scan, so that it is not read whole.
        large = file_type.format in ("TIFF", "NumPy") and Path(arguments.file).stat().st_size > 2**28
        if arguments.scan_angles or (large and arguments.geometry):
            return ["scan"]
    if file_type.format in ("TIFF", "TIFF slices", "NumPy") and kinds[0] in ("volume", "scan"):
        if arguments.spacing:
            return sorted(kinds, key=lambda kind: kind != "volume")
        if arguments.geometry or arguments.pixels or arguments.flat is not None:
            return sorted(kinds, key=lambda kind: kind == "volume")
    return kinds


def _report_on(arguments: argparse.Namespace) -> Report:
    """Read the file as the first of its likely kinds that it is. If it is none, the first refusal stands."""
    refusals = []
    for kind in [arguments.kind] if arguments.kind else _likely_kinds(arguments):
        try:
            return _read_in_part(kind, arguments)
        except ContractError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def run(arguments: argparse.Namespace) -> None:
    path = Path(arguments.file)
    if arguments.output:
        check_output(arguments.output, (".png", ".svg", ".pdf"))
    report = _report_on(arguments)
    if arguments.output:
        if not report.views:
            raise ContractError(
                f"{path}: there is no geometry to draw{''.join(f'; {n}' for n in report.notices[-1:])}"
            )
        figure = new_figure(10, 9)
        dpt.plot.scene(report.views, report.grid, report.pose, ax=figure.subplots(2, 2))
        save_figure(figure, arguments.output)
        report.lines.append(("drawing", arguments.output))
    elif report.views and report.grid:
        report.lines.append(("drawing", "add -o scene.png to draw the source, the detector and the volume"))
    print(f"{path}: {report.title}")
    for label, text in (*report.lines, *(("notice", notice) for notice in report.notices)):
        # Only the list of names is wrapped, so that every other fact can be found with grep.
        # Names come from files, and must not steer the terminal.
        label, text = printable(label), printable(text)
        rows = textwrap.wrap(text, _WIDTH - 15) if label == "names" else [text]
        print(f"  {label:<12} " + f"\n{'':15}".join(rows))
