"""What the volume formats have in common: sizes, units of length and value, and placement."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, checked_shape
from dpt.contracts import ContractError

# Its own inverse.
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
UNIT_NAMES = {"hu": "HU", "per_mm": "1/mm"}

_MM_IN = {
    **dict.fromkeys(("", "unknown", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    # Case folding turns the micro sign into a Greek mu. ImageJ writes it as an escape.
    **dict.fromkeys(("um", "\u03bcm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
}


@dataclass
class StoredVolume:
    """What a file holds, before the caller's spacing and units are applied.

    Attributes:
        values: (nz, ny, nx).
        affine: From (ix, iy, iz, 1) to LPS in mm, or None if the file gives no voxel size.
        units: As in `Volume`.
        notices: As in `Volume`.
    """

    values: NDArray
    affine: Floats | None
    units: str = "unknown"
    notices: list[str] = field(default_factory=list)


def volume_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """Return (nz, ny, nx) from a header's sizes, fastest axis first. Axes after the third must be 1."""
    sizes = [int(size) for size in sizes]
    if len(sizes) < 3 or any(size != 1 for size in sizes[3:]):
        listed = " x ".join(map(str, sizes)) or "one number"
        raise ContractError(f"it holds {len(sizes)}D data ({listed}); a 3D volume is needed")
    return checked_shape("its shape", sizes[2::-1], ("nz", "ny", "nx"), "voxels")


def mm_per(unit: str, notices: list[str]) -> float:
    """Return the size of a header's unit of length in mm, noting a conversion."""
    scale = _MM_IN.get(unit.strip().casefold().removesuffix("s"))
    if scale is None:
        raise ContractError(f"its unit of length is {unit!r}; one of m, cm, mm, um, nm or inch is needed")
    notice = f"lengths were converted to mm from the file's unit, {unit}"
    if scale != 1 and notice not in notices:
        notices.append(notice)
    return scale


def stated_units(text: str) -> str:
    """Return the `Volume` units that a header's words for its values stand for."""
    words = text.strip().strip('"').casefold()
    if words == "hu" or words.startswith("hounsfield"):
        return "hu"
    return "per_mm" if words in ("1/mm", "/mm", "mm^-1", "mm-1", "per_mm") else "unknown"


def rescaled(values: NDArray, slope: float, intercept: float) -> NDArray:
    """Return `slope * values + intercept`, in FP32 unless it changes nothing or the values are FP64."""
    if (slope, intercept) == (1, 0):
        return values
    result: NDArray = values.astype(np.float64 if values.dtype == np.float64 else np.float32)
    result *= slope
    result += intercept
    return result


def is_sheared(affine: Floats) -> bool:
    """Whether the grid's axes are off square by more than the rounding in a header."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
