"""The limits on what dpt takes, each set above what users bring. The book's table is made from this one."""

from enum import Enum

from dpt.contracts import ContractError

# Kernels index voxels and rays with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1


class Limit(Enum):
    """The most of something that dpt takes, what is counted, and where it applies."""

    VOXELS = MAX_ELEMENTS, "voxels", "A volume in memory. Larger reconstructions go to a file in slabs"
    RAYS = MAX_ELEMENTS, "rays", "One call of the projector"
    ELEMENTS = MAX_ELEMENTS, "numbers", "Any other buffer that a kernel reads or writes"
    SIDE = 200_000, "pixels or voxels along one side", "An image, or a volume in a file"
    VIEWS = 200_000, "views", "A scan, or a geometry file"
    FILES = 200_000, "files", "A folder that is read as one scan or one volume"
    TEXT_BYTES = 2**28, "bytes", "A header, log, table or other text file"
    NESTING = 64, "levels of nesting", "JSON, XML, HDF5 groups and links"
    TRIANGLES = 50_000_000, "triangles", "A mesh"
    ITERATIONS = 100_000, "iterations", "A solver"
    ENERGIES = 16_384, "energies", "A spectrum"
    HISTORIES = 10**11, "photon histories", "One call of photon transport"
    LOOP_POINTS = 5_000, "points", "A cloud whose loops are found. Its edges' ranks must be exact in FP32"
    THREADS = 1024, "threads", "The CPU back ends"

    def __init__(self, most: int, things: str, scope: str) -> None:
        self.most, self.things, self.scope = most, things, scope

    def check(self, count: int, holder: str, remedy: str = "") -> int:
        """Return `count`, or refuse it. `holder` names what has that many, such as a file or an argument."""
        if count > self.most:
            advice = f", so {remedy}" if remedy else ""
            raise ContractError(f"{holder} has {count:,} {self.things}; the limit is {self.most:,}{advice}")
        return count
