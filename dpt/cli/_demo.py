"""`dpt demo`: radiographs of the chest CT that comes with dpt."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import dpt
from dpt._whole_files import claim_output, whole_files
from dpt.cli._view_options import NAMED_VIEWS
from dpt.contracts import ContractError

_SHAPE = (512, 544)
_CREDIT = (
    "The CT is LIDC-IDRI-0001, reduced (CC BY 3.0): Armato SG III et al. (2015), Data From LIDC-IDRI,\n"
    "The Cancer Imaging Archive, doi:10.7937/K9/TCIA.2015.LO9QL9SX."
)


def run(arguments: argparse.Namespace) -> None:
    folder = Path(arguments.output)
    if folder.exists() and not folder.is_dir():
        raise ContractError(f"{folder} is a file; a folder is needed")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [claim_output(folder / f"{name}.png") for name in ("ap", "lateral", "chest")]
    volume = dpt.io.load_demo_ct()
    views = {
        name: dpt.geometry.framing_views(volume.grid, [(angle, 0)], mirror=mirror, shape=_SHAPE)[0]
        for name, (angle, mirror) in NAMED_VIEWS.items()
        if name != "pa"
    }
    ap, lateral = map(dpt.plot.tone_map, dpt.render(volume, list(views.values())))
    pictures = ap, lateral, np.hstack([ap, np.pad(lateral, ((0, 0), (8, 0)))])
    with whole_files(paths) as drafts:
        for picture, draft in zip(pictures, drafts, strict=True):
            Image.fromarray(picture).save(draft)
    print(f"Wrote {', '.join(path.name for path in paths)} in {folder}.\n{_CREDIT}")
    print("For a CT of your own: dpt render CT -o image.png")
