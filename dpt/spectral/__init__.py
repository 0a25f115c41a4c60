"""Materials, and the signal of a whole spectrum behind them, with its VJP and tape step."""

from dpt.spectral._densities import basis_densities
from dpt.spectral._materials import Material
from dpt.spectral._operator import SpectralWorkspace, expected_signal, prepare_spectral, spectral_vjp
from dpt.spectral._spec import SpectralSpec

__all__ = [
    "Material",
    "SpectralSpec",
    "SpectralWorkspace",
    "basis_densities",
    "expected_signal",
    "prepare_spectral",
    "spectral_vjp",
]
