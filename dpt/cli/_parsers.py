"""What the commands' argument parsers share."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """Keeps the line breaks of examples, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today could become ambiguous when a flag is added.
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)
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


def add_numbers(group: argparse._ActionsContainer, usage: str, help: str, **options: Any) -> None:
    """Add a flag as its usage spells it, such as "--centre X Y Z". Its `type` is float unless given."""
    flag, *names = usage.split()
    shape: dict[str, Any] = (
        {"metavar": tuple(names), "nargs": len(names)} if names[1:] else {"metavar": names[0]}
    )
    group.add_argument(flag, help=help, **{"type": float, **shape, **options})
