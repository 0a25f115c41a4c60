"""Images as a file holds them, before they become optical depth."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import checked_shape, finite_number, one_of
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._depths import PIXELS
from dpt.io._facts import Facts
from dpt.io._own_json import parse_record, views_from_records
from dpt.io._reading import reading, suffix

# Where dpt's own record of a radiograph is kept: a private TIFF tag, and a PNG text chunk.
TIFF_TAG, PNG_KEY = 65421, "dpt"
_TIFFS = (".tif", ".tiff")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm")
_STACKS = (".mha", ".mhd", ".nrrd", ".nhdr")
IMAGE_SUFFIXES = (*_TIFFS, *_PICTURES, *_STACKS, ".npy", ".dcm", ".ima", ".dicom")


@dataclass
class Frames:
    """What one or more image files hold.

    Attributes:
        values: (frames, rows, columns).
        pixels: What the values measure, as the `pixels` keyword names it, or None if the file does not say.
        views: One a frame, if the file places them.
        views_are_whole: Whether they were stored as they are, so that stated facts change nothing.
        missing: The keywords that would complete the file's geometry.
        view_notices: Notices that lapse when the views come from elsewhere.
        spacing_mm: (column pitch, row pitch), if stated.
        detector_origin_mm: The origin of an ITK image, which RTK's geometry refers to.
        number: DICOM's InstanceNumber, which orders the files of a series.
    """

    values: NDArray
    pixels: str | None = None
    views: tuple[View, ...] | None = None
    views_are_whole: bool = False
    missing: tuple[str, ...] = ()
    view_notices: list[str] = field(default_factory=list)
    spacing_mm: tuple[float, ...] | None = None
    detector_origin_mm: tuple[float, ...] | None = None
    number: int | None = None
    notices: list[str] = field(default_factory=list)


def stack_shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Return (frames, rows, columns), whatever axes of length one come first."""
    while len(sizes) > 3 and 1 in sizes[:-2]:
        sizes = sizes[: sizes.index(1)] + sizes[sizes.index(1) + 1 :]
    if len(sizes) not in (2, 3):
        raise ContractError(f"it has shape {sizes}; (rows, columns) or (frames, rows, columns) is needed")
    return checked_shape("its shape", (1, *sizes)[-3:], ("frames", "rows", "columns"), "pixels")


def real_stack(values: NDArray) -> NDArray:
    if values.dtype.kind not in "iuf":
        raise ContractError(f"its values have type {values.dtype}; real numbers are needed")
    return values.reshape(stack_shape(values.shape))


def own_frames(values: NDArray, text: str) -> Frames:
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
    depths = values if values.dtype.kind == "f" else values * np.float32(step) + np.float32(first)
    return Frames(
        depths,
        one_of("its pixels", record.get("pixels", "depth"), PIXELS),
        views,
        views_are_whole=views is not None,
    )


def grey(colours: NDArray, notices: list[str]) -> NDArray:
    """Return the mean of red, green and blue, from (..., 3 or 4)."""
    if (colours[..., :3] == colours[..., :1]).all():
        return colours[..., 0]
    notices.append("the image is in colour; its channels were averaged")
    return colours[..., :3].mean(axis=-1).astype(colours.dtype)


def _tiff(path: Path) -> Frames:
    import tifffile

    from dpt.io._volume_arrays import opened_tiff, stack_shape, tiff_parts

    notices: list[str] = []
    with opened_tiff(path) as tiff:
        page = tiff.pages.first
        if tiff.series[0].axes.endswith("YXS") and page.samplesperpixel in (3, 4):
            stack_shape(tiff.series[0].shape[:-1])
            values = grey(tiff.asarray(), notices)
        else:
            shape = stack_shape(stack_shape(tiff))
            parts = [part.asarray() for part in tiff_parts(tiff)]
            values = (parts[0] if len(parts) == 1 else np.stack(parts)).reshape(shape)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = grey(page.colormap.T, notices)[values]
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = (2**page.bitspersample - 1) - values
            notices.append("the TIFF stores white as zero, so its values were inverted")
        if page.tags.valueof("Orientation", 1) != 1:
            notices.append("the TIFF's orientation tag was not applied; rows and columns are as stored")
        record = page.tags.valueof(TIFF_TAG)
    if isinstance(record, str) and "dpt-radiograph" in record:
        return own_frames(real_stack(values), record)
    return Frames(real_stack(values), notices=notices)


def _picture(path: Path) -> Frames:
    from PIL import Image

    notices: list[str] = []
    with Image.open(path, formats=("PNG", "JPEG", "BMP", "PPM")) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ContractError("it is an animation; save its frames as a TIFF stack")
        if image.mode in ("L", "I", "F") or image.mode.startswith("I;16"):
            values = np.asarray(image)
        else:
            values = grey(np.asarray(image.convert("RGBA")), notices)
        if image.getexif().get(0x0112, 1) != 1:
            notices.append("the picture's orientation tag was not applied; rows and columns are as stored")
        record = image.info.get(PNG_KEY)
    return own_frames(values[None], record) if record else Frames(values[None], notices=notices)


def _itk_stack(path: Path) -> Frames:
    from dpt.io._metaimage import read_metaimage
    from dpt.io._nrrd import read_nrrd

    stored = (read_metaimage if suffix(path) in (".mha", ".mhd") else read_nrrd)(path)
    frames = Frames(real_stack(stored.values), notices=stored.notices)
    if stored.affine is not None:
        pitch = np.diag(stored.affine)[:2]
        if pitch.min() <= 0 or not np.allclose(
            stored.affine[:2, :2], np.diag(pitch), atol=1e-6 * pitch.min()
        ):
            raise ContractError(
                "its axes are turned or mirrored; projections with the identity direction are needed"
            )
        frames.spacing_mm = tuple(pitch.tolist())
        frames.detector_origin_mm = tuple(stored.affine[:2, 3].tolist())
    return frames


def _array(path: Path) -> Frames:
    # Mapping checks the header against the file's length before any memory is taken.
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    if (
        mapped.ndim == 3
        and mapped.shape[2] in (3, 4)
        and math.prod(mapped.shape[:2]) > 64
        and mapped.dtype == "u1"
    ):
        raise ContractError(f"its shape, {mapped.shape}, is that of a colour picture; save one channel")
    return Frames(np.array(real_stack(mapped)))


def has_dicom_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_frames(path: Path, facts: Facts, *, as_stored: bool = False, placed: bool = False) -> Frames:
    """Read one image file. For DICOM, `as_stored` ignores tags about the values; `placed` finds views."""
    with reading(path, "an image"):
        if path.is_dir():
            raise ContractError("it is a folder; one image file is needed (load_scan reads a folder)")
        if has_dicom_mark(path) or suffix(path) in (".dcm", ".ima", ".dicom"):
            from dpt.io._radiograph_dicom import read_dicom

            return read_dicom(path, facts, as_stored, placed)
        for suffixes, read in (
            (_TIFFS, _tiff),
            (_PICTURES, _picture),
            (_STACKS, _itk_stack),
            ((".npy",), _array),
        ):
            if suffix(path) in suffixes:
                return read(path)
        raise ContractError(
            f"it is not DICOM, and its name does not end in one of {', '.join(IMAGE_SUFFIXES)}"
        )
