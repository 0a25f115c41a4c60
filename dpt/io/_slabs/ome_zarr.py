"""OME-Zarr 0.5, with the pyramid of halved resolutions that viewers of large volumes need."""

import json
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._whole_files import check_replaceable_folder, replace_file
from dpt.contracts import Notice
from dpt.io._slabs.stores import SlabStore
from dpt.io._volumes.volume_headers import UNIT_NAMES
from dpt.volumes import GridSpec, Volume

_CHUNK_SIDE = 512
# The pyramid ends with a level whose sides are at most this long.
_SMALLEST_SIDE = 256
_LEVEL_FILE = re.compile(r"\d+/(zarr\.json|c/\d+/\d+/\d+)")


class ZarrStore(SlabStore):
    """Chunks are one plane thick, so no two slabs share one."""

    copies = 4 / 3

    @staticmethod
    def check_target(target: Path) -> None:
        if find_spec("zarr") is None:
            raise ImportError("writing OME-Zarr needs the extra 'zarr': install dpt-xray[zarr]")

        def is_own(file: Path) -> bool:
            with suppress(OSError, ValueError, KeyError, TypeError):
                if file.name == "zarr.json" and file.parent == target.resolve():
                    return json.loads(file.read_bytes())["attributes"].keys() == {"ome", "dpt"}
            return bool(_LEVEL_FILE.fullmatch(file.relative_to(target.resolve()).as_posix()))

        check_replaceable_folder(target, is_own)

    def _create_level(self, level: int, grid: GridSpec, axis: int) -> Any:
        import zarr

        return zarr.create_array(
            self.draft / str(level),
            shape=grid.shape,
            dtype="float32",
            chunks=tuple(
                1 if index == axis else min(size, _CHUNK_SIDE) for index, size in enumerate(grid.shape)
            ),
            dimension_names=("z", "y", "x"),
            overwrite=True,
        )

    def create(self, axis: int) -> None:
        if not np.allclose(self._grid.orientation, np.eye(3).ravel(), atol=1e-6):
            warnings.warn(
                "the grid is turned, mirrored or sheared, which OME-Zarr cannot hold; viewers will show it "
                "along its own axes, and the attribute 'dpt' keeps the geometry (NRRD has no such limit)",
                Notice,
                stacklevel=2,
            )
        self._create_level(0, self._grid, axis)

    def write(self, box: tuple[slice, ...], values: NDArray) -> None:
        import zarr

        array: Any = zarr.open_array(self.draft / "0", mode="r+")
        axis = array.chunks.index(1)
        # A plane at a time, because the library holds copies of all that it is given.
        for index, plane in enumerate(np.moveaxis(values, axis, 0), box[axis].start):
            array[(*box[:axis], index, *box[axis + 1 :])] = plane

    def _build_pyramid(self) -> list[GridSpec]:
        import zarr

        finer, grids = zarr.open_array(self.draft / "0", mode="r"), [self._grid]
        axis = finer.chunks.index(1)
        before = (slice(None),) * axis
        while max(grids[-1].shape) > _SMALLEST_SIDE:
            factors = [min(size, 2) for size in grids[-1].shape]
            grids.append(grids[-1].bin(factors[::-1]))
            coarser = self._create_level(len(grids) - 1, grids[-1], axis)
            for index in range(grids[-1].shape[axis]):
                planes = np.asarray(finer[*before, factors[axis] * index : factors[axis] * (index + 1)])
                halved = Volume(planes, GridSpec(planes.shape, (1, 1, 1)), "unknown").bin(factors[::-1])
                coarser[*before, index : index + 1] = halved.values
            finer = coarser
        return grids

    def publish(self) -> None:
        import zarr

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
        attributes: dict[str, Any] = {
            "ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets, "type": "mean"}]},
            "dpt": {"version": 1, "affine": self._grid.affine.tolist(), "units": UNIT_NAMES[self._units]},
        }
        zarr.open_group(self.draft, mode="a").attrs.put(attributes)
        self.check_target(self._target)
        replace_file(self.draft, self._target)
