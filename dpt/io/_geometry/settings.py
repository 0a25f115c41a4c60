"""The files of `[Section]` and `Name=value` lines in which laboratory scanners describe a scan."""

import re

from dpt._arguments import positive_number
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.io._common.number_tables import number


class Settings:
    """A file's settings, by default those of one section. Names are matched whatever their case."""

    def __init__(self, text: str, section: str) -> None:
        # configparser refuses the stray lines that some sections hold.
        self._values: dict[tuple[str, str], set[str]] = {}
        self._section, current = section, ""
        for raw in text.split("\n"):
            line = re.split(r"(?:^|\s)[;#]", raw, maxsplit=1)[0].strip()
            name, equals, value = line.partition("=")
            if line.startswith("["):
                current = line.strip("[] \t").casefold()
            elif equals:
                key = (current, " ".join(name.split()).casefold())
                self._values.setdefault(key, set()).add(value.strip().strip('"'))
        if section.casefold() not in {name for name, _ in self._values}:
            raise ContractError(f"it has no [{section}] section with settings")

    def text(self, name: str, section: str = "") -> str:
        values = self._values.get(((section or self._section).casefold(), name.casefold()), {""})
        if len(values) > 1:
            raise ContractError(f"{name} is set more than once, to different values")
        return next(iter(values))

    def number(self, name: str, default: float | None = None, section: str = "") -> float:
        if text := self.text(name, section):
            return number(text.removesuffix("mm"), name)
        if default is None:
            raise ContractError(f"{name} is missing from [{section or self._section}]")
        return default

    def positive(self, name: str, section: str = "") -> float:
        return positive_number(name, self.number(name, None, section))

    def count(self, name: str, section: str = "", limit: Limit = Limit.SIDE) -> int:
        if not (value := self.positive(name, section)).is_integer():
            raise ContractError(f"{name} is {self.text(name, section)}; a whole number is needed")
        return limit.check(int(value), name)

    def list_changed(self, neutral_values: dict[str, int]) -> list[str]:
        """Return "Name=value" for each of the settings that differs from its neutral value."""
        return [
            f"{name}={self.text(name)}"
            for name, neutral in neutral_values.items()
            if self.number(name, neutral) != neutral
        ]
