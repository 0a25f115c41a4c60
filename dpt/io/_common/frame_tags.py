"""The DICOM tags that hold for each frame of an image."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.datadict import tag_for_keyword

from dpt._arguments import Floats
from dpt.contracts import ContractError


class FrameTags:
    """One frame's tags, each from the first of `sources` that has a value for it."""

    def __init__(self, sources: Iterable[Dataset]) -> None:
        # Looking up an absent tag is slow in pydicom, and a run has hundreds of frames.
        self._sources = [(source, source.keys()) for source in sources]

    def get(self, keyword: str) -> Any:
        """Return a tag's value, or None if it is absent or empty."""
        tag = tag_for_keyword(keyword)
        assert tag is not None, keyword
        elements = (source[tag] for source, tags in self._sources if tag in tags)
        return next((element.value for element in elements if not element.is_empty), None)

    def words(self, keyword: str) -> list[str]:
        value = self.get(keyword) or []
        return [str(word).strip().upper() for word in ([value] if isinstance(value, str) else value)]

    def word(self, keyword: str) -> str:
        return "".join(self.words(keyword)[:1])

    def numbers(self, keyword: str, count: int | None = None) -> Floats | None:
        """Return a tag's numbers, or None if it is absent, unreadable or does not have `count` of them."""
        try:
            if (value := self.get(keyword)) is None:
                return None
            numbers = np.array(value, dtype=np.float64, ndmin=1)
        except (TypeError, ValueError):
            return None
        return numbers if np.isfinite(numbers).all() and count in (None, len(numbers)) else None

    def numbers_or(self, keyword: str, *default: float) -> Floats:
        """Return the numbers of an optional tag. Nothing can replace it, so an unreadable one is refused."""
        if (value := self.get(keyword)) is None:
            return np.array(default, dtype=np.float64)
        if (numbers := self.numbers(keyword, len(default))) is None:
            raise ContractError(
                f"its {keyword} is {value!s:.60}; the standard gives it {len(default)} number(s)"
            )
        return numbers

    def number(self, keyword: str) -> float | None:
        numbers = self.numbers(keyword, 1)
        return None if numbers is None else float(numbers[0])

    def length(self, keyword: str) -> float | None:
        """Return a positive number. Devices write 0 for a distance that they do not know."""
        number = self.number(keyword)
        return number if number and number > 0 else None

    def pitch(self, keyword: str) -> tuple[float, ...] | None:
        """Return (column pitch, row pitch). DICOM gives the row pitch first."""
        numbers = self.numbers(keyword, 2)
        return None if numbers is None or numbers.min() <= 0 else tuple(numbers[::-1].tolist())


def _group_items(groups: Iterable[Dataset]) -> list[Dataset]:
    """Return the holders of functional groups, and the one item of each group in them."""
    items = []
    for holder in groups:
        # Some vendors repeat standard tags in private groups, with other meanings.
        public = (group for group in holder if group.VR == "SQ" and not group.is_private)
        items += [holder, *(group.value[0] for group in public if group.value)]
    return items


def read_frame_tags(dataset: Dataset, count: int) -> list[FrameTags]:
    """Return each frame's tags: its own functional groups or exposure, the shared groups, the top level."""
    shared = [*_group_items(dataset.get("SharedFunctionalGroupsSequence") or []), dataset]
    if own := dataset.get("PerFrameFunctionalGroupsSequence"):
        if len(own) != count:
            raise ContractError(f"it has {count} frames, but functional groups for {len(own)}")
        return [FrameTags([*_group_items([groups]), *shared]) for groups in own]
    exposures = list(dataset.get("ExposureSequence") or [])
    if count == 1 or len(exposures) <= 1:
        return [FrameTags([*shared, *exposures])] * count
    by_frame = {item.get("ReferencedFrameNumber") or 1: [item] for item in exposures}
    return [FrameTags([*by_frame.get(index + 1, []), *shared]) for index in range(count)]


def describe_nonzero(frames: Sequence[FrameTags], *keywords: str) -> list[str]:
    """Return a notice for each of the tags that some frame sets, and that the views leave out."""
    notices = []
    for keyword in keywords:
        values = (frame.numbers(keyword) for frame in frames)
        if nonzero := [each for each in values if each is not None and np.abs(each).max() > 0.05]:
            shown = ", ".join(f"{number:g}" for number in nonzero[0])
            notices.append(f"its {keyword}, {shown}, is not applied; for an exact view, give `geometry`")
    return notices


def describe_changing(frames: Sequence[FrameTags], *keywords: str) -> list[str]:
    """Return a notice for each of the tags that changes between frames, which the views leave out."""
    notices = []
    for keyword in keywords:
        values = [value for frame in frames if (value := frame.number(keyword)) is not None]
        if values and np.ptp(values) > 0.05:
            notices.append(
                f"the table moves between frames ({keyword} changes by {np.ptp(values):g}), which is not "
                "applied; for exact views, give `geometry`"
            )
    return notices
