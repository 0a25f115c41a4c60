"""Compiling CUDA kernels without a GPU, and reading what they use."""

import re
import subprocess
from importlib.metadata import files

import warp as wp

from dpt._runtime.launcher import CUDA_LANES

ARCHITECTURES = (80, 90)


def _cuobjdump():
    return next(f for f in files("nvidia-cuda-cuobjdump") if f.stem == "cuobjdump").locate()


def compiled_resources(kernel, folder, lanes=CUDA_LANES):
    """Compile a kernel's module for each architecture. Returns REG, STACK, LOCAL... for each function."""
    options = kernel.module.options
    before, options["block_dim"] = options["block_dim"], lanes
    try:
        cubins = wp.compile_aot_module(kernel.module, arch=ARCHITECTURES, module_dir=folder, use_ptx=False)
    finally:
        options["block_dim"] = before
    assert len(cubins) == len(ARCHITECTURES)
    usages = []
    for cubin in cubins:
        report = subprocess.run(
            [_cuobjdump(), "-res-usage", cubin], capture_output=True, text=True, check=True
        )
        lines = [line for line in report.stdout.splitlines() if "REG:" in line]
        assert lines, report.stdout
        usages += [{key: int(n) for key, n in re.findall(r"([A-Z]+):(\d+)", line)} for line in lines]
    return usages
