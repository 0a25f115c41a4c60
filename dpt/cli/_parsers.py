"""From tables of flags to argument parsers."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

Flags = Mapping[str, str | dict[str, Any]]

# The types of the words that stand for a flag's values. Any other word is a real number.
_TYPES = {
    **dict.fromkeys(("N", "NX", "NY", "NZ", "ROWS", "COLUMNS"), int),
    **dict.fromkeys(("FILE", "DIR", "CT", "XRAY", "SCAN", "DICOM", "CSV"), str),
    **dict.fromkeys(("NAME", "CODE", "ID", "SIZE", "VIEW", "PARENT", "FORMULA"), str),
}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the line breaks of examples, and leaves the optional flags, which are many, out of the usage."""

    def add_usage(self, usage: Any, actions: Any, groups: Any, prefix: str | None = None) -> None:
        super().add_usage(
            usage, [one for one in actions if one.required or not one.option_strings], (), prefix
        )


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today could become ambiguous when a flag is added.
        super().__init__(formatter_class=_Formatter, allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class Group(NamedTuple):
    """Flags under a title of the help, or under none.

    Attributes:
        flags: The help of each usage, or its `flag`. The forms of a usage are "--auto", "--[no-]find-axis",
            "--axis {vertical,horizontal}", "--centre X Y Z", "--spacing MM..." for one value or more,
            "-o --output FILE", and "volume CT" for an argument that is known by its place.
    """

    title: str | None
    flags: Flags
    description: str | None = None


class Command(NamedTuple):
    """What a command takes. `run(arguments)`, in the module `dpt.cli._NAME`, does its work."""

    summary: str
    examples: Sequence[str]
    groups: Sequence[Group]


def flag(help: str, **options: Any) -> dict[str, Any]:
    """Return options of `add_argument`. Of a group's flags that are `exclusive`, only one may be given."""
    return {"help": help, **options}


def repeated(help: str, **options: Any) -> dict[str, Any]:
    return flag(help, action="append", **options)


def _spell_out(usage: str) -> tuple[list[str], dict[str, Any]]:
    """Return the names and the options that a usage stands for."""
    words = usage.replace("[no-]", "").removesuffix("...").split()
    names = [word for word in words if word[0] == "-"] or words[:1]
    if not (words := words[len(names) :]):
        return names, {"action": argparse.BooleanOptionalAction if "[no-]" in usage else "store_true"}
    if words[0][0] == "{":
        return names, {"type": str.lower, "choices": tuple(words[0][1:-1].split(","))}
    kind, metavar = _TYPES.get(words[0], float), tuple(words) if words[1:] else words[0]
    count = "+" if usage.endswith("...") else len(words) if words[1:] else None
    return names, {"type": kind, "metavar": metavar, "nargs": count}


def add_groups(parser: argparse.ArgumentParser, groups: Sequence[Group]) -> None:
    for title, flags, description in groups:
        group = parser.add_argument_group(title, description) if title else parser
        exclusive = group.add_mutually_exclusive_group()
        for usage, given in flags.items():
            names, options = _spell_out(usage)
            options |= flag(given) if isinstance(given, str) else given
            (exclusive if options.pop("exclusive", False) else group).add_argument(*names, **options)


def add_commands(parser: argparse.ArgumentParser, commands: Mapping[str, Command]) -> None:
    """The help of each ends with its examples."""
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name, (summary, examples, groups) in commands.items():
        epilog = "\n  ".join(("examples:" if len(examples) > 1 else "example:", *examples))
        description = f"{summary[0].upper()}{summary[1:]}."
        own = choices.add_parser(name, help=summary, description=description, epilog=epilog)
        own.set_defaults(parser=own)
        add_groups(own, groups)
