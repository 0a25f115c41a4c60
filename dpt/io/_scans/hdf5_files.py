"""What Data Exchange and NeXus share: opening HDF5, its text and units, and its images as a stack."""

import math
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div, finite_array
from dpt._limits import Limit
from dpt._scan import Stack
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import reading
from dpt.io._images.image_headers import check_stack

_SCALING_ATTRIBUTES = {"scale_factor": 1, "scaling_factor": 1, "add_offset": 0, "offset": 0}


def open_hdf5(path: Path) -> h5py.File:
    """Open a file to read. With no chunk cache, HDF5 reads only the wanted rows of an uncompressed chunk."""
    try:
        return h5py.File(path, "r", rdcc_nbytes=0)
    except OSError:
        # One process cannot open a file both with and without a lock, so h5py's default is tried first.
        # It fails on file systems without locks, and while another program has the file open to write.
        return h5py.File(path, "r", rdcc_nbytes=0, locking=False)


def decode(value: object) -> str:
    """Return the text of an attribute or of a dataset's value, in lower case."""
    first = next(iter(np.ravel(value)), "")  # type: ignore[call-overload]
    return (first.decode(errors="replace") if isinstance(first, bytes) else str(first)).strip().casefold()


def read_units(dataset: h5py.Dataset) -> str:
    return decode(dataset.attrs.get("units", dataset.attrs.get("unit", "")))


def find_numbers(group: h5py.Group, *names: str) -> h5py.Dataset | None:
    """Return the first of the named datasets that holds numbers, at most one per view."""
    for name in names:
        dataset = group.get(name)
        numeric = isinstance(dataset, h5py.Dataset) and dataset.dtype.kind in "biuf"
        if numeric and 0 < (dataset.size or 0) <= Limit.VIEWS.most:
            return dataset
    return None


def read_numbers(group: h5py.Group, *names: str) -> Floats:
    """Return the finite numbers of `find_numbers`, flat. There are none if it finds nothing."""
    dataset = find_numbers(group, *names)
    numbers = np.empty(0) if dataset is None else np.ravel(dataset[()]).astype(np.float64)
    return numbers[np.isfinite(numbers)]


def read_length_mm(group: h5py.Group, name: str) -> float | None:
    """Return a length without its sign, or None if it is zero or has no unit.

    Without a unit it could be in metres, as the standards say, or in micrometres, as is the custom.
    """
    numbers = read_numbers(group, name)
    if not numbers.size or not numbers[0] or (unit := read_units(group[name])) in ("", "pixel", "pixels"):
        return None
    return abs(float(numbers[0])) * mm_per(unit, [])


def read_degrees(dataset: h5py.Dataset, notices: list[str]) -> Floats:
    record_input(dataset.file.filename)
    name, units = dataset.name.lstrip("/"), read_units(dataset)
    angles = np.ravel(dataset[()]).astype(np.float64)
    known = finite_array(name, angles[np.isfinite(angles)])
    if not units and known.size and 3 < np.ptp(known) < 6.3:
        notices.append(f"{name} has no units and spans about pi or 2 pi, so it is read as radians")
        units = "rad"
    if units and not units.startswith(("deg", "rad", "°")):
        raise ContractError(f"{name} has units {units!r:.20}; degrees or radians are needed")
    return np.degrees(angles) if units.startswith("rad") else angles


def varies(numbers: Floats, tolerance: float) -> bool:
    return numbers.size > 1 and bool(np.ptp(numbers) > tolerance)


def refuse_broken_link(group: h5py.Group, name: str) -> None:
    with suppress(KeyError):
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink) and group.get(name) is None:
            raise ContractError(
                f"{group.name.rstrip('/')}/{name} is kept in {link.filename}, which is missing or damaged; "
                "copy that file too"
            )


def list_storage(dataset: h5py.Dataset) -> list[Path]:
    """Return the files that hold a dataset. HDF5 would read the part in a missing one as zeros."""
    own = Path(dataset.file.filename)
    files = [own, *(Path(name) for name, _, _ in dataset.external or () if Path(name).is_file())]
    for name, inner in (
        sorted({source[1:3] for source in dataset.virtual_sources()}) if dataset.is_virtual else ()
    ):
        places = (own,) if name == "." else (own.parent / name, own.parent / Path(name).name, Path(name))
        source = next((place for place in places if place.is_file()), None)
        if source is None:
            raise ContractError(f"part of {dataset.name} is kept in {name}, which is missing; copy it too")
        with reading(source, "HDF5"), open_hdf5(source) as file:
            if file.get(inner) is None:
                raise ContractError(f"it lacks {inner}, which is part of {dataset.name} in {own.name}")
        files.append(source)
    for path in files:
        record_input(path)
    return files


def _find_axes(dataset: h5py.Dataset) -> list[int]:
    """Return where the views, the rows and the columns are among a dataset's axes."""
    names = decode(dataset.attrs.get("axes", "")).split(":")
    if dataset.ndim == len(names) == 3 and {"x", "y"} < set(names):
        turning = next(name for name in names if name not in ("x", "y"))
        return [names.index(name) for name in (turning, "y", "x")]
    return [0, 1, 2]


def check_written(dataset: h5py.Dataset, frames: NDArray | None = None) -> None:
    """Refuse images, by default any, that an aborted scan left out. They would be read as zeros."""
    if dataset.is_virtual or dataset.external:
        return
    if dataset.nbytes > 2000 * dataset.id.get_storage_size() + 2**20:
        raise ContractError(f"{dataset.name} has shape {dataset.shape}, but most of it was never written")
    if dataset.chunks is None or dataset.ndim != 3:
        return
    if dataset.id.get_num_chunks() < math.prod(map(ceil_div, dataset.shape, dataset.chunks)):
        axis, starts = _find_axes(dataset)[0], set()
        dataset.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[axis]))
        for frame in range(dataset.shape[axis]) if frames is None else frames:
            if frame - frame % dataset.chunks[axis] not in starts:
                raise ContractError(
                    f"image {frame} of {dataset.name} was never written; was the scan aborted?"
                )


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


def stack_dataset(dataset: h5py.Dataset, notices: list[str]) -> Stack:
    """Return a dataset's images, with the axes in the order that its `axes` attribute gives."""
    if not isinstance(dataset, h5py.Dataset):
        raise ContractError(f"{dataset.name} is a group; a dataset of images is needed")
    order, path = _find_axes(dataset), dataset.file.filename
    three_axes = dataset.ndim == 3
    shape = check_stack(
        tuple(dataset.shape[axis] for axis in order) if three_axes else dataset.shape, dataset.dtype
    )
    if dataset.ndim > 3 and dataset.shape[-3:] != shape:
        raise ContractError(f"{dataset.name} has shape {dataset.shape}; (views, rows, columns) is needed")
    for name, neutral in _SCALING_ATTRIBUTES.items():
        if np.any(dataset.attrs.get(name, neutral) != neutral):
            notices.append(f"the {name} of {dataset.name} was not applied; its values are used as stored")
    compressed, leading = _check_filters(dataset), (0,) * (dataset.ndim - 3)

    def read(*index: slice) -> NDArray:
        if not dataset:
            raise ContractError(f"{path} has been closed; read the scan inside its `with` block")
        with reading(path, "HDF5"):
            if dataset.ndim == 2:
                return dataset[index[1:]][None]
            block = dataset[(*leading, *(index[order.index(axis)] for axis in range(3)))]
        return block if order == [0, 1, 2] else block.transpose(order)

    chunk = [dataset.chunks[axis] for axis in order] if dataset.chunks and three_axes else [1, 1, 1]
    whole = compressed and chunk[0] == 1 and chunk[1] >= shape[1]
    return Stack(shape, read, None, dataset.dtype, reads_whole_images=whole, images_per_chunk=chunk[0])
