"""The declared table of back ends. Nothing here touches a device."""

from dpt.backends._names import Backend, Choice, Coverage, Formula, Precision
from dpt.backends._table import chain, coverage

__all__ = ["Backend", "Choice", "Coverage", "Formula", "Precision", "chain", "coverage"]
