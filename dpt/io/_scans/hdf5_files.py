"""What Data Exchange and NeXus share: opening HDF5, its text and units, and its images as a stack."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, finite_array
from dpt._limits import Limit
from dpt._scan import Stack
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import reading
from dpt.io._images.image_headers import check_stack
from dpt.io._images.image_stacks import stack_rows, stamp, watch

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


def read_energy_kev(group: h5py.Group, *names: str) -> float | None:
    """Return the first of the named energies. Without a unit it is in keV, unless no beam is that hard."""
    dataset, numbers = find_numbers(group, *names), read_numbers(group, *names)
    if dataset is None or not numbers.size or numbers[0] <= 0:
        return None
    scale = {"kev": 1, "ev": 1e-3, "j": 6.241509e15, "": 1e-3 if numbers[0] > 1000 else 1}.get(
        read_units(dataset)
    )
    return scale and float(numbers[0]) * scale


def read_degrees(dataset: h5py.Dataset, notices: list[str]) -> Floats:
    record_input(dataset.file.filename)
    name, units = dataset.name.lstrip("/"), read_units(dataset)
    angles = np.ravel(dataset[()]).astype(np.float64)
    known = finite_array(name, angles[np.isfinite(angles)])
    # No scan turns by only seven degrees. Up to a few turns' worth of radians, either may be meant.
    if not units and 0 < (span := np.ptp(known) if known.size else 0) < 8 * np.pi:
        units = "radians" if span < 7 else "degrees"
        notices.append(
            f"{name} has no units and spans {span:.3g}, so it is read as {units}; if it is not, give "
            "`scan_angles_deg`"
        )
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


def _find_axes(dataset: h5py.Dataset) -> list[int]:
    """Return where the views, the rows and the columns are among a dataset's axes."""
    names = decode(dataset.attrs.get("axes", "")).split(":")
    if dataset.ndim == len(names) == 3 and {"x", "y"} < set(names):
        turning = next(name for name in names if name not in ("x", "y"))
        return [names.index(name) for name in (turning, "y", "x")]
    return [0, 1, 2]


def stack_dataset(dataset: h5py.Dataset, notices: list[str]) -> tuple[Stack, list[Path], NDArray[np.bool_]]:
    """Return a dataset's images, the files that hold them, and which of them were written.

    The axes are put in the order that its `axes` attribute gives.
    """
    from dpt.io._scans.hdf5_storage import find_storage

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
    leading = (0,) * (dataset.ndim - 3)
    storage = find_storage(dataset, len(leading) + order[0])
    # No filter shrinks a detector's images this far, so most of each is missing.
    if dataset.nbytes * storage.written.mean() > 2000 * sum(size for size, _ in stamp(storage.files)) + 2**20:
        storage.written[:] = False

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

    whole = storage.compressed and chunk[0] == 1 and chunk[1] >= shape[1]
    stack = replace(stack_rows(shape, dataset.dtype, read, whole=whole), images_per_chunk=chunk[0])
    return watch(stack, storage.files), storage.files, storage.written


def require_written(dataset: h5py.Dataset, written: NDArray[np.bool_], wanted: NDArray | bool = True) -> None:
    """Refuse the wanted images, by default any, if an aborted scan left them out."""
    if (lacking := np.flatnonzero(wanted & ~written)).size:
        which = (
            "most of it was"
            if 2 * lacking.size > written.size
            else f"image {lacking[0]} of {dataset.name} was"
        )
        raise ContractError(
            f"{dataset.name} has shape {dataset.shape}, but {which} never written; was the scan aborted?"
        )
