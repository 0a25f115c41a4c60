"""The flags that describe a tube's spectrum, a detector, and what stands in the beam."""

import argparse
from typing import TYPE_CHECKING, Any

from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt import Spectrum


def _filter(text: str) -> tuple[str, float]:
    material, _, thickness = text.rpartition(":")
    try:
        if material:
            return material, float(thickness)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a material and its mm, such as Al:2.5")


def _add_model_options(group: argparse._ArgumentGroup) -> None:
    """Add the flags that simulating scatter and correcting for it share."""
    source = group.add_mutually_exclusive_group()
    source.add_argument("--kvp", type=float, metavar="KV", help="the peak voltage of a tungsten tube")
    source.add_argument("--spectrum", metavar="FILE", help="two columns: keV, and photons per pixel")
    group.add_argument(
        "--filter",
        type=_filter,
        action="append",
        metavar="MATERIAL:MM",
        help="all that the tube's beam passes through; repeat it for several (default: Al:2.5)",
    )
    group.add_argument("--detector", choices=("integrating", "counting"), help="default: integrating")
    group.add_argument(
        "--collimator",
        type=float,
        nargs="+",
        metavar="MM",
        help="the field's width and height on the detector, and optionally its centre's offsets along them "
        "(default: just the detector)",
    )
    group.add_argument(
        "--grid-transmission",
        type=float,
        nargs=2,
        metavar=("PRIMARY", "SCATTER"),
        help="the shares that an anti-scatter grid passes, such as 0.7 0.15 (default: no grid)",
    )


def add_beam_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "beam",
        "Without --kvp or --spectrum the beam is 70 keV. These flags need the extra 'spectral', and with\n"
        "them optical depth is -log(signal / open beam).",
    )
    _add_model_options(group)
    group.add_argument(
        "--scatter", action="store_true", help="add the photons that scatter in the volume, by Monte Carlo"
    )
    group.add_argument(
        "--photons",
        type=float,
        metavar="N",
        help="per pixel in the open beam (default: 100000, or the file's)",
    )
    group.add_argument("--seed", type=int, metavar="N", help="adds quantum noise, the same for the same seed")
    group.add_argument(
        "--signal",
        action="store_true",
        default=None,
        help="write what the detector records, in keV or photons, to .tif or .npy",
    )


def spectrum_from(arguments: argparse.Namespace) -> "Spectrum | None":
    """Return the spectrum that the flags describe, or None for a single energy."""
    from dpt import Spectrum
    from dpt.io import load_spectrum

    if arguments.kvp is not None:
        given = {"filters": arguments.filter, "photons": arguments.photons}
        return Spectrum.from_tube(
            arguments.kvp, **{k: value for k, value in given.items() if value is not None}
        )
    if arguments.filter:
        raise ContractError("--filter has a meaning only with --kvp")
    if arguments.spectrum:
        return load_spectrum(arguments.spectrum, photons=arguments.photons)
    for name in ("photons", "seed", "detector", "signal"):
        if getattr(arguments, name) is not None:
            raise ContractError(f"--{name} has a meaning only with --kvp or --spectrum")
    # With the energy at which CT numbers are read, the primary beam gives the plain image.
    return (
        Spectrum(70.0, 1e5)
        if arguments.scatter or arguments.collimator or arguments.grid_transmission
        else None
    )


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
