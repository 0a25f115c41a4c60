"""What identifies a run, so that a checkpoint, a draft or another process can be told to belong to it."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._scan import Images, Scan, map_images, split_views
from dpt.geometry import View
from dpt.volumes import GridSpec


def hash_images(*stacks: Images) -> str:
    digest = hashlib.sha256()
    for stack in stacks:
        for views in split_views(range(len(stack)), math.prod(stack.shape[1:])):
            digest.update(np.ascontiguousarray(stack[views], "<f4").data)
    return digest.hexdigest()


def _hash_lengths(rows: Sequence[Sequence[float]]) -> str:
    # Rounding to a millionth lets a run resume on a machine whose sines differ in the last bit.
    return hashlib.sha256(np.rint(np.array(rows) * 2**20).astype("<i8").tobytes()).hexdigest()


def hash_views(views: Sequence[View]) -> str:
    def numbers(view: View) -> list[float]:
        # The first number is 0 for a parallel beam, 1 for a flat detector, and more for a curved one.
        beam = (0 if view.parallel else 1 + view.curvature * 1e3, *view._beam)
        return [*beam, *view.origin_mm, *view.u, *view.v, *view.spacing_mm, *view.shape]

    return _hash_lengths([numbers(view) for view in views])


def hash_grid(grid: GridSpec) -> str:
    return _hash_lengths([[*grid.shape, *grid.spacing_mm, *grid.origin_mm, *grid.orientation]])


def _list_measured(scan: Scan) -> list[Images]:
    return [scan.depths] if scan.counts is None else list(scan.photons())


def hash_measured(scan: Scan) -> str:
    """Return a digest of what was measured, and not of the depths that were computed from it."""
    return hash_images(*_list_measured(scan))


def hash_sample(scan: Scan) -> str:
    """Return a digest of the images in memory, and of a few of those on disk."""
    few = slice(None, None, ceil_div(len(scan.views), 4))
    return hash_images(*(one if isinstance(one, np.ndarray) else one[few] for one in _list_measured(scan)))


class Job(dict[str, Any]):
    """All that decides a run's result, as JSON values by name."""

    def __init__(self, fields: Mapping[str, Any], scan: Scan) -> None:
        super().__init__(fields)
        self.scan = scan

    def find_difference(self, saved: Mapping[str, Any]) -> str | None:
        """Return the name of the first thing in which a saved run differs, or None if it is this run.

        A run that leaves the regularisation open goes on with the factor of 1 that dpt 0.1 would have used.
        """
        if self["regularisation"] is None and saved.get("regularisation") == 1:
            self["regularisation"] = 1.0
        names = [*self, *(name for name in ("initial", "support", "weights", "bounds") if name not in self)]
        differing = [name for name in names if saved.get(name) != self.get(name)]
        if "images" in differing and not set(saved["images"].split()).isdisjoint(self._list_former_digests()):
            differing.remove("images")
        # The images and their weights come last, as a checkpoint of dpt 0.1 may be excused in those.
        return min(differing, key=lambda name: name in ("images", "weights"), default=None)

    def _list_former_digests(self) -> Iterator[str | None]:
        """Yield what the releases of dpt 0.1 knew these images by, which was what they computed from them."""
        scan = self.scan
        yield scan.former_identity
        # A draft never read the images in files for its record.
        if "region_of_interest" in self and getattr(scan.depths, "fingerprint", None):
            return
        yield hash_images(scan.depths)
        if scan.counts is not None:
            counts, beam = scan.photons()
            yield hash_images(map_images(lambda values: np.maximum(values, 0), counts), beam)
            if beam.ndim == 2:
                yield hash_images(map_images(_subtract_logs, counts, np.broadcast_to(beam, counts.shape)))


def _subtract_logs(counts: NDArray, beam: NDArray) -> NDArray:
    return np.log(beam) - np.log(np.where(counts > 0, counts, np.float32(0.5)))
