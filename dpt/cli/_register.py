"""`dpt register`: the pose of a CT in X-ray images."""

import argparse
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from dpt.cli._parsers import Commands, add_command
from dpt.cli._view_options import add_radiograph_options, radiographs_from
from dpt.cli._volume_options import add_volume_options, volume_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

    from dpt import Registration
    from dpt.geometry import View
    from dpt.io import Radiograph

_PICTURED_VIEWS = 4


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "register",
        "find the pose of a CT in X-ray images",
        _run,
        "dpt register ct.nii.gz ap.dcm lateral.dcm -o out",
        "dpt register ct.nii.gz a.tif b.tif --geometry views.json --initial start.tfm -o out",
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


def _frames(radiographs: "list[Radiograph]") -> "tuple[list[View], list[tuple[NDArray, ...]]]":
    """Return the distinct views, and for each moment one image a view."""
    by_view: dict[View, list[NDArray]] = {}
    for radiograph in radiographs:
        for view, depths in zip(radiograph.views or (), radiograph.depths, strict=True):
            by_view.setdefault(view, []).append(depths)
    counts = [len(images) for images in by_view.values()]
    if len(set(counts)) > 1:
        raise ContractError(f"the views have {counts} frames; the same number in each is needed")
    return list(by_view), list(zip(*by_view.values(), strict=True))


def _masks(paths: list[str] | None, views: int) -> "list[NDArray] | None":
    from dpt.io._images.radiographs import field_images

    if not paths:
        return None
    masks = [
        frame != 0 for path in paths if (frames := field_images("mask", path)) is not None for frame in frames
    ]
    if len(masks) not in (1, views):
        raise ContractError(f"--mask gives {len(masks)} images for {views} views; give one, or one each")
    return masks * (views // len(masks))


def _outputs(arguments: argparse.Namespace, frames: int) -> list[list[Path]]:
    """Return each frame's three files, having refused any that cannot be written or is an input."""
    folder: Path = arguments.output
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ContractError(f"cannot write in {folder}: {existing} is not a folder that can be written to")
    digits = max(3, len(str(frames - 1)))
    numbers = [f"_{index:0{digits}}" for index in range(frames)] if frames > 1 else [""]
    names = [[f"pose{number}.json", f"pose{number}.tfm", f"overlay{number}.png"] for number in numbers]
    if folder.is_dir():
        from dpt.cli._image_files import check_output

        inputs = [arguments.initial, *arguments.images, *(arguments.geometry or ()), *(arguments.mask or ())]
        for name in (name for frame in names for name in frame):
            check_output(str(folder / name), inputs, (".json", ".tfm", ".png"))
    return [[folder / name for name in frame] for frame in names]


def _write(result: "Registration", figure: "Figure", paths: list[Path]) -> None:
    from dpt._whole_files import whole_file
    from dpt.cli._pictures import save_figure
    from dpt.io import save_pose
    from dpt.io._common.own_json import record_text

    text = record_text(
        "pose",
        matrix=result.pose.tolist(),
        trusted=result.trusted,
        reason=result.reason,
        similarity=result.similarity,
        uncertainty_mm=result.uncertainty_mm,
        covariance=result.covariance.tolist(),
    )
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    # No file takes its place until all are drafted, so the three always show one pose.
    with ExitStack() as drafts:
        record, transform, picture = (drafts.enter_context(whole_file(path)) for path in paths)
        record.write_text(text, encoding="ascii", newline="\n")
        save_pose(result.pose, transform)
        save_figure(figure, picture)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np
    from tqdm import tqdm

    import dpt
    from dpt.cli._exposures import with_units
    from dpt.cli._overlays import overlay_figure
    from dpt.io import load_pose

    _outputs(arguments, 1)
    start = load_pose(arguments.initial) if arguments.initial else np.eye(4)
    if start.size != 16:
        raise ContractError(f"{arguments.initial} holds {len(start)} poses; one is needed")
    start = start.reshape(4, 4)
    volume = volume_from(arguments, arguments.volume)
    shown = with_units(volume, arguments.volume, any_will_do=True)
    # Units that were found to be HU have had their notice, and need no second one.
    volume = shown if shown.units == "hu" else volume
    centre_mm = start[:3] @ [*volume.grid.centre_mm, 1]
    views, frames = _frames(radiographs_from(arguments, arguments.images, centre_mm=centre_mm))
    outputs = _outputs(arguments, len(frames))

    with tqdm(total=len(frames), unit="frame", disable=None, leave=False) as bar:
        began = time.perf_counter()
        results = dpt.register_sequence(
            volume,
            frames,
            views,
            initial=start,
            masks=_masks(arguments.mask, len(views)),
            callback=bar.set_description,
            **{name: getattr(arguments, name) for name in ("search_deg", "search_mm", "device", "backend")},
        )
        for index, result in enumerate(results):
            seconds, verdict = time.perf_counter() - began, "Trusted" if result.trusted else "NOT TRUSTED"
            bar.set_description("drawing")
            poses, title = {"before": start, "after": result.pose}, f"{verdict}: {result.reason}."
            figure = overlay_figure(
                shown, frames[index], views[:_PICTURED_VIEWS], poses, title, arguments.device
            )
            _write(result, figure, outputs[index])
            spread = f" Uncertainty {result.uncertainty_mm:.2g} mm." if result.trusted else ""
            bar.write(f"{f'Frame {index}. ' * (len(frames) > 1)}{title}{spread} ({seconds:.1f} s)")
            bar.update()
            start, began = result.pose if result.trusted else start, time.perf_counter()
    names = ", ".join(path.name for path in outputs[0])
    print(
        f"Wrote {names}{f' and so on, for {len(frames)} frames,' * (len(frames) > 1)} in {arguments.output}."
    )
