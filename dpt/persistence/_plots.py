"""Barcodes and persistence diagrams."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, real_array, whole_number
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _sort_bars(births: ArrayLike, deaths: ArrayLike) -> Floats:
    """Return (bars, 2), longest first."""
    starts, ends = real_array("births", births, booleans=True), real_array("deaths", deaths, booleans=True)
    if ends.ndim != 1 or starts.shape not in ((), ends.shape):
        raise ContractError(
            f"births has shape {starts.shape} and deaths {ends.shape}; "
            "a vector of deaths is needed, with one birth or one for each"
        )
    bars = np.stack(np.broadcast_arrays(starts, ends), axis=1).astype(np.float64)
    if np.isnan(bars).any():
        raise ContractError("births or deaths holds NaN; numbers or infinities are needed")
    with np.errstate(invalid="ignore"):
        return bars[np.argsort(-np.abs(bars[:, 1] - bars[:, 0]), kind="stable")]


def _find_limits(bars: Floats) -> tuple[float, float]:
    """Return where to draw -inf and inf: a little outside the finite values."""
    finite = bars[np.isfinite(bars)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    margin = 0.1 * (high - low or abs(high) or 1.0)
    return low - margin, high + margin


def _get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def plot_barcode(births: ArrayLike, deaths: ArrayLike, *, most: int = 50, ax: Axes | None = None) -> Axes:
    """Draw the `most` longest bars, longest at the top. An arrowhead marks an infinite end.

    Args:
        births: (bars,), or one number: 0 for a distance matrix.
        deaths: (bars,).
        most: How many bars to draw. The axis label says when some are left out.
        ax: The Matplotlib axes to draw on, which are returned. None makes a figure.
    """
    every = _sort_bars(births, deaths)
    bars = every[: whole_number("most", most)]
    drawn = bars.clip(*_find_limits(bars))
    ax = _get_axes(ax)
    ax.hlines(np.arange(len(bars)), *drawn.T, color="C0")
    for end, marker in ((np.inf, ">"), (-np.inf, "<")):
        ax.plot(drawn[bars == end], np.nonzero(bars == end)[0], marker, color="C0")
    label = "bars" if len(bars) == len(every) else f"longest {len(bars):,} of {len(every):,} bars"
    ax.set(xlabel="level", ylabel=label, yticks=[], ylim=(len(bars), -1))
    return ax


def plot_diagram(births: ArrayLike, deaths: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw each bar as the point (birth, death). Infinite deaths lie on a dashed line.

    Args:
        births: (bars,), or one number: 0 for a distance matrix.
        deaths: (bars,).
        ax: The Matplotlib axes to draw on, which are returned. None makes a figure.
    """
    bars = _sort_bars(births, deaths)
    low, high = _find_limits(bars)
    ax = _get_axes(ax)
    ax.plot([low, high], [low, high], color="0.6", linewidth=1)
    for end, level, label in ((np.inf, high, "∞"), (-np.inf, low, "\N{MINUS SIGN}∞")):
        if (bars[:, 1] == end).any():
            ax.axhline(level, color="0.6", linewidth=1, linestyle="--")
            ax.annotate(label, ((low + high) / 2, level), ha="center", va="center", backgroundcolor="white")
    x, y = bars.clip(low, high).T
    ax.scatter(x, y, s=12, color="C0", zorder=4, rasterized=len(bars) > 10_000)
    ax.set(xlabel="birth", ylabel="death", aspect="equal")
    return ax
