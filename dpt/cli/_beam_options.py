"""Reading the flags that describe a tube's spectrum, a detector, and what stands in the beam."""

import argparse
import math
from functools import cache
from typing import Any

import dpt
from dpt import Spectrum
from dpt.cli._messages import flag_of
from dpt.contracts import ContractError
from dpt.io import load_spectrum


def beam_from(arguments: argparse.Namespace, *, has_use: bool) -> dict[str, Any]:
    """Return the keywords of `correct_scan` that describe the beam, or none if the flags give no spectrum.

    Args:
        has_use: Whether a spectrum serves something else than --scatter.
    """
    scatters = arguments.scatter or "scatter" in (arguments.only or ())
    for name in ("kvp", "spectrum", "tube_filter", "detector", "collimator", "grid_transmission"):
        is_tube = name not in ("collimator", "grid_transmission")
        if getattr(arguments, name) is not None and not (scatters or (has_use and is_tube)):
            raise ContractError(
                f"{flag_of(name)} has a meaning only with --scatter{', --auto or --units hu' * is_tube}"
            )
    spectrum = _read_spectrum(arguments, "tube_filter", None)
    if spectrum is None and (scatters or arguments.detector):
        raise ContractError(
            f"--{'scatter' if scatters else 'detector'} needs the tube's spectrum; give --kvp or --spectrum"
        )
    return {} if spectrum is None else {"spectrum": spectrum, **model_from(arguments)}


def _read_spectrum(arguments: argparse.Namespace, filter_name: str, photons: float | None) -> Spectrum | None:
    filters = getattr(arguments, filter_name)
    if arguments.kvp is not None:
        given = {"filters": filters, "photons": photons}
        return Spectrum.from_tube(
            arguments.kvp, **{k: value for k, value in given.items() if value is not None}
        )
    if filters:
        raise ContractError(f"{flag_of(filter_name)} has a meaning only with --kvp")
    return load_spectrum(arguments.spectrum, photons=photons) if arguments.spectrum else None


def spectrum_from(arguments: argparse.Namespace) -> Spectrum | None:
    """Return the spectrum that the flags describe, or None for a single energy."""
    if (spectrum := _read_spectrum(arguments, "filter", arguments.photons)) is not None:
        return spectrum
    for name in ("photons", "seed", "detector", "signal"):
        if getattr(arguments, name) is not None:
            raise ContractError(f"--{name} has a meaning only with --kvp or --spectrum")
    # With the energy at which CT numbers are read, the primary beam gives the plain image.
    simulated = ("scatter", "collimator", "grid_transmission", "instrument")
    return Spectrum(70.0, 1e5) if any(getattr(arguments, name) for name in simulated) else None


def _read_material(text: str) -> "dpt.spectral.Material":
    name, has_density, density = text.partition(":")
    try:
        g_cm3 = float(density) if has_density else None
    except ValueError:
        raise ContractError(f"{text!r} is not a material and its g/cm3, such as TiO2:4.2") from None
    try:
        return dpt.spectral.Material(name, g_cm3)
    except ContractError as error:
        raise ContractError(str(error).replace("Material a density_g_cm3", f"it as {name}:G_CM3")) from None


def instruments_from(arguments: argparse.Namespace, views: int) -> "list[dpt.Instrument]":
    """Read the meshes, and their poses for so many views. A file that is named twice is read once."""
    unit_mm = 1.0 if arguments.mesh_unit is None else arguments.mesh_unit
    if arguments.mesh_unit is not None and not arguments.instrument:
        raise ContractError("--mesh-unit has a meaning only with --instrument")
    if not 0 < unit_mm < math.inf:
        raise ContractError(f"--mesh-unit is {unit_mm:g}; a positive length in mm is needed")
    read_mesh, instruments = cache(dpt.io.load_mesh), []
    for words in arguments.instrument or ():
        if len(words) not in (2, 3):
            raise ContractError(
                "--instrument takes a mesh, a material and optionally a file of poses; it has "
                + repr(" ".join(words))
            )
        mesh, poses = read_mesh(words[0], unit_mm=unit_mm), dpt.io.load_pose(words[2]) if words[2:] else None
        instruments.append(dpt.Instrument(mesh, _read_material(words[1]), poses))
        if views > 1 and (count := instruments[-1].pose.size // 16) not in (1, views):
            raise ContractError(f"{words[2]} has {count} poses; 1 or {views}, one per view, are needed")
    return instruments


def model_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the detector, the collimator and the grid, as the jobs' keywords."""
    field = arguments.collimator
    if field and len(field) not in (2, 4):
        raise ContractError(
            f"--collimator takes a width and a height in mm, and optionally two offsets; it has {len(field)} "
            f"number{'s' * (len(field) > 1)}"
        )
    return {
        "detector": arguments.detector or "integrating",
        "collimator": field and dpt.transport.Collimator(field[0], field[1], field[2:] or (0, 0)),
        "grid_transmission": arguments.grid_transmission or (1.0, 1.0),
    }
