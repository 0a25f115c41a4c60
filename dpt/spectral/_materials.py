"""Materials by name, formula or mass fractions, with attenuation from xraydb's tables."""

from __future__ import annotations

import re
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array, positive_number
from dpt._spectrum import spectral_extra, suggest_names
from dpt.contracts import ContractError, InputNotice, warn

Formula = str | Mapping[str, float]

# Outside these, xraydb warns and repeats its end values.
_LOWEST_KEV, _HIGHEST_KEV = 0.5, 800.0
_LAST_ELEMENT = 98
# Mass fractions and density of cortical bone in ICRU Report 44. xraydb has no bone.
_BONE = dict(H=0.034, C=0.155, N=0.042, O=0.435, Na=0.001, Mg=0.002, P=0.103, S=0.003, Ca=0.225), 1.92
# Plastics that xraydb lacks, with typical densities in g/cm^3.
_PLASTICS = {
    "polyvinyl chloride": ("C2H3Cl", 1.4),
    "polystyrene": ("C8H8", 1.06),
    "polyethylene": ("C2H4", 0.94),
}
# The alloys of instruments and implants, by their nominal shares of the mass. Steel is the stainless 316L.
_ALLOYS = {
    "steel": (dict(Fe=0.655, Cr=0.17, Ni=0.13, Mo=0.025, Mn=0.02), 8.0),
    "ti-6al-4v": (dict(Ti=0.9, Al=0.06, V=0.04), 4.43),
    "cobalt-chrome": (dict(Co=0.66, Cr=0.28, Mo=0.06), 8.3),
    "nitinol": (dict(Ni=0.558, Ti=0.442), 6.45),
}
_ALIASES = {
    "aluminium": "aluminum",
    "caesium": "cesium",
    "pc": "polycarbonate",
    "pe": "polyethylene",
    "pet": "mylar",
    "pi": "polyimide",
    "pp": "polypropylene",
    "ps": "polystyrene",
    "ptfe": "teflon",
    "pvc": "polyvinyl chloride",
    "stainless steel": "steel",
}
# Common formulas that are written in capitals alone, and so look like abbreviations.
_FORMULAS_IN_CAPITALS = {
    "BN",
    "CH",
    "HCN",
    "HCOOH",
    "KCN",
    "KF",
    "KI",
    "KOH",
    "KSCN",
    "UC",
    "UN",
    "VC",
    "VN",
    "WC",
}


@cache
def _xraydb() -> ModuleType:
    with spectral_extra("attenuation tables"):
        import xraydb
    return xraydb


@cache
def _symbols() -> tuple[str, ...]:
    return tuple(_xraydb().atomic_symbol(number) for number in range(1, _LAST_ELEMENT + 1))


@cache
def _known_materials() -> dict[str, tuple[Formula, float | None]]:
    xraydb = _xraydb()
    names: dict[str, tuple[Formula, float | None]] = {
        xraydb.atomic_name(symbol): (symbol, xraydb.atomic_density(symbol)) for symbol in _symbols()
    }
    names |= {
        name.casefold(): (entry.formula, entry.density) for name, entry in xraydb.get_materials().items()
    }
    names |= {"bone": _BONE, **_PLASTICS, **_ALLOYS}
    return names | {alias: names[name] for alias, name in _ALIASES.items()}


def _warn_if_misread(formula: str, atoms: Mapping[str, float]) -> None:
    """Many abbreviations ("PU", "CSF") and slips ("CU", "SIO2", "H20") are formulas of something else."""
    known = [entry for entry, _ in _known_materials().values() if isinstance(entry, str)]
    if formula in known or formula in _FORMULAS_IN_CAPITALS or not any(atoms.values()):
        return
    similar = [other for other in known if other.upper() == formula.upper().replace("0", "O")]
    # No count begins with a zero, so that is the letter O mistyped.
    if similar or re.fullmatch(r"[A-Z]{2,}|.*[A-Za-z]0\d.*", formula):
        spelt = " ".join(f"{element}{count:g}" for element, count in atoms.items())
        names = ", ".join(map(_xraydb().atomic_name, atoms))
        remedy = f"write {similar[0]!r}" if similar else "give the substance's chemical formula"
        warn(
            InputNotice(
                f"material {formula!r} is read as a formula of {names}; if that is wrong, {remedy}, "
                f"and if it is right, write {f'({spelt})'!r}"
            )
        )


def _resolve(formula: Formula) -> tuple[dict[str, float], float | None]:
    """Return the mass fraction of each element, and the usual density if there is one."""
    xraydb = _xraydb()
    masses: dict[str, float] = defaultdict(float)
    density = None
    if isinstance(formula, Mapping) and formula:
        for part, share in formula.items():
            weight = positive_number(f"the mass fraction of {part!r}", share)
            for element, fraction in _resolve(part)[0].items():
                masses[element] += weight * fraction
    elif not isinstance(formula, str):
        raise ContractError(
            f"material is {reprlib.repr(formula)}; a name, formula or mass fractions are needed"
        )
    # A name in capitals is a name, as "PVC" is, while mixed case tells the formula "TiN" from tin.
    elif xraydb.validate_formula(formula) and not (
        formula.isupper() and formula.casefold() in _known_materials()
    ):
        # xraydb reads D as H, which has twice the electrons in the same mass.
        if re.search(r"D(?![a-z])", formula):
            raise ContractError(
                f"material {formula!r} holds deuterium, which the tables lack; write H in its place, with "
                "the density that gives as many molecules: 0.995 g/cm^3 for heavy water"
            )
        atoms = xraydb.chemparse(formula)
        for element, count in atoms.items():
            if element not in _symbols():
                raise ContractError(f"material {formula!r} holds {element}; the tables end at californium")
            masses[element] = count * xraydb.atomic_mass(element)
        _warn_if_misread(formula, atoms)
        if formula in _symbols():
            density = xraydb.atomic_density(formula)
    elif formula.casefold() in _known_materials():
        composition, density = _known_materials()[formula.casefold()]
        masses = _resolve(composition)[0]
    else:
        suggestion = suggest_names(formula, [*_known_materials(), *_symbols()])
        raise ContractError(
            f"material {formula!r} is unknown{suggestion}; a name such as 'water', 'bone' or 'iodine', or a "
            "formula such as 'TiO2', is needed"
        )
    total = sum(masses.values())
    if not 0 < total < np.inf:
        raise ContractError(f"material {formula!r} has a mass of {total:g}; a positive one is needed")
    return {element: mass / total for element, mass in masses.items()}, density


@lru_cache(maxsize=256)
def _element_attenuation(element: str, energies_kev: bytes) -> Floats:
    return np.asarray(_xraydb().mu_elam(element, 1000 * np.frombuffer(energies_kev)), dtype=np.float64)


@dataclass(frozen=True, init=False)
class Material:
    """A substance with its density. Needs the extra `spectral`.

    Args:
        formula: A chemical formula ("Ti", "BaSO4"), a name ("water", "bone", "iodine", "PVC": any element or
            material of xraydb, common plastics, and the alloys "steel" (316L), "Ti-6Al-4V", "cobalt-chrome"
            and "nitinol"), or a mixture of those by mass, such as
            `{"water": 0.99, "I": 0.01}`. A formula that looks like a slip gets a warning.
        density_g_cm3: Needed unless `formula` is a name or an element's symbol.

    Attributes:
        composition: Each element's symbol with its mass fraction.
    """

    composition: tuple[tuple[str, float], ...]
    density_g_cm3: float

    def __init__(self, formula: Formula, density_g_cm3: float | None = None) -> None:
        fractions, usual = _resolve(formula)
        density = usual if density_g_cm3 is None else density_g_cm3
        if density is None:
            raise ContractError(f"material {formula!r} has no usual density; give Material a density_g_cm3")
        object.__setattr__(self, "composition", tuple(sorted(fractions.items())))
        object.__setattr__(self, "density_g_cm3", positive_number("density_g_cm3", density))

    def mass_attenuation(self, energies_kev: ArrayLike) -> Floats:
        """Return total attenuation per density in cm^2/g, shaped like `energies_kev` (0.5 to 800 keV).

        Multiplied by `density_g_cm3 / 10`, it is linear attenuation in 1/mm.
        """
        energies = finite_array("energies_kev", energies_kev)
        outside = energies[(energies < _LOWEST_KEV) | (energies > _HIGHEST_KEV)]
        if outside.size:
            raise ContractError(
                f"an energy of {outside[0]:g} keV is outside the attenuation tables; "
                f"{_LOWEST_KEV:g} to {_HIGHEST_KEV:g} keV is needed"
            )
        total = np.zeros(energies.size)
        for element, fraction in self.composition if energies.size else ():
            total += fraction * _element_attenuation(element, energies.tobytes())
        return total.reshape(energies.shape)


@cache
def basis_materials() -> tuple[Material, Material]:
    return Material("water"), Material("bone")
