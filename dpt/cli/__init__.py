"""The `dpt` command.

`_commands` describes each command, and the module of its name does the work. That module is imported only
once the flags have been parsed, so that `dpt --help` is quick.
"""

import _thread
import argparse
import atexit
import functools
import gc
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module

from dpt import __version__
from dpt._whole_files import change_together
from dpt.cli._commands import COMMANDS
from dpt.cli._messages import describe_failure, printable, with_flags
from dpt.cli._outputs import protect_command_inputs
from dpt.cli._parsers import Parser, add_commands

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dpt", description="Differentiable X-ray imaging.", epilog="example:\n  dpt demo -o out"
    )
    parser.add_argument("--version", action="version", version=f"dpt {__version__}")
    add_commands(parser, COMMANDS)
    return parser


def _say(kind: str, message: object) -> None:
    print(f"dpt: {kind}: {printable(message)}", file=sys.stderr)


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser, and every Warp array has one."""
    if lost.exc_type is KeyboardInterrupt:
        # Raised at once, it would land in this hook and be dropped again.
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(lost)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if argv is None:
        # Imports make many objects and no garbage, and at exit nothing is worth collecting.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    log, handler = logging.getLogger("dpt"), logging.StreamHandler()
    level, hook, arguments = log.level, sys.unraisablehook, argparse.Namespace()
    try:
        sys.unraisablehook = _repeat_lost_interrupt
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        arguments = _parser().parse_args(argv)
        arguments.words = list(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings(), protect_command_inputs(arguments):
            # A loader may give a notice both as a warning and on its result, and it is said once.
            say_once = functools.cache(functools.partial(_say, "notice"))
            warnings.showwarning = lambda message, *_, **__: say_once(with_flags(message, arguments))
            with change_together():
                return import_module(f"dpt.cli._{arguments.command}").run(arguments) or 0
    except Exception as error:
        if (failure := describe_failure(error, arguments)) is None:
            raise
        _say("error", failure)
    except KeyboardInterrupt:
        print("dpt: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        sys.unraisablehook = hook
    return 1
