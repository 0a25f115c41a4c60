"""What the solvers are given, and what they have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._runtime.buffers import allocate
from dpt._scan import Images, split_views
from dpt._solvers.group import ProcessGroup
from dpt._solvers.vectors import Vectors
from dpt.backends import Backend
from dpt.volumes import GridSpec

# Voxels that few rays cross would otherwise take steps without bound. This is a share of the mean.
_LEAST_CURVATURE = 0.02
# Voxels times views in one launch on a GPU: a fraction of a second, well within a display's watchdog.
_UPDATES_PER_LAUNCH = 1 << 33


class Operator(Protocol):
    """Some rows of A, such as a `Projector`."""

    rays: int

    def apply(self, volume: wp.array, *, out: wp.array) -> object: ...

    def transpose(self, rays: wp.array, *, out: wp.array, accumulate: bool) -> object: ...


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
    operator: Callable[[range], Operator]
    depths: Images
    weights: Images | None
    priors: Priors
    group: ProcessGroup
    subsets: int
    noise: float
    regularisation: float
    across: int = 2
    photons: tuple[Images, Images] | None = None
    exposure: float | None = None
    backend: Backend | str | None = None

    def cut_subsets(self) -> list[range]:
        """Return this process's share of each subset of the views."""
        views, group = range(len(self.depths)), self.group
        return [views[subset :: self.subsets][group.rank :: group.size] for subset in range(self.subsets)]


def _cut(rays: wp.array, first: int, count: int) -> wp.array:
    if count == rays.size:
        return rays
    return rays[first : first + count] if count else allocate(0, wp.float32, wp.get_device(rays.device))


class Block(dict[str, wp.array]):
    """The rows of A for a share of the views, which may be none. It holds its part of each buffer by name.

    Attributes:
        views: The share, as an index into the images.
    """

    def __init__(self, system: System, share: range, buffers: dict[str, wp.array]) -> None:
        super().__init__(buffers)
        self.views, pixels = slice(share.start, share.stop, share.step), math.prod(system.depths.shape[1:])
        most = max(
            _UPDATES_PER_LAUNCH // system.grid.voxels if system.group.device.is_cuda else len(share), 1
        )
        self._launches = [
            (system.operator(share[first : first + most]), first * pixels)
            for first in range(0, len(share), most)
        ]

    def load(self, name: str, images: Images) -> None:
        """Copy this block's share of the images into its part of a buffer."""
        filled = 0
        for views in split_views(range(len(images))[self.views], math.prod(images.shape[1:])):
            values = np.ascontiguousarray(images[views], np.float32).ravel()
            _cut(self[name], filled, values.size).assign(values)
            filled += values.size

    def apply(self, volume: str, *, out: str) -> None:
        for operator, first in self._launches:
            operator.apply(self[volume], out=_cut(self[out], first, operator.rays))

    def transpose(self, rays: str, *, out: str, accumulate: bool = False) -> None:
        if not (self._launches or accumulate):
            self[out].zero_()
        for operator, first in self._launches:
            part = _cut(self[rays], first, operator.rays)
            operator.transpose(part, out=self[out], accumulate=accumulate or first > 0)


class Solver(ABC):
    """Improves the buffer "volume", one pass over all views at a time. Making one allocates nothing large.

    A solver declares its buffers. They are allocated, counted as its need of memory, and saved in
    checkpoints from that one declaration.

    Args:
        shares: The views of each of this process's blocks.
        volumes: The FP32 buffers that hold a volume.
        rays: Those that hold all of this process's rays, block after block.
        scratch: Those that the blocks use in turn for their rays.
        saved: The buffers that carry over from one iteration to the next.

    Attributes:
        layout: The length and the NumPy type of each buffer. A solver may add others.
        state: Likewise, of what carries over, whatever the number of processes.
        set_up_bytes: The host memory that `start` takes for a while.
    """

    default_bounds: ClassVar[tuple[float, float]] = (0.0, math.inf)
    # The names of the FP64 numbers on the device, and the state's name for the two in `_carried`.
    _NUMBERS: ClassVar[tuple[str, ...]] = ()
    _CARRIED: ClassVar[str] = ""

    def __init__(
        self,
        system: System,
        shares: Iterable[range],
        *,
        volumes: Sequence[str],
        rays: Sequence[str],
        scratch: Sequence[str] = (),
        saved: Sequence[str],
    ) -> None:
        self._system, self._group, self._shares = system, system.group, list(shares)
        self._bounds, self._carried = system.priors.bounds or self.default_bounds, np.zeros(2)
        self._rays, self._scratch = rays, scratch
        self._counts = [len(share) * math.prod(system.depths.shape[1:]) for share in self._shares]
        kinds = (volumes, system.grid.voxels), (rays, sum(self._counts)), (scratch, max(self._counts))
        self.layout: dict[str, tuple[int, type]] = {"numbers": (len(self._NUMBERS), np.float64)}
        self.layout |= {name: (size, np.float32) for names, size in kinds for name in names}
        all_rays = system.depths.size, np.float32
        self.state = {name: all_rays if name in rays else self.layout[name] for name in saved}
        self.state |= {self._CARRIED: (2, np.float64)} if self._CARRIED else {}
        self.set_up_bytes = 4 * 3 * max(self._counts) * bool(scratch)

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
        self._vectors, self._blocks = Vectors(device := self._group.device), []
        self._buffers = buffers = {
            name: allocate(size, wp.dtype_from_numpy(np.dtype(dtype)), device, zeroed=True)
            for name, (size, dtype) in self.layout.items()
        }
        self._numbers = {name: buffers["numbers"][n : n + 1] for n, name in enumerate(self._NUMBERS)}
        for index, (share, count) in enumerate(zip(self._shares, self._counts, strict=True)):
            parts = {name: _cut(buffers[name], sum(self._counts[:index]), count) for name in self._rays}
            parts |= {name: _cut(buffers[name], 0, count) for name in self._scratch}
            self._blocks.append(Block(self._system, share, buffers | parts))
        self._set_up()

    def _fill_support(self, name: str) -> None:
        """Make a volume 1 inside the support and 0 outside."""
        if support := self._system.priors.support:
            self._buffers[name].assign(support().ravel().astype(np.float32))
        else:
            self._buffers[name].fill_(1.0)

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
        for name in self.state:
            if name in self._rays:
                whole = np.zeros(self._system.depths.shape, np.float32)
                for block in self._blocks:
                    whole[block.views] = block[name].numpy().reshape(-1, *whole.shape[1:])
                yield name, self._group.sum_on_host(whole).ravel()
            else:
                yield name, self._carried if name == self._CARRIED else self._buffers[name].numpy()

    def restore_state(self, name: str, values: NDArray) -> None:
        if name in self._rays:
            for block in self._blocks:
                block.load(name, values.reshape(self._system.depths.shape))
        elif name == self._CARRIED:
            self._carried[:] = values
        else:
            self._buffers[name].assign(values)
