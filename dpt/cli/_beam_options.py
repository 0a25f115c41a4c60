"""The flags that replace `dpt render`'s single energy by a tube's spectrum and a detector."""

import argparse
from typing import TYPE_CHECKING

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


def add_beam_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "beam",
        "Without --kvp or --spectrum the beam is 70 keV. With either, which need the extra 'spectral',\n"
        "optical depth is -log(signal / open beam). Scatter is not modelled.",
    )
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
    group.add_argument(
        "--photons",
        type=float,
        metavar="N",
        help="per pixel in the open beam (default: 100000, or the file's)",
    )
    group.add_argument("--seed", type=int, metavar="N", help="adds quantum noise, the same for the same seed")
    group.add_argument("--detector", choices=("integrating", "counting"), help="default: integrating")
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
    return None
