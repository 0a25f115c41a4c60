"""Finding where the rotation axis falls on the detector, from rays that were measured twice."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import ceil_div
from dpt._reconstruction.opposite_rays import OppositeRays
from dpt._scan import Scan, Stack, as_scan
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory

_SEARCHED_COLUMNS = 128
# Below this, opposite rays differ by more than they have in common.
_LEAST_AGREEMENT = 0.5


@dataclass(frozen=True)
class RotationAxis:
    """What `find_axis` found.

    Attributes:
        column: Where the axis falls, counted from the centre of the first pixel. It is a row if the
            axis runs along the rows.
        shift_pixels: `column`, less where the given views had the axis.
        views: The views, with each detector slid in its plane, or along its arc, to agree.
    """

    column: float
    shift_pixels: float
    views: tuple[View, ...] = field(repr=False)


def _slide(views: Trajectory, shift: float) -> Trajectory:
    return views.crop(*(0.0, -shift)[:: -1 if views.axis.transposed else 1])


def find_axis(depths: ArrayLike | Scan, views: Iterable[View] | None = None) -> RotationAxis:
    """Find the rotation axis of a circular scan of at least half a turn, anywhere on the detector.

    The axis is where rays agree best with the rays that run the opposite way. Its tilt is not sought.

    Args:
        depths: A scan, or optical depths (V, rows, columns). Of those on disk, only a part is read.
        views: One for each image, unless a scan is given.

    Returns:
        An object with `column`, where the axis falls (the first pixel's centre is 0); `shift_pixels`, how
        far that is from where `views` had it; and `views`, corrected, to pass to `reconstruct`.
    """
    scan = as_scan(depths, views)
    given, images = scan.trajectory, Stack.of(scan.depths)
    if given.axis.irregularity:
        raise ContractError(f"finding the axis needs a circular orbit, but {given.axis.irregularity}")
    side = 1 - given.axis.transposed
    factor = ceil_div(given.shape[side], _SEARCHED_COLUMNS)
    binning, options = (1, factor)[:: 1 if side else -1], {"whole_height": given.parallel}
    shift = factor * OppositeRays(images.bin(*binning), given.bin(*binning), **options).search().shift
    match = OppositeRays(images, _slide(given, shift), **options).search(factor + 1)
    if match.agreement < _LEAST_AGREEMENT:
        raise ContractError(
            "the rotation axis was not found: no column makes opposite rays agree; "
            "the scan must cover half a turn, with the object in view"
        )
    shift += match.shift
    column = float(np.median(given.image_of(given.axis.centre)[side]))
    return RotationAxis(column + shift, shift, tuple(_slide(given, shift)))
