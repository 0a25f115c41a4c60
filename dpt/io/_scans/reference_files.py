"""Flat and dark fields in files of their own: telling them by their names, and reading them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.io._common.formats import HDF5
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.reading import existing_path, reading, suffix
from dpt.io._images.image_headers import list_field, list_images, open_images
from dpt.io._images.image_stacks import join_stacks
from dpt.io._images.radiographs import ReferenceImages, read_reference
from dpt.io._images.references import Reference, combine
from dpt.io._scans.file_series import name_series
from dpt.io._scans.zeiss import read_xrm_reference

# FleX-ray scanners write "io" and "di", and neutron beamlines "ob" and "dc".
_FLAT = re.compile(
    r"(?<![a-z])(flat|white|air|open[ _-]?beam)([ _-]?field)?s?(?![a-z])|^(io|i0|ff|ob)(?![a-z])"
)
_DARK = re.compile(r"(?<![a-z])dark([ _-]?field)?s?(?![a-z])|^(di|df|dc)(?![a-z])")
_AFTER = re.compile(r"(?<![a-z])(after|post|end|final)(?![a-z])|^io000001$")


def tell_kind(name: str) -> str | None:
    """Return "flat" or "dark" if a file's or a folder's name says so."""
    return "dark" if _DARK.search(name.casefold()) else "flat" if _FLAT.search(name.casefold()) else None


def find_references(images: list[Path], others: list[Path]) -> dict[str, list[Path]]:
    """Return the flat and the dark fields among the projections' folder's images, and among other paths."""
    names = {path: path.stem for path in images}
    # A sample may be called "white oak". If nearly every name has such a word, the sample's name is ignored.
    if images and sum(not tell_kind(name) for name in names.values()) < 2:
        sample = Counter(map(name_series, images)).most_common(1)[0][0].rpartition("#")[0]
        names = {path: name_series(path).removeprefix(sample) for path in images}
    found: dict[str, list[Path]] = {"flat": [], "dark": []}
    for path, name in (names | {path: path.stem if path.is_file() else path.name for path in others}).items():
        if kind := tell_kind(name):
            found[kind] += list_images(path) if path.is_dir() else [path]
    return found


def _open_hdf5_frames(path: Path, kind: str, resources: ExitStack) -> Images:
    import h5py

    from dpt.io._scans.hdf5_files import open_hdf5
    from dpt.io._scans.hdf5_images import open_dataset
    from dpt.io._scans.nxtomo import find_detector, read_nexus_frames

    file = resources.enter_context(open_hdf5(path))
    if found := find_detector(file):
        return read_nexus_frames(found[1], kind)
    names: list[str] = []
    file.visititems(
        lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) and item.ndim > 1 else None
    )
    own = "exchange/data_white" if kind == "flat" else "exchange/data_dark"
    usual = (own, "exchange/data", "entry/data/data")
    names = [name for name in usual if name in file and file[name].size][:1] or names
    if len(names) != 1:
        raise ContractError(
            f"it holds {len(names)} datasets of images; a file with one is needed as `{kind}`"
        )
    frames, written = open_dataset(file[names[0]])
    return frames.values.select(written)


def _find_time(path: Path, count: int, projections: Sequence[Path]) -> float | None:
    """Return where a flat field falls among the projections, if its name shares their counter or says so."""
    names = (path.stem, path.parent.name) if tell_kind(path.parent.name) else (path.stem,)
    if any(_AFTER.search(name.casefold()) for name in names):
        return count - 0.5
    if len(projections) == count > 1 and path.parent == projections[0].parent:
        start = projections[0].stem.rstrip("0123456789")
        counter = re.compile(rf"{re.escape(start)}([0-9]+)")
        if start and (own := counter.match(path.stem)):
            numbers = [int(match[1]) for file in projections if (match := counter.match(file.stem))]
            return float(np.searchsorted(numbers, int(own[1]))) - 0.5
    return None


def read_reference_files(
    kind: str, files: Sequence[Path], count: int, projections: Sequence[Path] = ()
) -> Reference | None:
    """Read the files of one field, for `count` projections, whose own files help to tell the times."""
    with ExitStack() as resources:
        parts = []
        for path in files:
            with reading(existing_path(path), f"a {kind} field"):
                if suffix(path) in (".txrm", ".xrm"):
                    return read_xrm_reference(path, kind)
                if suffix(path) in HDF5:
                    parts.append(_open_hdf5_frames(path, kind, resources))
                else:
                    parts.append(open_images([path], GeometryOptions()).values)
                if parts[-1].shape[1:] != parts[0].shape[1:]:
                    raise ContractError(
                        f"its size is {parts[-1].shape[1:]}, but {files[0].name} has {parts[0].shape[1:]}"
                    )
        found = [_find_time(path, count, projections) for path in files]
        times = np.repeat([time or -0.5 for time in found], list(map(len, parts))) if any(found) else None
        field = combine(kind, join_stacks(parts), count=count, times=times)
        return field or Reference.of(np.zeros(parts[0].shape[1:], "f4"))


def read_given_reference(kind: str, given: ReferenceImages, count: int) -> Reference | None:
    """Return the caller's flat or dark field."""
    if not isinstance(given, str | os.PathLike):
        return Reference.of(read_reference(kind, given))
    return read_reference_files(kind, list_field(kind, given), count)
