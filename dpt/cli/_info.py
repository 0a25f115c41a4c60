"""`dpt info`: what dpt reads from a file."""

import argparse
import textwrap
from pathlib import Path

import dpt
from dpt.cli._messages import printable
from dpt.cli._outputs import check_output, new_figure, save_figure
from dpt.cli._parsers import Commands, add_command, add_flag
from dpt.cli._scan_options import add_scan_layout_options
from dpt.cli._scene_options import add_scene_options
from dpt.cli._view_options import add_image_options
from dpt.cli._volume_options import add_volume_options
from dpt.contracts import ContractError

_KINDS = ("volume", "radiograph", "scan", "geometry", "pose", "spectrum", "structures", "mesh")
_WIDTH = 110


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "info",
        "say what dpt reads from a file, and draw its geometry",
        _run,
        "dpt info dicom_folder",
        "dpt info geometry.xml --detector-size 512 512 --pixel-size 0.8",
        "dpt info ct.nii.gz --geometry views.json -o scene.png",
    )
    kinds = "a volume, radiograph, scan, geometry, pose, spectrum, table or mesh"
    parser.add_argument("file", metavar="FILE", help=kinds)
    parser.add_argument(
        "--as", dest="kind", choices=_KINDS, help="what the file is, where it could be either"
    )
    add_flag(parser, "-o --output FILE", "draw source, detector and volume: .png, .svg or .pdf")
    add_scene_options(parser)
    add_volume_options(parser)
    add_image_options(parser)
    add_scan_layout_options(parser)


def _run(arguments: argparse.Namespace) -> None:
    from dpt.cli._reports import report_on

    path = Path(arguments.file)
    if arguments.output:
        check_output(arguments.output, (".png", ".svg", ".pdf"))
    report = report_on(arguments)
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
