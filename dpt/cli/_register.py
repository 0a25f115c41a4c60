"""`dpt register`: the pose of a CT in X-ray images."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import TYPE_CHECKING

from dpt._whole_files import check_writable, frame_paths, remove_stale_frames, whole_files
from dpt.cli._messages import collect_warnings
from dpt.cli._outputs import new_figure, save_figure
from dpt.cli._parsers import Commands, add_command
from dpt.cli._view_options import add_radiograph_options, radiographs_from
from dpt.cli._volume_options import add_volume_options, volume_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

    from dpt import Registration, Volume
    from dpt.geometry import View
    from dpt.io import Radiograph

_PICTURED_VIEWS = 4
_FILES = ("pose.json", "pose.tfm", "overlay.png")


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "register",
        "find the pose of a CT in X-ray images",
        _run,
        "dpt register ct.nii.gz ap.dcm lateral.dcm -o out",
        "dpt register ct.nii.gz a.tif b.tif --geometry views.json --initial start.tfm -o out",
        "dpt register ct.nii.gz side.png --view lateral --pixel-size 0.3 --source-to-detector 1200 \\\n"
        "    --source-to-isocentre 800 -o out",
        "dpt register ct.nii.gz cine.dcm --labels labels.nii.gz --keep 75 --search-mm 20 -o out",
    )
    parser.add_argument(
        "volume", metavar="CT", help="NIfTI, NRRD, MetaImage, DICOM, TIFF or .npy, in any units"
    )
    parser.add_argument(
        "images",
        nargs="+",
        metavar="XRAY",
        help="DICOM, TIFF, PNG or .npy. Images with different views are registered together; images that "
        "share a view are a sequence, in which each frame starts from the last",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="the folder for pose.json, pose.tfm (for 3D Slicer) and overlay.png; a sequence numbers them",
    )
    group = parser.add_argument_group("registration")
    group.add_argument("--initial", metavar="FILE", help="the pose to start from (default: the identity)")
    group.add_argument(
        "--mask",
        action="append",
        metavar="FILE",
        help="an image that is zero on pixels to ignore; repeat it for each view",
    )
    group.add_argument(
        "--search-deg",
        type=float,
        default=30.0,
        metavar="DEG",
        help="how far the start may be off about each axis, up to 180 (default: 30)",
    )
    group.add_argument(
        "--search-mm",
        type=float,
        metavar="MM",
        help="and along each axis (default: 50, or less for small anatomy)",
    )
    group.add_argument("--device", help="cpu or cuda:N (default: CUDA when present)")
    group.add_argument("--backend", help="one that `dpt backends` lists (default: the fastest)")
    add_volume_options(parser)
    add_radiograph_options(parser)


def _group_frames(radiographs: list[Radiograph]) -> tuple[list[View], list[tuple[NDArray, ...]]]:
    """Return the distinct views, and for each moment one image per view."""
    by_view: dict[View, list[NDArray]] = {}
    for radiograph in radiographs:
        for view, depths in zip(radiograph.views or (), radiograph.depths, strict=True):
            by_view.setdefault(view, []).append(depths)
    counts = [len(images) for images in by_view.values()]
    if len(set(counts)) > 1:
        raise ContractError(f"the views have {counts} frames; the same number in each is needed")
    return list(by_view), list(zip(*by_view.values(), strict=True))


def _make_masks(paths: list[str] | None, radiographs: list[Radiograph], views: list[View]) -> list[NDArray]:
    """Return the pixels to use in each view: those that --mask keeps and no frame's file rules out."""
    import numpy as np

    from dpt.io import load_radiograph

    # A mask's notices about its values and its view would mislead.
    with collect_warnings():
        given = [frame != 0 for path in paths or () for frame in load_radiograph(path, pixels="depth").depths]
    if len(given) not in (0, 1, len(views)):
        raise ContractError(f"--mask gives {len(given)} images for {len(views)} views; give one, or one each")
    masks = {view: np.ones(view.shape, bool) for view in views}
    for view, mask in zip(views, cycle(given)):
        if mask.shape != view.shape:
            raise ContractError(f"--mask has shape {mask.shape}, but its image has {view.shape}")
        masks[view] &= mask
    for radiograph in radiographs:
        if radiograph.mask is not None:
            for view, mask in zip(radiograph.views or (), radiograph.mask, strict=True):
                masks[view] &= mask
    return list(masks.values())


def _check_outputs(folder: Path, frames: int) -> list[tuple[Path, ...]]:
    """Return each frame's three files, having refused any that cannot be written or is an input."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ContractError(f"cannot write in {folder}: {existing} is not a folder that can be written to")
    outputs = list(zip(*(frame_paths(folder / name, frames) for name in _FILES), strict=True))
    if folder.is_dir():
        for path in chain(*outputs):
            check_writable(path)
    return outputs


def _draw(
    volume: Volume, images: Sequence[NDArray], views: list[View], poses: list[NDArray], device: str | None
) -> Figure:
    """Return a row for each view, with the volume's edges before and after."""
    from dpt import plot

    figure = new_figure(10.4, 5.2 * len(views) + 0.6)
    for index, row in enumerate(figure.subplots(len(views), 2, squeeze=False)):
        plot.overlay(volume, images[index], views[index], poses, ax=row, device=device)
        for panel, moment in zip(row, ("before", "after"), strict=True):
            panel.set_title(f"view {index}, {moment}")
    return figure


def _write(result: Registration, figure: Figure, paths: Sequence[Path]) -> None:
    from dpt.io import save_pose

    paths[0].parent.mkdir(parents=True, exist_ok=True)
    # No file takes its place until all are drafted, so the three always show one pose.
    with whole_files(paths) as (record, transform, picture):
        result.save(record)
        save_pose(result.pose, transform)
        save_figure(figure, picture)


def _is_own_result(path: Path) -> bool:
    """Whether a numbered file belongs to a frame that this command wrote."""
    record = path.with_name(f"pose_{path.stem.rpartition('_')[2]}.json")
    return record.is_file() and all(mark in record.read_bytes() for mark in (b'"dpt-pose"', b'"trusted"'))


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np
    from tqdm import tqdm

    import dpt
    from dpt.cli._exposures import infer_units
    from dpt.geometry._placement import warn_of_cut
    from dpt.io import load_pose

    _check_outputs(arguments.output, 1)
    start = load_pose(arguments.initial) if arguments.initial else np.eye(4)
    if start.size != 16:
        raise ContractError(f"{arguments.initial} holds {len(start)} poses; one is needed")
    start = start.reshape(4, 4)
    volume = volume_from(arguments, arguments.volume)
    shown = infer_units(volume, arguments.volume, for_picture=True)
    # Units that were found to be HU have had their notice, and need no second one.
    volume = shown if shown.units == "hu" else volume
    centre_mm = start[:3] @ [*volume.grid.centre_mm, 1]
    radiographs = radiographs_from(arguments, arguments.images, centre_mm=centre_mm)
    views, frames = _group_frames(radiographs)
    masks = _make_masks(arguments.mask, radiographs, views)
    outputs = _check_outputs(arguments.output, len(frames))
    warn_of_cut(shown, views, start[None])

    tqdm.monitor_interval = 0
    with tqdm(total=len(frames), unit="frame", disable=None, leave=False) as bar:
        began = time.perf_counter()
        results = dpt.register_sequence(
            volume,
            frames,
            views,
            initial=start,
            masks=masks,
            callback=bar.set_description,
            **{name: getattr(arguments, name) for name in ("search_deg", "search_mm", "device", "backend")},
        )
        for index, result in enumerate(results):
            seconds, verdict = time.perf_counter() - began, "Trusted" if result.trusted else "NOT TRUSTED"
            bar.set_description("drawing")
            title = f"{verdict}: {result.reason}."
            figure = _draw(
                shown, frames[index], views[:_PICTURED_VIEWS], [start, result.pose], arguments.device
            )
            figure.suptitle(title, wrap=True)
            _write(result, figure, outputs[index])
            spread = f" Uncertainty {result.uncertainty_mm:.2g} mm." if result.trusted else ""
            number = f"Frame {index}. " if len(frames) > 1 else ""
            bar.write(f"{number}{title}{spread} ({seconds:.1f} s)")
            bar.update()
            start, began = result.pose if result.trusted else start, time.perf_counter()
    # The records go last, since they show whose the other files are.
    for name in reversed(_FILES):
        remove_stale_frames(arguments.output / name, len(frames), _is_own_result)
    names = ", ".join(path.name for path in outputs[0])
    more = f" and so on, for {len(frames)} frames," if len(frames) > 1 else ""
    print(f"Wrote {names}{more} in {arguments.output}.")
