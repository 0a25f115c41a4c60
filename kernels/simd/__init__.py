"""The C++ of the simd back end, which Warp's own Clang compiles for the machine that it runs on."""

from pathlib import Path

import warp as wp


def simd_options(*headers: str, **constants: float) -> dict[str, object]:
    """Return `module_options` that put vectors.h and `headers` ahead of a kernel's native snippets.

    Each of `constants` becomes a `constexpr` in the namespace `dpt`, so that Python and C++ share one value.
    The text itself is passed, so Warp's cache follows edits and does not depend on where dpt is installed.
    """
    folder = Path(__file__).parent
    lines = [f"namespace dpt {{ constexpr auto {name} = {value!r}; }}" for name, value in constants.items()]
    lines += [(folder / name).read_text(encoding="utf-8") for name in ("vectors.h", *headers)]
    return {
        "enable_backward": False,
        "optimization_level": 3,
        "extra_build_options": wp.ModuleBuildOptions(extra_cpu_preamble="\n".join(lines)),
    }
