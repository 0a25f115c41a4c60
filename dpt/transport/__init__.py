"""Monte Carlo photon transport: the scatter on a detector, with its VJP to the densities and tape step."""

from dpt.transport._calls import scatter_signal, scatter_vjp
from dpt.transport._spec import Collimator, TransportSpec
from dpt.transport._workspace import TransportWorkspace, prepare_transport

__all__ = [
    "Collimator",
    "TransportSpec",
    "TransportWorkspace",
    "prepare_transport",
    "scatter_signal",
    "scatter_vjp",
]
