"""Grouping a folder's DICOM slices into stacks that could each be a volume."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.dicom_files import open_dicom
from dpt.io._common.formats import refuse_unread_format
from dpt.io._common.reading import files_in, one_line, reading
from dpt.io._volumes.dicom_slices import NOT_IMAGE, Slice, find_slices, why_not_a_slice
from dpt.io._volumes.dicom_values import read_slice_values


def _list_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    visited = set()
    for root, folders, _ in os.walk(folder, followlinks=True):
        # A link may lead back to a folder above it.
        if (real := os.path.realpath(root)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += (path for path in files_in(Path(root)) if path.name.upper() != "DICOMDIR")
        Limit.FILES.check(len(files), "it", "name the folder of one study")
    return files


def measure_heights(stack: list[Slice]) -> Floats:
    """Return each slice's position along the stack's normal, in mm."""
    return np.array([one.position_mm for one in stack]) @ stack[0].normal


def find_repeats(stack: list[Slice]) -> list[int]:
    """Return the slices of a sorted stack that lie where the next does."""
    return np.flatnonzero(np.diff(measure_heights(stack)) < stack[0].tolerance_mm).tolist()


def _split_phases(stack: list[Slice]) -> list[list[Slice]]:
    """Sort a stack. Split it only if positions repeat: axial scans change acquisition every few slices."""
    stack = [stack[index] for index in np.argsort(measure_heights(stack), kind="stable")]
    if not find_repeats(stack):
        return [stack]
    phases = defaultdict(list)
    for one in stack:
        phases[one.phase].append(one)
    return [phases[key] for key in sorted(phases, key=lambda key: [(len(word), word) for word in key])]


def _group(slices: list[Slice]) -> list[list[Slice]]:
    series: dict[Hashable, list[list[Slice]]] = defaultdict(list)
    for one in slices:
        stacks = series[len(one.series_number), one.series_number, one.series_uid, one.shape]
        tolerance = 1e-3 * np.abs(one.steps_mm).max()
        alike = (stack for stack in stacks if np.abs(stack[0].steps_mm - one.steps_mm).max() < tolerance)
        match = next(alike, None)
        if match is None:
            stacks.append([one])
        else:
            match.append(one)
    return [part for key in sorted(series, key=str) for stack in series[key] for part in _split_phases(stack)]


def _drop_copies(slices: list[Slice], left_out: dict[str, list[Path]]) -> list[Slice]:
    """Keep one of the slices that agree in place, pass and values. UIDs cannot tell: exports renew them."""

    @cache
    def digests(path: Path) -> list[bytes]:
        return [
            hashlib.sha256(values.astype(np.float32).tobytes()).digest()
            for values, _ in read_slice_values(path, [])
        ]

    places: dict[Hashable, list[Slice]] = defaultdict(list)
    for one in slices:
        series = (one.series_uid, one.series_number, one.phase, one.shape)
        others = places[*series, *np.rint(one.position_mm / one.tolerance_mm), *one.steps_mm.ravel().round(3)]
        if any(digests(other.path)[other.frame] == digests(one.path)[one.frame] for other in others):
            left_out["copy of another slice"].append(one.path)
        else:
            others.append(one)
    return [one for others in places.values() for one in others]


def _describe_left_out(left_out: dict[str, list[Path]]) -> str:
    parts = []
    for reason, files in left_out.items():
        names = ", ".join(file.name for file in files[:3]) + (", ..." if len(files) > 3 else "")
        parts.append(f"{len(files)} x {reason} ({names})")
    return one_line("; ".join(parts))


def find_stacks(path: Path, notices: list[str]) -> dict[str, list[Slice]]:
    """Return the sorted stacks in a file, or in a folder and those below it, by the label that picks each.

    A label is the series number, or "3.1", "3.2" and so on where stacks share one.
    """
    slices: list[Slice] = []
    left_out: dict[str, list[Path]] = defaultdict(list)
    for file in _list_files(path) if path.is_dir() else [path]:
        # Other files, such as an earlier picture of the series, are not inputs, and may be replaced.
        with reading(file, "DICOM", is_input=False):
            dataset = open_dicom(file, pixels=False)
            if dataset is not None:
                record_input(file)
            reason = why_not_a_slice(dataset)
            if dataset is None or reason:
                left_out[reason or NOT_IMAGE].append(file)
            else:
                slices += find_slices(file, dataset)
    slices = _drop_copies(slices, left_out)
    groups = _group(slices)
    # Faulty anonymisers give each file a series of its own.
    if len({one.series_uid for one in slices}) == len(slices) > 2:
        groups = _group([replace(one, series_uid="") for one in slices])
        notices.append("each slice has its own SeriesInstanceUID, so they were grouped without it")
    stacks = [stack for stack in groups if len(stack) > 1]
    if len(stacks) < len(groups):
        left_out["lone 2D slice"] = [stack[0].path for stack in groups if len(stack) == 1]
    if not stacks and path.is_dir():
        for file in left_out.get(NOT_IMAGE, []):
            with reading(file):
                refuse_unread_format(file)
        raise ContractError(
            f"it holds no stack of DICOM or TIFF slices ({_describe_left_out(left_out) or 'no files'})"
        )
    if not stacks and NOT_IMAGE in left_out:
        raise ContractError("it is a DICOM file with no image; a series' folder is needed")
    if not stacks:
        raise ContractError(
            f"it is a {one_line(next(iter(left_out)))}; a 3D volume or a series' folder is needed"
        )
    if left_out:
        notices.append(f"left out: {_describe_left_out(left_out)}")
    sharing = Counter(stack[0].series_number for stack in stacks)
    seen: Counter[str] = Counter()
    labelled = {}
    for stack in stacks:
        number = stack[0].series_number
        seen[number] += 1
        labelled[number if sharing[number] == 1 else f"{number}.{seen[number]}"] = stack
    return labelled


def choose_stack(stacks: dict[str, list[Slice]], series: str | int | None) -> list[Slice]:
    """Return the only stack, or the one whose label, UID or description is `series`."""
    wanted = str(series).strip().casefold()
    chosen = [
        stack
        for label, stack in stacks.items()
        if series is None or wanted in (label, stack[0].series_uid, stack[0].description.casefold())
    ]
    if len(chosen) == 1:
        return chosen[0]
    listed = "; ".join(
        f"{label} ({stack[0].description or stack[0].series_uid or 'no description'}, {len(stack)} slices)"
        for label, stack in stacks.items()
    )
    fault = f"it holds {len(stacks)} series" if series is None else f"series {series!r} matches {len(chosen)}"
    raise ContractError(f"{fault}; choose one with `series`: {listed}")
