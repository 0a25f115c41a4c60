"""The flags of a run of `dpt reconstruct`, as a recipe keeps them for the next sample."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import dpt
from dpt.contracts import ContractError
from dpt.volumes import GridSpec

# These belong to one sample or one machine.
_OWN = ("help", "output", "checkpoint", "recipe", "device", "memory", "weights", "support", "initial")
_OWN_PATIENT = ("isocentre", "patient_position", "planning_ct", "prior", "at", "field")
_FILES = ("geometry", "flat", "dark", "spectrum")
# One of these that is typed replaces all of its group.
_GROUPS = (
    {"voxel_size", "size", "centre", "slice"},
    {"kvp", "spectrum", "tube_filter"},
    {"only", "skip"},
    {"method", "filter", "iterations", "subsets", "regularisation", "region_of_interest", "bounds"},
)


def _list_flags(arguments: argparse.Namespace) -> list[argparse.Action]:
    actions = arguments.parser._actions
    return [action for action in actions if action.option_strings and action.dest not in _OWN + _OWN_PATIENT]


def _spell(value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for part in value for word in _spell(part)]
    if isinstance(value, tuple):
        return [":".join(_spell(list(value)))]
    # A negative number with an exponent would be taken for a flag.
    return [np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)]


def list_words(arguments: argparse.Namespace, grid: GridSpec) -> tuple[str, ...]:
    """Return the flags that differ from their defaults, and those that give the grid."""
    values, words = vars(arguments) | {"size": list(grid.shape[::-1]), "centre": grid.centre_mm.tolist()}, []
    if len(set(grid.spacing_mm)) == 1:
        values["voxel_size"] = float(grid.spacing_mm[0])
    for action in _list_flags(arguments):
        if (value := values[action.dest]) == action.default:
            continue
        if action.dest in _FILES and isinstance(value, str):
            if Path(value).resolve().is_relative_to(Path(arguments.scan).resolve()):
                continue
            value = str(Path(value).resolve())
        if isinstance(value, bool):
            words.append(action.option_strings[0 if value else -1])
        else:
            for part in value if isinstance(action, argparse._AppendAction) else [value]:
                words += [action.option_strings[-1], *_spell(part)]
    return tuple(words)


def apply_recipe(arguments: argparse.Namespace) -> None:
    """Load the file of --recipe, and take its flags wherever none were typed."""
    if arguments.recipe is None:
        return
    path, flags = arguments.recipe, _list_flags(arguments)
    arguments.recipe = dpt.corrections.Recipe.load(path)
    words = ("scan", "-o", "output", *arguments.recipe.command)
    known = {string for action in flags for string in action.option_strings}
    if unknown := [word for word in words[3:] if word.startswith("--") and word not in known]:
        raise ContractError(f'{path}: its "command" holds {unknown[0]}, which a recipe cannot set')
    earlier, names = arguments.parser.parse_args(words), {word.partition("=")[0] for word in arguments.words}
    typed = {action.dest for action in flags if names & set(action.option_strings)}
    typed = typed.union(
        *(group for group in _GROUPS if group & typed & {"method", *_GROUPS[0], *_GROUPS[1], *_GROUPS[2]})
    )
    for name in {action.dest for action in flags} - typed:
        setattr(arguments, name, getattr(earlier, name))
