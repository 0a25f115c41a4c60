"""The axes that a drawing goes on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def panels_for(ax: Axes | Iterable[Axes] | None, rows: int, columns: int) -> list[Axes]:
    """Return the caller's axes as a flat list, or those of a new pyplot figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(rows, columns, figsize=(5 * columns, 4.6 * rows), layout="constrained")[1]
    panels = list(np.array(ax, dtype=object).flat)
    if len(panels) != rows * columns:
        raise ContractError(f"ax holds {len(panels)} axes; {rows * columns} are needed")
    return panels
