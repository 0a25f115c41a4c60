"""What a reconstruction method is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from numpy.typing import NDArray

from dpt._reconstruction.boxes import Box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.memory import Budget, Needs
from dpt._scan import Scan
from dpt._solvers.group import ProcessGroup
from dpt._solvers.solver import Priors
from dpt.backends import Backend
from dpt.geometry import View
from dpt.volumes import GridSpec

OVERFLOW = "the reconstruction overflowed; check that the images are optical depths and lengths are mm"

# Takes the steps done, their total, the misfit and a way to fetch the estimate. True asks for the run to end.
Report = Callable[[int, int, float | None, Callable[[], NDArray]], bool]


@dataclass(frozen=True)
class Options:
    """The checked options of `reconstruct`. A method that does not take one sees the value given here."""

    method: str = "fdk"
    filter: str = "ramp"
    iterations: int | None = None
    subsets: int = 1
    regularisation: float | None = 0.0
    region_of_interest: bool | None = None
    memory: int | None = None
    backend: Backend | str | None = None


@dataclass(frozen=True)
class Task:
    """A scan, the grid to reconstruct it on, and how. `exposure` is as in `System`."""

    scan: Scan
    grid: GridSpec
    options: Options
    group: ProcessGroup
    priors: Priors = field(default_factory=Priors)
    exposure: float | None = None

    @property
    def views(self) -> Sequence[View]:
        return self.scan.views

    @property
    def backend(self) -> Backend | str | None:
        return self.options.backend

    def measure_budget(self) -> Budget:
        return Budget(self.group.device, self.options.memory)


class Part(Protocol):
    """The work on one box of the grid. Making it allocates nothing large."""

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        """Return the memory that `run` takes in this process."""

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        """Return the box, (nz, ny, nx) in 1/mm, which every process gets whole."""


class Method(ABC):
    """One way to turn a scan into a volume.

    Attributes:
        is_exact_in_boxes: Whether a voxel gets the same bits however the grid is cut.
        coarsening: How many times coarser the pass is that tells the method what lies outside a box or the
            grid; 0 for no such pass.
        guesses_columns: Whether it continues the rows of a wide object, which dpt 0.1 did not.
    """

    is_exact_in_boxes: ClassVar[bool] = True
    coarsening = 0
    guesses_columns = False

    def __init__(self, task: Task) -> None:
        self._task = task

    def settle(self, axis: int, regularisation: float | None = None) -> float:
        """Fix the factor on the prior, before any box is computed, and return it. `axis` is that of slabs."""
        return 0.0

    def clear_outside(self, values: NDArray, box: Box) -> NDArray:
        """Set to zero, in place, those voxels of a box that the method leaves empty."""
        return values

    def choose_coarsening_for_slabs(self) -> int:
        return 0

    @abstractmethod
    def restrict(self, box: Box, group: ProcessGroup) -> Part:
        """Return the work on one box of the grid, whose views `group` shares."""
