"""Flat and dark fields: from the frames that were taken to the field at the time of each projection."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats
from dpt._scan import Images, Stack
from dpt.io._common.reading import note

# A frame whose level is this far from that of its series was taken with the shutter or the sample in the way.
_SPOILT = 0.1
# Each series is held in memory. Where there are more, neighbours are averaged.
_MOST_SERIES = 32
# A converter's full scale, which a level reaches exactly only by being clipped.
_FULL_SCALES = [2**bits - 1 for bits in (8, 10, 12, 14, 15, 16)]


@dataclass(frozen=True)
class Reference:
    """A flat or dark field, as the mean of each series of frames that was taken.

    Attributes:
        images: (series, rows, columns), or (1,) for a level.
        times: Where each series falls among the projections, rising: 2.5 is between views 2 and 3.
        doses: What each was exposed to, in the unit of the projections' doses; None if that is not known.
    """

    images: NDArray
    times: Floats | tuple[float] = (0.0,)
    doses: Floats | None = None

    @staticmethod
    def of(field: ArrayLike | None) -> "Reference | None":
        """Return one image, or one number, as a reference."""
        return None if field is None else Reference(np.asarray(field)[None])

    def mix(self, count: int, doses: Floats | None) -> Floats:
        """Return (count, series): how much of each series is in the open beam of each projection."""
        views = np.arange(count)
        shares = np.array([np.interp(views, self.times, one) for one in np.eye(len(self.images))]).T
        if doses is None:
            return shares
        return shares * doses[:, None] / (doses.mean() if self.doses is None else self.doses)


def _guess_times(levels: Floats, count: int) -> Floats:
    """Frames whose level steps halfway, by far more than it wavers, were taken before and after the scan.

    A step elsewhere is more likely a shutter that opened late, or the sample coming back.
    """
    if len(levels) > 5:
        # One spoilt frame is no step.
        levels = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(levels, 1, "reflect"), 3), axis=1)
    steps = np.abs(np.diff(levels))
    first = int(np.argmax(steps)) + 1 if steps.size else 0
    is_halfway = len(levels) >= 4 and abs(2 * first - len(levels)) <= 1
    is_step = is_halfway and steps.max() > 3 * np.delete(steps, first - 1).max()
    return np.where(is_step & (np.arange(len(levels)) >= first), count - 0.5, -0.5)


def combine(
    kind: str,
    frames: Images,
    *,
    count: int = 1,
    times: ArrayLike | None = None,
    doses: ArrayLike | None = None,
) -> Reference | None:
    """Average the frames of each time, without those that are blank or spoilt. Returns None if all are blank.

    Args:
        kind: "flat" or "dark". Dark frames are all averaged together.
        count: The number of projections.
        times: Of each frame, as in `Reference`. By default they are told from the frames' levels.
        doses: Of each frame, or of all.
    """
    stack = Stack.of(frames)
    if not len(stack):
        return None
    # Writers use frames of zeros as placeholders.
    levels, used = np.zeros(len(stack)), np.zeros(len(stack), bool)
    total = np.zeros(stack.shape[1:])
    for some, block in stack.blocks():
        levels[some] = block.mean(axis=(1, 2), where=np.isfinite(block), dtype=np.float64)
        used[some] = block.any(axis=(1, 2))
        total += block.sum(axis=0, dtype=np.float64)
    if not used.any():
        return None
    exposed = np.broadcast_to(1.0 if doses is None or kind == "dark" else doses, levels.shape)
    levels /= exposed
    # A flat frame this much darker than the brightest had no beam.
    kept = used & ((levels >= min(_SPOILT * levels.max(), levels.max())) | (kind == "dark"))
    if kind == "dark" or times is None:
        times = np.zeros(len(stack))
        times[kept] = _guess_times(levels[kept], count) if kind == "flat" else 0
    times = np.asarray(times, np.float64)
    if len(distinct := np.unique(times)) > _MOST_SERIES:
        bins = np.searchsorted(distinct, times) * _MOST_SERIES // len(distinct)
        times = (np.bincount(bins, times) / np.bincount(bins))[bins]
    for time in np.unique(times[kept]):
        series = kept & (times == time)
        # Two frames cannot outvote each other, but the other series can. One alone is taken at its word.
        judges = levels[kept if series.sum() == 2 else series]
        usual, spread = np.median(judges), np.median(np.abs(judges - np.median(judges)))
        # A dark level may be near 0, where less than a count is noise.
        alike = np.abs(levels[series] - usual) <= max(_SPOILT * abs(usual), 5 * spread, kind == "dark")
        kept[series] = alike | ~alike.any()
    if spoilt := np.flatnonzero(used & ~kept).tolist():
        listed = ", ".join(map(str, spoilt[:5]))
        note(f"{len(spoilt)} of the {kind} frames differ plainly from the rest, and were left out ({listed})")
    groups = [np.flatnonzero(kept & (times == time)) for time in np.unique(times[kept])]
    parts = (stack.select(group).blocks() for group in groups)
    totals = (sum(block.sum(axis=0, dtype=np.float64) for _, block in blocks) for blocks in parts)
    sums = [total] if len(groups[0]) == used.sum() else totals
    images = np.array([one / len(group) for one, group in zip(sums, groups, strict=True)], np.float32)
    means = np.array([exposed[group].mean() for group in groups])
    return Reference(images, np.unique(times[kept]), None if doses is None else means)


def note_clipping(flat: Reference) -> None:
    """Say so if the flat field stands at the detector's full scale in more than stray pixels."""
    top = flat.images.max()
    if flat.images.ndim == 3 and top in _FULL_SCALES and (share := np.mean(flat.images == top)) >= 0.005:
        note(
            f"the flat field is clipped at {top:.0f} in {share:.0%} of its pixels, so attenuation comes out "
            "too low; take the flats with a shorter exposure, and give them scaled as `flat`"
        )
