"""What a spectral call needs ahead of time."""

from __future__ import annotations

import warp as wp

from dpt._arguments import MAX_ELEMENTS, instance_of, whole_number
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula
from dpt.backends._table import choose
from dpt.spectral._engines import ENGINES
from dpt.spectral._spec import SpectralSpec


class SpectralWorkspace(Workspace):
    """Made by `prepare_spectral`.

    Attributes:
        pixels: The pixels of all views together.
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _FAULTS = ("the spectral signal or its gradient is not finite",)

    def __init__(
        self, pixels: int, spec: SpectralSpec, device: wp.Device, stream: wp.Stream | None, choice: Choice
    ) -> None:
        super().__init__(device, stream, choice)
        self.pixels, self.spec, self.dtype = pixels, spec, STORAGE[spec.precision]
        self._engine = ENGINES[choice.backend](pixels, spec, self._run, self._scratch)


def prepare_spectral(
    pixels: int,
    spec: SpectralSpec,
    *,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> SpectralWorkspace:
    """Choose a back end, load its kernels and allocate all that later calls need.

    The workspace holds the E x M attenuation table and, for active photons, 512 KiB of partial sums.
    Nothing in it depends on the number of pixels.

    Args:
        pixels: The pixels of all views together.
        spec: What to compute.
        device: By default CUDA when present, else the CPU.
        stream: The CUDA stream for all calls; by default the device's current one.
        backend: Forces a back end, and raises `ContractError` if it declines.
    """
    instance_of("spec", spec, SpectralSpec)
    materials = len(spec.mass_attenuation)
    pixels = whole_number("pixels", pixels, most=MAX_ELEMENTS // materials)
    resolved = resolve_device(device, stream, backend)

    def limits(offer: Backend) -> str | None:
        most = ENGINES[offer].MAX_MATERIALS
        return f"it takes at most {most} materials, not {materials}" if materials > most else None

    choice = choose(
        (Formula.SPECTRAL, Formula.SPECTRAL_VJP),
        spec.precision,
        on_cuda=resolved.is_cuda,
        numerics=spec.numerics,
        forced=backend,
        limits=limits,
    )
    return SpectralWorkspace(pixels, spec, resolved, stream, choice)
