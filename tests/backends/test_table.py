"""The table is complete, its offers are pinned, and choices give their reasons."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import dpt
from dpt.backends import Backend, Coverage, Formula, Precision, chain, coverage
from dpt.backends._declared import ROWS
from dpt.backends._table import check_complete, choose
from dpt.cli import main
from dpt.contracts import ContractError


@pytest.mark.parametrize("formula", Formula)
def test_every_pair_has_an_answer_and_the_reference_specifies_it(formula):
    for backend in Backend:
        cell = coverage(backend, formula)
        assert bool(cell.numerics) if cell.served else bool(cell.note)
    assert coverage(Backend.REFERENCE, formula).served


@pytest.mark.parametrize("formula", Formula)
@pytest.mark.parametrize("precision", Precision)
def test_offers_are_the_served_kernel_back_ends_fastest_first(formula, precision):
    served = [
        name
        for name in ("cuda", "fourier", "simd", "portable")
        if precision in coverage(name, formula).precisions
    ]
    assert list(chain(formula, precision)) == served


def test_the_projector_promises_the_contracts_tolerances_everywhere():
    for backend in set(Backend) - {Backend.FOURIER}:
        assert coverage(backend, Formula.PROJECTION).tolerance == {"exact": 1e-11, "fast": 1e-4}
    assert chain("projection", "float32") == (Backend.CUDA, Backend.SIMD, Backend.PORTABLE)
    assert not coverage("cuda", "projection_volume_vjp").reproducible


def test_an_undeclared_cell_or_an_unbacked_offer_fails():
    row = ROWS[Formula.PROJECTION]
    without = {backend: cell for backend, cell in row.cells.items() if backend is not Backend.SIMD}
    with pytest.raises(LookupError, match="projection on simd is not declared"):
        check_complete(ROWS | {Formula.PROJECTION: replace(row, cells=without)})
    with pytest.raises(LookupError, match="offered to simd"):
        check_complete(ROWS | {Formula.PROJECTION: replace(row, cells=without | {Backend.SIMD: Coverage()})})


def test_a_new_back_end_with_no_declared_cells_fails_at_import(tmp_path):
    copy = shutil.copytree(Path(dpt.__file__).parent, tmp_path / "dpt", ignore=shutil.ignore_patterns("data"))
    names = copy / "backends" / "_names.py"
    names.write_text(names.read_text().replace('    SIMD = "simd"', '    METAL = "metal"\n    SIMD = "simd"'))
    run = subprocess.run(
        [sys.executable, "-c", "import dpt.backends"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "LookupError: the coverage of projection on metal is not declared" in run.stderr


def test_a_decline_passes_the_offer_on_but_never_across_devices():
    def limits(backend):
        return None if backend is Backend.PORTABLE else "too large"

    choice = choose([Formula.PROJECTION], "float32", on_cuda=False, limits=limits)
    assert (choice.backend, choice.declined[Backend.SIMD]) == (Backend.PORTABLE, "too large")
    with pytest.raises(ContractError, match="'cuda' declines: too large"):
        choose([Formula.PROJECTION], "float32", on_cuda=True, limits=limits)
    with pytest.raises(ContractError, match="'simd' declines: too large"):
        choose([Formula.PROJECTION], "float32", on_cuda=False, limits=limits, forced="simd")


def test_the_table_is_read_without_warp():
    code = "import sys, dpt.backends as b; b.chain('projection', 'float32'); sys.exit('warp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_command_lists_every_formula(capsys):
    assert main(["backends"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert first_words >= set(Formula)
