"""OME-Zarr 0.5, with the pyramid of halved resolutions that viewers of large volumes need."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt.io._slabs.stores import Box
from dpt.io._volumes.ome_zarr import VERSION, import_zarr
from dpt.io._volumes.volume_headers import UNIT_NAMES, VolumeHeader
from dpt.volumes import GridSpec, Volume

_CHUNK_SIDE = 512
# The pyramid ends with a level whose sides are at most this long.
_SMALLEST_SIDE = 256


def is_zarr_part(file: Path, name: str) -> bool:
    """Whether dpt wrote a file that has this name within a store."""
    if name == "zarr.json":
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(file.read_bytes())["attributes"].keys() == {"ome", "dpt"}
    return bool(re.fullmatch(r"\d+/(zarr\.json|c/\d+/\d+/\d+)", name))


class ZarrStore:
    """A draft with the methods of `RawStore`. Chunks are one plane thick, so no two slabs share one."""

    def __init__(self, folder: Path, header: VolumeHeader) -> None:
        self.draft, self._header = folder / "unfinished", header

    def _create_level(self, level: int, grid: GridSpec, axis: int) -> Any:
        chunks = [1 if index == axis else min(size, _CHUNK_SIDE) for index, size in enumerate(grid.shape)]
        layout = {"shape": grid.shape, "dtype": self._header.dtype, "dimension_names": ("z", "y", "x")}
        return import_zarr().create_array(self.draft / str(level), chunks=chunks, overwrite=True, **layout)

    @cached_property
    def _finest(self) -> Any:
        return import_zarr().open_array(self.draft / "0", mode="r+")

    def check_frame(self) -> int:
        return 0

    def create(self, axis: int) -> None:
        self._create_level(0, self._header.grid, axis)

    def write(self, box: Box, values: NDArray, *, durably: bool = False) -> None:
        axis = self._finest.chunks.index(1)
        # A plane at a time, because the library holds copies of all that it is given.
        for index, plane in enumerate(np.moveaxis(values, axis, 0), box[axis].start):
            self._finest[(*box[:axis], index, *box[axis + 1 :])] = plane

    def read(self, box: Box) -> NDArray:
        return self._finest[box]

    def _build_pyramid(self) -> list[GridSpec]:
        finer, grids = self._finest, [self._header.grid]
        axis = finer.chunks.index(1)
        before = (slice(None),) * axis
        while max(grids[-1].shape) > _SMALLEST_SIDE:
            factors = [min(size, 2) for size in grids[-1].shape]
            grids.append(grids[-1].bin(factors[::-1]))
            coarser = self._create_level(len(grids) - 1, grids[-1], axis)
            for index in range(grids[-1].shape[axis]):
                planes = np.asarray(finer[*before, factors[axis] * index : factors[axis] * (index + 1)])
                halved = Volume(planes, GridSpec(planes.shape, (1, 1, 1)), "unknown").bin(factors[::-1])
                coarser[*before, index : index + 1] = (
                    halved.values if finer.dtype.kind == "f" else np.rint(halved.values)
                )
            finer = coarser
        return grids

    def finish(self, *, is_streamed: bool) -> Path:
        datasets = []
        for level, grid in enumerate(self._build_pyramid()):
            origin = np.linalg.solve(np.reshape(grid.orientation, (3, 3)), grid.origin_mm)
            scale = {"type": "scale", "scale": list(grid.spacing_mm[::-1])}
            translation = {"type": "translation", "translation": origin[::-1].tolist()}
            datasets.append({"path": str(level), "coordinateTransformations": [scale, translation]})
        axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
        # The library writes a chunk under this suffix and renames it, so a killed run may have left some.
        for stray in self.draft.rglob("*.partial"):
            stray.unlink()
        header, chunks = self._header, self._finest.nchunks_initialized
        own: dict = {"version": VERSION, "comment": header.comment, "affine": header.grid.affine.tolist()}
        own |= {"units": UNIT_NAMES.get(header.units, "unknown"), "line": header.line, "chunks": chunks}
        ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets, "type": "mean"}]}
        import_zarr().open_group(self.draft, mode="a").attrs.put({"ome": ome, "dpt": own})
        return self.draft
