"""Images as a file holds them, before they become optical depth."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import finite_number, one_of
from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.own_json import parse_record, views_from_records
from dpt.io._common.reading import note
from dpt.io._images.depths import PIXELS


@dataclass
class Frames:
    """What one or more image files hold.

    Attributes:
        values: (frames, rows, columns): an array, or a stack that is read on demand.
        pixels: What the values measure, as the `pixels` keyword names it, or None if the file does not say.
        views: One per frame, if the file gives them.
        views_are_whole: Whether they were stored as they are, so that the caller's options change nothing.
        missing: The keywords that would complete the file's geometry.
        view_notices: Notices that lapse when the views come from elsewhere. Without views, why not.
        spacing_mm: (column pitch, row pitch), if stated.
        detector_origin_mm: The origin of an ITK image, which RTK's geometry refers to.
        number: DICOM's InstanceNumber, which orders the files of a series.
        mask: Shaped like `values`, and False where the file says that a pixel is no measurement. From
            `open_images`, it has only the first frame.
        data_files: Those that hold the values, where a header lies apart from them.
        stored_bytes: What each frame takes in its file.
    """

    values: Any
    pixels: str | None = None
    views: tuple[View, ...] | None = None
    views_are_whole: bool = False
    missing: tuple[str, ...] = ()
    view_notices: list[str] = field(default_factory=list)
    spacing_mm: tuple[float, ...] | None = None
    detector_origin_mm: tuple[float, ...] | None = None
    number: int | None = None
    notices: list[str] = field(default_factory=list)
    mask: NDArray[np.bool_] | None = None
    data_files: tuple[Path, ...] = ()
    stored_bytes: Any = None


def restore_saved_frames(values: Images, text: str) -> Frames:
    """Return the depths and views that `save_radiograph` wrote."""
    record = parse_record(text, "radiograph")
    if record.get("shape") != list(values.shape):
        raise ContractError(
            f"dpt wrote it with shape {record.get('shape')!s:.40}, but it now has {list(values.shape)}; "
            "its stored geometry no longer holds"
        )
    views = None if record.get("views") is None else views_from_records(record["views"])
    if views and (len(views) != len(values) or any(view.shape != values.shape[1:] for view in views)):
        raise ContractError("its stored views do not match its frames")
    step, first = (
        finite_number(name, record.get(name, "missing")) for name in ("depth_step", "depth_at_zero")
    )
    depths = values if values.dtype.kind == "f" else values[:] * np.float32(step) + np.float32(first)
    pixels = one_of("its pixels", record.get("pixels", "depth"), PIXELS)
    return Frames(depths, pixels, views, views_are_whole=views is not None)


def to_grey(colours: NDArray) -> NDArray:
    """Return the mean of red, green and blue, from (..., 3 or 4)."""
    if (colours[..., :3] == colours[..., :1]).all():
        return colours[..., 0]
    note("the image is in colour; its channels were averaged")
    return colours[..., :3].mean(axis=-1).astype(colours.dtype)
