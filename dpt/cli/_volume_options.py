"""Reading a volume as the flags say."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dpt
from dpt.cli._messages import RENAMED_FOR_VOLUMES, defer_warnings, with_flags
from dpt.contracts import ContractError


@contextmanager
def reading_volume(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the keywords of `load_volume`, and put the block's errors in the words of these flags."""
    if bool(arguments.labels) != bool(arguments.keep) or (arguments.names and not arguments.labels):
        raise ContractError("choosing structures needs both --labels and --keep")
    if arguments.spacing and len(arguments.spacing) not in (1, 3):
        raise ContractError(f"--spacing has {len(arguments.spacing)} numbers; one or three are needed")
    spacing = arguments.spacing * (3 // len(arguments.spacing)) if arguments.spacing else None
    # Errors are translated here, because elsewhere `spacing_mm` is the size of a pixel.
    try:
        with defer_warnings():
            yield {"units": arguments.units, "spacing_mm": spacing, "series": arguments.series}
    except ContractError as error:
        error.args = (with_flags(error, arguments, RENAMED_FOR_VOLUMES),)
        raise


def volume_from(arguments: argparse.Namespace, path: str) -> dpt.Volume:
    """Load a volume as the flags say."""
    with reading_volume(arguments) as keywords:
        volume = dpt.load_volume(path, **keywords)
        if not arguments.keep:
            return volume
        # --spacing says that the files' own sizes are missing or wrong, so it holds for both.
        options = {"names": arguments.names, "spacing_mm": keywords["spacing_mm"]}
        return dpt.io.select_structures(volume, arguments.labels, arguments.keep, **options)
