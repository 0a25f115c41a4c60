"""`dpt register --deformable`: the deformed CT, its field, and overlays before and after."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import dpt
from dpt import Volume
from dpt._whole_files import claim_output
from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError
from dpt.geometry import View

_NAMES = ("deformed.nii", "field.nrrd", "pose.tfm", "overlay.png")
_PICTURED_VIEWS = 4


def run(
    arguments: argparse.Namespace,
    volumes: Sequence[Any],
    frames: Sequence[Sequence[NDArray]],
    views: Sequence[View],
    initial: Any,
    **options: Any,
) -> bool:
    """Fit, write and report. Returns whether the result is trusted. `options` are those of `dpt.register`."""
    if not arguments.deformable:
        raise ContractError("--rigid needs --deformable")
    if len(volumes) > 1 or len(frames) > 1 or not isinstance(volumes[0], dpt.Volume):
        raise ContractError("--deformable needs one CT, and one image in each view")
    volume: Volume = volumes[0]
    bodies = dpt.load_volume(arguments.rigid) if arguments.rigid else None
    arguments.output.mkdir(parents=True, exist_ok=True)
    deformed, field, pose, picture = paths = [claim_output(arguments.output / name) for name in _NAMES]
    with tqdm(bar_format="{desc} [{elapsed}]", disable=None, leave=False) as bar:
        options |= {"initial": initial, "bodies": bodies, "callback": bar.set_description_str}
        result = dpt.register_deformable(volume, frames[0], views, **options)
        bar.set_description_str("writing")
        shown = (result.rigid.refined_views or views)[:_PICTURED_VIEWS]
        figure = new_figure(10.4, 5.2 * len(shown) + 0.6)
        for index, row in enumerate(figure.subplots(len(shown), 2, squeeze=False)):
            image = np.nan_to_num(frames[0][index], posinf=0, neginf=0)
            for panel, name, body in zip(row, ("rigid", "deformed"), (volume, result.volume), strict=True):
                dpt.plot.overlay(
                    body, image, shown[index], result.pose, ax=panel, device=arguments.device, match="all"
                )
                panel.set_title(f"view {index}, {name}")
        verdict = f"{'Trusted' if result.trusted else 'NOT TRUSTED'}: {result.reason}."
        figure.suptitle(verdict, wrap=True, parse_math=False)
        dpt.io.save_volume(result.volume, deformed)
        result.save_field(field)
        dpt.io.save_pose(result.pose, pose)
        save_figure(figure, picture)
    print(f"{verdict}\nWrote {', '.join(path.name for path in paths)} in {arguments.output}.")
    return result.trusted
