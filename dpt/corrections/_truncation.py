"""An object wider than the detector, whose cut-off rows would give FDK a bright rim."""

from __future__ import annotations

from dpt._runtime.devices import DeviceLike
from dpt.corrections._extension import estimate_extension
from dpt.corrections._stage import NEEDS_CIRCLE, Stage
from dpt.corrections._trials import Slab, find_most_uniform

_REDUCED = (180, 16, 128)


def extend_rows(stage: Stage, device: DeviceLike) -> Stage:
    """Widen the detector until the object's shadow ends on it."""
    if stage.redundancy is None:
        return stage.add_finding("truncation", None, f"not determined; {NEEDS_CIRCLE}")
    step, down, across = stage.choose_reduction(*_REDUCED)
    reduced = stage.reduce(step, down, across)
    extension = estimate_extension(reduced)
    if extension is None:
        return stage.add_finding("truncation", 0.0, "none found")
    # The rows' ends suggest lengths. Too short ones leave a cup, and too long ones make air negative.
    slab = Slab(stage, device)
    if slab.is_cut_off and not slab.fault and (trial := find_most_uniform(slab, fits_gain=False)):
        extension = estimate_extension(reduced, trial.scale) or extension
    extended = extension.apply(stage, step, down)
    added = extended.images.shape[2] - stage.images.shape[2]
    text = (
        f"{extension.share:.0%} of the rows' ends are cut off; continued them over {added} more columns, "
        "by an estimate that can leave the values some percent off"
    )
    return extended.add_finding("truncation", extension.share, text, applied=True)
