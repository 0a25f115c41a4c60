"""What Data Exchange and NeXus share: opening HDF5, and reading its records with their units."""

from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note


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


def read_word(group: h5py.Group, *names: str) -> str:
    """Return the text of the first of the named datasets that has one value, or ""."""
    datasets = (one for one in map(group.get, names) if isinstance(one, h5py.Dataset) and one.size == 1)
    return next((decode(one[()]) for one in datasets), "")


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
    return abs(float(numbers[0])) * mm_per(unit, quietly=True)


def read_pitch_mm(group: h5py.Group, *patterns: str) -> tuple[float, float] | None:
    """Return the first pair of lengths that is named by a pattern with "x" and with "y" in it."""
    pairs = ([read_length_mm(group, pattern.format(axis)) for axis in "xy"] for pattern in patterns)
    return next(((across, down) for across, down in pairs if across and down), None)


def read_energy_kev(group: h5py.Group, *names: str) -> float | None:
    """Return the first of the named energies. Without a unit it is in keV, unless no beam is that hard."""
    dataset, numbers = find_numbers(group, *names), read_numbers(group, *names)
    if dataset is None or not numbers.size or numbers[0] <= 0:
        return None
    scales = {"kev": 1, "ev": 1e-3, "j": 6.241509e15, "": 1e-3 if numbers[0] > 1000 else 1}
    return float(numbers[0]) * scales.get(read_units(dataset), 0) or None


def read_degrees(dataset: h5py.Dataset) -> Floats:
    record_input(dataset.file.filename)
    name, units = dataset.name.lstrip("/"), read_units(dataset)
    angles = np.ravel(dataset[()]).astype(np.float64)
    known = angles[np.isfinite(angles)]
    # No scan turns by only seven degrees. Up to a few turns' worth of radians, either may be meant.
    if not units and 0 < (span := np.ptp(known) if known.size else 0) < 8 * np.pi:
        units = "radians" if span < 7 else "degrees"
        note(
            f"{name} has no units and spans {span:.3g}, so it is read as {units}; if it is not, give "
            "`scan_angles_deg`"
        )
    if units and not units.startswith(("deg", "rad", "°")):
        raise ContractError(f"{name} has units {units!r:.20}; degrees or radians are needed")
    return np.degrees(angles) if units.startswith("rad") else angles


def varies(numbers: Floats) -> bool:
    return numbers.size > 1 and bool(np.ptp(numbers))


def refuse_broken_link(group: h5py.Group, name: str) -> None:
    with suppress(KeyError):
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink) and group.get(name) is None:
            raise ContractError(
                f"{group.name.rstrip('/')}/{name} is kept in {link.filename}, which is missing or damaged; "
                "copy that file too"
            )
