"""Building machine.c and translated modules with gcc, and running their kernels."""

import ctypes
import hashlib
import os
import subprocess
import threading
from collections import Counter
from pathlib import Path

import warp as wp

from support.emulator.instructions import SITES, identifier
from support.emulator.translate import translate

DEVICE, OFFSET_BITS, ALLOCATIONS, SHARED_BYTES = 1 << 62, 36, 1 << 22, 1 << 16
COUNTERS = ["instructions", "fp64_instructions", "barriers"]
COUNTERS += [f"{kind}_{unit}" for unit in ("requests", "sectors") for kind in ("load", "store", "atomic")]

_FOLDER = Path(__file__).parent
_CONSTANTS = {"OFFSET_BITS": OFFSET_BITS, "ALLOCATIONS": ALLOCATIONS, "SHARED_BYTES": SHARED_BYTES}
_CONSTANTS |= {"SITES": SITES, "COUNTERS": len(COUNTERS)}
_CONSTANTS |= {name.upper(): index for index, name in enumerate(COUNTERS)}
_FLAGS = ["-O1", "-fexpensive-optimizations", "-march=native", "-ffp-contract=fast", "-fno-math-errno"]
_FLAGS += ["-fwrapv", "-fno-strict-aliasing", "-fcf-protection=none", "-w", "-shared", "-fPIC"]
_FLAGS += [f"-D{name}={value}" for name, value in _CONSTANTS.items()]


def _build(source, mode=ctypes.DEFAULT_MODE):
    key = hashlib.sha256(f"{source}{_FLAGS}{(_FOLDER / 'machine.h').read_text()}".encode()).hexdigest()
    library = Path(wp.config.kernel_cache_dir, "emulator", f"{key[:24]}.so")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["gcc", *_FLAGS, f"-I{_FOLDER}", "-xc", "-", "-o", draft, "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(library)
    return ctypes.CDLL(library, mode)


class Machine:
    """The emulated card's memory and processor.

    Attributes:
        counting: Count requests and sectors, which is slow.
        interleaving: Switch threads at random before each access to global memory, to expose races.
        most_blocks: Run only a random sample of each launch's blocks, and scale its counts up.
    """

    def __init__(self):
        self.counting, self.interleaving, self.most_blocks = False, False, None
        self._library = None
        self._numbers = list(range(ALLOCATIONS // 64))[::-1]
        self._memory = {}
        self._lock = threading.Lock()

    def _variable(self, kind, name):
        # Warp has a cache folder only once it has started.
        if self._library is None:
            self._library = _build((_FOLDER / "machine.c").read_text(), ctypes.RTLD_GLOBAL)
            self._library.launch.restype = ctypes.c_char_p
        return kind.in_dll(self._library, name)

    def map(self, host_address, size, owner):
        """Return a device address for host memory, which `owner` keeps alive."""
        number = self._numbers.pop()
        self._variable(ctypes.c_uint64 * 2 * ALLOCATIONS, "allocations")[number][:] = host_address, size
        self._memory[number] = host_address, size, owner
        return DEVICE | number << OFFSET_BITS

    def unmap(self, address):
        """Make an allocation's addresses illegal, and return its size."""
        number = (address - DEVICE) >> OFFSET_BITS
        self._variable(ctypes.c_uint64 * 2 * ALLOCATIONS, "allocations")[number][:] = 0, 0
        # Its number is reused last, so a use after free is caught.
        self._numbers.insert(0, number)
        return self._memory.pop(number)[1]

    def to_host(self, address, size):
        number, offset = divmod(address - DEVICE, 1 << OFFSET_BITS)
        host_address, capacity, _ = self._memory.get(number, (0, -1, None))
        assert offset + size <= capacity, f"illegal copy of {size} bytes at {address:#x}"
        return host_address + offset

    def load(self, ptx):
        """Return each kernel of a module by its name, as (function, parameter sizes, module)."""
        module = translate(ptx)
        self._variable(ctypes.c_int, "watching")
        library = _build(module.source)
        return {name: (library[identifier(name)], sizes, module) for name, sizes in module.kernels.items()}

    def launch(self, kernel, arguments, blocks, threads, dynamic_shared):
        """Run a kernel on buffers of its arguments' bytes. Returns the first fault, or "", and the counts."""
        function, _, module = kernel
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sampled = min(blocks, self.most_blocks or blocks)
        shared = module.shared_bytes + dynamic_shared
        with self._lock:
            counts = self._variable(ctypes.c_uint64 * len(COUNTERS), "counts")
            counts[:] = [0] * len(COUNTERS)
            self._variable(ctypes.c_int, "watching").value = self.counting or self.interleaving
            self._variable(ctypes.c_int, "interleaving").value = self.interleaving
            fault = self._library.launch(
                function, pointers, blocks, sampled, threads, shared, module.cooperative
            )
            address = self._variable(ctypes.c_uint64, "fault_address").value
            scaled = Counter({name: n * blocks // sampled for name, n in zip(COUNTERS, counts, strict=True)})
        return f"{fault.decode()} at {address:#x}" if fault else "", scaled
