"""Images as a file holds them, before they become optical depth."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import finite_number, one_of
from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory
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
        table: How the patient lies, and the table's place in the first frame, as `read_table` gives them.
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
    table: tuple[NDArray, NDArray] | None = None
    stored_bytes: Any = None


def join_tables(files: Sequence[Frames]) -> None:
    """Move the views of later files by as much as their table has moved since the first file's."""
    if len(placed := [frames for frames in files if frames.table]) < 2:
        return
    from dpt.io._geometry.positioner_views import follow_table

    lyings, places = map(np.array, zip(*(frames.table or () for frames in placed), strict=True))
    for frames, move in zip(placed, follow_table(lyings, places), strict=True):
        if np.isnan(move).any():
            frames.views, frames.missing = None, ("geometry",)
            frames.view_notices = ["the table moved between the images, which have no PatientPosition"]
        elif frames.views and move.any():
            frames.views = tuple(Trajectory.of(frames.views).transform(np.eye(3), move))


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
