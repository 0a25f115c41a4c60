"""`dpt render`: radiographs of a volume."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import dpt
from dpt._whole_files import claim_frames, claim_output, whole_file
from dpt.cli._beam_options import add_beam_options, instruments_from, spectrum_from
from dpt.cli._messages import defer_warnings
from dpt.cli._outputs import check_output
from dpt.cli._parsers import Commands, add_command, add_flag, add_flags
from dpt.cli._scene_options import add_scene_options, scene_from
from dpt.cli._volume_options import add_volume_options, volume_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PICTURES = (".png", ".gif")
_ARRAYS = (".tif", ".tiff", ".npy")


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "render",
        "make radiographs of a CT",
        _run,
        "dpt render ct.nii.gz -o ap.png",
        "dpt render dicom_folder --angles 30 -15 --source-to-detector 1200 -o lao.dcm",
        "dpt render ct.nii.gz --kvp 120 --filter Al:2.5 --photons 5000 --seed 1 -o noisy.png",
        "dpt render ct.nii.gz --kvp 120 --scatter --grid-transmission 0.7 0.15 --collimator 300 250 -o a.png",
        "dpt render ct.nii.gz --kvp 80 --instrument wire.stl steel poses.json -o insertion.gif",
        "dpt render ct.nii.gz --orbit 36 -o turn.gif",
        "dpt render ct.nii.gz --geometry views.json --pose pose.json -o depths.tif",
        "dpt render ct.nii.gz --labels labels.nii.gz --names names.csv --keep 'rib_*' -o ribs.png",
    )
    parser.add_argument("volume", metavar="CT", help="NIfTI, NRRD, MetaImage, DICOM, TIFF or .npy")
    add_flag(
        parser,
        "-o --output FILE",
        ".png or .gif for a picture; .tif, .npy or .dcm for optical depth. Several views make numbered "
        ".png files, or one file of any other kind",
        required=True,
    )
    add_flag(parser, "--save-geometry FILE", "also write the views, as .json or RTK .xml")
    add_scene_options(parser)
    add_volume_options(parser)
    add_beam_options(parser)
    flags = {
        "--integration {joseph,cell_gauss,midpoint}": "default: joseph",
        "--samples N": "along each ray, for midpoint (default: 500)",
        "--numerics {fast,exact}": "default: fast",
        "--device NAME": "cpu or cuda:N (default: CUDA when present)",
        "--backend NAME": "one that `dpt backends` lists (default: the fastest)",
    }
    add_flags(parser, "computing", flags)
    parser.set_defaults(integration="joseph", numerics="fast")


def _save_images(images: NDArray, views: Sequence[dpt.geometry.View] | None, path: Path) -> str:
    """Write (V, rows, columns), and return the names written. Without views they are not marked as depths."""
    import numpy as np

    squeezed = images if len(images) > 1 else images[0]
    if path.suffix.lower() in _PICTURES:
        paths = dpt.plot.save_pictures(images, views, path)
        return f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else str(path)
    if path.suffix.lower() == ".npy":
        with whole_file(path) as draft, draft.open("wb") as file:
            np.save(file, squeezed)
    elif views is None:
        import tifffile

        with whole_file(path) as draft:
            tifffile.imwrite(draft, squeezed, photometric="minisblack")
    else:
        dpt.io.save_radiograph(images, views, path)
    return str(path)


def _run(arguments: argparse.Namespace) -> None:
    from dpt.cli._exposures import expose, infer_units, whiten_shutters

    output = check_output(arguments.output, _ARRAYS if arguments.signal else (*_PICTURES, *_ARRAYS, ".dcm"))
    if arguments.save_geometry:
        check_output(arguments.save_geometry, (".json", ".xml"))
    if arguments.samples is not None and arguments.integration != "midpoint":
        raise ContractError("--samples has a meaning only with --integration midpoint")
    spectrum = spectrum_from(arguments)
    with defer_warnings():
        volume = volume_from(arguments, arguments.volume)
        views, poses = scene_from(arguments, volume.grid)
        instruments = instruments_from(arguments, len(views))
        if len(views) == 1:
            # An instrument that moves makes a film from one view, as a volume that moves does.
            frames = max((one.pose.size // 16 for one in instruments), default=1)
            views, poses = views * frames, poses.repeat(frames, axis=0)
        # Only now are the frames' names known, and the files that a folder or a header led to.
        claim_frames(output, len(views) if output.suffix.lower() == ".png" else 1, named=True)
        if arguments.save_geometry:
            claim_output(arguments.save_geometry, named=True)
        is_picture = output.suffix.lower() in _PICTURES
        volume = infer_units(volume, arguments.volume, for_picture=is_picture, spectral=spectrum is not None)
    images = expose(arguments, volume, views, poses, spectrum, instruments)
    if arguments.collimator and is_picture:
        whiten_shutters(images, views, arguments)
    if arguments.save_geometry:
        dpt.io.save_views(views, arguments.save_geometry)
    written = _save_images(images, None if arguments.signal else views, output)
    (rows, columns), count = views[0].shape, f"{len(views)} views of " if len(views) > 1 else ""
    print(f"Wrote {written}: {count}{rows} rows x {columns} columns.")
