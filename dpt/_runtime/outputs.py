"""Where an operator writes a result."""

from typing import NamedTuple

import warp as wp


class Output(NamedTuple):
    """A buffer, the status for its faults, and whether to add to it. Kernels take them in this order."""

    values: wp.array
    status: wp.array
    accumulate: bool = False
