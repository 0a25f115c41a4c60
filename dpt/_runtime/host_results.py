"""Running the NumPy formulas of the reference back end on caller-owned CPU buffers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import warp as wp

from dpt._arguments import Floats
from dpt._runtime.buffers import Output


def as_floats(values: wp.array | float) -> Floats:
    return np.array(values.numpy() if isinstance(values, wp.array) else [values], np.float64)


def store_result(result: Floats, out: Output, slot: int = 0) -> None:
    """Write or add the result, and report a value that is not finite in the status as a kernel would."""
    stored = out.values.numpy()
    stored[...] = result.reshape(stored.shape) + (stored if out.accumulate else 0)
    if not np.isfinite(stored).all():
        out.status.numpy()[slot] = 1


class ReferenceEngine(NamedTuple):
    """An operator as two formulas in FP64: `result(*inputs)`, and `cotangents(seeds, *inputs)` of each."""

    result: Callable[..., Floats]
    cotangents: Callable[..., Sequence[Floats]]

    @np.errstate(all="ignore")
    def forward(self, inputs: Sequence[wp.array], out: Output) -> None:
        store_result(self.result(*map(as_floats, inputs)), out)

    @np.errstate(all="ignore")
    def vjp(self, inputs: Sequence[wp.array], seeds: wp.array, outs: Sequence[Output | None]) -> None:
        for result, out in zip(self.cotangents(*map(as_floats, (seeds, *inputs))), outs, strict=True):
            if out:
                store_result(result, out)
