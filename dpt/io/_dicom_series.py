"""Finding the slices in DICOM files, and grouping them into stacks that could each be a volume."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from dpt._arguments import Floats, finite_array, positive_tuple
from dpt.contracts import ContractError
from dpt.io._dicom_files import frame_tag, frames_shape, open_dicom
from dpt.io._reading import files_in, one_line, reading

_MOST_FILES = 100_000
_SAME_PLACE_MM = 1e-3
_NOT_IMAGE = "file that is not a DICOM image"


@dataclass(frozen=True, eq=False)
class Slice:
    """One frame of one file, and where it lies in the patient."""

    path: Path
    frame: int
    identity: tuple[str, int]
    series_uid: str
    series_number: str
    description: str
    # Tells apart the passes of a series that visits each position more than once.
    phase: tuple[str, ...]
    shape: tuple[int, ...]
    # (2, 3): the steps from one column to the next, and from one row to the next.
    steps_mm: Floats
    position_mm: Floats

    @property
    def normal(self) -> Floats:
        across = np.cross(*self.steps_mm)
        return across / np.linalg.norm(across)


def _why_not_a_slice(dataset: Dataset | None) -> str | None:
    if dataset is None:
        return _NOT_IMAGE
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if "Rows" not in dataset or "Columns" not in dataset:
        if not kind or not dataset or "Image Storage" in pydicom.uid.UID(kind).name:
            raise ContractError("it is truncated or damaged: the image's size is missing")
        return _NOT_IMAGE
    if "LOCALIZER" in (dataset.get("ImageType") or ()):
        return "scout image"
    if dataset.get("Modality") in ("SEG", "RTDOSE"):
        return f"{dataset.Modality} object"
    if dataset.get("SamplesPerPixel", 1) != 1:
        return "colour image"
    if frame_tag(dataset, 0, "ImagePositionPatient") is None:
        return f"2D {dataset.get('Modality', '')} image with no position in the patient"
    return None


def _slices_of(path: Path, dataset: Dataset) -> Iterator[Slice]:
    frames, *shape = frames_shape(dataset)
    if frames > max(len(dataset.get("PerFrameFunctionalGroupsSequence") or []), 1):
        raise ContractError(f"it has {frames:,} frames, but not a position for each")

    def numbers(frame: int, name: str, count: int) -> Floats:
        value = frame_tag(dataset, frame, name)
        if value is None:
            raise ContractError(f"it lacks {name}")
        return finite_array(name, np.array(value, dtype=np.float64), (count,))

    for frame in range(frames):
        axes = numbers(frame, "ImageOrientationPatient", 6).reshape(2, 3)
        if abs(np.linalg.norm(np.cross(*axes)) - 1) > 0.05:
            raise ContractError(
                f"ImageOrientationPatient is {axes.tolist()}; two square unit axes are needed"
            )
        # DICOM gives the distance between rows first.
        pitch = positive_tuple("PixelSpacing", numbers(frame, "PixelSpacing", 2), 2)
        passes = ("AcquisitionNumber", "TemporalPositionIdentifier", "TemporalPositionIndex", "StackID")
        yield Slice(
            path,
            frame,
            identity=(str(dataset.get("SOPInstanceUID") or path), frame),
            series_uid=str(dataset.get("SeriesInstanceUID") or ""),
            series_number=str(dataset.get("SeriesNumber") or 0).strip(),
            description=one_line(dataset.get("SeriesDescription") or ""),
            phase=tuple(str(frame_tag(dataset, frame, name)) for name in passes),
            shape=tuple(shape),
            steps_mm=axes * (np.array(pitch[::-1]) / np.linalg.norm(axes, axis=1))[:, None],
            position_mm=numbers(frame, "ImagePositionPatient", 3),
        )


def _files_under(folder: Path) -> list[Path]:
    files: list[Path] = []
    for root, folders, _ in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += files_in(Path(root))
        if len(files) > _MOST_FILES:
            raise ContractError(f"it holds more than {_MOST_FILES:,} files; name the folder of one study")
    return files


def heights(stack: list[Slice]) -> Floats:
    """Return each slice's position along the stack's normal, in mm."""
    return np.array([one.position_mm for one in stack]) @ stack[0].normal


def repeats(stack: list[Slice]) -> list[int]:
    """Return the slices of a sorted stack that lie where the next does."""
    return np.flatnonzero(np.diff(heights(stack)) < _SAME_PLACE_MM).tolist()


def _by_phase(stack: list[Slice]) -> list[list[Slice]]:
    """Sort a stack. Split it only if positions repeat: axial scans change acquisition every few slices."""
    stack = [stack[index] for index in np.argsort(heights(stack), kind="stable")]
    if not repeats(stack):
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
        home = next(alike, None)
        if home is None:
            stacks.append([one])
        else:
            home.append(one)
    return [part for key in sorted(series, key=str) for stack in series[key] for part in _by_phase(stack)]


def _tally(left_out: dict[str, list[Path]]) -> str:
    parts = []
    for reason, files in left_out.items():
        names = ", ".join(file.name for file in files[:3]) + (", ..." if len(files) > 3 else "")
        parts.append(f"{len(files)} x {reason} ({names})")
    return one_line("; ".join(parts))


def find_stacks(path: Path, notices: list[str]) -> dict[str, list[Slice]]:
    """Return the sorted stacks in a file, or in a folder and those below it, by the label that picks each.

    A label is the series number, or "3.1", "3.2" and so on where stacks share one.
    """
    found: dict[Hashable, Slice] = {}
    left_out: dict[str, list[Path]] = defaultdict(list)
    for file in _files_under(path) if path.is_dir() else [path]:
        with reading(file, "DICOM"):
            dataset = open_dicom(file, pixels=False)
            reason = _why_not_a_slice(dataset)
            if dataset is None or reason:
                left_out[reason or _NOT_IMAGE].append(file)
                continue
            for one in _slices_of(file, dataset):
                if found.setdefault((one.identity, one.series_uid, *one.position_mm), one) is not one:
                    left_out["copy of another slice"].append(file)
    groups = _group(list(found.values()))
    stacks = [stack for stack in groups if len(stack) > 1]
    if len(stacks) < len(groups):
        left_out["lone 2D slice"] = [stack[0].path for stack in groups if len(stack) == 1]
    if not stacks and path.is_dir():
        raise ContractError(f"it holds no stack of DICOM or TIFF slices ({_tally(left_out) or 'no files'})")
    if not stacks and _NOT_IMAGE in left_out:
        raise ContractError(
            "it is not a DICOM image, nor named .nii, .nii.gz, .nrrd, .mha, .mhd, .tif or .npy"
        )
    if not stacks:
        raise ContractError(
            f"it is a {one_line(next(iter(left_out)))}; a 3D volume or a series' folder is needed"
        )
    if left_out:
        notices.append(f"left out: {_tally(left_out)}")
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
    raise ContractError(f"{fault}; choose one with series (--series on the command line): {listed}")
