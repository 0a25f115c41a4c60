"""`dpt render`: radiographs of a volume."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import dpt
from dpt._whole_files import claim_frames, claim_output, whole_file
from dpt.cli._beam_options import instruments_from, spectrum_from
from dpt.cli._exposures import expose, infer_units, whiten_shutters
from dpt.cli._messages import defer_warnings
from dpt.cli._outputs import check_output
from dpt.cli._view_options import scene_from
from dpt.cli._volume_options import volume_from
from dpt.contracts import ContractError
from dpt.geometry import View

_PICTURES = (".png", ".gif")
_ARRAYS = (".tif", ".tiff", ".npy")


def _save_images(images: NDArray, views: Sequence[View] | None, path: Path) -> str:
    """Write (V, rows, columns), and return the names written. Without views they are not marked as depths."""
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


def run(arguments: argparse.Namespace) -> None:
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
