"""An object wider than the detector, whose cut-off rows would give FDK a bright rim."""

from __future__ import annotations

from dataclasses import replace

from dpt._arguments import ceil_div
from dpt._runtime.devices import DeviceLike
from dpt.corrections._extension import estimate_extension
from dpt.corrections._result import CorrectedScan
from dpt.corrections._trials import NEEDS_CIRCLE, Slab, find_most_uniform, suits_fdk

_REDUCED = (180, 16, 128)


def extend_rows(scan: CorrectedScan, device: DeviceLike) -> CorrectedScan:
    """Widen the detector until the object's shadow ends on it."""
    if not suits_fdk(scan):
        return scan._add_finding("truncation", None, f"not determined; {NEEDS_CIRCLE}")
    step, down, _ = map(ceil_div, scan.depths.shape, _REDUCED)
    reduced = scan.shrink(*_REDUCED)
    extension = estimate_extension(reduced)
    if extension is None:
        return scan._add_finding("truncation", 0.0, "none found")
    # The rows' ends suggest lengths. Too short ones leave a cup, and too long ones make air negative.
    slab = Slab(scan, device)
    if slab.is_cut_off and not slab.fault and (trial := find_most_uniform(slab, fits_gain=False)):
        extension = estimate_extension(reduced, trial.scale) or extension
    extended = extension.apply(scan, step, down)
    added = extended.depths.shape[2] - scan.depths.shape[2]
    text = (
        f"{extension.share:.0%} of the rows' ends are cut off; continued them over {added} more columns, "
        "by an estimate that can leave the values some percent off"
    )
    extended = replace(extended, padding=((0, 0), (0, 0), extension.count_columns(scan)))
    return extended._add_finding("truncation", extension.share, text, applied=True)
