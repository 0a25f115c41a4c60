"""Trial reconstructions, by which the flaws that leave a scan consistent are judged."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt._model.alignment import is_circular
from dpt._model.beam import Beam, Linearisation
from dpt._model.outside import estimate_extension
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.fbp.fdk import Fdk
from dpt._reconstruction.field_of_view import extend_rays, grid_for
from dpt._reconstruction.job import reconstruct
from dpt._reconstruction.method import Options, Task
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, Stack, split_views
from dpt._solvers.group import ProcessGroup
from dpt._solvers.projector import Projector
from dpt.contracts import ContractError, GeometryNotice, ResultNotice
from dpt.geometry._trajectory import Trajectory
from dpt.volumes import GridSpec

# Dense matter that holds less than this share of the object's mass leaves no visible streaks.
_LEAST_DENSE = 0.003
NEEDS_CIRCLE = "that takes a flat detector on a circular orbit, over half a turn and the fan"


@contextmanager
def ignore_repeated_notices() -> Iterator[None]:
    """Silence what a trial says of the views and the level, which the caller's reconstruction says again."""
    with warnings.catch_warnings(action="ignore", category=GeometryNotice):
        warnings.simplefilter("ignore", ResultNotice)
        yield


def suits_fdk(views: Trajectory) -> bool:
    try:
        with ignore_repeated_notices():
            return bool(FdkDesign(views, grid_for(views), "ramp"))
    except ContractError:
        return False


class Trial:
    """A reduced copy of a scan in memory, and volumes of its field of view.

    Args:
        reduction: Every so many views are kept, and blocks of so many rows and columns are averaged.

    Attributes:
        deepest: The depth that few rays exceed.
        extension: How the rows continue, if the object is cut off.
    """

    def __init__(self, scan: Scan, reduction: tuple[int, int, int], device: DeviceLike) -> None:
        self._reduction, self._device = reduction, device
        reduced = scan.select(np.s_[:: reduction[0]]).bin(*reduction[1:])
        self.views, self.depths = reduced.trajectory, reduced.depths[:]
        self.deepest = float(np.quantile(self.depths, 0.995))
        self.extension = estimate_extension(self.depths, self.views, 0) if is_circular(self.views) else None

    @cached_property
    def _grid(self) -> GridSpec:
        return grid_for(self.views)

    @cached_property
    def _fdk(self) -> tuple[Fdk, NDArray]:
        """FDK, and the images that it reads. Preparing it takes as long as running it."""
        images = self.extension.extend(self.depths) if self.extension else self.depths.copy()
        views = self.views.crop(0, -self.extension.rods[0].columns if self.extension else 0, images.shape[1:])
        with ignore_repeated_notices():
            scan, group = Scan(images, tuple(views)), ProcessGroup(resolve_device(self._device))
            return Fdk(Task(scan, self._grid, Options(), group)), images

    def linearise(self, beam: Beam, dense: NDArray | float, filtered: Floats | float = 0.0) -> NDArray:
        curve = Linearisation(beam, self.depths.max() + 1e-6, float(np.max(dense)), filtered)
        return curve(self.depths, dense)

    def reconstruct(self, depths: NDArray, stretch: float = 0.0) -> NDArray:
        """Return the FDK of some depths of these views, with their rows continued."""
        fdk, images = self._fdk
        if self.extension:
            depths = (estimate_extension(depths, self.views, stretch) or self.extension).extend(depths)
        images[:] = depths
        return fdk.run(lambda *_: False, None)

    def sample(self, volume: NDArray, points: Floats) -> NDArray:
        """Return a volume's values at points (..., 3) of the world."""
        indices = (points - self._grid.origin_mm) @ np.linalg.inv(self._grid.affine[:3, :3]).T
        return ndimage.map_coordinates(volume, np.moveaxis(indices, -1, 0)[::-1], order=1, mode="nearest")

    def trim(self, volume: NDArray) -> NDArray:
        """Return the slices across the axis, without the outermost, which some views miss."""
        along = np.argmax(np.abs(self.views.axis.direction @ np.reshape(self._grid.orientation, (3, 3))))
        slices = np.moveaxis(volume, 2 - int(along), 0)
        return slices[1:-1] if len(slices) > 2 else slices

    def find_dense(self, volume: NDArray, usual: float, beam: Beam) -> NDArray | None:
        """Return the attenuation that is owed to dense matter, or None if there is next to none."""
        levels, shares = beam.dense_shares
        # The blur keeps noise from passing for dense matter, and the edges stay as sharp as they were.
        nearby = ndimage.maximum_filter(ndimage.gaussian_filter(volume, 0.7), 3) / usual
        dense = np.interp(volume / usual, levels, np.multiply(levels, shares), right=np.nan)
        dense = np.where(np.isnan(dense), volume, usual * dense) * (nearby > 1.2 * levels[0])
        return dense.astype(np.float32) if dense.sum() > _LEAST_DENSE * np.abs(volume).sum() else None

    def solve(self, depths: NDArray, mask: NDArray, start: NDArray) -> NDArray:
        """Return a volume that total variation brings nearer to the rays that miss a mask."""
        how: dict[str, Any] = {"method": "tv", "iterations": 10, "regularisation": 1, "device": self._device}
        with ignore_repeated_notices():
            scan = Scan(depths, tuple(self.views), weights=(self.project(mask) <= 0).astype("f4"))
            return reconstruct(scan, self._grid, initial=np.maximum(start, 0), **how).values

    def project(self, volume: NDArray, views: Trajectory | None = None) -> NDArray:
        lengthened = extend_rays(views or self.views, self._grid, quietly=True)
        return Projector(self._grid, lengthened, self._device).apply(volume)

    def enlarge(self, volume: NDArray, scan: Scan) -> Stack:
        """Return a volume's depths in all the views and pixels of the scan, interpolated as they are read."""
        coarse = scan.trajectory.bin(*self._reduction[1:])

        def read(views: slice, *pixels: slice) -> NDArray:
            images = self.project(volume, coarse[views])
            for axis, part in enumerate(pixels, 1):
                places = (np.r_[part].astype(np.float32) + 0.5) / self._reduction[axis] - 0.5
                low, shares = np.divmod(np.clip(places, 0, images.shape[axis] - 1), 1)
                before, after = (images.take(low.astype(int) + step, axis, mode="clip") for step in (0, 1))
                images = before + (after - before) * (shares[:, None] if axis == 1 else shares)
            return images

        def read_in_parts(views: slice, *pixels: slice) -> NDArray:
            # Whole coarse images are projected, however few of their rows are asked for.
            parts = split_views(range(len(coarse))[views], coarse.rows * coarse.columns)
            return np.concatenate([read(part, *pixels) for part in parts])

        return Stack(scan.depths.shape, read_in_parts)
