"""Checking a caller's images, once, at the edge of a job."""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import real_array
from dpt._counts import default_floor
from dpt._scan.scan import Scan, convert_counts
from dpt._scan.stack import Images, Stack, map_images
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views

_LARGEST = float(np.finfo(np.float32).max)
# The likelihood's minimum does not depend on the scale of the counts, but its steps take 1 to be few.
_COUNTS_IN_NORMALISED_BEAM = 2.0**16


def _is_masked(values: object) -> bool:
    return any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values]))


def check_real(name: str, values: ArrayLike | None) -> NDArray:
    if _is_masked(values):
        raise ContractError(
            f"{name} has masked values, which cannot be left out here; fill them first, as with "
            "numpy.ma.filled. The iterative methods do leave out masked depths and counts"
        )
    return real_array(name, values)


def _check_finite(block: NDArray, index: Sequence[slice], message: str) -> NDArray:
    for number, image in enumerate(block if block.dtype.kind == "f" else ()):
        if not (float(image.min()) >= -_LARGEST and float(image.max()) <= _LARGEST):
            at = (number, *np.argwhere(~(np.abs(image, dtype=np.float64) <= _LARGEST))[0])
            place = (part.start + n * part.step for part, n in zip(index, at, strict=True))
            raise ContractError(message.format(block[at], *place))
    return block


def require_finite(images: Stack, weights: Images | None, message: str) -> Stack:
    """Return images that refuse what is no finite FP32 number, but read it as 0 under a weight of 0.

    `message` is formatted with the value, its view, its row and its column.
    """

    def read(*index: slice) -> NDArray:
        block = images.read(*index)
        if weights is not None and not (finite := np.isfinite(block)).all():
            block = np.where(finite | (weights[index] > 0), block, 0)
        return _check_finite(block, index, message)

    return replace(images, read=read, function_of=None)


def _on_demand(name: str, source: Any) -> Stack | None:
    """Return as a stack what stays on disk: a memory map, or an array of h5py or zarr. Otherwise None."""
    if isinstance(source, Stack):
        return source
    dtype = getattr(source, "dtype", None)
    is_stack = isinstance(dtype, np.dtype) and dtype.kind in "iuf" and len(getattr(source, "shape", ())) == 3
    in_memory = isinstance(source, np.ndarray) and not isinstance(source, np.memmap)
    if in_memory or not (is_stack and hasattr(source, "__getitem__")):
        return None
    # Pages of a file that stay mapped would count as memory that the process holds.
    mapping = getattr(source, "_mmap", None) if getattr(source, "mode", "c") != "c" else None

    def read(*index: slice) -> NDArray:
        block = check_real(name, source[index])
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            block = block.copy()
            mapping.madvise(mmap.MADV_DONTNEED)
        return block

    return Stack(tuple(source.shape), read, getattr(source, "fingerprint", None), source.dtype)


def check_images(
    name: str, images: ArrayLike | None, views: Sequence[View], weights: Images | None = None
) -> Images:
    """Return (V, rows, columns) finite numbers, one image per view, without copying them.

    A stack on disk is not read now. Its values are checked whenever they are. Pixels of
    no weight are read as 0, whatever they hold.
    """
    shape = views[0].shape
    stack: Images | None = _on_demand(name, images)
    if stack is None:
        stack = check_real(name, images)
        if stack.shape == shape and len(views) == 1:
            stack = stack[None]
        elif stack.ndim == 2 and shape[0] == 1:
            stack = stack[:, None]
    if stack.ndim != 3:
        raise ContractError(f"{name} has shape {stack.shape}; (views, rows, columns) is needed")
    if len(stack) != len(views):
        raise ContractError(f"{name} holds {len(stack)} images, but the geometry has {len(views)} views")
    if stack.shape[1:] != shape:
        raise ContractError(f"{name} holds images of shape {stack.shape[1:]}, but the views have {shape}")
    message = name + " holds {} in view {}, at row {} and column {}; finite numbers are needed"
    if isinstance(stack, np.ndarray) and weights is None:
        return _check_finite(stack, [slice(0, None, 1)] * 3, message)
    source = stack = Stack.of(stack)
    if weights is not None:
        stack = replace(source, read=lambda *index: np.where(weights[index] > 0, source.read(*index), 0))
    return require_finite(stack, None, message)


def _check_open_beam(open_beam: ArrayLike, shape: tuple[int, ...]) -> Images:
    """Return (rows, columns), or (V, rows, columns) if the beam differs from view to view."""
    if isinstance(open_beam, Stack) and open_beam.shape == shape:
        return open_beam
    beam = check_real("open_beam", open_beam).astype(np.float32, copy=False)
    if not (np.isfinite(beam) & (beam > 0)).all():
        worst = beam[~(np.isfinite(beam) & (beam > 0))].flat[0]
        raise ContractError(f"open_beam holds {worst}; finite counts above zero are needed")
    try:
        spread = np.broadcast_to(beam, shape)
    except ValueError:
        raise ContractError(f"open_beam has shape {beam.shape}; it must broadcast to {shape}") from None
    return spread if beam.ndim == 3 and len(beam) > 1 else np.ascontiguousarray(spread[0])


def _check_weights(weights: ArrayLike, shape: tuple[int, ...]) -> Stack:
    def check_values(block: NDArray) -> NDArray:
        with np.errstate(over="ignore"):
            block = block.astype(np.float32, copy=False)
        if not (valid := np.isfinite(block) & (block >= 0)).all():
            raise ContractError(
                f"weights holds {block[~valid].flat[0]}; finite numbers, not negative, are needed"
            )
        return block

    if (stack := _on_demand("weights", weights)) is not None and stack.shape == shape:
        return map_images(check_values, stack)
    is_boolean = getattr(weights, "dtype", None) == np.dtype(bool) and not _is_masked(weights)
    values = np.asarray(weights) if is_boolean else check_real("weights", weights)
    if not values.any():
        raise ContractError("weights is 0 everywhere; some rays must have a weight")
    # A sinogram's weights lack the axis of rows, as its depths may.
    if values.ndim == 2 and shape[1] == 1 and len(values) == shape[0]:
        values = values[:, None]
    try:
        return map_images(check_values, np.broadcast_to(values, shape))
    except ValueError:
        raise ContractError(f"weights has shape {values.shape}; it must broadcast to {shape}") from None


def as_scan(
    depths: ArrayLike | Scan | None,
    views: View | Iterable[View] | None = None,
    *,
    counts: ArrayLike | None = None,
    open_beam: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    uses_masks: bool = False,
) -> Scan:
    """Check what a job was given. Without depths, they are taken from the counts.

    Args:
        depths: Or a scan, whose views, counts and weights the other arguments replace where they are given.
        uses_masks: Whether pixels that are masked, by the scan or as in `numpy.ma`, get a weight of 0.
            Otherwise a scan's filled values serve, and masked arrays are refused.
    """
    if (counts is None) != (open_beam is None):
        given, missing = ("counts", "open_beam") if open_beam is None else ("open_beam", "counts")
        raise ContractError(f"{given} was given without {missing}; both are needed")
    scan = depths if isinstance(depths, Scan) else None
    if scan is not None:
        views, weights = scan.views if views is None else views, scan.weights if weights is None else weights
        counts, open_beam = (scan.counts, scan.open_beam) if counts is None else (counts, open_beam)
    elif views is None:
        raise ContractError("`views` is missing; give one for each image, or a scan in place of both")
    listed = as_views("views", views)
    shape = (len(listed), *listed[0].shape)
    weighting = None if weights is None else _check_weights(weights, shape)
    images: dict[str, Any] = {"depths": depths if scan is None else scan.depths, "counts": counts}
    masks = [scan.mask] if uses_masks and scan is not None and scan.mask is not None else []
    for name, values in images.items():
        if uses_masks and _is_masked(values):
            masked = np.ma.stack(values) if isinstance(values, list | tuple) else np.ma.asarray(values)
            masks.append(check_images(name, (~np.ma.getmaskarray(masked)).view(np.uint8), listed))
            images[name] = masked.data
    for mask in masks:
        weighting = map_images(np.multiply, weighting or _check_weights(1.0, shape), mask)
    if open_beam is not None:
        images["counts"] = check_images("counts", images["counts"], listed, weighting)
        images["open_beam"] = beam = _check_open_beam(open_beam, shape)
        level = float((beam[0] if isinstance(beam, Stack) else beam).max())
        images["count_scale"] = _COUNTS_IN_NORMALISED_BEAM / level if default_floor(level) < 0.5 else 1.0
        if images["depths"] is None:
            images["depths"] = convert_counts(images["counts"], beam)
    images["depths"] = check_images("depths", images["depths"], listed, weighting)
    images.update(views=listed, weights=weighting)
    return Scan(**images) if scan is None else replace(scan, **images)
