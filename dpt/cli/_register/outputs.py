"""The files of `dpt register`: poses and an overlay for each frame, and one table for them all."""

from __future__ import annotations

import csv
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from dpt._whole_files import check_writable, frame_paths, remove_stale_frames, whole_files
from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

    from dpt import Registration, Volume
    from dpt.geometry import View

_PICTURED_VIEWS = 4
_TABLE_VERSION = 1


def draw_overlay(
    volumes: Sequence[Volume],
    images: Sequence[NDArray],
    views: Sequence[View],
    before: NDArray | None,
    results: Sequence[Registration],
    device: str | None,
) -> Figure:
    """Return one body's edges before and after, in a row for each view; or all bodies' edges, only after."""
    from dpt import plot

    views, match = (results[0].refined_views or views)[:_PICTURED_VIEWS], results[0].matched
    if before is None or len(volumes) > 1:
        figure = new_figure(max(5.2 * len(views), 7), 5.8 + 0.35 * len(volumes))
        match = "bone" if any(result.matched == "bone" for result in results) else "all"
        poses = [result.pose for result in results]
        for index, panel in enumerate(figure.subplots(1, len(views), squeeze=False)[0]):
            plot.overlay(
                list(volumes), images[index], views[index], poses, ax=panel, device=device, match=match
            )
            panel.set_title(f"view {index}")
        return figure
    figure = new_figure(10.4, 5.2 * len(views) + 0.6)
    for index, row in enumerate(figure.subplots(len(views), 2, squeeze=False)):
        poses = [before, results[0].pose]
        plot.overlay(volumes[0], images[index], views[index], poses, ax=row, device=device, match=match)
        for panel, moment in zip(row, ("before", "after"), strict=True):
            panel.set_title(f"view {index}, {moment}")
    return figure


class Outputs:
    """The paths in the output folder. With several bodies, each has a folder of its own for its poses."""

    def __init__(
        self, folder: Path, names: Sequence[str], frames: int, *, overlays: bool, table: bool
    ) -> None:
        """Refuses any path that cannot be written or is an input."""
        self._folder, self._count = folder, frames
        self._homes = [folder / name for name in names] if len(names) > 1 else [folder]
        self._stems = [home / name for home in self._homes for name in ("pose.json", "pose.tfm")]
        self._stems += [folder / "overlay.png"] * overlays
        self._frames = list(zip(*(frame_paths(stem, frames) for stem in self._stems), strict=True))
        self._table = [folder / "poses.csv", folder / "poses.png"] if table else []
        for home in self._homes:
            existing = next(path for path in (home, *home.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK):
                raise ContractError(
                    f"cannot write in {home}: {existing} is not a folder that can be written to"
                )
        for path in chain(*self._frames, self._table):
            if path.parent.is_dir():
                check_writable(path)

    def write_frame(self, index: int, results: Sequence[Registration], figure: Figure | None) -> None:
        from dpt.io import save_pose

        for home in self._homes:
            home.mkdir(parents=True, exist_ok=True)
        # No file takes its place until all are drafted, so they always show the same poses.
        with whole_files(self._frames[index]) as drafts:
            for result, record, transform in zip(results, drafts[::2], drafts[1::2], strict=False):
                result.save(record)
                save_pose(result.pose, transform)
            if figure is not None:
                save_figure(figure, drafts[-1])

    def write_table(self, table: Mapping[str, NDArray]) -> None:
        from dpt import plot

        panels = sum(key.endswith((".x_mm", ".rx_deg")) for key in table)
        rows = (panels + 1) // 2
        figure = new_figure(11, 2.8 * rows)
        plot.poses(table, ax=[figure.add_subplot(rows, 2, index + 1) for index in range(panels)])
        with whole_files(self._table) as (text, picture):
            with text.open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerow([*table, "version"])
                for row in zip(*table.values(), strict=True):
                    writer.writerow([*(f"{float(value):.9g}" for value in row), _TABLE_VERSION])
            save_figure(figure, picture)

    def finish(self) -> str:
        """Remove what an earlier, longer sequence left, and say what was written."""
        # The records go last, since they show whose the other files are.
        for stem in reversed(self._stems):
            remove_stale_frames(stem, self._count, self._is_own_result)
        names = ", ".join(str(path.relative_to(self._folder)) for path in (*self._table, *self._frames[0]))
        more = f" and so on, for {self._count} frames," if self._count > 1 else ""
        return f"Wrote {names}{more} in {self._folder}."

    def _is_own_result(self, path: Path) -> bool:
        """Whether a numbered file belongs to a frame that this command wrote."""
        home = path.parent if path.parent in self._homes else self._homes[0]
        record = home / f"pose_{path.stem.rpartition('_')[2]}.json"
        return record.is_file() and all(mark in record.read_bytes() for mark in (b'"dpt-pose"', b'"trusted"'))
