"""A `cuda:0` for Warp that executes the real PTX on the CPU. It needs gcc.

NVRTC compiles each kernel as it would for a card, `translate` turns the PTX into C, and `driver` stands in
for the CUDA half of Warp's native library. It is stricter than a card:

- Every access is checked against its allocation, and device pointers are invalid on the host.
- New memory is filled with 0xff, which is NaN as a float.
- Blocks and threads run in a random order, and an unsynchronised read of shared memory is an error.
- Work on a non-blocking stream runs as late as it may.

It cannot show times, weak memory ordering or torch's own CUDA code. To use it, call `install()` before Warp
starts, or run `pytest --emulate-cuda` or `python -m support.emulator SCRIPT`.
"""

from warp._src import context

from support.emulator.driver import Driver, Library

# The installed driver, or None.
driver = None


def install(**card):
    """Give Warp the emulated card. `card` holds the arguments of `Driver`."""
    global driver
    assert context.runtime is None, "the emulator must be installed before Warp starts"
    driver = Driver(**card)
    load_dll = context.Runtime.load_dll

    def load_with_driver(runtime, path):
        library = load_dll(runtime, path)
        return Library(library, driver) if path.endswith("warp.so") else library

    context.Runtime.load_dll = load_with_driver
    return driver
