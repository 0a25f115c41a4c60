"""Materials, and the signal of a whole spectrum behind them, with its VJP and tape step."""

from dpt.spectral._calls import expected_signal, spectral_vjp
from dpt.spectral._densities import basis_densities
from dpt.spectral._materials import Material
from dpt.spectral._spec import SpectralSpec
from dpt.spectral._workspace import SpectralWorkspace, prepare_spectral

__all__ = [
    "Material",
    "SpectralSpec",
    "SpectralWorkspace",
    "basis_densities",
    "expected_signal",
    "prepare_spectral",
    "spectral_vjp",
]
