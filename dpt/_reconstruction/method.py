"""What a reconstruction method is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from numpy.typing import NDArray

from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.measurements import Measurements
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.processes import ProcessGroup
from dpt.backends import Backend
from dpt.geometry import View
from dpt.volumes import GridSpec

OVERFLOW = "the reconstruction overflowed; check that the images are optical depths and lengths are mm"

# Takes the steps done, their total, the misfit and a way to fetch the estimate. True asks for the run to end.
Report = Callable[[int, int, float | None, Callable[[], NDArray]], bool]


@dataclass(frozen=True)
class Options:
    """The options of `reconstruct`. A method that does not take one sees the value given here."""

    filter: str = "ramp"
    iterations: int = 1
    subsets: int = 1
    regularisation: float = 0.0


@dataclass(frozen=True)
class Problem:
    """The checked arguments of one reconstruction.

    Attributes:
        start: Returns a solver's first estimate, (nz, ny, nx).
        support: Returns where the volume may differ from zero, likewise.
        bounds: On the values inside the support. None leaves them to the method.
    """

    views: Sequence[View]
    grid: GridSpec
    measured: Measurements
    options: Options
    group: ProcessGroup
    backend: Backend | str | None
    start: Callable[[], NDArray] | None = None
    support: Callable[[], NDArray] | None = None
    bounds: tuple[float, float] | None = None


class Method(ABC):
    """One way to turn a problem into a volume. Making one allocates nothing large.

    Attributes:
        takes: The optional arguments of `reconstruct` that the method accepts.
        needs_counts: Whether it fits raw counts in place of depths.
    """

    takes: ClassVar[tuple[str, ...]]
    needs_counts: ClassVar[bool] = False

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @classmethod
    def default_options(cls, views: int) -> Options:
        return Options()

    @abstractmethod
    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        """Return the memory that `run` takes in this process."""

    @abstractmethod
    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        """Return the volume, (nz, ny, nx) in 1/mm, which every process gets whole."""
