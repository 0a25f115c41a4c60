"""From the stored values of DICOM slices to HU, and notices of the tags that change their meaning."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import open_dicom, storage_class
from dpt.io._common.dicom_pixels import decode_pixels
from dpt.io._common.frame_tags import FrameTags, read_frame_tags
from dpt.io._common.reading import one_line, reading
from dpt.io._volumes.volume_headers import parse_units, rescale

_AIR_HU, _HIGHEST_USUAL_HU = -1000, 3071
_PROJECTED = "each slice is a projection through a slab, not a section"
# For each tag, the values that dpt does not act on, and what they mean for the volume.
_CAUTIONS = {
    "AnatomicalOrientationType": {"QUADRUPED": "its axes are an animal's, and were taken as a person's LPS"},
    "MultienergyCTAcquisition": {
        "YES": "the values may be those of one energy or material, not a usual CT's"
    },
    "PhotometricInterpretation": {
        "MONOCHROME1": "low values are shown bright; they were not inverted",
        "PALETTE COLOR": "the values are indices into a palette, which was not applied",
    },
    "PresentationLUTShape": {"INVERSE": "low values are shown bright; they were not inverted"},
    "ShutterShape": dict.fromkeys(("RECTANGULAR", "CIRCULAR", "POLYGONAL", "BITMAP"), "it was not applied"),
    "VolumetricProperties": {"DISTORTED": "its voxels are not where the positions put them"},
    "VolumeBasedCalculationTechnique": dict.fromkeys(
        ("MAX_IP", "MIN_IP", "VOLUME_RENDER", "SURFACE_RENDER"), _PROJECTED
    )
    | {"CURVED_MPR": "its slices are curved, and were taken as flat"},
    "ImageType": dict.fromkeys(("MIP", "MINIP", "PROJECTION IMAGE"), _PROJECTED),
}


def _replace_padding(
    dataset: Dataset, stored: NDArray, values: NDArray, units: str, notices: list[str]
) -> NDArray:
    """Turn the padding around the field of view into air, where it would be denser than that."""
    first, last = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(first, int) or stored.dtype.kind == "f":
        return values
    # The tags' sign is often written wrongly, so their bits are read in the type of the pixels.
    ends = np.array([first, last if isinstance(last, int) else first]).astype(stored.dtype)
    padded = (stored >= ends.min()) & (stored <= ends.max())
    padding = values[padded]
    if not padding.size or padding.max() <= (_AIR_HU if units == "hu" else values.min()):
        return values
    # Some files name a value that tissue also has. True padding fills the corners, or is off the scale.
    in_corners = padded[[0, 0, -1, -1], [0, -1, 0, -1]].all()
    if units == "hu" and (in_corners or padding.min() > _HIGHEST_USUAL_HU):
        return np.where(padded, np.float32(_AIR_HU), values)
    reason = "tissue may have it too" if units == "hu" else "the value of air is unknown"
    notices.append(f"voxels with its PixelPaddingValue, {first}, were kept as they are, since {reason}")
    return values


def _rescale_frame(
    dataset: Dataset, tags: FrameTags, stored: NDArray, notices: list[str]
) -> tuple[NDArray, str]:
    """Return one frame's rescaled values and their units."""
    intercept, kind = tags.get("RescaleIntercept"), tags.get("RescaleType")
    line = (*tags.numbers_or("RescaleSlope", 1).tolist(), *tags.numbers_or("RescaleIntercept", 0).tolist())
    if dataset.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored, dataset)
        kind = dataset.ModalityLUTSequence[0].get("ModalityLUTType")
    elif line[0] == 0:
        raise ContractError("RescaleSlope is 0, which would erase the image")
    else:
        values = rescale(stored, *line)
    modality = dataset.get("Modality")
    is_ct = modality == "CT" if modality else "CT Image" in storage_class(dataset)
    # The CT Image module requires RescaleType only where the values are not HU.
    units = "hu" if kind is None and is_ct and intercept is not None else parse_units(str(kind))
    if is_ct and kind is not None and units == "unknown":
        notices.append(f"its RescaleType is {one_line(kind):.20}, so its values were not taken as HU")
    for mapping in tags.get("RealWorldValueMappingSequence") or ():
        if (mapping.get("RealWorldValueSlope"), mapping.get("RealWorldValueIntercept")) != line:
            label = one_line(mapping.get("LUTLabel") or "unlabelled")
            notices.append(f"its RealWorldValueMappingSequence ({label:.20}) was not applied")
    return _replace_padding(dataset, stored, values, units, notices), units


def read_slice_values(path: Path, notices: list[str]) -> Iterator[tuple[NDArray, str]]:
    """Yield the rescaled values of each frame of a file, with their units. Notices may repeat."""
    with reading(path, "DICOM"):
        dataset = open_dicom(path, pixels=True)
        if dataset is None or "Rows" not in dataset:
            raise ContractError("it is truncated, inside its pixel data")
        frames = decode_pixels(dataset)
        for stored, tags in zip(frames, read_frame_tags(dataset, len(frames)), strict=True):
            for keyword, meanings in _CAUTIONS.items():
                words = filter(meanings.__contains__, tags.words(keyword))
                notices += (f"its {keyword} is {word}: {meanings[word]}" for word in words)
            yield _rescale_frame(dataset, tags, stored, notices)
