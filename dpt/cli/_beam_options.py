"""The flags that describe a tube's spectrum, a detector, and what stands in the beam."""

import argparse
import math
from functools import cache
from typing import TYPE_CHECKING, Any

from dpt.cli._messages import flag_of
from dpt.cli._parsers import add_flag, add_flags
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt import Instrument, Spectrum
    from dpt.spectral import Material


def _filter(text: str) -> tuple[str, float]:
    material, _, thickness = text.rpartition(":")
    try:
        if material:
            return material, float(thickness)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a material and its mm, such as Al:2.5")


def _add_model_options(group: argparse._ArgumentGroup, filter_flag: str) -> None:
    """Add the flags that simulating scatter and correcting for it share."""
    source = group.add_mutually_exclusive_group()
    add_flag(source, "--kvp KV", "the peak voltage of a tungsten tube")
    add_flag(source, "--spectrum FILE", "two columns: keV, and photons per pixel")
    add_flag(
        group,
        f"{filter_flag} MATERIAL:MM",
        "all that the tube's beam passes through; repeat it for several (default: Al:2.5)",
        type=_filter,
        action="append",
    )
    add_flag(group, "--detector {integrating,counting}", "default: integrating")
    add_flag(
        group,
        "--collimator MM...",
        "the field's width and height on the detector, and optionally its centre's offsets along them "
        "(default: just the detector)",
    )
    add_flag(
        group,
        "--grid-transmission PRIMARY SCATTER",
        "the shares that an anti-scatter grid passes, such as 0.7 0.15 (default: no grid)",
    )


def add_beam_options(parser: argparse.ArgumentParser) -> None:
    group = add_flags(
        parser,
        "beam",
        {
            "--scatter": "add the photons that scatter in the volume, by Monte Carlo",
            "--photons COUNT": "per pixel in the open beam (default: 100000, or the file's)",
            "--seed N": "adds quantum noise, the same for the same seed",
            "--signal": "write what the detector records, in keV or photons, to .tif or .npy",
        },
        "Without --kvp or --spectrum the beam is 70 keV. These flags need the extra 'spectral', and with\n"
        "them optical depth is -log(signal / open beam).",
    )
    parser.set_defaults(signal=None)
    _add_model_options(group, "--filter")
    group.add_argument(
        "--instrument",
        nargs="+",
        action="append",
        metavar=("MESH MATERIAL", "POSE"),
        help="a closed .stl, .obj or .ply in the volume's frame; its material, such as steel or TiO2:4.2 "
        "(with g/cm3); and optionally a file of poses that move it there. Repeat it for several",
    )
    add_flag(group, "--mesh-unit MM", "the length of the meshes' unit (default: 1)")


def add_scatter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "spectrum and scatter",
        "With --auto or --units hu, a spectrum makes the values those at its mean detected energy.\n"
        "These flags need the extra 'spectral'.",
    )
    add_flag(
        group,
        "--scatter",
        "remove scatter, simulated by Monte Carlo in a first reconstruction; needs --kvp or --spectrum, "
        "and writes a slice before and after beside the output",
    )
    # In this command --filter is that of the back projection.
    _add_model_options(group, "--tube-filter")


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


def _read_spectrum(
    arguments: argparse.Namespace, filter_name: str, photons: float | None
) -> "Spectrum | None":
    from dpt import Spectrum
    from dpt.io import load_spectrum

    filters = getattr(arguments, filter_name)
    if arguments.kvp is not None:
        given = {"filters": filters, "photons": photons}
        return Spectrum.from_tube(
            arguments.kvp, **{k: value for k, value in given.items() if value is not None}
        )
    if filters:
        raise ContractError(f"{flag_of(filter_name)} has a meaning only with --kvp")
    return load_spectrum(arguments.spectrum, photons=photons) if arguments.spectrum else None


def spectrum_from(arguments: argparse.Namespace) -> "Spectrum | None":
    """Return the spectrum that the flags describe, or None for a single energy."""
    from dpt import Spectrum

    if (spectrum := _read_spectrum(arguments, "filter", arguments.photons)) is not None:
        return spectrum
    for name in ("photons", "seed", "detector", "signal"):
        if getattr(arguments, name) is not None:
            raise ContractError(f"--{name} has a meaning only with --kvp or --spectrum")
    # With the energy at which CT numbers are read, the primary beam gives the plain image.
    simulated = ("scatter", "collimator", "grid_transmission", "instrument")
    return Spectrum(70.0, 1e5) if any(getattr(arguments, name) for name in simulated) else None


def _read_material(text: str) -> "Material":
    from dpt.spectral import Material

    name, has_density, density = text.partition(":")
    try:
        g_cm3 = float(density) if has_density else None
    except ValueError:
        raise ContractError(f"{text!r} is not a material and its g/cm3, such as TiO2:4.2") from None
    try:
        return Material(name, g_cm3)
    except ContractError as error:
        raise ContractError(str(error).replace("Material a density_g_cm3", f"it as {name}:G_CM3")) from None


def instruments_from(arguments: argparse.Namespace, views: int) -> "list[Instrument]":
    """Read the meshes, and their poses for so many views. A file that is named twice is read once."""
    import dpt.io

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
    from dpt.transport import Collimator

    field = arguments.collimator
    if field and len(field) not in (2, 4):
        raise ContractError(
            f"--collimator takes a width and a height in mm, and optionally two offsets; it has {len(field)} "
            f"number{'s' * (len(field) > 1)}"
        )
    return {
        "detector": arguments.detector or "integrating",
        "collimator": field and Collimator(field[0], field[1], field[2:] or (0, 0)),
        "grid_transmission": arguments.grid_transmission or (1.0, 1.0),
    }
