"""Rebinning a cylindrical detector's images to a flat detector, which is what FDK's filter is derived for."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import resolve_device
from dpt._runtime.launcher import Launcher
from dpt._scan import Images, Stack
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.kernels.filtering import GPU_TURNS, Place, rebinning_kernel


def launch_on_rows(run: Launcher, kernel: wp.Kernel, views: int, rows: int, *arguments: object) -> None:
    """Run a kernel of `kernels.filtering` on the rows of some views, in the calling thread."""
    threads = views * (
        ceil_div(rows, GPU_TURNS) * GPU_TURNS**2 // 2 if run.device.is_cuda else ceil_div(rows, 2)
    )
    run.each(kernel, threads, *arguments, grain=threads)


def _weigh_columns(places: Floats, columns: int) -> list[NDArray]:
    """Return Keys' four cubic weights at places in a row whose ends are held, and then their first column."""
    taps = np.floor(places)[..., None] + np.arange(-1, 3)
    gaps, first = np.abs(taps - places[..., None]), np.clip(taps[..., :1], 0, columns - 4)
    cubic = np.where(gaps < 1, np.polyval([1.5, -2.5, 0, 1], gaps), np.polyval([-0.5, 2.5, -4, 2], gaps))
    slots = np.clip(taps, 0, columns - 1) - first
    return [*(cubic.sum(axis=-1, where=slots == slot) for slot in range(4)), first]


class Rebinning:
    """The linear map from cylindrical views' images to those of `views`, which are flat.

    It is cubic along the rows, since the ramp filter would show any blur there, and linear between them.
    Each flat column is a column on the cylinder too, but stretched. `flat` may name other views of which
    that holds, such as those with more rows.

    Attributes:
        tables: The `places` and `kinds` of `rebinning_kernel`.
    """

    def __init__(self, views: Sequence[View], flat: Trajectory | None = None) -> None:
        self._given = given = Trajectory.of(views)
        self.views = flat = flat or given.flatten()
        if given.columns < 4:
            raise UnfitTrajectoryError(f"{given.columns} columns are too few to be rebinned")
        # Views that are rigid copies of each other, as most are, share a map.
        parts = np.concatenate([given.vectors[:, 1:], flat.vectors[:, 1:]], axis=1)
        parts[:, ::3] -= given.beams[:, None]
        shapes = np.column_stack(
            [(parts @ parts.swapaxes(1, 2)).reshape(len(given), -1), 1e6 * given.curvatures]
        )
        _, unique, kinds = np.unique(shapes.round(5) + 0, return_index=True, return_inverse=True, axis=0)
        pixels = flat[unique].points(np.arange(2)[:, None, None], np.arange(flat.columns)[:, None])
        top, below = (given[unique].project(row.swapaxes(0, 1)) for row in pixels)
        places = np.dstack([*_weigh_columns(top[..., 1], given.columns), top[..., 0], (below - top)[..., 0]])
        self.tables = places.astype(np.float32), kinds.astype(np.int32)

    def _find_rows(self, rows: range) -> range:
        """Return the given rows that flat `rows` are made from."""
        if len(rows) == self.views.rows:
            return range(self._given.rows)
        places = self.tables[0]
        ends = np.clip(places[..., 5:6] + places[..., 6:] * [rows[0], rows[-1]], 0, self._given.rows - 1)
        return range(max(int(ends.min()) - 1, 0), min(int(ends.max()) + 2, self._given.rows))

    def launch(
        self,
        run: Launcher,
        tables: Sequence[wp.array],
        views: range,
        rows: range,
        arrays: tuple[wp.array, wp.array],
        *,
        transposed: bool = False,
    ) -> None:
        """Rebin the first of `arrays`, which has the rows needed, into the second; or add the transpose."""
        held = self._find_rows(rows)
        source = wp.vec3i(held.start, len(held), self._given.columns)
        target = wp.vec3i(rows.start, len(rows), self.views.columns)
        kernel = rebinning_kernel(transposed)
        launch_on_rows(run, kernel, len(views), len(rows), *tables, views.start, source, target, *arrays)

    def wrap(self, depths: Images) -> Stack:
        """Return the flat images, made on demand from the rows needed. Any band gives the same bits."""
        cpu = resolve_device("cpu")
        places = wp.array(self.tables[0].reshape(-1, 7), dtype=Place, device=cpu)

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            band = range(rows.start, rows.stop)
            held = self._find_rows(band)
            source = np.asarray(depths[views, held.start : held.stop], np.float32)
            flat = np.empty((len(source), len(band), self.views.columns), np.float32)
            tables = places, to_device(self.tables[1][views], cpu)
            self.launch(
                Launcher(cpu), tables, range(len(flat)), band, (to_device(source, cpu), to_device(flat, cpu))
            )
            return flat[:, :: rows.step, columns]

        return Stack((len(self.views), *self.views.shape), read, cost=3)
