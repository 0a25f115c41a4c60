"""Opening DICOM files, and the tags that hold for each of their frames."""

import io
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.uid import UID, generate_uid
from pydicom.valuerep import format_number_as_ds

from dpt._arguments import Floats
from dpt._version import __version__
from dpt.contracts import ContractError
from dpt.io._common.formats import is_dicom, read_start
from dpt.io._common.shapes import stack_shape

# The patient and the study. An image must have each, if only empty (PS3.3 A.3 and A.14).
PATIENT_TAGS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)


def ignore_pydicom_warnings() -> AbstractContextManager[Any]:
    """pydicom warns of each tag that bends the standard, in every file. dpt checks the tags that it uses."""
    return warnings.catch_warnings(action="ignore")


def open_dicom(path: Path, *, pixels: bool) -> Dataset | None:
    """Return a file's data set, or None if it is not DICOM."""
    if not is_dicom(path):
        return None
    # The mark may have lost its preamble.
    bare = (start := read_start(path)).startswith(b"DICM") and start[128:132] != b"DICM"
    source = io.BytesIO(bytes(128) + path.read_bytes()) if bare else path
    return pydicom.dcmread(source, stop_before_pixels=not pixels, force=True)


def frames_shape(dataset: Dataset) -> tuple[int, ...]:
    """Return (frames, rows, columns)."""
    return stack_shape((int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns))


def storage_class(dataset: Dataset) -> str:
    """Return the name of the SOP class, such as "CT Image Storage", or "" if none is stated."""
    return UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "").name


def format_decimals(*numbers: float, places: int = 9) -> list[str]:
    """Return numbers as the standard's decimal strings, of at most 16 characters."""
    return [format_number_as_ds(round(float(number), places) + 0.0) for number in numbers]


def describe_new_series(description: str, *empty: str) -> dict[Any, Any]:
    """Return the tags that every series of dpt's starts with. It must have the `empty` ones too."""
    now = datetime.now()
    return {
        **dict.fromkeys((*PATIENT_TAGS, "Laterality", "KVP", *empty)),
        **{keyword: generate_uid(None) for keyword in ("StudyInstanceUID", "SeriesInstanceUID")},
        **dict.fromkeys(("StudyDate", "SeriesDate", "ContentDate"), f"{now:%Y%m%d}"),
        **dict.fromkeys(("StudyTime", "SeriesTime", "ContentTime"), f"{now:%H%M%S}"),
        "SeriesNumber": 1,
        "SeriesDescription": f"{description}, not for diagnosis",
        "Manufacturer": "dpt",
        "SoftwareVersions": __version__,
    }


class Tags:
    """The tags of one frame of `dataset`. Each is from the first of any `sources` that has it."""

    def __init__(self, dataset: Dataset, sources: Iterable[Dataset] = ()) -> None:
        # Looking up an absent tag is slow in pydicom, and a run has hundreds of frames.
        self.dataset, self._sources = dataset, [(one, one.keys()) for one in sources or [dataset]]

    def get(self, keyword: str) -> Any:
        """Return a tag's value, or None if it is absent or empty."""
        tag = keyword_dict[keyword]
        elements = (source[tag] for source, tags in self._sources if tag in tags)
        return next((element.value for element in elements if not element.is_empty), None)

    def words(self, keyword: str) -> list[str]:
        value = self.get(keyword) or []
        return [str(word).strip().upper() for word in ([value] if isinstance(value, str) else value)]

    def word(self, keyword: str) -> str:
        return "".join(self.words(keyword)[:1])

    def numbers(self, keyword: str) -> list[float]:
        """Return a tag's numbers; none if it is absent or unreadable."""
        try:
            numbers = np.array(self.get(keyword), np.float64, ndmin=1)
        except (TypeError, ValueError):
            return []
        return numbers.tolist() if np.isfinite(numbers).all() else []

    def number(self, keyword: str) -> float | None:
        return numbers[0] if len(numbers := self.numbers(keyword)) == 1 else None

    def length(self, keyword: str) -> float | None:
        """Return a positive number. Devices write 0 for a distance that they do not know."""
        return max(self.number(keyword) or 0, 0) or None

    def pitch(self, keyword: str) -> tuple[float, ...] | None:
        """Return (column pitch, row pitch). DICOM gives the row pitch first."""
        return tuple(pair[::-1]) if len(pair := self.numbers(keyword)) == 2 and min(pair) > 0 else None

    def require(self, keyword: str, count: int, default: Sequence[float] = ()) -> Floats:
        """Return the numbers of a tag that no argument can replace, so that an unreadable one is refused."""
        if default and self.get(keyword) is None:
            return np.array(default, np.float64)
        if len(numbers := self.numbers(keyword)) != count:
            found = f"{self.get(keyword) or 'missing'!s:.60}"
            raise ContractError(f"its {keyword} is {found}; the standard gives it {count} number(s)")
        return np.array(numbers)

    def optional(self, *keywords: str, default: float = 0.0) -> Floats:
        """Return one number from each of some such tags, which may be absent."""
        return np.concatenate([self.require(keyword, 1, [default]) for keyword in keywords])


def _group_items(groups: Iterable[Dataset]) -> list[Dataset]:
    """Return the holders of functional groups, and the one item of each group in them."""
    items = []
    for holder in groups:
        # Some vendors repeat standard tags in private groups, with other meanings.
        public = (group for group in holder if group.VR == "SQ" and not group.is_private)
        items += [holder, *(group.value[0] for group in public if group.value)]
    return items


def read_frame_tags(dataset: Dataset, count: int) -> list[Tags]:
    """Return each frame's tags: its own functional groups or exposure, the shared groups, the top level."""
    shared = [*_group_items(dataset.get("SharedFunctionalGroupsSequence") or []), dataset]
    if own := dataset.get("PerFrameFunctionalGroupsSequence"):
        if len(own) != count:
            raise ContractError(f"it has {count} frames, but functional groups for {len(own)}")
        return [Tags(dataset, [*_group_items([groups]), *shared]) for groups in own]
    exposures = list(dataset.get("ExposureSequence") or [])
    if count == 1 or len(exposures) <= 1:
        return [Tags(dataset, [*shared, *exposures])] * count
    by_frame = {item.get("ReferencedFrameNumber") or 1: [item] for item in exposures}
    return [Tags(dataset, [*by_frame.get(index + 1, []), *shared]) for index in range(count)]
