"""What the commands' argument parsers share."""

import argparse
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

# The types of the words that stand for a flag's values. Any other word is a real number.
_TYPES = {
    **dict.fromkeys(("N", "NX", "NY", "NZ", "ROWS", "COLUMNS"), int),
    **dict.fromkeys(
        ("FILE", "DIR", "CT", "DICOM", "CSV", "NAME", "CODE", "ID", "SIZE", "VIEW", "PARENT"), str
    ),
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


def add_command(
    commands: Commands,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int | None],
    *examples: str,
) -> Parser:
    """Add a command whose help ends with its examples."""
    heading = "examples:" if len(examples) > 1 else "example:"
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="\n  ".join((heading, *examples)),
    )
    parser.set_defaults(run=run)
    return parser


def add_flag(group: argparse._ActionsContainer, usage: str, help: str, **options: Any) -> None:
    """Add a flag as its usage spells it. `options` are those of `add_argument`, and take precedence.

    The forms are "--auto", "--[no-]find-axis", "--axis {vertical,horizontal}", "--centre X Y Z",
    "--spacing MM..." for one value or more, and "-o --output FILE".
    """
    flags = [word for word in usage.replace("[no-]", "").split() if word[0] == "-"]
    words = usage.removesuffix("...").split()[len(flags) :]
    spelt: dict[str, Any]
    if not words:
        spelt = {"action": argparse.BooleanOptionalAction if "[no-]" in usage else "store_true"}
    elif words[0][0] == "{":
        spelt = {"type": str.lower, "choices": tuple(words[0][1:-1].split(","))}
    else:
        spelt = {"type": _TYPES.get(words[0], float), "metavar": tuple(words) if words[1:] else words[0]}
        spelt["nargs"] = "+" if usage.endswith("...") else len(words) if words[1:] else None
    group.add_argument(*flags, help=help, **spelt | options)


def add_flags(
    parser: argparse.ArgumentParser, title: str, flags: Mapping[str, str], description: str | None = None
) -> argparse._ArgumentGroup:
    """Add a group of flags, from the help of each usage, as for `add_flag`."""
    group = parser.add_argument_group(title, description)
    for usage, help in flags.items():
        add_flag(group, usage, help)
    return group
