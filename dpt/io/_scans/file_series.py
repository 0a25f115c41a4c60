"""Telling from their names which files are the projections, in what order, and whether one is missing."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpt.contracts import ContractError

# More gaps than this share of the steps are a way of numbering, such as rounded angles, and not lost files.
_MOST_GAPS = 0.2


def name_series(path: Path) -> str:
    """Return a file's name with "#" for each number."""
    return re.sub(r"[-+]?[0-9]+([.,][0-9]+)*", "#", path.name.casefold())


def find_longest_series(images: list[Path]) -> list[Path]:
    """Return the longest series of files that are named alike, leaving out a preview or an earlier result."""
    series = Counter(map(name_series, images)).most_common()
    if len(series) < 2:
        return images
    (longest, count), (second, second_count) = series[:2]
    if count > len(images) - count and count > 2 * second_count:
        return [path for path in images if name_series(path) == longest]
    if second_count > 1:
        raise ContractError(f"it holds several series of images ({longest}, {second}); keep one")
    return images


def _find_counter(files: Sequence[Path], pattern: str) -> list[re.Match[str]]:
    """Return the first number that changes from name to name, which is the one that decides their order."""
    numbers = [list(re.finditer(pattern, path.stem, re.IGNORECASE)) for path in files]
    if len(set(map(len, numbers))) > 1:
        return []
    places = zip(*numbers, strict=True)
    return next((list(place) for place in places if len({match[0] for match in place}) > 1), [])


def check_order(files: Sequence[Path]) -> None:
    """Names such as -10 and 0.25 are angles, and counting would put them in an order that nobody meant."""
    numbers = [match[0] for match in _find_counter(files, r"(?:(?<![a-z0-9])-)?[0-9]+(?:\.[0-9]+)*")]
    signed = len({number[0] == "-" for number in numbers}) > 1
    decimal = max((number.count(".") for number in numbers), default=0) == 1
    if signed or (decimal and np.any(np.diff(np.abs(np.array(numbers, float))) < 0)):
        raise ContractError(
            f"its file names hold signs or decimals ({files[0].name}, {files[1].name}), which leave their "
            "order unclear; number them 1, 2, 3"
        )


def describe_gap(files: Sequence[Path], others: Sequence[Path], span: range | None = None) -> str | None:
    """Name the first file that an evenly numbered series lacks, if any.

    Args:
        files: The series, in order.
        others: Files that may have taken one of its numbers, as a flat field in mid-scan does.
        span: The numbers that the series should have, where the format says so.
    """
    counters = _find_counter(files, r"[0-9]+(?:\.[0-9]+)?")
    numbers = np.array([float(match[0]) for match in counters])
    if len(numbers) < 2:
        return None
    if span is not None and numbers[0] != 0:
        missing = np.setdiff1d(span, numbers).tolist()
    else:
        steps = np.diff(numbers)
        step = float(np.percentile(steps, 25, method="lower"))
        if step <= 0 or not np.allclose(steps / step, np.rint(steps / step), atol=0.2):
            return None
        gaps = np.flatnonzero(steps > 1.5 * step)
        if len(gaps) > max(_MOST_GAPS * len(steps), 1):
            return None
        missing = [numbers[gap] + step for gap in gaps]
    first = counters[0]
    decimals = max(len(match[0].partition(".")[2]) for match in counters)
    width = min(len(match[0]) for match in counters)
    for number in missing:
        start = f"{first.string[: first.start()]}{number:0{width}.{decimals}f}"
        if not any(re.match(rf"{re.escape(start)}(?![0-9])", path.name) for path in others):
            return f"{start}{first.string[first.end() :]}{files[0].suffix} is missing from the series"
    return None
