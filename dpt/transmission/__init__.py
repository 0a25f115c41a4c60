"""The Beer-Lambert law for one energy, `signal = open_beam * exp(-L)`, with its VJP and tape step."""

from dpt.transmission._operator import (
    TransmissionSpec,
    TransmissionWorkspace,
    prepare_transmission,
    transmission_vjp,
    transmit,
)

__all__ = [
    "TransmissionSpec",
    "TransmissionWorkspace",
    "prepare_transmission",
    "transmission_vjp",
    "transmit",
]
