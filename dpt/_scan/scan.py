"""A scan: its images, its views, and what is known of each pixel."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._counts import counts_to_depths
from dpt._scan.stack import ALL, Images, Stack, map_images
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory

_NOISE_VIEWS = 16
_NOISE_PIXELS = 1 << 18
# Even noiseless depths differ from those of a voxel grid, by about this share of their size.
_MODEL_ERROR = 0.005
_IMAGES = ("depths", "counts", "open_beam", "dark", "mask", "weights")


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """Projections and their views. It may stand wherever a job takes `depths, views`.

    The images are NumPy arrays, or stacks that are read when they are indexed. If they stay in files, use the
    scan in a `with` block, or call `close`. Its methods return new scans, and all but `load` and `shrink`
    read nothing.

    Attributes:
        depths: Optical depth, (views, rows, columns), finite.
        views: One per projection.
        counts: The measured values less the dark field, shaped like `depths`; None if there are none. Noise
            can make them negative.
        open_beam: The flat field less the dark field: (rows, columns), or one image per view if it changes.
        notices: What the reader assumed or had to do, in sentences.
        dark: The dark field that was subtracted, (rows, columns), if there was one.
        mask: Shaped like `depths`, and False where a value was filled in and not measured. None if all were.
        weights: Of each ray in an iterative method's data term, if they differ.
        count_scale: What turns counts and open beam into numbers of photons, if they were normalised.
        source: The scan that this one was cut from, whose noise it shares.
        places_axis: False if nothing said where the rotation axis is, so that it was put in the middle.
        energy_kev: That of a monochromatic beam, if the file states it.
        distance_mm: From the sample to the detector, if the file states it. Where a slightly divergent beam
            was taken to be parallel, it is divided by the magnification.
        field_radius_mm: How far from the axis the measured columns reach, if others were guessed. FDK is 0
            beyond it.
        former_identity: What dpt 0.1 knew these images by, so that its unfinished volumes resume.
        resources: The files that `close` releases.
    """

    depths: Images
    views: tuple[View, ...]
    counts: Images | None = None
    open_beam: Images | None = None
    notices: tuple[str, ...] = ()
    _: KW_ONLY
    dark: Images | None = None
    mask: Images | None = None
    weights: Images | None = None
    count_scale: float = 1.0
    source: Scan | None = None
    places_axis: bool = True
    energy_kev: float | None = None
    distance_mm: float | None = None
    field_radius_mm: float | None = None
    former_identity: str | None = None
    resources: ExitStack = field(default_factory=ExitStack)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.depths.shape}, notices={self.notices})"

    @cached_property
    def trajectory(self) -> Trajectory:
        """The views as arrays."""
        return Trajectory.of(self.views)

    def close(self) -> None:
        """Release the scan's files, and any scratch file."""
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self) -> Self:
        """Read the whole scan into memory."""
        loaded: dict[str, Any] = {}
        for name in reversed(_IMAGES):
            images = getattr(self, name)
            if name == "depths" and getattr(images, "function_of", None):
                # The counts have just been read, and their files need not be decoded again.
                function, stacks = images.function_of
                images = map_images(function, *(loaded["counts"] if s is self.counts else s for s in stacks))
            loaded[name] = images.load() if isinstance(images, Stack) else images
        return replace(self, resources=ExitStack(), **loaded)

    def _map(self, change: Callable[[Stack, str], Stack], views: Any, **others: Any) -> Self:
        """Return the scan with `change(stack, name)` of all its images."""
        for name in _IMAGES:
            if name not in others and (images := getattr(self, name)) is not None:
                if images.ndim == 3:
                    others[name] = change(Stack.of(images), name)
                else:
                    others[name] = change(Stack.of(np.broadcast_to(images, self.depths.shape)), name)[0]
        return replace(self, views=tuple(views), former_identity=None, **others)

    def select(self, views: slice | NDArray = ALL, rows: slice = ALL, columns: slice = ALL) -> Self:
        """Return some views, given as a slice or as indices, and some rows and columns of each."""
        chosen = [self.views[index] for index in np.arange(len(self.views))[views]]
        if (rows, columns) != (ALL, ALL):
            down, across = range(self.depths.shape[1])[rows], range(self.depths.shape[2])[columns]
            shape, steps = (len(down), len(across)), (across.step, down.step)
            chosen = [view._resample(down.start, across.start, shape, steps) for view in chosen]
        return self._map(lambda stack, _: stack.select(views, rows, columns), chosen, source=self)

    def bin(self, down: int, across: int, *, centred: bool = False) -> Self:
        """Make one pixel of each block of `down` rows and `across` columns, or of as many as there are.

        Depths are averaged, by their weights if any, and counts are added. The pixels that fill no block are
        dropped at the far edges, or at both if `centred`.
        """
        _, height, width = self.depths.shape
        down, across = min(max(down, 1), height), min(max(across, 1), width)
        top, left = (height % down // 2, width % across // 2) if centred else (0, 0)

        def shrink(stack: Stack, name: str = "") -> Stack:
            add = name in ("counts", "open_beam", "dark")
            binned = stack.select(ALL, slice(top, None), slice(left, None)).bin(down, across, add=add)
            is_mask = name == "mask"
            return replace(map_images(np.rint, binned), dtype=np.dtype(bool)) if is_mask else binned

        depths = shrink(Stack.of(self.depths))
        if self.weights is not None:
            sums = shrink(map_images(np.multiply, self.depths, self.weights))
            totals = shrink(Stack.of(self.weights))
            depths = map_images(lambda sum_, total: sum_ / np.where(total > 0, total, 1), sums, totals)
        first = (top + (down - 1) / 2, left + (across - 1) / 2)
        views = (view._resample(*first, depths.shape[1:], (across, down)) for view in self.views)
        return self._map(shrink, views, depths=depths, source=None)

    def shrink(self, views: int, rows: int, columns: int) -> Self:
        """Return a copy that has at most so many views, rows and columns, with its depths in memory."""
        step, down, across = map(ceil_div, self.depths.shape, (views, rows, columns))
        small = self.select(slice(None, None, step)).bin(down, across)
        return replace(small, depths=small.depths[:])

    def transpose(self) -> Self:
        """Return the scan whose rows are the columns of this one."""
        views = (
            replace(v, u=v.v, v=v.u, spacing_mm=v.spacing_mm[::-1], shape=v.shape[::-1]) for v in self.views
        )
        return self._map(lambda stack, _: stack.transpose(), views)

    def with_depths(self, depths: Images, added_columns: tuple[int, int] = (0, 0)) -> Self:
        """Return the scan with corrected depths, which have `added_columns` before and after the measured.

        The counts stay as they were measured, and so keep their statistics. The open beam changes, so that
        the two give the new depths. Added columns are masked. A fingerprint on `depths` spares reading
        them for the scan's identity.
        """
        scan = replace(self, former_identity=None)
        if any(added_columns):
            before, added = added_columns[0], sum(added_columns)

            def widen(stack: Stack, name: str) -> Stack:
                mode = "constant" if name == "mask" else "edge"
                pad = partial(np.pad, pad_width=((0, 0), (0, 0), added_columns), mode=mode)
                wide = stack.map_rows(lambda block, *_: pad(block), widening=added)
                return replace(wide, dtype=stack.dtype, fingerprint=stack.fingerprint)

            views = (view._resample(0, -before, depths.shape[1:]) for view in self.views)
            mask = np.broadcast_to(True, self.depths.shape) if self.mask is None else self.mask
            scan = replace(self, mask=mask)._map(widen, views, depths=depths)
        if scan.counts is None:
            return replace(scan, depths=depths, source=None)
        least = np.float32(0.5 / self.count_scale)
        beam = map_images(lambda n, depth: np.maximum(n, least) * np.exp(depth), scan.counts, depths)
        beam = replace(beam, fingerprint=getattr(depths, "fingerprint", None))
        return replace(scan, depths=depths, open_beam=beam, source=None)

    def map_rows(
        self,
        change: Callable[[NDArray, slice, slice], NDArray],
        *,
        halo: int = 0,
        added_columns: tuple[int, int] = (0, 0),
    ) -> Self:
        """Lay a correction over the depths: `change(block, views, rows)`, as for a stack's `map_rows`."""
        depths = Stack.of(self.depths).map_rows(change, halo=halo, widening=sum(added_columns))
        return self.with_depths(depths, added_columns)

    def photons(self) -> tuple[Images, Images]:
        """Return the counts and the open beam."""
        if self.counts is None or self.open_beam is None:
            raise ContractError("method 'poisson' needs raw counts and their open beam, but has only depths")
        return self.counts, self.open_beam

    @cached_property
    def identity(self) -> str:
        """Text that changes with what was measured. Images that offer a fingerprint are not read for it."""
        digest = hashlib.sha256()
        for images in (self.depths if self.counts is None else self.counts, self.open_beam, self.weights):
            if fingerprint := getattr(images, "fingerprint", None):
                digest.update(fingerprint.encode())
            elif images is not None:
                for _, block in Stack.of(images if images.ndim == 3 else images[None]).blocks():
                    digest.update(np.ascontiguousarray(block, "<f4").data)
        return digest.hexdigest()

    @cached_property
    def _noise(self) -> Callable[[bool], float]:
        return self.source._noise if self.source else cache(partial(_estimate_noise, replace(self)))

    def noise(self, *, weighted: bool) -> float:
        """Estimate the error of a depth; if `weighted`, of a depth times the root of its count."""
        return self._noise(weighted)


def convert_counts(counts: Images, open_beam: Images) -> Stack:
    """Return the depths of counts that are less the dark field."""
    if open_beam.ndim == 2:
        open_beam = np.broadcast_to(open_beam, counts.shape)
    return map_images(counts_to_depths, counts, open_beam)


def _estimate_noise(scan: Scan, weighted: bool) -> float:
    views, rows, columns = scan.depths.shape
    stride = ceil_div(rows * columns, _NOISE_PIXELS)
    images = convert_counts(*scan.photons()) if weighted else scan.depths
    bends, squares = [], []
    for view in range(0, views, ceil_div(views, _NOISE_VIEWS)):
        depths = np.asarray(images[view], np.float32)
        roots = np.ones_like(depths)
        if weighted:
            roots = np.sqrt(np.maximum(scan.count_scale * scan.photons()[0][view], 1, dtype=np.float32))
        if scan.weights is not None:
            roots *= np.sqrt(scan.weights[view])
        depths, roots = ((image.T if rows > columns else image)[::stride] for image in (depths, roots))
        squares.append(np.mean((roots * depths) ** 2, dtype=np.float64))
        # Second differences remove the smooth image, and their median ignores its edges.
        bend = np.abs(np.diff(depths, 2)) * roots[:, 1:-1] * (roots[:, :-2] * roots[:, 2:] > 0)
        # Air may have been cleaned to exactly zero.
        bends.append(bend[bend > 0])
    pooled = np.concatenate(bends)
    random_error = np.median(pooled, overwrite_input=True) / (0.6745 * np.sqrt(6)) if pooled.size else 0.0
    return float(np.hypot(random_error, _MODEL_ERROR * np.sqrt(np.mean(squares))))
