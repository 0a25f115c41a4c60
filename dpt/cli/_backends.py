"""`dpt backends`: the coverage table, what this machine would choose, and a check of each choice."""

import argparse
import sys
from collections import Counter

from dpt import get_num_threads
from dpt._runtime.devices import resolve_device
from dpt.backends import Backend, Coverage, Formula, coverage
from dpt.backends._table import choose
from dpt.contracts import ContractError


def run(arguments: argparse.Namespace) -> int:
    if arguments.device and arguments.check is None:
        raise ContractError("--device has a meaning only with --check")
    if arguments.check is not None:
        return _check(arguments.check, arguments.device)
    _list()
    return 0


def _check(names: list[str], only: str | None) -> int:
    """Print a line for each trial as it ends. Returns 1 if any failed."""
    from dpt._self_check import check_formula, compile_projector, find_devices

    if unknown := set(names) - set(Formula):
        raise ContractError(f"--check names {min(unknown)!r}; `dpt backends` lists the formulas")
    devices = [str(resolve_device(only))] if only else find_devices()
    print("The first run compiles each kernel. Errors are shares of the reference's largest value.\n")
    print(f"{'formula':<29}{'variant':<26}{'back end':<10}{'device':<8}{'error':>8}{'allowed':>9}{'ms':>9}")
    sys.stdout.flush()
    if not names:
        compile_projector(devices)
    verdicts: Counter[str] = Counter()
    for formula in map(Formula, names or Formula):
        for one in check_formula(formula, devices, thorough=bool(names)):
            is_missing = isinstance(one.fault, ImportError)
            verdict = "skipped" if is_missing else "passed" if one.error <= one.allowed else "FAILED"
            verdicts[verdict] += 1
            numbers = f"{one.error:>8.1e}{one.allowed:>9.1e}{1e3 * one.seconds:>9.2f}"
            cause = f": {' '.join(str(one.fault).split())[:300]}" if one.fault else ""
            where = f"{' '.join(one.variant):<26}{one.backend:<10}{one.device:<8}"
            print(f"{formula:<29}{where}{numbers}  {verdict}{cause}", flush=True)
    print(
        f"\n{', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())} on {', '.join(devices)}."
    )
    return int("FAILED" in verdicts)


def _list() -> None:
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
