"""From a detector's counts to optical depth."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import positive_number, real_array
from dpt.contracts import ContractError, InputNotice, warn

# A block this long stays in the cache through all the steps, and bounds the scratch memory.
_BLOCK = 2**16
# Nobody images with so few photons, so an open beam up to this level has been normalised.
_NORMALISED_BEAM = 2.0


def default_floor(open_beam: ArrayLike) -> NDArray[np.float32]:
    """Return the signal that stands for none: half a count, or a millionth of a normalised open beam."""
    beam = np.asarray(open_beam, np.float32)
    return np.where(beam > _NORMALISED_BEAM, np.float32(0.5), np.float32(1e-6) * beam)


def _real_array(name: str, values: ArrayLike) -> NDArray:
    if np.ma.is_masked(values):
        raise ContractError(f"{name} has masked values; fill them first, as with numpy.ma.filled")
    return real_array(name, values)


def _check_finite(name: str, values: NDArray, first: int, shape: tuple[int, ...]) -> None:
    """Check `values`, which start at the flat index `first` of an array of `shape`."""
    if not (finite := np.isfinite(values)).all():
        offset = int(np.argmin(finite))
        index = tuple(map(int, np.unravel_index(first + offset, shape)))
        raise ContractError(f"{name} holds {values.flat[offset]} at {index}; finite FP32 numbers are needed")


def _reference_image(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    image = _real_array(name, values).astype(np.float32, copy=False)
    try:
        np.broadcast_to(image, shape)
    except ValueError:
        raise ContractError(
            f"{name} has shape {image.shape}, which does not broadcast to that of counts, {shape}; "
            f"average a stack first, as with {name}.mean(axis=0)"
        ) from None
    _check_finite(name, image, 0, image.shape)
    return image


def counts_to_depths(
    counts: ArrayLike,
    flat: ArrayLike,
    dark: ArrayLike = 0.0,
    *,
    floor: float | None = None,
    out: NDArray[np.float32] | None = None,
) -> NDArray[np.float32]:
    """Return the optical depth `-log((counts - dark) / (flat - dark))`, in FP32 and finite.

    Each depth depends on its own pixel alone, so a scan may be converted in any chunks of rows or views.
    Where `flat` is no brighter than `dark` the depth is 0, with a warning; the loaders in `dpt.io` fill
    such dead pixels from their neighbours instead.

    Args:
        counts: Values that are linear in the beam, of any shape and real type. A memory map is not copied.
        flat: The values with no object in the beam: a number, or an array that broadcasts to `counts`.
            It is 1 for transmission.
        dark: The values with the beam off, likewise.
        floor: The signal that stands for none, where `counts - dark` is not positive. Integer counts are
            also raised to it. By default it is half a count; or a millionth of the open beam, where that is
            2 or less and so has been normalised.
        out: An FP32 array of the shape of `counts`, which may be `counts` itself.
    """
    values = _real_array("counts", counts)
    if out is None:
        out = np.empty(values.shape, np.float32)
    elif not isinstance(out, np.ndarray) or (out.dtype, out.shape) != (np.float32, values.shape):
        raise ContractError(f"out must be an FP32 array of the shape of counts, {values.shape}")
    with np.errstate(over="ignore", under="ignore"):
        offset = _reference_image("dark", dark, values.shape)
        open_beam = _reference_image("flat", flat, values.shape) - offset
        dead = open_beam <= 0
        if dead_count := np.count_nonzero(dead):
            if dead.all():
                raise ContractError("flat is nowhere brighter than dark; is it blank, or are they swapped?")
            notice = InputNotice(f"flat is no brighter than dark at {dead_count:,} pixels, whose depth is 0")
            warn(notice)
            open_beam = np.where(dead, np.float32(1), open_beam)
        least = default_floor(open_beam) if floor is None else np.float32(positive_number("floor", floor))
        _convert(values, offset, open_beam, least, out)
    if dead_count:
        np.copyto(out, 0, where=dead)
    return out


def _convert(counts: NDArray, dark: NDArray, open_beam: NDArray, floor: ArrayLike, out: NDArray) -> None:
    scratch = np.empty(min(_BLOCK, counts.size), np.float32)
    # With the elementwise promise, NumPy copies only for an `out` that overlaps the input with a shift.
    modes: list[Any] = [[mode, "overlap_assume_elementwise"] for mode in (*["readonly"] * 4, "writeonly")]
    with np.nditer(
        [counts, dark, open_beam, floor, out],
        flags=["external_loop", "buffered", "zerosize_ok", "copy_if_overlap"],
        op_flags=modes,
        op_dtypes=[np.float32] * 5,
        casting="same_kind",
        order="C",
        buffersize=_BLOCK,
    ) as blocks:
        for values, offset, beam, least, depths in blocks:
            signal = np.subtract(values, offset, out=scratch[: len(values)])
            if counts.dtype.kind == "f":
                _check_finite("counts", signal, blocks.iterindex, counts.shape)
                # Noiseless or averaged values mean something however small they are.
                np.copyto(signal, least, where=signal <= 0)
            else:
                # A fraction of a count is only what an averaged dark field leaves over.
                np.maximum(signal, least, out=signal)
            np.divide(beam, signal, out=signal)
            np.clip(signal, np.finfo(np.float32).tiny, np.finfo(np.float32).max, out=signal)
            np.log(signal, out=depths)
