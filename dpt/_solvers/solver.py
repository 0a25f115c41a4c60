"""What the solvers are given, and what they have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._runtime.buffers import allocate
from dpt._scan import Images, split_views
from dpt._solvers.group import ProcessGroup
from dpt._solvers.projector import Projector
from dpt._solvers.vectors import Vectors
from dpt.backends import Backend
from dpt.volumes import GridSpec

# The length and the NumPy type of each of some named, flat arrays.
Layout = dict[str, tuple[int, type]]
# Voxels that few rays cross would otherwise take steps without bound. This is a share of the mean.
_LEAST_CURVATURE = 0.02
# Voxels times views in one launch on a GPU: a fraction of a second, well within a display's watchdog.
_UPDATES_PER_LAUNCH = 1 << 33


@dataclass(frozen=True)
class Priors:
    """What is known of the volume beforehand.

    Attributes:
        initial: Returns the first estimate, (nz, ny, nx).
        support: Returns where the volume may differ from zero, likewise.
        bounds: On the values inside the support. None leaves them to the solver.
    """

    initial: Callable[[], NDArray] | None = None
    support: Callable[[], NDArray] | None = None
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class System:
    """The equations A x = depths, whose right side is (V, rows, columns).

    Attributes:
        operator: Returns the rows of A for some of the V views.
        photons: The counts and their open beam, for a solver that fits those.
        across: The axis of the images, 1 or 2, that lies across the axis of rotation.
        noise: The standard deviation of a depth, times the root of its weight and of its count.
        regularisation: A factor on the weight of total variation that the noise suggests.
        exposure: The mean over the voxels of A' W, where W holds the weights times the counts. A part of a
            volume is given that of the whole, so that all parts are smoothed alike.
    """

    grid: GridSpec
    operator: Callable[[range], Projector]
    depths: Images
    weights: Images | None
    photons: tuple[Images, Images] | None
    priors: Priors
    group: ProcessGroup
    backend: Backend | str | None
    subsets: int
    across: int
    noise: float
    regularisation: float
    exposure: float | None

    def cut_subsets(self) -> list[range]:
        """Return this process's share of each subset of the views."""
        views, group = range(len(self.depths)), self.group
        return [views[subset :: self.subsets][group.rank :: group.size] for subset in range(self.subsets)]


class Block:
    """The rows of A for a share of the views, which may be none.

    Attributes:
        views: The share, as an index into the images.
    """

    def __init__(self, system: System, share: range, first_ray: int) -> None:
        self.views = slice(share.start, share.stop, share.step)
        self.rays, self._first_ray = len(share) * math.prod(system.depths.shape[1:]), first_ray
        pixels, is_cuda = math.prod(system.depths.shape[1:]), system.group.device.is_cuda
        most = max(_UPDATES_PER_LAUNCH // system.grid.voxels if is_cuda else len(share), 1)
        self._launches = [
            (system.operator(share[first : first + most]), first * pixels)
            for first in range(0, len(share), most)
        ]

    def own_part(self, buffer: wp.array) -> wp.array:
        """Return this block's part of a buffer that holds all of the process's rays."""
        return self.leading_part(buffer[self._first_ray :] if self.rays else buffer)

    def leading_part(self, buffer: wp.array) -> wp.array:
        """Return as much as this block needs of a buffer that the blocks use in turn."""
        return buffer[: self.rays] if self.rays else allocate(0, wp.float32, wp.get_device(buffer.device))

    def load(self, images: Images, *, out: wp.array) -> None:
        """Copy this block's share of the images into its own part of `out`."""
        filled = self._first_ray
        for views in split_views(range(len(images))[self.views], math.prod(images.shape[1:])):
            values = np.ascontiguousarray(images[views], np.float32).ravel()
            out[filled : filled + values.size].assign(values)
            filled += values.size

    def _cut(self, rays: wp.array, first: int, operator: Projector) -> wp.array:
        return rays if operator.rays == self.rays else rays[first : first + operator.rays]

    def apply(self, volume: wp.array, *, out: wp.array) -> None:
        for operator, first in self._launches:
            operator.apply(volume, out=self._cut(out, first, operator))

    def transpose(self, rays: wp.array, *, out: wp.array, accumulate: bool = False) -> None:
        if not (self._launches or accumulate):
            out.zero_()
        for operator, first in self._launches:
            operator.transpose(self._cut(rays, first, operator), out=out, accumulate=accumulate or first > 0)


class Solver(ABC):
    """Improves the buffer "volume", one pass over all views at a time. Making one allocates nothing large.

    A solver declares its buffers. They are allocated, counted as its need of memory, and saved in
    checkpoints from that one declaration.

    Attributes:
        saved_rays: The name of the state's one array of rays, if any. The processes hold it in shares.
        set_up_bytes: The host memory that `start` takes for a while.
    """

    default_bounds: ClassVar[tuple[float, float]] = (0.0, math.inf)
    saved_rays: ClassVar[str] = ""
    set_up_bytes = 0

    def __init__(self, system: System, shares: Iterable[range]) -> None:
        self._system, self._group, self._shares = system, system.group, list(shares)
        self._bounds = system.priors.bounds or self.default_bounds
        self._pixels = math.prod(system.depths.shape[1:])
        self._all_voxels = (system.grid.voxels, np.float32)
        self._all_rays = (sum(map(len, self._shares)) * self._pixels, np.float32)
        self._block_rays = (max(map(len, self._shares)) * self._pixels, np.float32)

    @abstractmethod
    def declare_buffers(self) -> Layout:
        """Return the buffers that this process needs, "volume" among them."""

    @abstractmethod
    def state_layout(self) -> Layout:
        """Return what carries over from one iteration to the next, whatever the number of processes."""

    @abstractmethod
    def _set_up(self) -> None:
        """Fill the buffers, which start as zeros, for a first iteration."""

    @abstractmethod
    def iterate(self, done: int) -> float:
        """Make the iteration after `done`. Returns the misfit, as a share of an empty volume's."""

    def count_remaining(self, done: int) -> int | None:
        """Return about how many more iterations it takes to converge, or None if that is not known."""
        return None

    def start(self) -> None:
        device = self._group.device
        self._vectors = Vectors(device)
        self._buffers = {
            name: allocate(size, wp.dtype_from_numpy(np.dtype(dtype)), device, zeroed=True)
            for name, (size, dtype) in self.declare_buffers().items()
        }
        self._blocks: list[Block] = []
        for share in self._shares:
            self._blocks.append(Block(self._system, share, sum(block.rays for block in self._blocks)))
        self._set_up()

    def _fill_support(self) -> wp.array:
        """Return the volume, which for now is 1 inside the support and 0 outside."""
        support, volume = self._system.priors.support, self._buffers["volume"]
        if support is None:
            volume.fill_(1.0)
        else:
            volume.assign(support().ravel().astype(np.float32))
        return volume

    def _fill_steps(self, curvatures: NDArray, scale: float) -> float:
        """Make the steps `scale` over the curvatures, which are overwritten, and 0 outside the support.

        Returns the mean curvature in the support.
        """
        support = self._system.priors.support
        outside = ~support().ravel() if support else np.zeros(0, int)
        curvatures[outside] = 0
        total = float(curvatures.sum(dtype=np.float64))
        floor = _LEAST_CURVATURE * total / max(int(np.count_nonzero(curvatures)), 1) or 1
        np.divide(np.float32(scale), np.maximum(curvatures, floor, out=curvatures), out=curvatures)
        curvatures[outside] = 0
        self._buffers["steps"].assign(curvatures)
        self._buffers["volume"].zero_()
        return total / max(int(np.count_nonzero(curvatures)), 1)

    def _load_initial(self) -> None:
        """Fill the volume with the first estimate, within its bounds and its support."""
        priors = self._system.priors
        if priors.initial is not None or priors.bounds is not None:
            # On the CPU these are the buffer's own values.
            values = self.fetch_volume()
            np.clip(priors.initial() if priors.initial else 0, *self._bounds, out=values)
            if priors.support is not None:
                values[~priors.support()] = 0
            self._buffers["volume"].assign(values.ravel())

    def fetch_volume(self) -> NDArray:
        return self._buffers["volume"].numpy().reshape(self._system.grid.shape)

    def export_state(self) -> Iterator[tuple[str, NDArray]]:
        """Yield the state on the host, an array at a time. All processes must run through it together."""
        return ((name, self._export(name)) for name in self.state_layout())

    def _export(self, name: str) -> NDArray:
        if name != self.saved_rays:
            return self._buffers[name].numpy()
        whole = np.zeros(self._system.depths.shape, np.float32)
        for block in self._blocks:
            whole[block.views] = block.own_part(self._buffers[name]).numpy().reshape(-1, *whole.shape[1:])
        return self._group.sum_on_host(whole).ravel()

    def restore_state(self, name: str, values: NDArray) -> None:
        if name != self.saved_rays:
            self._buffers[name].assign(values)
            return
        for block in self._blocks:
            block.load(values.reshape(self._system.depths.shape), out=self._buffers[name])
