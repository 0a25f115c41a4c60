"""The library's errors and warnings, in the command line's words."""

import argparse
import errno
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dpt.contracts import ContractError, Notice, NumericalError

# The library's keywords whose flags have another name, as argparse stores it. Others at most lose "_mm".
RENAMED = {
    "angles_deg": "angles",
    "axis_offset_pixels": "axis_offset",
    "axis_roll_deg": "axis_roll",
    "axis_tilt_deg": "axis_tilt",
    "binning": "bin",
    "detector_origin_mm": "detector_origin",
    "detector_radius_mm": "detector_radius",
    "distance_mm": "distance",
    "energy_kev": "energy",
    "in_front_mm": "in_front",
    "rise_per_turn_mm": "rise_per_turn",
    "scan_angles_deg": "scan_angles",
    "shape": "detector_size",
    "source_to_detector_mm": "source_to_detector",
    "source_to_isocentre_mm": "source_to_isocentre",
    "spacing_mm": "pixel_size",
    "stack_step_mm": "stack_step",
}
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


def with_flags(message: object, arguments: argparse.Namespace, renamed: Mapping[str, str] = RENAMED) -> str:
    """Replace the keywords that a message names by the flags that this command has for them."""
    notice = Notice(message)
    names = {
        keyword: renamed.get(keyword, keyword if keyword in arguments else keyword.removesuffix("_mm"))
        for keyword in notice.arguments
    }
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
        warnings.warn(warning.message, stacklevel=1)
