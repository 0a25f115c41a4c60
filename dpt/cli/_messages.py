"""The library's errors and warnings, in the command line's words."""

import argparse
import errno
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dpt.contracts import ContractError, Notice, NumericalError, warn

# A flag is named as the library's keyword, or as that without its unit, except for these.
RENAMED = {"binning": "bin", "shape": "detector_size", "spacing_mm": "pixel_size"}
RENAMED_FOR_VOLUMES = {"spacing_mm": "spacing"}

_LESS_MEMORY = "free some, raise the limit on it, or ask for fewer views, pixels or voxels"
_REMEDIES = {
    errno.ENOSPC: "free some space, or use another disk",
    errno.EDQUOT: "free some space, or use another disk",
    errno.EACCES: "change its permissions, or choose another place",
    errno.EROFS: "choose a place that can be written to",
    errno.ENOMEM: _LESS_MEMORY,
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def printable(text: object) -> str:
    """Return text on one line, without control characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def name_of(keyword: str, arguments: argparse.Namespace, renamed: Mapping[str, str] = RENAMED) -> str:
    """Return the name under which a command stores the flag for one of the library's keywords."""
    plain = keyword if keyword in arguments else re.sub(r"_(mm|deg|kev|pixels)$", "", keyword)
    return renamed.get(keyword, plain)


def keywords_from(arguments: argparse.Namespace, *keywords: str) -> dict[str, Any]:
    """Return the values of those of the keywords whose flags were given."""
    values = {keyword: getattr(arguments, name_of(keyword, arguments), None) for keyword in keywords}
    return {keyword: value for keyword, value in values.items() if value is not None}


def with_flags(message: object, arguments: argparse.Namespace, renamed: Mapping[str, str] = RENAMED) -> str:
    """Replace the keywords that a message names by the flags that this command has for them."""
    notice = Notice(message)
    names = {keyword: name_of(keyword, arguments, renamed) for keyword in notice.arguments}
    return notice.worded({keyword: flag_of(name) for keyword, name in names.items() if name in arguments})


def describe_failure(error: Exception, arguments: argparse.Namespace) -> str | None:
    """Return the cause and the remedy, or None for a fault in dpt itself, which deserves its traceback."""
    # Warp, the system's loader and Python's threads have no class of error for these shortages.
    words = f"{error} {error.__cause__ or ''}"
    if isinstance(error, MemoryError) or "Failed to allocate" in words or "failed to map segment" in words:
        cause, _, remedy = str(error).partition("; ")
        return f"out of memory{f' ({cause})' if cause else ''}; {remedy or _LESS_MEMORY}"
    if isinstance(error, RuntimeError) and "can't start new thread" in words:
        return "no thread can be started; set DPT_NUM_THREADS=1, or raise the process limit"
    if isinstance(error, OSError) and error.strerror:
        # dpt's own messages have their remedy already; the system's are the bare name of the fault.
        code = error.errno or 0
        remedy = _REMEDIES.get(code, "") if error.strerror == os.strerror(code) else ""
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return f"{cause}; {remedy}" if remedy else cause
    if isinstance(error, ContractError | NumericalError | OSError | ImportError):
        return with_flags(error, arguments)
    return None


@contextmanager
def collect_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that takes the block's warnings in place of the terminal."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield caught


@contextmanager
def defer_warnings() -> Iterator[None]:
    """Show the block's warnings only if it succeeds, so that a refusal stays one line."""
    with collect_warnings() as caught:
        yield
    for warning in caught:
        warn(warning.message)
