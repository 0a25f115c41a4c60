"""A scan between two corrections: images that are computed when they are read, their views, and findings."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction.fbp.redundancy import Redundancy, classify_scan
from dpt._reconstruction.images import Images, LazyImages, split_views
from dpt._reconstruction.orbit import Orbit, UnfitTrajectoryError, fit_orbit
from dpt.geometry import View

# The median of a standard normal variable's size.
_MEDIAN_SIZE = 0.6745
NEEDS_CIRCLE = "that takes a flat detector on a circular orbit, over half a turn and the fan"


@dataclass(frozen=True)
class Finding:
    """What the data showed of one flaw.

    Attributes:
        name: "bad pixels", "rings", "drift", "geometry", "scatter", "hardening" or "truncation".
        applied: Whether the scan was corrected for it.
        size: How large it is, in the unit that the function which corrects it names; None if the scan
            cannot tell.
        text: The same in words.
    """

    name: str
    applied: bool
    size: float | None
    text: str

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


@dataclass(frozen=True, eq=False)
class Stage:
    """Depths (V, rows, columns) whose columns are counted along the orbit, if there is one.

    Attributes:
        added_columns: How many were added before and after the measured ones.
    """

    images: Images
    views: tuple[View, ...]
    findings: tuple[Finding, ...] = ()
    added_columns: tuple[int, int] = (0, 0)

    @cached_property
    def orbit(self) -> Orbit | None:
        try:
            return fit_orbit(self.views, may_sway=True)
        except UnfitTrajectoryError:
            return None

    @cached_property
    def redundancy(self) -> Redundancy | None:
        """The kind of circular scan; None unless it measures every line through the field of view."""
        try:
            with ignore_repeated_warnings():
                return None if self.orbit is None else classify_scan(self.orbit)
        except UnfitTrajectoryError:
            return None

    @property
    def is_full_turn(self) -> bool:
        return self.redundancy is not None and self.redundancy.kind in ("full", "offset")

    def add_finding(self, name: str, size: float | None, text: str, *, applied: bool = False) -> Stage:
        return replace(self, findings=(*self.findings, Finding(name, applied, size, text)))

    def map_rows(
        self, change: Callable[[NDArray, slice, slice], NDArray], *, halo: int = 0, widening: int = 0
    ) -> Stage:
        """Return the stage whose images are `change(block, views, rows)`.

        The block is a copy that may be overwritten. It has whole rows, and `halo` more of them on each side.
        The result has `widening` more columns. It must not depend on how the scan is cut into blocks.
        """
        source = self.images
        count, height, width = source.shape

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            band = slice(max(rows.start - halo, 0), min(rows.stop + halo, height))
            changed = change(np.array(source[views, band], np.float32), views, band)
            return changed[:, rows.start - band.start : rows.stop - band.start : rows.step, columns]

        return replace(self, images=LazyImages((count, height, width + widening), read))

    def read_blocks(self, step: int = 1, rows: slice = slice(None)) -> Iterator[NDArray]:
        """Yield every `step`-th image, a few at a time."""
        count, height, width = self.images.shape
        for views in split_views(range(0, count, step), len(range(height)[rows]) * width):
            yield np.asarray(self.images[views, rows], np.float32)

    def reduce(self, step: int, down: int, across: int, rows: slice = slice(None)) -> Stage:
        """Return in memory every `step`-th view of some rows, with blocks of pixels averaged."""
        images = np.concatenate([bin_pixels(block, down, across) for block in self.read_blocks(step, rows)])
        first = ((rows.start or 0) + (down - 1) / 2, (across - 1) / 2)
        views = tuple(view._resample(*first, images.shape[1:], (across, down)) for view in self.views[::step])
        return Stage(images, views)

    def shrink(self, *most: int) -> Stage:
        """Return in memory a copy with at most so many views, rows and columns."""
        step, down, across = self.choose_reduction(*most)
        return self.reduce(step, down, across)

    def choose_reduction(self, *most: int) -> list[int]:
        """Return the factors that leave at most so many views, rows and columns."""
        return [ceil_div(size, limit) for size, limit in zip(self.images.shape, most, strict=True)]

    def transpose(self) -> Stage:
        source = self.images
        count, height, width = source.shape
        images = LazyImages(
            (count, width, height), lambda views, rows, columns: source[views, columns, rows].swapaxes(1, 2)
        )
        views = (
            replace(v, u=v.v, v=v.u, spacing_mm=v.spacing_mm[::-1], shape=v.shape[::-1]) for v in self.views
        )
        return replace(self, images=images, views=tuple(views))


def ignore_repeated_warnings() -> warnings.catch_warnings[None]:
    """Silence a trial's warnings about the views, which the caller's own reconstruction gives."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def bin_pixels(block: NDArray, down: int, across: int) -> NDArray:
    """Average (V, rows, columns) over blocks of pixels, and drop those that fill none."""
    rows, columns = block.shape[1] // down, block.shape[2] // across
    bands = block[:, : rows * down, : columns * across].reshape(len(block), rows, down, -1).mean(axis=2)
    # NumPy is slow to sum along a short last axis.
    return sum((bands[..., k::across] for k in range(1, across)), bands[..., ::across]) / across


def estimate_spread(values: NDArray | Sequence[float]) -> float:
    """Return the standard deviation of values about zero, from their median size, which ignores outliers."""
    return float(np.median(np.abs(values))) / _MEDIAN_SIZE if np.size(values) else 0.0


def estimate_noise(values: NDArray, axis: int = -1) -> float:
    """Return the standard deviation of white noise, from second differences along an axis."""
    return estimate_spread(np.diff(values, 2, axis)) / np.sqrt(6)
