"""The units of length that headers name."""

from dpt.contracts import ContractError
from dpt.io._common.reading import note

_MM_IN = {
    **dict.fromkeys(("", "unknown", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    # Case folding turns the micro sign into a Greek mu. ImageJ writes it as an escape.
    **dict.fromkeys(("um", "\u03bcm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("\u00e5", "\\u00c5", "angstrom"), 1e-7),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
}


def mm_per(unit: str, *, quietly: bool = False) -> float:
    """Return the size of a header's unit of length in mm, noting a conversion."""
    if (scale := _MM_IN.get(unit.strip().casefold().removesuffix("s"))) is None:
        raise ContractError(f"its unit of length is {unit!r}; one of m, cm, mm, um, nm or inch is needed")
    if scale != 1 and not quietly:
        note(f"lengths were converted to mm from the file's unit, {unit}")
    return scale
