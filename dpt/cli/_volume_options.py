"""The flags of every command that reads a volume."""

import argparse
import os
import re
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt.volumes import Volume


def add_volume_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the volume")
    group.add_argument(
        "--units", type=str.lower, choices=("hu", "per_mm"), help="of the values, if the file does not say"
    )
    group.add_argument(
        "--spacing", type=float, nargs="+", metavar="MM", help="voxel size along x, y and z, or one for all"
    )
    group.add_argument("--series", help="which DICOM series: its number, description or UID")
    group.add_argument("--labels", metavar="FILE", help="a label map, on any grid")
    group.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        metavar="ID",
        help="structures to keep, the rest becoming air: ids, ranges (25-50), names or patterns ('rib_*')",
    )
    group.add_argument("--names", metavar="CSV", help="a table of the label map's ids and names")


def _kept_ids(words: list[str], table: str | None) -> list[int]:
    from dpt.io._volumes.structures import load_structures, structure_key

    structures = load_structures(table) if table else {}
    ids: list[int] = []
    for word in words:
        # A name may hold a comma of its own.
        for part in [word] if structure_key(word) in structures else filter(str.strip, word.split(",")):
            key = structure_key(part)
            if numbers := re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})|[0-9]{1,18}", key):
                ids += range(int(numbers[1] or key), int(numbers[2] or key) + 1)
            elif not table:
                raise ContractError(
                    f"--keep has the name {part!r}; give a table of names with --names, or ids"
                )
            elif names := [name for name in structures if name == key or fnmatchcase(name, key)]:
                ids += (label for name in names for label in structures[name])
            else:
                close = get_close_matches(key, structures) or list(structures)[:3]
                raise ContractError(
                    f"{table} names no structure {part!r}; it has, for example, {', '.join(close)}"
                )
    return ids


def volume_from(
    arguments: argparse.Namespace, path: str | os.PathLike[str], *, quiet: bool = False
) -> "Volume":
    """Load a volume as the flags say. Its notices are shown unless `quiet`."""
    from dpt.io._volumes.volume_files import load_volume, read_volume

    if bool(arguments.labels) != bool(arguments.keep) or (arguments.names and not arguments.labels):
        raise ContractError("choosing structures needs both --labels and --keep")
    if arguments.spacing and len(arguments.spacing) not in (1, 3):
        raise ContractError(f"--spacing has {len(arguments.spacing)} numbers; one or three are needed")
    spacing = arguments.spacing * (3 // len(arguments.spacing)) if arguments.spacing else None
    ids = _kept_ids(arguments.keep, arguments.names) if arguments.keep else None
    load = read_volume if quiet else load_volume
    volume = load(path, units=arguments.units, spacing_mm=spacing, series=arguments.series)
    if ids is None:
        return volume
    # --spacing says that the files' own sizes are missing or wrong, so it holds for both.
    return volume.select(load_volume(arguments.labels, spacing_mm=spacing), ids)
