"""The C++ of the simd back end, which Warp's own Clang compiles for the machine that it runs on."""

from pathlib import Path

import warp as wp


def simd_options(*headers: str) -> dict[str, object]:
    """Return `module_options` that put vectors.h and `headers` ahead of a kernel's native snippets.

    The text itself is passed, so Warp's cache follows edits and does not depend on where dpt is installed.
    """
    folder = Path(__file__).parent
    source = "\n".join((folder / name).read_text(encoding="utf-8") for name in ("vectors.h", *headers))
    return {
        "enable_backward": False,
        "optimization_level": 3,
        "extra_build_options": wp.ModuleBuildOptions(extra_cpu_preamble=source),
    }
