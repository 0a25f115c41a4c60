"""The pixels of DICOM radiographs, and what they say about the beam."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import frame_tag, frames_shape, open_dicom, without_pydicom_warnings
from dpt.io._common.dicom_pixels import check_has_pixels, stored_pixels
from dpt.io._common.formats import PRIVATE_CREATOR, PRIVATE_GROUP
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.shapes import check_view_count
from dpt.io._geometry.dicom_views import tagged_pitch, tagged_views
from dpt.io._images.frames import Frames, restore_saved_frames, to_grey

_SLICES = ("CT", "MR", "PT", "US", "SEG")
# These are shown as the beam is, bone dark. The rest are shown as film is, bone bright.
_FLUOROSCOPY = ("XA", "RF")


def _stored_values(dataset: Dataset, notices: list[str]) -> NDArray:
    check_has_pixels(dataset)
    modality = str(dataset.get("Modality", ""))
    if modality in _SLICES:
        raise ContractError(f"its Modality is {modality}; a radiograph (DX, CR, XA, RF) is needed")
    shape = frames_shape(dataset)
    check_view_count(shape[0])
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise ContractError("it is in palette colour; a grey image is needed")
    if dataset.get("SamplesPerPixel", 1) == 3:
        return to_grey(dataset.pixel_array, notices).reshape(shape)
    return stored_pixels(dataset)


def _own_record(dataset: Dataset) -> str | None:
    try:
        value = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR)[0x01].value
    except KeyError:
        return None
    # An archive that rewrites the file with implicit types leaves bytes.
    return value.decode("ascii").rstrip("\0 ") if isinstance(value, bytes) else str(value)


def _meaning(dataset: Dataset, notices: list[str]) -> tuple[bool, bool]:
    """Return whether the stored values are linear in the beam, and whether they grow with it."""
    relationship = str(frame_tag(dataset, 0, "PixelIntensityRelationship") or "")
    sign = frame_tag(dataset, 0, "PixelIntensityRelationshipSign")
    if sign:
        return relationship == "LIN", sign > 0
    bone_dark = dataset.get("Modality") in _FLUOROSCOPY
    usually_grows = bone_dark == (dataset.get("PhotometricInterpretation") != "MONOCHROME1")
    lacking = "the file has no PixelIntensityRelationshipSign"
    if relationship in ("LIN", "LOG"):
        if not usually_grows:
            notices.append(
                f"{lacking}; its values are taken to grow with the beam, although bone would then be "
                f"{'bright' if bone_dark else 'dark'} on display; if they do not, give `pixels`"
            )
        return relationship == "LIN", True
    notices.append(
        f"{lacking}; bone is taken to be {'dark' if bone_dark else 'bright'} on display, as is usual for its "
        "modality"
    )
    return False, usually_grows


def _frames(dataset: Dataset, as_stored: bool) -> Frames:
    notices: list[str] = []
    values = _stored_values(dataset, notices)
    if record := _own_record(dataset):
        # Another program may have stored the same picture the other way up, and kept the private tag.
        inverted = dataset.get("PhotometricInterpretation") == "MONOCHROME1" and _meaning(dataset, [])[1]
        return restore_saved_frames(np.invert(values) if inverted else values, record)
    if as_stored:
        return Frames(apply_modality_lut(values, dataset), notices=notices)
    linear, grows = _meaning(dataset, notices)
    if dataset.get("ModalityLUTSequence") and frame_tag(dataset, 0, "PixelIntensityRelationship") == "LOG":
        # The table of a logarithmic image leads back to values proportional to the beam.
        return Frames(apply_modality_lut(values, dataset), "counts", notices=notices)
    if not linear:
        return Frames(values, "log_counts" if grows else "scaled_depth", notices=notices)
    if not grows:
        bits = int(dataset.BitsStored) - int(dataset.PixelRepresentation)
        return Frames((2**bits - 1) - values.astype(np.int64), "counts", notices=notices)
    return Frames(apply_modality_lut(values, dataset), "counts", notices=notices)


def read_dicom(path: Path, options: GeometryOptions, as_stored: bool, placed: bool) -> Frames:
    with without_pydicom_warnings():
        dataset = open_dicom(path, pixels=True)
        if dataset is None:
            raise ContractError("it is truncated, or is not DICOM")
        frames = _frames(dataset, as_stored)
        frames.number = number if isinstance(number := dataset.get("InstanceNumber"), int) else None
        if frames.views is None:
            frames.spacing_mm = tagged_pitch(dataset, frames.notices)
        if frames.views is None and placed:
            frames.views, frames.missing, frames.view_notices = tagged_views(
                dataset, frames.values.shape, frames.spacing_mm, options
            )
    return frames
