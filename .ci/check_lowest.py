"""Run the demo and the file tests with the lowest versions that pyproject.toml allows.

The argument is the folder for a virtual environment, which is made afresh.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What the file tests need beyond a plain install. Their versions are those of the test group.
TEST_TOOLS = ("hypothesis", "pytest", "simpleitk")


def pin_lowest(requirement):
    bound = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if bound is None:
        sys.exit(f"check_lowest: {requirement!r} has no lower bound; give it one in pyproject.toml")
    return f"{bound[1]}=={bound[2]}"


def run(program, *arguments):
    if subprocess.run([environment / "bin" / program, *arguments], cwd=ROOT, check=False).returncode:
        sys.exit(f"check_lowest: {program} failed with {' '.join(lowest)}")


settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
project = settings["project"]
# The spectrum files' tests use SpekPy.
lowest = [pin_lowest(line) for line in project["dependencies"] + project["optional-dependencies"]["spectral"]]
tools = [line for line in settings["dependency-groups"]["test"] if str(line).split("==")[0] in TEST_TOOLS]

environment = Path(sys.argv[1]).resolve()
venv.create(environment, clear=True, with_pip=True)
run("pip", "install", "--quiet", "--no-compile", *lowest, *tools, "--editable", ".")
with tempfile.TemporaryDirectory() as scratch:
    run("dpt", "demo", "-o", Path(scratch, "out"))
run("pytest", "-q", "tests/io")
print(f"the demo and the file tests pass with {' '.join(lowest)}")
