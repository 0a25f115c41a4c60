import pytest
from support.command_line import fail, succeed
from support.devices import DEVICES

from dpt import _self_check, cli
from dpt.backends import Backend, Formula


def test_every_formula_has_a_trial():
    assert set(_self_check._TRIALS) == set(Formula)


@pytest.mark.parametrize("device", DEVICES)
def test_every_formula_passes_here(capsys, device):
    out, _ = succeed(capsys, "backends", "--check", "--device", device)
    passed = {line.split()[0] for line in out.splitlines() if line.endswith("passed")}
    assert passed == set(Formula) and "FAILED" not in out
    variants = {tuple(line.split()[1:4]) for line in out.splitlines() if line.startswith("ray_volume_vjp")}
    assert {variant[2] for variant in variants} == {"joseph", "midpoint", "cell_gauss"}
    assert {variant[:2] for variant in variants} == {("fast", "float32"), ("exact", "float64")}


def test_a_named_formula_is_tried_with_every_rule_in_both_numerics(capsys):
    out, _ = succeed(capsys, "backends", "--check", "projection", "--device", "cpu")
    assert len({tuple(line.split()[1:5]) for line in out.splitlines() if line.endswith("passed")}) == 12


def off_by_a_thousandth(on):
    return lambda: [1.001 if on.backend is Backend.SIMD else 1]


def crashes(on):
    return lambda: [1 / (on.backend is not Backend.SIMD)]


@pytest.mark.parametrize(
    ("trial", "words"), [(off_by_a_thousandth, "1.0e-03"), (crashes, "division by zero"), (None, "no trial")]
)
def test_a_wrong_result_a_crash_or_a_missing_trial_fails_the_check(capsys, monkeypatch, trial, words):
    monkeypatch.setitem(_self_check._TRIALS, Formula.TV_STEP, trial)
    if trial is None:
        del _self_check._TRIALS[Formula.TV_STEP]
    assert cli.main(["backends", "--check", "tv_step", "transmission", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("tv_step") and "FAILED" in line and words in line for line in lines)
    assert any(line.startswith("transmission") and line.endswith("passed") for line in lines)


def test_an_unknown_formula_is_named(capsys):
    assert "'fbp'" in fail(capsys, "backends", "--check", "fbp")
