"""Where an HDF5 dataset's images are kept, and whether all are there. HDF5 reads the rest as zeros."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.reading import reading
from dpt.io._scans.hdf5_files import decode, open_hdf5


@dataclass
class Storage:
    """The files that hold a dataset, whether any is compressed, and which of its images were written."""

    files: list[Path]
    compressed: bool
    written: NDArray[np.bool_]


def _check_filters(dataset: h5py.Dataset) -> bool:
    """Return whether the dataset is compressed, having made sure that it can be decompressed."""
    layout = dataset.id.get_create_plist()
    for code, _, _, name in map(layout.get_filter, range(layout.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401
        if not h5py.h5z.filter_avail(code):
            raise ContractError(
                f"{dataset.name} is compressed with {decode(name)[:30] or code}, which h5py lacks; "
                "run 'pip install hdf5plugin'"
            )
    return layout.get_nfilters() > 0


def _find_written(dataset: h5py.Dataset, axis: int, count: int) -> NDArray[np.bool_]:
    written = np.full(count, bool(dataset.external or dataset.id.get_storage_size()))
    chunks = dataset.chunks if dataset.ndim > 2 else None
    if chunks and dataset.id.get_num_chunks() < math.prod(map(ceil_div, dataset.shape, chunks)):
        written[:] = False
        starts: set[int] = set()
        dataset.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[axis]))
        for start in starts:
            written[start : start + chunks[axis]] = True
    return written


def _span(space: h5py.h5s.SpaceID, axis: int) -> tuple[slice, bool]:
    """Return the images between the first and the last of a selection, and whether it takes them all."""
    with suppress(RuntimeError, ValueError, TypeError):
        starts, strides, counts, blocks = space.get_regular_hyperslab()
        if len(starts) > 2:
            span = (counts[axis] - 1) * strides[axis] + blocks[axis]
            return slice(starts[axis], starts[axis] + span), span == counts[axis] * blocks[axis]
    return slice(None), True


def find_storage(dataset: h5py.Dataset, axis: int = 0, depth: int = 0) -> Storage:
    """Follow a dataset, whose images are counted along `axis`, to its files. Refuse it if one is missing."""
    own = Path(dataset.file.filename)
    record_input(own)
    count = Limit.VIEWS.check(dataset.shape[axis] if dataset.ndim > 2 else 1, dataset.name)
    if not dataset.is_virtual:
        files = [own, *(Path(name) for name, _, _ in dataset.external or () if Path(name).is_file())]
        for path in files:
            record_input(path)
        return Storage(files, _check_filters(dataset), _find_written(dataset, axis, count))
    Limit.NESTING.check(depth, f"the virtual dataset {dataset.name}")
    whole, mapped = Storage([own], False, np.ones(count, bool)), np.zeros(count, bool)
    parts: dict[tuple[str, str], Storage] = {}
    for target, name, inner, source in dataset.virtual_sources():
        if (name, inner) not in parts:
            # These are the places in which HDF5 looks.
            path = Path(name)
            places = (path, own.parent / path.name) if path.is_absolute() else (own.parent / path, path)
            found = own if name == "." else next((place for place in places if place.is_file()), None)
            if found is None:
                raise ContractError(
                    f"part of {dataset.name} is kept in {name}, which is missing; copy it too"
                )
            with reading(found, "HDF5"), open_hdf5(found) as file:
                if not isinstance(file.get(inner), h5py.Dataset):
                    raise ContractError(f"it lacks {inner}, which is part of {dataset.name} in {own.name}")
                parts[name, inner] = find_storage(file[inner], axis, depth + 1)
            whole.files += parts[name, inner].files
            whole.compressed |= parts[name, inner].compressed
        images, is_unbroken = _span(target, axis)
        written, span = parts[name, inner].written[_span(source, axis)[0]], len(mapped[images])
        if is_unbroken and len(written) < span:
            # The source is shorter than the layout planned for.
            written = np.pad(written, (0, span - len(written)))
        mapped[images] = True
        whole.written[images] &= written if len(written) == span else written.all()
    whole.files, whole.written = list(dict.fromkeys(whole.files)), whole.written & mapped
    return whole
