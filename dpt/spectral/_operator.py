"""The spectral operator and its VJP, over caller-owned buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import warp as wp

from dpt._arguments import MAX_ELEMENTS, instance_of, whole_number
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike
from dpt._runtime.operators import OperatorWorkspace, Where
from dpt.backends import Backend, Formula
from dpt.kernels.spectral import SIMD_MATERIALS
from dpt.spectral._engines import ENGINES
from dpt.spectral._spec import SpectralSpec


class SpectralWorkspace(OperatorWorkspace):
    """Made by `prepare_spectral`.

    Attributes:
        pixels: The pixels of all views together.
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _ENGINES, _FORMULAS = ENGINES, (Formula.SPECTRAL, Formula.SPECTRAL_VJP)
    _FAULTS = ("the spectral signal or its gradient is not finite",)

    def __init__(self, pixels: int, spec: SpectralSpec, where: Where) -> None:
        self._materials = len(instance_of("spec", spec, SpectralSpec).mass_attenuation)
        self.pixels = whole_number("pixels", pixels, most=MAX_ELEMENTS // self._materials)
        super().__init__(spec, self.pixels, where)

    def _decline(self, backend: Backend) -> str | None:
        if backend is Backend.SIMD and self._materials > SIMD_MATERIALS:
            return f"it takes at most {SIMD_MATERIALS} materials, not {self._materials}"
        return None

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        (paths, photons), dtype, spec = inputs, self.dtype, self.spec
        return [
            Buffer("paths", paths, dtype, [(self._materials * self.pixels,)], "active_paths", spec.signed),
            Buffer("photons", photons, dtype, [(len(spec.energies_kev),)], "active_photons", spec.signed),
        ]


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
    return SpectralWorkspace(pixels, spec, (device, stream, backend))


def expected_signal(
    paths: wp.array,
    photons: wp.array,
    *,
    workspace: SpectralWorkspace,
    out_signal: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write the mean signal of each pixel: the sum over energies of `photons * response * exp(-depth)`.

    An energy's depth is the sum over materials of mass attenuation times path. The response is the energy
    in keV for an integrating detector, and 1 for a counting one. Scatter is not modelled.

    Args:
        paths: (M * pixels,), material after material: the projections of their densities, in mm g/cm^3.
            The slice for one material can be the projector's `out_L`, also on a tape.
        photons: (E,), the photons per pixel in the open beam.
        workspace: From `prepare_spectral`.
        out_signal: (pixels,), in keV or photons.
        stream: None, or the workspace's stream.
        tape: Records one step that adds into the `.grad` of the active inputs.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    instance_of("workspace", workspace, SpectralWorkspace)
    workspace._apply((paths, photons), out_signal, stream, tape, validate)


def spectral_vjp(
    paths: wp.array,
    photons: wp.array,
    *,
    adj_signal: wp.array,
    workspace: SpectralWorkspace,
    out_paths: wp.array | None = None,
    out_photons: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the cotangents of `expected_signal`'s inputs. The other arguments are those of that call.

    Args:
        adj_signal: The cotangent of the signal, (pixels,).
        out_paths: (M * pixels,). The slice for one material is the projector's `adj_L`.
        out_photons: (E,), summed over the pixels in a fixed order.
        accumulate: Whether to add to the outputs.
    """
    instance_of("workspace", workspace, SpectralWorkspace)._refuse_tape("spectral_vjp")
    outs = {"out_paths": out_paths, "out_photons": out_photons}
    workspace._pull_back((paths, photons), adj_signal, outs, stream, validate, accumulate)
