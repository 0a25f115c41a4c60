"""The C++ of the simd back end, which Warp's own Clang compiles for the machine that it runs on."""

import inspect
import linecache
from collections.abc import Callable
from pathlib import Path

import warp as wp

# Each worker's memory for a state that is too large for the stacks of some threads.
SCRATCH_BYTES = 3 * 2**20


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


def simd_kernel(statement: str, options: dict[str, object]) -> Callable[[Callable], wp.Kernel]:
    """Return a decorator that turns a signature into a kernel for `Launcher.workers`, whose body is C++.

    Besides the signature's arguments, `statement` can use `worker` and `ticket`. The signature may be the
    function of a Warp kernel. That gives its twin for `Launcher.each`, in which `first` is named `count`.
    """

    def define(signature: Callable) -> wp.Kernel:
        name, types = signature.__name__, inspect.get_annotations(signature)
        types = {"count" if key == "first" else key: kind for key, kind in types.items()}
        types = {"worker": int, "ticket": wp.array[wp.int64], **types}
        names = ", ".join(list(types)[:-1])
        source = f"def native({names}): ...\ndef {name}({names}):\n    native({names})\n"
        # Warp compiles a function from its text, which it finds as a traceback would.
        path, scope = f"<{name}>", {"__name__": signature.__module__}
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), scope)
        scope["native"].__annotations__ = scope[name].__annotations__ = types
        scope["native"] = wp.func_native(statement)(scope["native"])
        return wp.kernel(scope[name], module="unique", module_options=options)

    return define
