"""Checking and writing the commands' outputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dpt._whole_files import check_writable, whole_file
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_output(path: str, extensions: Sequence[str]) -> Path:
    """Refuse an output before the work starts."""
    target = check_writable(path)
    if target.suffix.lower() not in extensions:
        raise ContractError(
            f"cannot write {target}; a name ending in one of {', '.join(extensions)} is needed"
        )
    return target


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of that many inches, which needs no display."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | Path) -> None:
    with whole_file(path) as draft:
        figure.savefig(draft, dpi=110)
