"""From the stored values of DICOM slices to HU, and notices of the tags that change their meaning."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.dicom_files import Tags, open_dicom, read_frame_tags, storage_class
from dpt.io._common.dicom_pixels import decode_pixels, read_line, rescale
from dpt.io._common.reading import note, one_line, reading
from dpt.io._volumes.volume_headers import parse_units

_AIR_HU, _HIGHEST_USUAL_HU = -1000, 3071
_PROJECTED = "each slice is a projection through a slab, not a section"
_INVERTED = "low values are shown bright; they were not inverted"
# The tags and values that dpt does not act on, and what they mean for the volume.
_CAUTIONS = (
    ("AnatomicalOrientationType", {"QUADRUPED"}, "an animal's axes were taken as a person's LPS"),
    ("MultienergyCTAcquisition", {"YES"}, "the values may be of one energy or material, not a usual CT's"),
    ("PhotometricInterpretation", {"MONOCHROME1"}, _INVERTED),
    ("PhotometricInterpretation", {"PALETTE COLOR"}, "the values index a palette, which was not applied"),
    ("PresentationLUTShape", {"INVERSE"}, _INVERTED),
    ("ShutterShape", {"RECTANGULAR", "CIRCULAR", "POLYGONAL", "BITMAP"}, "it was not applied"),
    ("VolumetricProperties", {"DISTORTED"}, "its voxels are not where the positions put them"),
    ("VolumeBasedCalculationTechnique", {"MAX_IP", "MIN_IP", "VOLUME_RENDER", "SURFACE_RENDER"}, _PROJECTED),
    ("VolumeBasedCalculationTechnique", {"CURVED_MPR"}, "its slices are curved, and were taken as flat"),
    ("ImageType", {"MIP", "MINIP", "PROJECTION IMAGE"}, _PROJECTED),
)


def _read_units(tags: Tags) -> str:
    table, modality = tags.get("ModalityLUTSequence"), tags.word("Modality")
    kind = table[0].get("ModalityLUTType") if table else tags.get("RescaleType")
    is_ct = modality == "CT" if modality else "CT Image" in storage_class(tags.dataset)
    # The CT Image module requires RescaleType only where the values are not HU.
    if kind is None:
        return "hu" if is_ct and tags.get("RescaleIntercept") is not None else "unknown"
    if (units := parse_units(str(kind))) == "unknown" and is_ct:
        note(f"its RescaleType is {one_line(kind):.20}, so its values were not taken as HU")
    return units


def _replace_padding(tags: Tags, stored: NDArray, values: NDArray, units: str) -> NDArray:
    """Turn the padding around the field of view into air, where it would be denser than that."""
    first, last = tags.get("PixelPaddingValue"), tags.get("PixelPaddingRangeLimit")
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
    note(f"voxels with its PixelPaddingValue, {first}, were kept as they are, since {reason}")
    return values


def read_slice_values(path: Path) -> Iterator[tuple[NDArray, str]]:
    """Yield the rescaled values of each frame of a file, with their units."""
    with reading(path, "DICOM"):
        dataset = open_dicom(path, pixels=True)
        if dataset is None or "Rows" not in dataset:
            raise ContractError("it is truncated, inside its pixel data")
        frames = decode_pixels(dataset)
        for stored, tags in zip(frames, read_frame_tags(dataset, len(frames)), strict=True):
            for keyword, words, meaning in _CAUTIONS:
                for word in sorted(words.intersection(tags.words(keyword))):
                    note(f"its {keyword} is {word}: {meaning}")
            for mapping in map(Tags, tags.get("RealWorldValueMappingSequence") or ()):
                if [*map(mapping.get, ("RealWorldValueSlope", "RealWorldValueIntercept"))] != read_line(tags):
                    label = one_line(mapping.get("LUTLabel") or "unlabelled")
                    note(f"its RealWorldValueMappingSequence ({label:.20}) was not applied")
            if tags.number("RescaleSlope") == 0 and not tags.get("ModalityLUTSequence"):
                raise ContractError("RescaleSlope is 0, which would erase the image")
            units = _read_units(tags)
            yield _replace_padding(tags, stored, rescale(stored, tags), units), units
