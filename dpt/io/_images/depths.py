"""From the values of images in memory to optical depth."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dpt.io._images.conversion import Conversion
from dpt.io._images.image_stacks import stack_array

PIXELS = ("counts", "depth", "log_counts", "scaled_depth")


def convert_to_depths(
    values: NDArray, pixels: str | None, flat: NDArray | None, dark: NDArray | None, notices: list[str]
) -> NDArray[np.float32]:
    """Convert (frames, rows, columns). `flat` and `dark` are each one number or one image."""
    stack, frames = stack_array(np.asarray(values)), np.arange(len(values))
    conversion = Conversion(stack, frames, pixels, flat, dark, notices)
    depths = np.empty(values.shape, np.float32)
    for chosen, rows in stack.split(*values.shape[:2]):
        depths[chosen, rows] = conversion.read_depths(frames[chosen], rows)
    return depths
