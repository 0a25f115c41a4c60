"""The files of `dpt register`: poses and an overlay for each frame, and one table for them all."""

from __future__ import annotations

import argparse
import csv
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import NDArray

import dpt
from dpt import Mesh, Registration, Volume, plot
from dpt._whole_files import (
    claim_frames,
    claim_output,
    is_run_output,
    publish_outputs,
    retire_outputs,
    whole_file,
)
from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io import save_pose

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_PICTURED_VIEWS = 4
_TABLE_VERSION = 1
_POSE_FILES = ("pose.json", "pose.tfm")


def draw_overlay(
    volumes: Sequence[Volume | Mesh],
    images: Sequence[NDArray],
    views: Sequence[View],
    masks: Sequence[NDArray] | None,
    before: NDArray | None,
    results: Sequence[Registration],
    device: str | None,
) -> Figure:
    """Return one body's edges before and after, in a row for each view; or all bodies' edges, only after."""
    first, poses = results[0], [result.pose for result in results]
    views, compares = (first.refined_views or views)[:_PICTURED_VIEWS], before is not None and len(poses) == 1
    if compares and before is not None:
        figure, poses = new_figure(10.4, 5.2 * len(views) + 0.6), [before, *poses]
        rows = figure.subplots(len(views), 2, squeeze=False)
    else:
        figure = new_figure(max(5.2 * len(views), 7), 5.8 + 0.35 * len(volumes))
        rows = figure.subplots(1, len(views), squeeze=False).T
    match = "bone" if any(result.matched == "bone" for result in results) else "all"
    for index, row in enumerate(rows):
        plot.overlay(
            volumes[0] if compares else volumes,
            images[index],
            views[index],
            poses,
            ax=row,
            device=device,
            match=match,
            mask=masks[index] if masks else None,
            distortion=first.distortion[index] if first.distortion else None,
        )
        for panel, moment in zip(row, (", before", ", after") if compares else ("",), strict=True):
            panel.set_title(f"view {index}{moment}")
    return figure


def _earlier_bodies(table: Path) -> list[str]:
    """Return the names of the folders that the run which wrote a table gave its bodies."""
    if not is_run_output(table):
        return []
    with table.open(encoding="utf-8", errors="replace") as file:
        return re.findall(r",'?([\w-]+)\.trusted", file.readline())


class Outputs:
    """The paths in the output folder. With several bodies, each has a folder of its own for its poses."""

    def __init__(self, arguments: argparse.Namespace, names: Sequence[str]) -> None:
        self._arguments, self._folder, folder = arguments, arguments.output, arguments.output
        self._has_table = arguments.table or len(names) > 1
        self._homes = [folder / name for name in names] if len(names) > 1 else [folder]
        self._stems = [home / name for home in self._homes for name in _POSE_FILES]
        self._stems += [folder / "overlay.png"] * (not arguments.no_overlays)
        once = ["poses.csv", "poses.png"] * self._has_table + ["views.json"] * arguments.refine_views
        self._once = [folder / name for name in once]
        self._frames: list[tuple[Path, ...]] = []
        for home in self._homes:
            existing = next(path for path in (home, *home.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK):
                raise ContractError(
                    f"cannot write in {home}: {existing} is not a folder that can be written to"
                )

    def claim(self, frames: int) -> None:
        """Refuse any path that may not be written, of those whose folders exist."""
        folder = self._folder
        homes = [folder, *(folder / name for name in _earlier_bodies(folder / "poses.csv"))]
        retire_outputs(*(home / name for home in homes for name in _POSE_FILES))
        retire_outputs(*(folder / name for name in ("overlay.png", "poses.csv", "poses.png", "views.json")))
        series = (claim_frames(stem, frames) for stem in self._stems if stem.parent.is_dir())
        self._frames = list(zip(*series, strict=True))
        self._once = [claim_output(path) if folder.is_dir() else path for path in self._once]

    def write_frame(
        self, index: int, frames: int, results: Sequence[Registration], figure: Figure | None
    ) -> None:

        if index == 0:
            for home in self._homes:
                home.mkdir(parents=True, exist_ok=True)
            self.claim(frames)
        paths = self._frames[index]
        for result, record, transform in zip(results, paths[::2], paths[1::2], strict=False):
            result.save(record)
            save_pose(result.pose, transform)
        if figure is not None:
            save_figure(figure, paths[-1])
        # An interruption keeps the frames that are finished.
        if index < frames - 1:
            publish_outputs()

    def _write_table(self, table: Mapping[str, NDArray]) -> None:
        panels = sum(key.endswith((".x_mm", ".rx_deg")) for key in table)
        rows = (panels + 1) // 2
        figure = new_figure(11, 2.8 * rows)
        plot.poses(table, ax=[figure.add_subplot(rows, 2, index + 1) for index in range(panels)])
        with whole_file(self._once[0]) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            # A spreadsheet would take a heading that starts with a sign for a formula.
            writer.writerow([*("'" * key.startswith(tuple("=+-@")) + key for key in table), "version"])
            for row in zip(*table.values(), strict=True):
                writer.writerow([*(f"{float(value):.9g}" for value in row), _TABLE_VERSION])
        save_figure(figure, self._once[1])

    def finish(self, found: Sequence[Sequence[Registration]], bodies: Mapping[str, Volume | Mesh]) -> None:
        """Write what belongs to all the frames' results, and say what was written."""
        if self._has_table:
            self._write_table(dpt.pose_table(found, bodies, joints=self._arguments.joint or ()))
        paths = (path for path in (*self._once, *self._frames[0]) if path.name != "views.json")
        names = ", ".join(str(path.relative_to(self._folder)) for path in paths)
        more = f" and so on, for {len(self._frames)} frames," if len(self._frames) > 1 else ""
        print(f"Wrote {names}{more} in {self._folder}.")
        refined = next((first.refined_views for first, *_ in found if first.trusted), None)
        if self._arguments.refine_views and refined:
            dpt.io.save_views(refined, self._once[-1])
            print(f"Wrote the refined views to {self._once[-1]}.")
        elif self._arguments.refine_views:
            print("No views.json was written, since no result is trusted.")
        if len(found) > 1 and not self._has_table:
            print("--table gathers the frames in one table, with a plot.")
