"""Finding a folder's DICOM slices, and grouping them into stacks that could each be a volume."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np
from pydicom import Dataset

from dpt._arguments import Floats, positive_tuple
from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.dicom_files import frames_shape, open_dicom, read_frame_tags, storage_class
from dpt.io._common.formats import refuse_unread_format
from dpt.io._common.reading import files_in, note, noting, one_line, reading
from dpt.io._volumes.dicom_values import read_slice_values

_NOT_IMAGE = "file that is not a DICOM image"
_WITHOUT_PIXELS = ("SR", "PR", "KO", "DOC", "REG", "ECG", "RTSTRUCT", "RTPLAN", "RTRECORD")
# These tell apart the passes of a series that visits each position more than once.
_PASSES = ("AcquisitionNumber", "TemporalPositionIdentifier", "TemporalPositionIndex", "StackID")


@dataclass(frozen=True, eq=False)
class Slice:
    """One frame of one file, and where it lies in the patient."""

    path: Path
    frame: int
    series_uid: str
    series_number: str
    description: str
    phase: tuple[tuple[int, str], ...]
    shape: tuple[int, ...]
    # (2, 3): the steps from one column to the next, and from one row to the next.
    steps_mm: Floats
    position_mm: Floats
    frame_of_reference: str
    gantry_tilt_deg: float

    def __str__(self) -> str:
        return self.path.name + (f" frame {self.frame + 1}" if self.frame else "")

    @property
    def tolerance_mm(self) -> float:
        """Positions that are nearer than this are one: a micron, or less for a microscope's pixels."""
        return min(1e-3, 0.1 * float(np.linalg.norm(self.steps_mm[0])))


def _list_files(folder: Path) -> list[Path]:
    files: dict[str, list[Path]] = {}
    count = 0
    for root, folders, names in os.walk(folder, followlinks=True):
        count = Limit.FILES.check(count + len(names), "it", "name the folder of one study")
        # A link may lead back to a folder above it.
        is_new = (real := os.path.realpath(root)) not in files
        folders[:] = sorted(name for name in folders if is_new and not name.startswith((".", "__MACOSX")))
        files.setdefault(real, files_in(Path(root)))
    return [path for paths in files.values() for path in paths if path.name.upper() != "DICOMDIR"]


def _why_not_a_slice(dataset: Dataset) -> str | None:
    if (modality := dataset.get("Modality", "")) in _WITHOUT_PIXELS:
        return _NOT_IMAGE
    # These follow the tags that place a slice, so a file that has them was not cut short of those.
    if not all(keyword in dataset for keyword in ("Rows", "Columns", "BitsAllocated")):
        if not dataset or "Image Storage" in (storage_class(dataset) or "Image Storage"):
            raise ContractError("it is truncated or damaged: the image's size is missing")
        return _NOT_IMAGE
    tags = read_frame_tags(dataset, len(dataset.get("PerFrameFunctionalGroupsSequence") or [0]))[0]
    reasons = {
        "scout image": "LOCALIZER" in tags.words("ImageType"),
        f"{modality} object": modality in ("SEG", "RTDOSE"),
        "colour image": dataset.get("SamplesPerPixel", 1) != 1,
        f"2D {modality} image with no position in the patient": tags.get("ImagePositionPatient") is None,
        "DICOM image that lacks ImageOrientationPatient": tags.get("ImageOrientationPatient") is None,
        "DICOM image that lacks PixelSpacing": tags.get("PixelSpacing") is None,
    }
    return next(filter(reasons.get, reasons), None)


def _read_slices(path: Path, dataset: Dataset) -> Iterator[Slice]:
    frames, *shape = frames_shape(dataset)
    if frames > len(dataset.get("PerFrameFunctionalGroupsSequence") or [0]):
        raise ContractError(f"it has {frames:,} frames, but not a position for each")
    for frame, tags in enumerate(read_frame_tags(dataset, frames)):
        axes = tags.require("ImageOrientationPatient", 6).reshape(2, 3)
        if abs(np.linalg.norm(np.cross(*axes)) - 1) > 0.05:
            raise ContractError(f"ImageOrientationPatient is {axes.tolist()}; square unit axes are needed")
        # DICOM gives the distance between rows first.
        pitch = positive_tuple("PixelSpacing", tags.require("PixelSpacing", 2), 2)[::-1]
        yield Slice(
            path,
            frame,
            series_uid=str(dataset.get("SeriesInstanceUID") or ""),
            series_number=str(dataset.get("SeriesNumber") or 0).strip(),
            description=one_line(dataset.get("SeriesDescription") or ""),
            phase=tuple((len(word), word) for word in map(str, map(tags.get, _PASSES))),
            shape=tuple(shape),
            steps_mm=axes * (pitch / np.linalg.norm(axes, axis=1))[:, None],
            position_mm=tags.require("ImagePositionPatient", 3),
            frame_of_reference=str(dataset.get("FrameOfReferenceUID") or ""),
            gantry_tilt_deg=tags.number("GantryDetectorTilt") or 0.0,
        )


def measure_heights(stack: list[Slice]) -> Floats:
    """Return each slice's position along the stack's normal, in mm."""
    normal = np.cross(*stack[0].steps_mm)
    return np.array([one.position_mm for one in stack]) @ normal / np.linalg.norm(normal)


def _split(slices: Iterable[Slice], key: Callable[[Slice], Hashable]) -> list[list[Slice]]:
    groups: dict = defaultdict(list)
    for one in slices:
        groups[key(one)].append(one)
    return [groups[name] for name in sorted(groups)]


def _find_copies(slices: list[Slice]) -> Iterator[Slice]:
    """Yield all but one of the slices that agree in place, pass and values. Exports renew their UIDs."""

    def place(one: Slice) -> Hashable:
        position, steps = np.rint(one.position_mm / one.tolerance_mm), one.steps_mm.round(3)
        return one.series_uid, one.series_number, one.phase, one.shape, *position, *steps.flat

    @cache
    def digests(path: Path) -> list[bytes]:
        with noting():
            return [sha256(values.astype("f4").tobytes()).digest() for values, _ in read_slice_values(path)]

    for rivals in (group for group in _split(slices, place) if len(group) > 1):
        for _, *copies in _split(rivals, lambda one: digests(one.path)[one.frame]):
            yield from copies


def _group(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Yield the sorted stacks of one series, size and orientation."""
    for rest in _split(slices, lambda s: (len(s.series_number), s.series_number, s.series_uid, str(s.shape))):
        while rest:
            steps = np.array([one.steps_mm.ravel() for one in rest])
            unlike = np.abs(steps - steps[0]).max(axis=1) > 1e-3 * np.abs(steps[0]).max()
            stack, rest = ([rest[index] for index in np.flatnonzero(part)] for part in (~unlike, unlike))
            stack = [stack[index] for index in np.argsort(measure_heights(stack), kind="stable")]
            # Axial scans change their acquisition every few slices, so only repeated positions make passes.
            repeats = (np.diff(measure_heights(stack)) < stack[0].tolerance_mm).any()
            yield from _split(stack, lambda one: one.phase) if repeats else [stack]


def _describe(reason: str, files: list[Path]) -> str:
    names = [file.name for file in files[:3]] + ["..."] * (len(files) > 3)
    return one_line(f"{len(files)} x {reason} ({', '.join(names)})")


def find_stacks(path: Path) -> dict[str, list[Slice]]:
    """Return the sorted stacks in a file, or in a folder and those below it, by the label that picks each.

    A label is the series number, or "3.1", "3.2" and so on where stacks share one.
    """
    slices: list[Slice] = []
    left_out: dict[str, list[Path]] = defaultdict(list)
    for file in _list_files(path) if path.is_dir() else [path]:
        # Other files, such as an earlier picture of the series, are not inputs, and may be replaced.
        with reading(file, "DICOM", is_input=False):
            if (dataset := open_dicom(file, pixels=False)) is None:
                left_out[_NOT_IMAGE].append(file)
                continue
            record_input(file)
            if reason := _why_not_a_slice(dataset):
                left_out[reason].append(file)
            else:
                slices += _read_slices(file, dataset)
    copies = dict.fromkeys(_find_copies(slices))
    slices = [one for one in slices if one not in copies]
    # Faulty anonymisers give each file a series of its own.
    if len({one.series_uid for one in slices}) == len(slices) > 2:
        slices = [replace(one, series_uid="") for one in slices]
        note("each slice has its own SeriesInstanceUID, so they were grouped without it")
    groups = list(_group(slices))
    left_out["lone 2D slice"] = [stack[0].path for stack in groups if len(stack) == 1]
    left_out["copy of another slice"] = [one.path for one in copies]
    described = "; ".join(_describe(reason, files) for reason, files in left_out.items() if files)
    if not (stacks := [stack for stack in groups if len(stack) > 1]):
        for file in left_out[_NOT_IMAGE]:
            with reading(file):
                refuse_unread_format(file)
        raise ContractError(
            f"it holds no stack of DICOM or TIFF slices ({described or 'no files'}); a 3D volume or a "
            "series' folder is needed"
        )
    if described:
        note(f"left out: {described}")
    numbers = [stack[0].series_number for stack in stacks]
    return {
        number + (f".{index - numbers.index(number) + 1}" if numbers.count(number) > 1 else ""): stacks[index]
        for index, number in enumerate(numbers)
    }
