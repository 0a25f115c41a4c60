"""`dpt backends`: the coverage table, and what this machine would choose."""

import argparse

from dpt.cli._parsers import Commands, add_command


def add_parser(commands: Commands) -> None:
    add_command(
        commands, "backends", "list the back ends and what this machine would choose", _run, "dpt backends"
    )


def _run(arguments: argparse.Namespace) -> None:
    from dpt import get_num_threads
    from dpt._runtime.devices import resolve_device
    from dpt.backends import Backend, Coverage, Formula, coverage
    from dpt.backends._table import choose

    def describe(cell: Coverage) -> str:
        bits = "/".join(precision.removeprefix("float") for precision in cell.precisions)
        mark = "" if cell.reproducible else "*"
        return f"{bits} {'/'.join(cell.numerics)}{mark}" if cell.served else "absent"

    device = resolve_device()
    rows = [["formula", *Backend, "chosen here"]]
    declined: dict[Backend, str] = {}
    for formula in Formula:
        cells = [coverage(backend, formula) for backend in Backend]
        served = next(cell for cell in cells if cell.served)
        choice = choose([formula], served.precisions[0], on_cuda=device.is_cuda, numerics=served.numerics[0])
        declined |= choice.declined
        rows.append([formula, *map(describe, cells), choice.backend])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())
    print("\nCells give the bits of storage and the numerics. * The last bits may differ between runs.")
    print(f"This machine: {device} ({device.name}), {get_num_threads()} CPU threads.")
    for backend, reason in declined.items():
        print(f"{backend} declines: {reason}.")
