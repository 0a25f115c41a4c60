"""`dpt register`: the pose of a CT in X-ray images."""

import argparse
import re
import time
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import dpt
from dpt import Mesh, Volume
from dpt._registration.field import find_field
from dpt._registration.tables import middle_mm
from dpt.cli._exposures import infer_units
from dpt.cli._flags import UNTRUSTED_STATUS
from dpt.cli._messages import collect_warnings, keywords_from
from dpt.cli._register import deformable
from dpt.cli._register.outputs import Outputs, draw_overlay
from dpt.cli._view_options import radiographs_from
from dpt.cli._volume_options import volume_from
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io import Radiograph, load_mesh, load_radiograph

_NAMED_STARTS = ("anywhere", "ap", "pa", "lateral")


def _load_radiographs(arguments: argparse.Namespace, centre_mm: NDArray) -> list[Radiograph]:
    try:
        return radiographs_from(arguments, arguments.images, centre_mm=centre_mm)
    except ContractError as error:
        if "a blank image" not in str(error) or arguments.flat is not None or len(arguments.images) == 1:
            raise
    # A file of zeros shows no open beam, yet it is only a lost frame. Any level serves, as offsets are free.
    lit = argparse.Namespace(**vars(arguments) | {"flat": 65535.0})
    return radiographs_from(lit, arguments.images, centre_mm=centre_mm)


def _group_frames(
    radiographs: list[Radiograph], gantry: bool
) -> tuple[list[list[View]], list[Sequence[NDArray]]]:
    """Return each moment's views, and its image in each."""
    pairs = [pair for one in radiographs for pair in zip(one.views or (), one.depths, strict=True)]
    if gantry:
        return [[view] for view, _ in pairs], [[depths] for _, depths in pairs]
    by_view: dict[View, list[NDArray]] = {}
    for view, depths in pairs:
        by_view.setdefault(view, []).append(depths)
    counts = [len(images) for images in by_view.values()]
    if len(set(counts)) > 1:
        raise ContractError(f"the views have {counts} frames; the same number in each is needed")
    return [list(by_view)] * counts[0], list(zip(*by_view.values(), strict=True))


def _make_masks(
    paths: list[str] | None, radiographs: list[Radiograph], views: list[View]
) -> list[NDArray] | None:
    """Return the pixels of each view that --mask keeps and no frame's file rules out, if either says any."""
    if not paths and all(one.mask is None or one.mask.all() for one in radiographs):
        return None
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
        for index, view in enumerate(radiograph.views or ()):
            # While a gantry turns, all frames share one mask.
            mask = masks.get(view, masks[views[0]])
            if mask.shape != view.shape:
                raise ContractError(f"the frames have shapes {mask.shape} and {view.shape}; a mask needs one")
            mask &= True if radiograph.mask is None else radiograph.mask[index]
            if index == 0 and not paths:
                mask &= find_field(np.nan_to_num(radiograph.depths[0], posinf=0, neginf=0), has_metal=True)
    return list(masks.values())


def _list_bodies(arguments: argparse.Namespace) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return each body's file and the flags that differ for it, by a name that can be a folder's."""
    if arguments.separate and not arguments.keep:
        raise ContractError("--separate needs --labels, and a word of --keep for each body")
    whole: dict[str, Any] = {"labels": None, "keep": None, "names": None}
    files = [(arguments.volume, {}), *((path, whole) for path in arguments.body or ())]
    listed = [(Path(Path(file[0]).absolute().name.removesuffix(".gz")).stem, file) for file in files]
    if arguments.separate:
        listed[:1] = [(word, (arguments.volume, {"keep": [word]})) for word in arguments.keep]
    bodies = {re.sub(r"[^\w-]+", "_", name).strip("_") or "body": file for name, file in listed}
    if len({name.lower() for name in bodies}) < len(listed):
        names = ", ".join(name for name, _ in listed)
        raise ContractError(f"the bodies are named {names}; a different name for each is needed")
    for joint in arguments.joint or ():
        if len(set(joint) & set(bodies)) != 2:
            raise ContractError(f"--joint is {' '.join(joint)}; two of {', '.join(bodies)} are needed")
    return bodies


def _load_starts(arguments: argparse.Namespace, bodies: int) -> list[Any]:
    """Return one start for all bodies, or one for each."""
    if arguments.point:
        if arguments.initial or bodies > 1:
            raise ContractError(
                "--point is the start of one body; it cannot go with --initial or more bodies"
            )
        counts = {len(numbers) for numbers in arguments.point}
        if len(counts) > 1 or min(counts) < 5 or min(counts) % 2 == 0:
            raise ContractError("each --point needs X Y Z, and then ROW COLUMN for each view")
        numbers = np.array(arguments.point)
        return [dpt.PickedPoints(numbers[:, :3], numbers[:, 3:].reshape(len(numbers), -1, 2).swapaxes(0, 1))]
    starts: list[Any] = []
    for word in arguments.initial or ():
        if word.lower() in _NAMED_STARTS and not Path(word).is_file():
            starts.append(word.lower())
        elif (pose := dpt.io.load_pose(word)).size != 16:
            raise ContractError(f"{word} holds {len(pose)} poses; one is needed")
        else:
            starts.append(pose.reshape(4, 4))
    if len(starts) not in (0, 1, bodies):
        raise ContractError(
            f"--initial gives {len(starts)} starts for {bodies} bodies; give one, or one each"
        )
    return starts or [np.eye(4)]


def _load_body(
    arguments: argparse.Namespace, path: str, flags: dict[str, Any]
) -> tuple[Volume | Mesh, Volume | Mesh]:
    """Return the body to register, and the one to draw."""
    if Path(path).suffix.lower() in (".stl", ".obj", ".ply"):
        return (load_mesh(path, unit_mm=arguments.mesh_unit),) * 2
    volume = volume_from(argparse.Namespace(**vars(arguments) | flags), path)
    shown = infer_units(volume, path, for_picture=True)
    # Units that were found to be HU have had their notice, and need no second one.
    return shown if shown.units == "hu" else volume, shown


def run(arguments: argparse.Namespace) -> int:
    bodies = _list_bodies(arguments)
    outputs, several = Outputs(arguments, list(bodies)), len(bodies) > 1
    sigmas = {"shift_mm": arguments.shift_error, "angle_deg": arguments.angle_error}
    errors = dpt.ViewErrors(distances=arguments.distance_error / 100, **sigmas)
    starts = _load_starts(arguments, len(bodies))
    volumes, shown = zip(*(_load_body(arguments, *source) for source in bodies.values()), strict=True)
    before = starts[0] if isinstance(starts[0], np.ndarray) else None
    middle = volumes[0].grid.centre_mm if isinstance(volumes[0], dpt.Volume) else middle_mm(volumes[0])
    radiographs = _load_radiographs(arguments, (np.eye(4) if before is None else before)[:3] @ [*middle, 1])
    views, frames = _group_frames(radiographs, arguments.gantry)
    masks = _make_masks(arguments.mask, radiographs, views[0])

    passed = ("search_deg", "search_mm", "device", "backend", "match", "refine_views", "free")
    options = keywords_from(arguments, *passed)
    options |= {"view_errors": errors, "masks": masks}
    if arguments.deformable or arguments.rigid:
        trusted = deformable.run(arguments, volumes, frames, views[0], starts[0], **options)
        return 0 if trusted else UNTRUSTED_STATUS
    outputs.claim(len(frames))
    tqdm.monitor_interval, found = 0, []
    with tqdm(total=len(frames), unit="frame", disable=None, leave=False) as bar:
        began = time.perf_counter()
        options |= {"initial": starts, "callback": bar.set_description}
        # A blank image is a mistake if it is the only frame, and a lost frame if it is not.
        for index, results in enumerate(
            dpt.register_sequence(volumes, frames, views, **options)
            if len(frames) > 1
            else [dpt.register_bodies(volumes, frames[0], views[0], **options)]
        ):
            seconds, figure = time.perf_counter() - began, None
            titles = [
                f"{f'{name}. ' * several}{'Trusted' if result.trusted else 'NOT TRUSTED'}: {result.reason}."
                for name, result in zip(bodies, results, strict=True)
            ]
            if not arguments.no_overlays:
                bar.set_description("drawing")
                images = [np.nan_to_num(image, posinf=0, neginf=0) for image in frames[index]]
                figure = draw_overlay(shown, images, views[index], masks, before, results, arguments.device)
                size = "small" if several else None
                figure.suptitle("\n".join(titles), wrap=True, parse_math=False, fontsize=size)
            outputs.write_frame(index, len(frames), results, figure)
            lines = [
                f"{f'Frame {index}. ' * (len(frames) > 1)}{title}"
                + f" Uncertainty {result.uncertainty_mm:.2g} mm." * result.trusted
                for title, result in zip(titles, results, strict=True)
            ]
            bar.write("\n".join(lines) + f" ({seconds:.1f} s)")
            bar.update()
            found.append(results)
            before, began = results[0].pose if results[0].trusted else before, time.perf_counter()
    outputs.finish(found, dict(zip(bodies, volumes, strict=True)))
    return 0 if all(result.trusted for results in found for result in results) else UNTRUSTED_STATUS
