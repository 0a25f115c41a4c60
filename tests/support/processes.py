"""Running Python in a new process, for what depends on how a process starts or ends."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_TESTS = Path(__file__).parents[1]


def run_python(*parts, **environment):
    """Run pieces of code, each indented as it likes, that can import `support`."""
    paths = [str(_TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | {k: str(v) for k, v in environment.items()}
    )
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
