"""The Beer-Lambert law for one energy, `signal = open_beam * exp(-L)`, with its VJP and tape step."""

from dpt.transmission._calls import transmission_vjp, transmit
from dpt.transmission._workspace import TransmissionSpec, TransmissionWorkspace, prepare_transmission

__all__ = [
    "TransmissionSpec",
    "TransmissionWorkspace",
    "prepare_transmission",
    "transmission_vjp",
    "transmit",
]
