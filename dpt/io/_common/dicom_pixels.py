"""Grey DICOM pixels: decoding the transfer syntaxes in common use, and rescaling the stored values."""

import math
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_modality_lut, pixel_array
from pydicom.pixels.utils import get_j2k_parameters

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import Tags, frames_shape
from dpt.io._common.shapes import check_fits

# pydicom's own decoders for these are GPL, end the process on damaged data, or need further packages.
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(_JPEG_2000, "jpeg2k_decode"),
}
_END_OF_IMAGE = b"\xff\xd9"


def _decode_frame(encoded: bytes, dataset: Dataset) -> NDArray:
    import imagecodecs

    syntax, bits = dataset.file_meta.TransferSyntaxUID, dataset.BitsStored
    if syntax in _JPEG_2000:
        bits = get_j2k_parameters(encoded).get("precision", bits)
    elif _END_OF_IMAGE not in encoded[-16:]:
        # libjpeg would fill in what is missing.
        raise ContractError("a compressed frame is truncated")
    frame = getattr(imagecodecs, _DECODERS[syntax])(encoded)
    # JPEG has no sign and JPEG 2000's is often wrong, so the tag's sign is applied to the top bit.
    width = max(frame.itemsize, -(-dataset.BitsAllocated // 8), 1 if syntax in _JPEG_2000 else 2)
    unused, kind = 8 * width - bits, "i" if dataset.PixelRepresentation else "u"
    return (frame.astype(f"u{width}") << unused).view(f"{kind}{width}") >> unused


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


def check_has_pixels(dataset: Dataset) -> None:
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ContractError("it holds no pixels: it is truncated, or not an image")


def decode_pixels(dataset: Dataset) -> NDArray:
    """Return a grey image's stored values, (frames, rows, columns), before any rescaling."""
    check_has_pixels(dataset)
    shape, (implicit, little) = frames_shape(dataset), dataset.original_encoding
    check_fits(shape)
    # Scripts leave out the tags for which a grey image allows only one value.
    dataset.SamplesPerPixel = 1
    dataset.PhotometricInterpretation = dataset.get("PhotometricInterpretation") or "MONOCHROME2"
    dataset.BitsStored = dataset.get("BitsStored") or dataset.get("BitsAllocated")
    explicit = uid.ExplicitVRBigEndian if little is False else uid.ExplicitVRLittleEndian
    implied = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", implied).value
    if syntax in uid.UncompressedTransferSyntaxes and "PixelData" in dataset:
        _check_uncompressed(dataset, math.prod(shape))
    if syntax not in _DECODERS:
        return pixel_array(dataset).reshape(shape)
    encoded = islice(generate_frames(dataset.PixelData, number_of_frames=shape[0]), shape[0])
    if (frames := np.array([_decode_frame(one, dataset) for one in encoded])).shape != shape:
        raise ContractError(f"its compressed frames have shape {frames.shape}, but its tags give {shape}")
    return frames


def read_line(tags: Tags) -> list[float]:
    """Return a frame's RescaleSlope and RescaleIntercept."""
    return [*tags.optional("RescaleSlope", default=1).tolist(), *tags.optional("RescaleIntercept").tolist()]


def rescale(stored: NDArray, tags: Tags, table: Dataset | None = None) -> NDArray:
    """Apply a look-up `table`; by default the frame's Modality LUT, or else its slope and intercept."""
    if tables := [table] if table else tags.get("ModalityLUTSequence"):
        holder = Dataset()
        holder.file_meta, holder.ModalityLUTSequence = tags.dataset.file_meta, tables
        # pydicom's look-up stays in the type of the values, which may be too narrow for the table's length.
        return apply_modality_lut(stored.astype(np.int32), holder)
    slope, intercept = read_line(tags)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept
