"""Reading one image file, whatever its format. Each library is imported when it is needed."""

from __future__ import annotations

import math
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.io._common import formats
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.npy_files import read_npy
from dpt.io._common.reading import reading, suffix
from dpt.io._common.shapes import stack_shape
from dpt.io._images.frames import Frames, as_stack, restore_saved_frames, to_grey

if TYPE_CHECKING:
    from tifffile import TiffFile

PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "PPM")


def interpret_tiff_values(tiff: TiffFile, values: NDArray, notices: list[str]) -> NDArray:
    """Apply a TIFF's palette, polarity and calibration to some of its stored values."""
    from tifffile import PHOTOMETRIC

    from dpt.io._common.tiff_calibration import calibrate_values

    page = tiff.pages.first
    # ImageJ saves its display's colours and polarity in these tags, and measures the stored values.
    if not tiff.is_imagej:
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = to_grey(page.colormap.T, notices)[values]
        elif page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = (2**page.bitspersample - 1) - values
            notices.append("the TIFF stores white as zero, so its values were inverted")
    elif page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE):
        notices.append("ImageJ's lookup table was not applied; the values are those that ImageJ measures")
    return calibrate_values(tiff, values, notices)


def describe_tiff(tiff: TiffFile, values: Images, notices: list[str]) -> Frames:
    """Return (frames, rows, columns) `values` with what the tags say about them."""
    from dpt.io._common.tiff_calibration import read_pixel_size

    tags = tiff.pages.first.tags
    record = tags.valueof(formats.RADIOGRAPH_TAG)
    if isinstance(record, str) and "dpt-radiograph" in record:
        return restore_saved_frames(values, record)
    if tags.valueof("Orientation", 1) != 1:
        notices.append("the TIFF's orientation tag was not applied; rows and columns are as stored")
    return Frames(values, spacing_mm=read_pixel_size(tiff, notices), notices=notices)


def _read_tiff(path: Path) -> Frames:
    from dpt.io._common.tiff_files import open_tiff, read_pages

    notices: list[str] = []
    with open_tiff(path) as tiff:
        if tiff.series[0].axes.endswith("YXS") and tiff.pages.first.samplesperpixel in (3, 4):
            stack_shape(tiff.series[0].shape[:-1])
            values = to_grey(tiff.asarray(), notices)
        else:
            values = read_pages(tiff)
        return describe_tiff(tiff, as_stack(interpret_tiff_values(tiff, values, notices)), notices)


def _read_picture(path: Path) -> Frames:
    from PIL import Image

    notices: list[str] = []
    with Image.open(path, formats=PICTURE_FORMATS) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ContractError("it is an animation; save its frames as a TIFF stack")
        if image.mode in ("L", "I", "F") or image.mode.startswith("I;16"):
            values = np.asarray(image)
        else:
            values = to_grey(np.asarray(image.convert("RGBA")), notices)
        if image.getexif().get(0x0112, 1) != 1:
            notices.append("the picture's orientation tag was not applied; rows and columns are as stored")
        record = image.info.get(formats.PNG_KEY)
    return restore_saved_frames(values[None], record) if record else Frames(values[None], notices=notices)


def read_itk_image(path: Path, **options: bool) -> Frames:
    """Return the frames of a MetaImage or NRRD file, with their pitch and origin."""
    read = "metaimage:read_metaimage" if suffix(path) in formats.METAIMAGE else "nrrd:read_nrrd"
    stored = resolve_name(f"dpt.io._volumes.{read}")(path, may_be_flat=True, **options)
    if stored.affine is None:
        return Frames(stored.values, notices=stored.notices)
    axes, origin = stored.affine[:2, :2], tuple(stored.affine[:2, 3].tolist())
    pitch = tuple(np.diag(axes).tolist())
    if min(pitch) <= 0 or not np.allclose(axes, np.diag(pitch), atol=1e-6 * min(pitch)):
        raise ContractError(
            "its axes are turned or mirrored; projections with the identity direction are needed"
        )
    return Frames(stored.values, spacing_mm=pitch, detector_origin_mm=origin, notices=stored.notices)


def refuse_colour_array(values: NDArray) -> None:
    if values.shape[2] in (3, 4) and math.prod(values.shape[:2]) > 64 and values.dtype == "u1":
        raise ContractError(f"its shape, {values.shape}, is that of a colour picture; save one channel")


def _read_array(path: Path) -> Frames:
    notices: list[str] = []
    values = as_stack(read_npy(path, notices, stack_shape))
    refuse_colour_array(values)
    return Frames(values, notices=notices)


def read_frames(
    path: Path, options: GeometryOptions, *, as_stored: bool = False, with_views: bool = False
) -> Frames:
    """Read one image file. For DICOM, `as_stored` ignores tags about the values; `with_views` finds views."""
    with reading(path, "an image"):
        if path.is_dir():
            raise ContractError("it is a folder; one image file is needed (load_scan reads a folder)")
        if suffix(path) in formats.DICOM or formats.is_dicom(path):
            from dpt.io._images.radiograph_dicom import read_dicom

            return read_dicom(path, options, as_stored, with_views)
        for suffixes, read in (
            (formats.TIFF, _read_tiff),
            (formats.PICTURES, _read_picture),
            (formats.METAIMAGE + formats.NRRD, read_itk_image),
            ((".npy",), _read_array),
        ):
            if suffix(path) in suffixes:
                return read(path)
        formats.refuse_unread_format(path)
        raise ContractError(
            f"it is not DICOM, and its name does not end in one of {', '.join(formats.IMAGES)}"
        )
