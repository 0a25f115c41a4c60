"""Reading one image file, whatever its format. Each library is imported when it is needed."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpt.contracts import ContractError
from dpt.io._common import formats
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.npy_files import map_npy
from dpt.io._common.reading import noting, reading, suffix
from dpt.io._common.shapes import turn_upright
from dpt.io._images.frames import Frames, restore_saved_frames, to_grey
from dpt.io._images.image_stacks import unmap
from dpt.io._volumes.metaimage import read_metaimage
from dpt.io._volumes.nrrd import read_nrrd

_END_MARKS = {"PNG": b"IEND", "JPEG": b"\xff\xd9"}
_GREY_TYPES = {"L": "u1", "I;16": "u2", "I;16B": "u2", "I": "i4", "F": "f4"}
_ORIENTATION_TAG = 274


def _read_picture(path: Path, header_only: bool) -> Frames:
    from PIL import Image

    with path.open("rb") as file, Image.open(path, formats=("PNG", "JPEG", "BMP", "PPM")) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ContractError("it is an animation; save its frames as a TIFF stack")
        # Without its mark the file is probably cut short, which decoding it will show.
        file.seek(max(path.stat().st_size - 16, 0))
        is_whole = _END_MARKS.get(image.format or "", b"no mark") in file.read()
        if header_only and is_whole and not image.info.keys() & {formats.PNG_KEY, "exif"}:
            zero = np.zeros((), _GREY_TYPES.get(image.mode, "u1"))
            return Frames(np.broadcast_to(zero, (1, image.height, image.width)))
        is_grey = image.mode in _GREY_TYPES
        values = np.asarray(image) if is_grey else to_grey(np.asarray(image.convert("RGBA")))
        if record := image.info.get(formats.PNG_KEY):
            return restore_saved_frames(values[None], record)
        return Frames(turn_upright(values[None], image.getexif().get(_ORIENTATION_TAG, 1)))


def _read_itk_image(path: Path) -> Frames:
    """Return the frames of a MetaImage or NRRD file, with their pitch and origin."""
    stored = (read_metaimage if suffix(path) in formats.METAIMAGE else read_nrrd)(path, may_be_flat=True)
    frames = Frames(unmap(values := stored.load()))
    if isinstance(values, np.memmap):
        frames.data_files = (Path(str(values.filename)),)
    if stored.affine is not None:
        pitch = np.diag(axes := stored.affine[:2, :2])
        if pitch.min() <= 0 or not np.allclose(axes, np.diag(pitch), atol=1e-6 * pitch.min()):
            raise ContractError("its axes are turned or mirrored; the identity direction is needed")
        frames.spacing_mm = tuple(pitch.tolist())
        frames.detector_origin_mm = tuple(stored.affine[:2, 3].tolist())
    return frames


def _read_array(path: Path) -> Frames:
    values = unmap(map_npy(path))
    if values.shape[2] in (3, 4) and math.prod(values.shape[:2]) > 64 and values.dtype == "u1":
        raise ContractError(f"its shape, {values.shape}, is that of a colour picture; save one channel")
    return Frames(values)


def read_frames(
    path: Path,
    options: GeometryOptions,
    as_stored: bool = False,
    with_views: bool = False,
    header_only: bool = False,
) -> Frames:
    """Open one image file. The values stay in it where its format allows.

    For DICOM, `as_stored` only rescales the values, and `with_views` finds views. With `header_only`, DICOM
    and pictures may give zeros that take no memory.
    """
    with reading(path, "an image"), noting() as notices:
        if path.is_dir():
            raise ContractError("it is a folder; one image file is needed (load_scan reads a folder)")
        if (ending := suffix(path)) in formats.DICOM or formats.is_dicom(path):
            from dpt.io._images.radiograph_dicom import read_dicom

            frames = read_dicom(path, options, as_stored, with_views, header_only)
        elif ending in formats.TIFF:
            from dpt.io._images.tiff_images import read_tiff

            frames = read_tiff(path)
        elif ending in formats.PICTURES:
            frames = _read_picture(path, header_only)
        elif ending in formats.IMAGES:
            frames = _read_array(path) if ending == ".npy" else _read_itk_image(path)
        else:
            formats.refuse_unread_format(path)
            raise ContractError(
                f"it is not DICOM, and its name does not end in one of {', '.join(formats.IMAGES)}"
            )
    return replace(frames, notices=notices)
