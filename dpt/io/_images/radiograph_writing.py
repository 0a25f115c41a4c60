"""Writing optical depth, with a record from which dpt reads depths and views back."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._whole_files import check_ending, whole_file
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.io._common.formats import PNG_KEY, RADIOGRAPH_TAG, TIFF
from dpt.io._common.own_json import record_text, view_records
from dpt.io._common.reading import PathLike, reading
from dpt.io._common.shapes import stack_shape
from dpt.io._images.depths import convert_to_depths

_LEVELS = 2**16 - 1


def _format_record(
    depths: NDArray,
    views: tuple[View, ...] | None,
    step: float = 1.0,
    first: float = 0.0,
    pixels: str = "depth",
) -> str:
    line, records = {"depth_step": step, "depth_at_zero": first}, views and view_records(views)
    return record_text("radiograph", shape=depths.shape, pixels=pixels, **line, views=records)


def picture_chunks(picture: NDArray, view: View | None, record: str = "") -> Any:
    """Return the `pnginfo` by which a picture is read back: by default as bone bright, with its view."""
    from PIL.PngImagePlugin import PngInfo

    chunks, views = PngInfo(), (view,) if view else None
    chunks.add_text(PNG_KEY, record or _format_record(picture[None], views, pixels="scaled_depth"))
    return chunks


def _write(depths: NDArray, views: tuple[View, ...] | None, ending: str, path: Path) -> None:
    if ending in TIFF:
        import tifffile

        tags = [(RADIOGRAPH_TAG, "s", 0, _format_record(depths, views), True)]
        pages = depths if len(depths) > 1 else depths[0]
        tifffile.imwrite(path, pages, photometric="minisblack", extratags=tags)
        return
    first = float(depths.min())
    step = (float(depths.max()) - first) / _LEVELS or 1.0
    levels = np.stack([np.rint((image.astype(np.float64) - first) / step).astype("<u2") for image in depths])
    record = _format_record(depths, views, step, first)
    if ending == ".dcm":
        from dpt.io._images.dicom_writing import write_dicom

        write_dicom(levels, views, record, path)
    elif len(depths) == 1:
        from PIL import Image

        Image.fromarray(levels[0]).save(path, format="PNG", pnginfo=picture_chunks(levels[0], None, record))
    else:
        raise ContractError(f"depths has {len(depths)} frames, and a PNG holds one; use .dcm or .tif")


def save_radiograph(depths: ArrayLike, views: View | Iterable[View] | None, path: PathLike) -> None:
    """Write optical depth with its views, so that `load_radiograph` gives both back.

    Args:
        depths: (rows, columns) or (frames, rows, columns).
        views: One for all frames, one for each, or None. Any view is kept exactly.
        path: .tif keeps FP32. .dcm and .png (one frame) keep 16 bits over the range of the depths.
    """
    ending, images = check_ending(path, (".dcm", *TIFF, ".png"), "a radiograph"), np.asarray(depths)
    with reading("depths", is_input=False):
        shape = stack_shape(images.shape, images.dtype)
        stack = convert_to_depths(images.reshape(shape), "depth", None, None)
    listed = None if views is None else as_views("views", views)
    if listed is not None:
        if len(listed) not in (1, len(stack)) or listed[0].shape != stack.shape[1:]:
            raise ContractError(
                f"depths has shape {stack.shape}, but views has {len(listed)} of shape {listed[0].shape}"
            )
        listed *= len(stack) // len(listed)
    with whole_file(path) as draft:
        _write(stack, listed, ending, draft)
