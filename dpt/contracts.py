"""The errors that dpt raises on purpose, and the notices that it gives as warnings."""

import inspect
import warnings
from collections.abc import Mapping

__all__ = ["ContractError", "GeometryNotice", "InputNotice", "Notice", "NumericalError", "ResultNotice"]


class _Message(Exception):
    """A message with its arguments in backticks, so that a caller can give them its own names."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the arguments that the message is about."""
        return tuple(word for word in str(self).split("`")[1:-1:2] if word.isidentifier())

    def worded(self, names: Mapping[str, str]) -> str:
        """Return the message with each argument that is in `names` called as it says, such as by a flag."""
        text = str(self)
        for argument in names.keys() & self.arguments:
            text = text.replace(f"`{argument}`", names[argument])
        return text


class ContractError(_Message, ValueError):
    """The caller broke a rule. The message names the argument, what it was and what is needed."""


class NumericalError(_Message, ArithmeticError):
    """An output is not finite and must be discarded."""


class Notice(_Message, UserWarning):
    """Something that the caller should know, though the work goes on."""


class InputNotice(Notice):
    """An input left something open, and this is how it was read."""


class GeometryNotice(Notice):
    """The views do not cover all that was asked for. Any run on the same views says the same."""


class ResultNotice(Notice):
    """The data do not determine part of the result, or determine it poorly."""


def warn(notice: Warning | str) -> None:
    """Give a warning, placed at the line that called dpt."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("dpt", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(notice, stacklevel=level)
