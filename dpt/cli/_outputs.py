"""Checking and writing the commands' outputs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from dpt._whole_files import check_ending, check_writable, protect_inputs, whole_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INPUTS = (
    *("volume", "file", "scan", "images", "labels", "names", "geometry"),
    *("pose", "initial", "spectrum", "flat", "dark", "mask", "planning_ct"),
)


def protect_command_inputs(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    """Protect all that a command reads. The files that it names are protected even before it reads them."""
    values = [getattr(arguments, name, None) for name in _INPUTS]
    words = [word for value in values for word in (value if isinstance(value, list) else [value])]
    return protect_inputs(*(word for word in words if isinstance(word, str)))


def check_output(path: str, extensions: Sequence[str]) -> Path:
    """Refuse an output before the work starts."""
    check_ending(path, extensions, "this output")
    return check_writable(path)


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of that many inches, which needs no display."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | Path) -> None:
    with whole_file(path) as draft:
        figure.savefig(draft, dpi=110)
