"""What is public stays. After adding to it on purpose, run this file to rewrite the list."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import dpt
from dpt.cli import _parser

PINNED = Path(__file__).with_name("public_interface.txt")


def signature(function):
    """The parameters and their defaults, without annotations."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    for parameter in found.parameters.values():
        # A typed dictionary holds the names that `**keywords` takes.
        if keywords := re.search(r"Unpack\[(?:.*\.)?(\w+)\]", str(parameter.annotation)):
            text += f" taking {', '.join(function.__globals__[keywords[1]].__annotations__)}"
    return text


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    # Only `prepare_*` makes workspaces, so their constructors are private.
    built_by_users = not issubclass(kind, Exception) and not name.endswith("Workspace")
    yield name + (signature(kind.__init__) if built_by_users else "")
    members = (
        {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    )
    for base in reversed(kind.__mro__):
        members |= vars(base) if base.__module__.startswith("dpt.") else {}
    for member in sorted(member for member in members if not member.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) and callable(value) else "")


def python_lines():
    for module in ("dpt", *(f"dpt.{name}" for name in dpt._MODULES)):
        loaded = importlib.import_module(module)
        for member in sorted(loaded.__all__):
            name, value = f"{module}.{member}", getattr(loaded, member)
            if inspect.isclass(value):
                yield from class_lines(name, value)
            else:
                yield name + (signature(value) if inspect.isfunction(value) else "")


def command_lines():
    commands = next(action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in sorted(commands.choices.items()):
        for action in parser._actions:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"dpt {command} {'/'.join(action.option_strings) or action.metavar or action.dest}{choices}"


def test_names_arguments_and_flags_are_those_pinned():
    assert [*python_lines(), *command_lines()] == PINNED.read_text().splitlines()


def test_every_other_module_is_private():
    found = {module.name for module in pkgutil.iter_modules(dpt.__path__) if not module.name.startswith("_")}
    assert found - {"cli", "kernels"} == set(dpt._MODULES)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in (*python_lines(), *command_lines())))
