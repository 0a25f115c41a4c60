"""Decoding grey DICOM pixels, in every transfer syntax that scanners and archives commonly use."""

import math
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array
from pydicom.pixels.utils import get_j2k_parameters

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import frames_shape

# pydicom's own decoders for these are GPL, end the process on damaged data, or need further packages.
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_DECODERS = {
    **dict.fromkeys(_JPEG, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(_JPEG_2000, "jpeg2k_decode"),
}
_END_OF_IMAGE = b"\xff\xd9"


def _decode_frames(dataset: Dataset, shape: tuple[int, ...]) -> NDArray:
    import imagecodecs

    syntax = dataset.file_meta.TransferSyntaxUID
    size = 4 if dataset.BitsAllocated > 16 else 2
    if syntax in _JPEG_2000 and dataset.BitsAllocated <= 8:
        size = 1
    frames: list[NDArray] = []
    for encoded in islice(generate_frames(dataset.PixelData, number_of_frames=shape[0]), shape[0]):
        bits = dataset.BitsStored
        if syntax in _JPEG_2000:
            bits = get_j2k_parameters(encoded).get("precision", bits)
        elif _END_OF_IMAGE not in encoded[-16:]:
            # libjpeg would fill in what is missing.
            raise ContractError(f"its compressed frame {len(frames) + 1} is truncated")
        frame = getattr(imagecodecs, _DECODERS[syntax])(encoded)
        if frame.shape != shape[1:]:
            raise ContractError(f"a compressed frame has shape {frame.shape}; its tags give {shape[1:]}")
        # JPEG has no sign and JPEG 2000's is often wrong, so the tag's sign is applied to the top bit.
        width = max(size, frame.itemsize)
        unused, kind = 8 * width - bits, "i" if dataset.PixelRepresentation else "u"
        frames.append((frame.astype(f"u{width}") << unused).view(f"{kind}{width}") >> unused)
    if len(frames) < shape[0]:
        raise ContractError(f"it holds {len(frames)} of its {shape[0]} frames")
    return np.stack(frames)


def check_has_pixels(dataset: Dataset) -> None:
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ContractError("it holds no pixels: it is truncated, or not an image")


def _fill_in_tags(dataset: Dataset) -> None:
    """Supply the tags that scripts leave out, where a grey image allows only one value."""
    implied = {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsStored": dataset.get("BitsAllocated"),
    }
    for keyword, value in implied.items():
        if not dataset.get(keyword):
            setattr(dataset, keyword, value)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRBigEndian if little is False else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit


def _check_uncompressed(dataset: Dataset, count: int) -> None:
    """Refuse uncompressed pixels that pydicom would silently cut to size or mask."""
    found, needed = len(dataset.PixelData or b""), count * dataset.BitsAllocated // 8
    # Some scanners pad a little.
    if not needed <= found <= 1.1 * needed + 2:
        fault = "it is truncated" if found < needed else "its Rows, Columns or NumberOfFrames is wrong"
        raise ContractError(f"{fault}: its tags describe {needed:,} bytes of pixels, and {found:,} follow")
    unused = (dataset.get("HighBit") or 0) + 1 - dataset.BitsStored
    if unused > 0 and dataset.BitsAllocated == 16:
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        words = np.frombuffer(dataset.PixelData, f"{order}i2", count)
        # A HighBit of 15 is often written by mistake, so the values have to confirm it.
        if not (words % 2**unused).any() and not np.isin(words >> dataset.BitsStored, (0, -1)).all():
            raise ContractError(
                f"its {dataset.BitsStored} bits end at HighBit {dataset.HighBit}, a retired layout; bits "
                "that start at the lowest are needed"
            )


def decode_pixels(dataset: Dataset) -> NDArray:
    """Return a grey image's stored values, (frames, rows, columns), before any rescaling."""
    check_has_pixels(dataset)
    shape = frames_shape(dataset)
    _fill_in_tags(dataset)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in _DECODERS:
        return _decode_frames(dataset, shape)
    if syntax in uid.UncompressedTransferSyntaxes and "PixelData" in dataset:
        _check_uncompressed(dataset, math.prod(shape))
    return pixel_array(dataset).reshape(shape)
