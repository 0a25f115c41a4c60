"""What the iterative solvers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.system import Setting
from dpt._reconstruction.vectors import Vectors


class Solver(ABC):
    """A method that improves `volume`, one pass over all views at a time.

    Attributes:
        volume: The estimate, flat, in 1/mm. Every process holds the same values.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting, self._team = setting, setting.team
        self._vectors = Vectors(setting.team.device)
        self.volume = self._new_volume()

    def _new_volume(self) -> wp.array:
        return self._vectors.zeros(self._setting.grid.voxels)

    @abstractmethod
    def iterate(self, done: int) -> float:
        """Make the iteration after `done`. Returns the misfit, as a share of an empty volume's."""

    @abstractmethod
    def _carried(self) -> dict[str, wp.array]:
        """The volumes that carry over from one iteration to the next."""

    def layout(self) -> dict[str, tuple[int, type]]:
        """Return the length and type of each array of the state. They do not depend on the team's size."""
        return {name: (array.size, np.float32) for name, array in self._carried().items()}

    def export(self) -> Iterator[tuple[str, NDArray]]:
        """Yield the state on the host, an array at a time. All processes must run through it together."""
        for name, array in self._carried().items():
            yield name, array.numpy()

    def restore(self, name: str, values: NDArray) -> None:
        """Take back one array of the state."""
        self._carried()[name].assign(values)
