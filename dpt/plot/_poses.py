"""Poses and joint angles over the frames of a sequence."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dpt.contracts import ContractError
from dpt.plot._axes import panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def poses(table: Mapping[str, ArrayLike], *, ax: Axes | Iterable[Axes] | None = None) -> list[Line2D]:
    """Plot a `dpt.pose_table`, and return the lines. An untrusted frame is a gap on a grey band.

    A body has two panels, with its shift and its turn since its first trusted frame, about the world's axes.
    A joint has one, with its angles. `ax` holds that many axes, in the table's order.
    """
    from matplotlib.ticker import MaxNLocator
    from scipy.spatial.transform import Rotation

    names = [key.removesuffix(".trusted") for key in table if key.endswith(".trusted")]
    if "frame" not in table or not names:
        raise ContractError("table has no frames or no bodies; the result of dpt.pose_table is needed")
    frames, plots = np.asarray(table["frame"]), []
    for name in names:
        trusted = np.asarray(table[f"{name}.trusted"], bool)
        angles = np.column_stack([table[f"{name}.r{axis}_deg"] for axis in "xyz"])
        if f"{name}.x_mm" in table:
            places, first = np.column_stack([table[f"{name}.{axis}_mm"] for axis in "xyz"]), trusted.argmax()
            turns = Rotation.from_euler("XYZ", angles, degrees=True)
            plots.append((name, "shift, mm", places - places[first], trusted))
            plots.append(
                (name, "turn, degrees", (turns * turns[first].inv()).as_rotvec(degrees=True), trusted)
            )
        else:
            plots.append((name, "joint angle, degrees", angles, trusted))
    lines = []
    for panel, (name, label, values, trusted) in zip(panels_for(ax, len(plots), 1), plots, strict=True):
        lines += panel.plot(frames, np.where(trusted[:, None], values, np.nan), ".-", label=list("xyz"))
        for frame in frames[~trusted]:
            panel.axvspan(frame - 0.5, frame + 0.5, color="0.9", linewidth=0)
        panel.set_title(name, parse_math=False)
        panel.set(xlabel="frame", ylabel=label)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.legend(ncols=3, fontsize="small")
    return lines
