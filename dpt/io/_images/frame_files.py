"""Reading one image file, whatever its format. Each library is imported when it is needed."""

import math
from pathlib import Path

import numpy as np

from dpt.contracts import ContractError
from dpt.io._common.facts import Facts
from dpt.io._common.formats import (
    DICOM,
    IMAGES,
    METAIMAGE,
    NRRD,
    PICTURES,
    PNG_KEY,
    RADIOGRAPH_TAG,
    TIFF,
    is_dicom,
)
from dpt.io._common.npy_files import read_npy
from dpt.io._common.reading import reading, suffix
from dpt.io._common.shapes import stack_shape
from dpt.io._images.frames import Frames, grey, own_frames, real_stack


def _tiff(path: Path) -> Frames:
    import tifffile

    from dpt.io._common.tiff_files import opened_tiff, read_pages

    notices: list[str] = []
    with opened_tiff(path) as tiff:
        page = tiff.pages.first
        if tiff.series[0].axes.endswith("YXS") and page.samplesperpixel in (3, 4):
            stack_shape(tiff.series[0].shape[:-1])
            values = grey(tiff.asarray(), notices)
        else:
            values = read_pages(tiff)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = grey(page.colormap.T, notices)[values]
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = (2**page.bitspersample - 1) - values
            notices.append("the TIFF stores white as zero, so its values were inverted")
        if page.tags.valueof("Orientation", 1) != 1:
            notices.append("the TIFF's orientation tag was not applied; rows and columns are as stored")
        record = page.tags.valueof(RADIOGRAPH_TAG)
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
    from dpt.io._volumes.metaimage import read_metaimage
    from dpt.io._volumes.nrrd import read_nrrd

    stored = (read_metaimage if suffix(path) in METAIMAGE else read_nrrd)(path, may_be_flat=True)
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
    notices: list[str] = []
    values = real_stack(read_npy(path, notices, stack_shape))
    if values.shape[2] in (3, 4) and math.prod(values.shape[:2]) > 64 and values.dtype == "u1":
        raise ContractError(f"its shape, {values.shape}, is that of a colour picture; save one channel")
    return Frames(values, notices=notices)


def read_frames(path: Path, facts: Facts, *, as_stored: bool = False, placed: bool = False) -> Frames:
    """Read one image file. For DICOM, `as_stored` ignores tags about the values; `placed` finds views."""
    with reading(path, "an image"):
        if path.is_dir():
            raise ContractError("it is a folder; one image file is needed (load_scan reads a folder)")
        if suffix(path) in DICOM or is_dicom(path):
            from dpt.io._images.radiograph_dicom import read_dicom

            return read_dicom(path, facts, as_stored, placed)
        for suffixes, read in (
            (TIFF, _tiff),
            (PICTURES, _picture),
            (METAIMAGE + NRRD, _itk_stack),
            ((".npy",), _array),
        ):
            if suffix(path) in suffixes:
                return read(path)
        raise ContractError(f"it is not DICOM, and its name does not end in one of {', '.join(IMAGES)}")
