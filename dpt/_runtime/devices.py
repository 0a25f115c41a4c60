"""Choosing a device, and saying why CUDA cannot be used where it cannot."""

import warnings
from functools import cache

import psutil
import warp as wp
from warp._src import context

from dpt._runtime.quotas import memory_left_in_quota
from dpt._runtime.startup import forked_after_start, hide_native_messages
from dpt._runtime.startup import start_warp as start_warp
from dpt.backends import Backend
from dpt.contracts import ContractError, Notice

DeviceLike = wp.Device | str | None

# The first release of NVIDIA's driver for each major version of CUDA that Warp is built with.
_FIRST_DRIVERS = {12: "R525", 13: "R580"}


def active_tape() -> wp.Tape | None:
    """Return the tape whose `with` block is open. Warp has no public way to ask."""
    return context.runtime.tape if context.runtime is not None else None


def resolve_device(
    device: DeviceLike = None, stream: wp.Stream | None = None, backend: Backend | str | None = None
) -> wp.Device:
    """Return the device named; else the stream's; else the CPU for a CPU back end; else CUDA if it works."""
    start_warp()
    if stream is not None and not isinstance(stream, wp.Stream):
        raise ContractError(f"stream is a {type(stream).__name__}; a wp.Stream or None is needed")
    if device is None:
        device = stream.device if stream is not None else _default_device(backend)
    try:
        resolved = wp.get_device(device)
    except (ValueError, RuntimeError, TypeError):
        present = ", ".join(str(known) for known in wp.get_devices())
        cause = _driver_obstacle() if str(device).startswith("cuda") else None
        raise ContractError(f"device is {device!r}; {cause or f'this machine has {present}'}") from None
    if resolved.is_cuda and (cause := _card_obstacle(resolved)):
        raise ContractError(f"{resolved} cannot be used: {cause}")
    if resolved.is_cuda and wp.get_cuda_device_count() > 1:
        # Warp would leave the card that it used last current, for torch and the caller too.
        resolved.runtime.core.wp_cuda_set_context_restore_policy(True)
    if stream is not None and stream.device != resolved:
        raise ContractError(f"stream is on {stream.device}; a stream on {resolved} is needed")
    return resolved


def free_memory(device: wp.Device) -> int:
    """Return the bytes that can still be allocated on a device."""
    if device.is_cpu:
        return int(min(psutil.virtual_memory().available, memory_left_in_quota()))
    # Warp's pool keeps freed memory, and counts it as used, until the host waits for the device.
    wp.synchronize_device(device)
    return device.free_memory


def _default_device(backend: Backend | str | None) -> str:
    if backend not in (None, Backend.CUDA):
        return "cpu"
    if not wp.is_cuda_available():
        cause = _driver_obstacle()
    else:
        # Asking for the current card starts CUDA, which a forked child cannot do.
        cause = _card_obstacle(wp.get_device("cuda:0" if forked_after_start() else "cuda"))
        if cause is None:
            return "cuda"
    if cause is not None:
        if backend is not None:
            raise ContractError(f"the cuda back end cannot be used: {cause}")
        # The filters show a warning from one place once, and this is the place for every job.
        warnings.warn(Notice(f"running on the CPU, because {cause}"), stacklevel=1)
    return "cpu"


def _card_obstacle(card: wp.Device) -> str | None:
    if forked_after_start():
        return "CUDA does not work in a forked process; start workers with the 'spawn' method to use it"
    oldest = min(wp.get_cuda_supported_archs())
    if card.arch < oldest:
        return (
            f"the {card.name} has compute capability {card.arch / 10}, and Warp needs {oldest / 10} or later"
        )
    return None


@cache
def _driver_obstacle() -> str | None:
    """Return what is wrong with an NVIDIA driver that is installed, but too old for Warp."""
    runtime = wp.get_device("cpu").runtime
    if not runtime.is_cuda_enabled:
        return None
    with hide_native_messages():
        installed = runtime.core.wp_cuda_driver_version() // 1000
    needed = runtime.min_driver_version[0]
    if not 0 < installed < needed:
        return None
    return (
        f"the NVIDIA driver supports CUDA {installed}, and Warp needs CUDA {needed}; "
        f"install driver {_FIRST_DRIVERS.get(needed, 'for it')} or later"
    )
