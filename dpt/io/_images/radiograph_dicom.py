"""Reading a DICOM radiograph: its values, its mask and its views."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import frames_shape, ignore_pydicom_warnings, open_dicom, storage_class
from dpt.io._common.dicom_pixels import check_has_pixels, decode_pixels
from dpt.io._common.formats import PRIVATE_CREATOR, PRIVATE_GROUP
from dpt.io._common.frame_tags import FrameTags, read_frame_tags
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.shapes import check_view_count
from dpt.io._geometry.dicom_views import read_dicom_views, read_pitch
from dpt.io._images.dicom_masks import read_mask
from dpt.io._images.dicom_values import describe_processing, grows_with_beam, interpret_values, rescale
from dpt.io._images.frames import Frames, restore_saved_frames, to_grey

_NOT_PROJECTIONS = ("CT", "MR", "PT", "US", "SEG", "RTDOSE")


def _check_is_radiograph(dataset: Dataset) -> None:
    tags, kind = FrameTags([dataset]), storage_class(dataset)
    if (modality := tags.word("Modality")) in _NOT_PROJECTIONS:
        raise ContractError(f"its Modality is {modality}; a radiograph (DX, CR, XA, RF, RTIMAGE) is needed")
    if kind.startswith(("X-Ray 3D", "Breast Tomosynthesis")):
        raise ContractError(f"it holds reconstructed slices ({kind}); a radiograph is needed")
    if modality == "RTIMAGE" and (content := {"FLUENCE", "BLANK"}.intersection(tags.words("ImageType"))):
        raise ContractError(f"its ImageType is {content.pop()}; an image of the patient is needed")
    if tags.word("PhotometricInterpretation") == "PALETTE COLOR":
        raise ContractError("it is in palette colour; a grey image is needed")


def _decode(dataset: Dataset, notices: list[str]) -> NDArray:
    if dataset.get("SamplesPerPixel", 1) == 3:
        return to_grey(dataset.pixel_array, notices).reshape(frames_shape(dataset))
    return decode_pixels(dataset)


def _find_saved_record(dataset: Dataset) -> str | None:
    try:
        value = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR)[0x01].value
    except KeyError:
        return None
    # An archive that rewrites the file with implicit types leaves bytes.
    return value.decode("ascii").rstrip("\0 ") if isinstance(value, bytes) else str(value)


def _read_values(dataset: Dataset, tags: Sequence[FrameTags], as_stored: bool) -> Frames:
    notices: list[str] = []
    stored = _decode(dataset, notices)
    if record := _find_saved_record(dataset):
        # Another program may have stored the same picture inverted, and kept the private tag.
        inverted = dataset.get("PhotometricInterpretation") == "MONOCHROME1" and grows_with_beam(tags[0], [])
        return restore_saved_frames(np.invert(stored) if inverted else stored, record)
    if as_stored:
        values, pixels = rescale(stored, dataset, tags), None
    else:
        values, pixels = interpret_values(stored, dataset, tags, notices)
    notices += describe_processing(tags[0])
    return Frames(values, pixels, mask=read_mask(tags, stored, notices), notices=notices)


def read_dicom(
    path: Path, options: GeometryOptions, as_stored: bool, with_views: bool, *, header_only: bool = False
) -> Frames:
    """Read a file. With `as_stored`, the values are only rescaled, and the caller says what they measure.

    With `header_only`, the values are FP32 zeros that take no memory, and nothing is said about them.
    """
    with ignore_pydicom_warnings():
        dataset = open_dicom(path, pixels=not header_only)
        if dataset is None:
            raise ContractError("it is truncated, or is not DICOM")
        if not header_only:
            check_has_pixels(dataset)
        _check_is_radiograph(dataset)
        shape = frames_shape(dataset)
        check_view_count(shape[0])
        tags = read_frame_tags(dataset, shape[0])
        if header_only:
            blank, record = np.broadcast_to(np.float32(0), shape), _find_saved_record(dataset)
            frames = restore_saved_frames(blank, record) if record else Frames(blank)
        else:
            frames = _read_values(dataset, tags, as_stored)
        frames.number = number if isinstance(number := dataset.get("InstanceNumber"), int) else None
        if frames.views is None:
            # A pitch that changes between frames cannot complete a geometry file.
            notices: list[str] = []
            pitches = {read_pitch(each, notices) for each in tags}
            frames.spacing_mm = pitches.pop() if len(pitches) == 1 else None
            if options.spacing_mm is None:
                frames.notices += dict.fromkeys(notices)
            if with_views:
                frames.views, frames.missing, frames.view_notices = read_dicom_views(tags, shape[1:], options)
    return frames
