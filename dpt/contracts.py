"""The two errors that dpt raises on purpose."""

__all__ = ["ContractError", "NumericalError"]


class ContractError(ValueError):
    """The caller broke a rule. The message names the argument, what it was and what is needed."""


class NumericalError(ArithmeticError):
    """An output is not finite and must be discarded."""
