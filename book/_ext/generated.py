"""Pages written from the code: `{{ NAME }}` alone on a line becomes the Markdown that NAME returns."""

import argparse
import importlib
import inspect
import os
import re

import dpt
from dpt._limits import Limit
from dpt.backends import Backend, Formula, chain, coverage
from dpt.backends._declared import ROWS
from dpt.cli import _parser


def _cell(cell):
    if not cell.served:
        return f"absent: {cell.note}"
    bits = "/".join(precision.removeprefix("float") for precision in cell.precisions)
    tolerances = ", ".join(f"{numerics} {error:g}" for numerics, error in cell.tolerance.items())
    return "; ".join(
        filter(None, (f"FP{bits}", tolerances, not cell.reproducible and "bits may vary", cell.note))
    )


def backends():
    """A row for each formula and each promise, since most back ends promise the same."""
    rows = [["Formula", "Back ends", "Promise"], ["---"] * 3]
    for formula in Formula:
        parts = " and ".join(f"`{part}`" for part in ROWS[formula].composed_of)
        title = f"`{formula}`" + (f", composed with {parts}" if parts else "")
        offers = chain(formula, coverage(Backend.REFERENCE, formula).precisions[0])
        promises = {}
        for backend in dict.fromkeys((*offers, *Backend)):
            promises.setdefault(_cell(coverage(backend, formula)), []).append(backend)
        for index, (text, names) in enumerate(promises.items()):
            rows.append(["" if index else title, ", ".join(names), text])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def limits():
    rows = [f"| {limit.scope} | {limit.most:,} {limit.things} |" for limit in Limit]
    return "\n".join(["| Input | At most |", "|---|---|", *rows])


def commands():
    os.environ["COLUMNS"] = "96"
    choices = next(
        action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)
    ).choices
    return "\n".join(
        f"## dpt {name}\n\n```text\n{parser.format_help()}```\n" for name, parser in choices.items()
    )


def api():
    lines = []
    for name in ("dpt", *(f"dpt.{module}" for module in dpt._MODULES)):
        module = importlib.import_module(name)
        lines += [f"## {name}", "", module.__doc__.splitlines()[0], "", "```{eval-rst}"]
        for member in module.__all__:
            value = getattr(module, member)
            if inspect.isclass(value):
                lines += [f".. autoclass:: {name}.{member}", "   :members:"]
                lines += ["   :inherited-members: Module, BaseException, str, tuple, Enum, ReprEnum, StrEnum"]
                if issubclass(value, str):
                    lines.append("   :undoc-members:")
            elif inspect.isfunction(value):
                lines += [f".. autofunction:: {name}.{member}"]
            else:
                lines += [
                    f".. py:data:: {name}.{member}",
                    "",
                    f"   ``{re.sub(r'[a-z_.]+[.]', '', str(value))}``",
                ]
            lines.append("")
        lines += ["```", ""]
    return "\n".join(lines)


def _fill(app, page, source):
    writers = {"api": api, "backends": backends, "commands": commands, "limits": limits}
    source[0] = re.sub(r"^\{\{ (\w+) \}\}$", lambda match: writers[match[1]](), source[0], flags=re.MULTILINE)


def setup(app):
    app.connect("source-read", _fill)
