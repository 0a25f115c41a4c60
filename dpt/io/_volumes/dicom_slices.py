"""The slices in one DICOM file: which images are slices, and where each lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from dpt._arguments import Floats, finite_array, positive_tuple
from dpt.contracts import ContractError
from dpt.io._common.dicom_files import frames_shape, storage_class
from dpt.io._common.frame_tags import FrameTags, read_frame_tags
from dpt.io._common.reading import one_line

NOT_IMAGE = "file that is not a DICOM image"
_WITHOUT_PIXELS = ("SR", "PR", "KO", "DOC", "REG", "ECG", "RTSTRUCT", "RTPLAN", "RTRECORD")


@dataclass(frozen=True, eq=False)
class Slice:
    """One frame of one file, and where it lies in the patient."""

    path: Path
    frame: int
    series_uid: str
    series_number: str
    description: str
    # Tells apart the passes of a series that visits each position more than once.
    phase: tuple[str, ...]
    shape: tuple[int, ...]
    # (2, 3): the steps from one column to the next, and from one row to the next.
    steps_mm: Floats
    position_mm: Floats
    frame_of_reference: str
    gantry_tilt_deg: float

    @property
    def tolerance_mm(self) -> float:
        """Positions that are nearer than this are one: a micron, or less for a microscope's pixels."""
        return min(1e-3, 0.1 * float(np.linalg.norm(self.steps_mm[0])))

    @property
    def normal(self) -> Floats:
        across = np.cross(*self.steps_mm)
        return across / np.linalg.norm(across)


def why_not_a_slice(dataset: Dataset | None) -> str | None:
    if dataset is None or dataset.get("Modality") in _WITHOUT_PIXELS:
        return NOT_IMAGE
    # These follow the tags that place a slice, so a file that has them was not cut short of those.
    if not all(keyword in dataset for keyword in ("Rows", "Columns", "BitsAllocated")):
        kind = storage_class(dataset)
        if not kind or not dataset or "Image Storage" in kind:
            raise ContractError("it is truncated or damaged: the image's size is missing")
        return NOT_IMAGE
    if "LOCALIZER" in (dataset.get("ImageType") or ()):
        return "scout image"
    if dataset.get("Modality") in ("SEG", "RTDOSE"):
        return f"{dataset.Modality} object"
    if dataset.get("SamplesPerPixel", 1) != 1:
        return "colour image"
    tags = read_frame_tags(dataset, len(dataset.get("PerFrameFunctionalGroupsSequence") or [0]))[0]
    if tags.get("ImagePositionPatient") is None:
        return f"2D {dataset.get('Modality', '')} image with no position in the patient"
    for keyword in ("ImageOrientationPatient", "PixelSpacing"):
        if tags.get(keyword) is None:
            return f"DICOM image that lacks {keyword}"
    return None


def find_slices(path: Path, dataset: Dataset) -> Iterator[Slice]:
    frames, *shape = frames_shape(dataset)
    if frames > max(len(dataset.get("PerFrameFunctionalGroupsSequence") or []), 1):
        raise ContractError(f"it has {frames:,} frames, but not a position for each")

    def numbers(tags: FrameTags, name: str, count: int) -> Floats:
        if (value := tags.get(name)) is None:
            raise ContractError(f"it lacks {name}")
        return finite_array(name, np.array(value, dtype=np.float64), (count,))

    for frame, tags in enumerate(read_frame_tags(dataset, frames)):
        axes = numbers(tags, "ImageOrientationPatient", 6).reshape(2, 3)
        if abs(np.linalg.norm(np.cross(*axes)) - 1) > 0.05:
            raise ContractError(
                f"ImageOrientationPatient is {axes.tolist()}; two perpendicular unit axes are needed"
            )
        # DICOM gives the distance between rows first.
        pitch = positive_tuple("PixelSpacing", numbers(tags, "PixelSpacing", 2), 2)
        passes = ("AcquisitionNumber", "TemporalPositionIdentifier", "TemporalPositionIndex", "StackID")
        yield Slice(
            path,
            frame,
            series_uid=str(dataset.get("SeriesInstanceUID") or ""),
            series_number=str(dataset.get("SeriesNumber") or 0).strip(),
            description=one_line(dataset.get("SeriesDescription") or ""),
            phase=tuple(str(tags.get(name)) for name in passes),
            shape=tuple(shape),
            steps_mm=axes * (np.array(pitch[::-1]) / np.linalg.norm(axes, axis=1))[:, None],
            position_mm=numbers(tags, "ImagePositionPatient", 3),
            frame_of_reference=str(dataset.get("FrameOfReferenceUID") or ""),
            gantry_tilt_deg=tags.number("GantryDetectorTilt") or 0.0,
        )
