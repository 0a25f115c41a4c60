"""The library's errors and warnings, in the command line's words."""

import argparse
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# The library's keywords whose flags have another name, as argparse stores it.
RENAMED = {
    "angles_deg": "angles",
    "detector_origin_mm": "detector_origin",
    "in_front_mm": "in_front",
    "shape": "detector_size",
    "source_to_detector_mm": "source_to_detector",
    "source_to_isocentre_mm": "source_to_isocentre",
    "spacing_mm": "pixel_size",
}
RENAMED_FOR_VOLUMES = {"spacing_mm": "spacing"}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(message: object, arguments: argparse.Namespace, renamed: Mapping[str, str] = RENAMED) -> str:
    """Replace the keywords that a message names by the flags that this command has for them."""

    def translate(keyword: re.Match[str]) -> str:
        name = renamed.get(bare := keyword[0].strip("`"), bare)
        return flag_of(name) if name in arguments else keyword[0]

    # Keywords come in backticks. One that the error lists as missing needs none, unless it is a plain word.
    missing = [rf"\b{keyword}\b" for keyword in getattr(message, "missing", ()) if "_" in keyword]
    return re.sub("|".join([r"`\w+`", *missing]), translate, str(message))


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
