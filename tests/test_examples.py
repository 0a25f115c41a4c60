"""The examples and the README's code run, and pass their own checks."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_passes_its_own_check(script, monkeypatch, tmp_path):
    assert re.search(r"^\s*assert ", script.read_text(), re.MULTILINE), "an example must check its result"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert not list(tmp_path.iterdir())


def test_the_readmes_code_finds_the_pose():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)), names)
    assert names["found"].trusted
    assert names["found"].pose == pytest.approx(names["moved"], abs=0.1)
