"""An HDF5 dataset's images: where they are kept, and whether all are there. HDF5 reads the rest as zeros."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.reading import note, reading
from dpt.io._common.shapes import stack_shape
from dpt.io._images.image_stacks import stack_rows, stamp, watch
from dpt.io._scans.hdf5_files import decode, open_hdf5
from dpt.io._scans.stored_scans import StoredScan

_SCALING_ATTRIBUTES = {"scale_factor": 1, "scaling_factor": 1, "add_offset": 0, "offset": 0}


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


def _count_bytes(dataset: h5py.Dataset, axis: int, count: int, is_compressed: bool) -> NDArray:
    """Return the bytes in the chunks of each image; or if all images are stored alike, 1 or 0 for each."""
    chunks, sizes = dataset.chunks if dataset.ndim > 2 else None, np.zeros(count, np.int64)
    if not chunks or (
        not is_compressed and dataset.id.get_num_chunks() == math.prod(map(ceil_div, dataset.shape, chunks))
    ):
        return sizes + bool(dataset.external or dataset.id.get_storage_size())

    def add(chunk: h5py.h5d.StoreInfo) -> None:
        sizes[chunk.chunk_offset[axis] : chunk.chunk_offset[axis] + chunks[axis]] += chunk.size

    dataset.id.chunk_iter(add)
    return sizes


def _span(space: h5py.h5s.SpaceID, axis: int) -> tuple[slice, bool]:
    """Return the images between the first and the last of a selection, and whether it takes them all."""
    with suppress(RuntimeError, ValueError, TypeError):
        starts, strides, counts, blocks = space.get_regular_hyperslab()
        if len(starts) > 2:
            span = (counts[axis] - 1) * strides[axis] + blocks[axis]
            return slice(starts[axis], starts[axis] + span), span == counts[axis] * blocks[axis]
    return slice(None), True


def _find_storage(dataset: h5py.Dataset, axis: int, files: dict[Path, bool], depth: int = 0) -> NDArray:
    """Return `_count_bytes` for a dataset that may be virtual, whose images are counted along `axis`.

    `files` gains those that hold it, with whether each is compressed. A missing one is refused.
    """
    own = Path(dataset.file.filename)
    count = Limit.VIEWS.check(dataset.shape[axis] if dataset.ndim > 2 else 1, dataset.name)
    files[own] = _check_filters(dataset) or files.get(own, False)
    if not dataset.is_virtual:
        files |= {Path(name): False for name, _, _ in dataset.external or () if Path(name).is_file()}
        return _count_bytes(dataset, axis, count, files[own])
    Limit.NESTING.check(depth, f"the virtual dataset {dataset.name}")

    @cache
    def follow(name: str, inner: str) -> NDArray:
        # These are the places in which HDF5 looks.
        path = Path(name)
        places = (path, own.parent / path.name) if path.is_absolute() else (own.parent / path, path)
        found = own if name == "." else next((place for place in places if place.is_file()), None)
        if found is None:
            raise ContractError(f"part of {dataset.name} is kept in {name}, which is missing; copy it too")
        with reading(found, "HDF5"), open_hdf5(found) as file:
            if not isinstance(file.get(inner), h5py.Dataset):
                raise ContractError(f"it lacks {inner}, which is part of {dataset.name} in {own.name}")
            return _find_storage(file[inner], axis, files, depth + 1)

    sizes, is_whole = np.zeros(count, np.int64), np.ones(count, bool)
    for target, name, inner, source in dataset.virtual_sources():
        images, is_unbroken = _span(target, axis)
        part, span = follow(name, inner)[_span(source, axis)[0]], len(sizes[images])
        if is_unbroken and len(part) < span:
            # The source is shorter than the layout planned for.
            part = np.pad(part, (0, span - len(part)))
        part = part if len(part) == span else np.full(span, part.all())
        sizes[images] += part
        is_whole[images] &= part > 0
    return sizes * is_whole


def _find_axes(dataset: h5py.Dataset) -> list[int]:
    """Return where the views, the rows and the columns are among a dataset's axes."""
    names = decode(dataset.attrs.get("axes", "")).split(":")
    if dataset.ndim == len(names) == 3 and {"x", "y"} < set(names):
        turning = next(name for name in names if name not in ("x", "y"))
        return [names.index(name) for name in (turning, "y", "x")]
    return [0, 1, 2]


def open_dataset(dataset: h5py.Dataset) -> tuple[StoredScan, NDArray[np.bool_]]:
    """Return a dataset's images, in the order that its `axes` attribute gives, and which were written."""
    if not isinstance(dataset, h5py.Dataset):
        raise ContractError(f"{dataset.name} is a group; a dataset of images is needed")
    order, path = _find_axes(dataset), dataset.file.filename
    three_axes = dataset.ndim == 3
    shape = stack_shape(
        tuple(dataset.shape[axis] for axis in order) if three_axes else dataset.shape, dataset.dtype
    )
    if dataset.ndim > 3 and dataset.shape[-3:] != shape:
        raise ContractError(f"{dataset.name} has shape {dataset.shape}; (views, rows, columns) is needed")
    for name, neutral in _SCALING_ATTRIBUTES.items():
        if np.any(dataset.attrs.get(name, neutral) != neutral):
            note(f"the {name} of {dataset.name} was not applied; its values are used as stored")
    leading = (0,) * (dataset.ndim - 3)
    files: dict[Path, bool] = {}
    sizes = _find_storage(dataset, len(leading) + order[0], files)
    for file in files:
        record_input(file)
    # No filter shrinks a detector's images this far, so most of each is missing.
    sizes *= dataset.nbytes * np.mean(sizes > 0) <= 2000 * sum(size for size, _ in stamp([*files])) + 2**20

    # The sources of a virtual dataset are a detector's files, which compress whole frames.
    chunk = [dataset.chunks[axis] for axis in order] if dataset.chunks and three_axes else [1, *shape[1:]]

    def read_run(run: Sequence[int], rows: slice) -> NDArray:
        if dataset.ndim == 2:
            return dataset[rows][None]
        wanted = (slice(run[0], run[-1] + 1), rows, slice(None))
        block = dataset[(*leading, *(wanted[order.index(axis)] for axis in range(3)))]
        return block if order == [0, 1, 2] else block.transpose(order)

    def read(views: range, rows: slice) -> NDArray:
        if not dataset:
            raise ContractError(f"{path} has been closed; read the scan inside its `with` block")
        with reading(path, "HDF5"):
            if views.step == 1:
                return read_run(views, rows)
            # HDF5 is many times slower with a step than with a read for each chunk.
            runs = (list(run) for _, run in groupby(views, lambda view: view // chunk[0]))
            return np.concatenate([read_run(run, rows)[:: views.step].copy() for run in runs])

    whole = any(files.values()) and chunk[0] == 1 and chunk[1] >= shape[1]
    stack = replace(stack_rows(shape, dataset.dtype, read, whole=whole), images_per_chunk=chunk[0])
    return StoredScan(
        watch(stack, [*files]), files=[*files], stored_bytes=sizes, places_axis=False
    ), sizes > 0


def require_written(dataset: h5py.Dataset, is_lacking: NDArray[np.bool_]) -> None:
    """Refuse a dataset if an aborted scan left out any of the images that are needed."""
    if (lacking := np.flatnonzero(is_lacking)).size:
        which = (
            "most of it" if 2 * lacking.size > is_lacking.size else f"image {lacking[0]} of {dataset.name}"
        )
        raise ContractError(
            f"{dataset.name} has shape {dataset.shape}, but {which} was never written; was the scan aborted?"
        )
