"""The pixels of a DICOM radiograph that hold no measurement: shuttered, collimated or padded."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dpt.io._common.dicom_files import Tags
from dpt.io._common.reading import note
from dpt.io._geometry.rt_image_views import project_to_collimator

Mask = NDArray[np.bool_]
# The tags of each shape of a shutter or a collimator. Their rows and columns count from 1.
_OUTLINES = {
    "RECTANGULAR": (
        "{}LeftVerticalEdge",
        "{}RightVerticalEdge",
        "{}UpperHorizontalEdge",
        "{}LowerHorizontalEdge",
    ),
    "CIRCULAR": ("CenterOfCircular{}", "RadiusOfCircular{}"),
    "POLYGONAL": ("VerticesOfThePolygonal{}",),
}


@lru_cache(4)
def _draw_outline(
    device: str, shape: str, numbers: tuple[float, ...], size: tuple[int, ...], aspect: float
) -> Mask | None:
    """Return the open pixels, or None if the numbers make no such shape. `aspect` is height over width."""
    rows, columns = np.ogrid[1 : size[0] + 1, 1 : size[1] + 1]
    if shape == "RECTANGULAR" and len(numbers) == 4:
        left, right, upper, lower = numbers
        if device == "Collimator":
            # Its edges are the first pixels in full shadow, at most one pixel outside the image
            # (PS3.3 C.8.7.3.1.1). Some devices write other units.
            if min(numbers) < 0 or right > size[1] + 1 or lower > size[0] + 1:
                return None
            left, right, upper, lower = left + 1, right - 1, upper + 1, lower - 1
        return (left <= columns) & (columns <= right) & (upper <= rows) & (rows <= lower)
    if shape == "CIRCULAR" and len(numbers) == 3:
        return ((rows - numbers[0]) * aspect) ** 2 + (columns - numbers[1]) ** 2 <= numbers[2] ** 2
    if shape == "POLYGONAL" and len(numbers) >= 6 and len(numbers) % 2 == 0:
        from PIL import Image, ImageDraw

        canvas = Image.new("1", (size[1], size[0]))
        ImageDraw.Draw(canvas).polygon((np.reshape(numbers, (-1, 2))[:, ::-1] - 1).ravel().tolist(), fill=1)
        return np.asarray(canvas)
    return None


def _draw_aperture(tags: Tags, size: tuple[int, ...]) -> Mask | None:
    """Return the pixels that a treatment beam's jaws and leaves leave open, or None if that is unknown."""
    if (points := project_to_collimator(tags, size)) is None:
        return None
    opening = np.ones(size, bool)
    for device in map(Tags, tags.get("BeamLimitingDeviceSequence")):
        kind, positions = device.word("RTBeamLimitingDeviceType"), device.numbers("LeafJawPositions")
        along, across = points[::-1] if kind.endswith("Y") else points
        # A pair of jaws is one pair of leaves without end. Beyond the last leaf, the jaws alone count.
        edges = device.numbers("LeafPositionBoundaries") if "MLC" in kind else [-np.inf, np.inf]
        if not positions or len(positions) != 2 * (len(edges) - 1):
            return None
        low, high = np.pad(np.reshape(positions, (2, -1)), ((0, 0), (1, 1)), constant_values=np.nan)
        leaf = np.searchsorted(edges, across)
        opening &= ~((along < low[leaf]) | (along > high[leaf]))
    return opening


def _draw_openings(tags: Tags, size: tuple[int, ...]) -> Iterator[tuple[str, Mask | None]]:
    """Yield each tag that limits a frame, and the pixels that it leaves open; None if dpt cannot tell."""
    width, height = tags.pitch("ImagerPixelSpacing") or tags.pitch("PixelSpacing") or (1, 1)
    for device in ("Shutter", "Collimator"):
        for shape in tags.words(f"{device}Shape"):
            keywords = (keyword.format(device) for keyword in _OUTLINES.get(shape, ()))
            numbers = tuple(number for keyword in keywords for number in tags.numbers(keyword))
            yield f"{device}Shape ({shape})", _draw_outline(device, shape, numbers, size, height / width)
    if tags.word("FieldOfViewShape") in ("ROUND", "HEXAGONAL"):
        circle = ((size[0] + 1) / 2, (size[1] + 1) / 2, max(size[0] * height / width, size[1]) / 2)
        yield "FieldOfViewShape", _draw_outline("", "CIRCULAR", circle, size, height / width)
    # A DRR records the planned field, and shows what is outside it too.
    if "DRR" not in (kinds := tags.words("ImageType")):
        if tags.get("BeamLimitingDeviceSequence"):
            # A double exposure adds an open field, and a kV imager does not look through these jaws.
            once = len(tags.get("ExposureSequence") or []) <= (tags.number("NumberOfFrames") or 1)
            portal = "PORTAL" in kinds and (tags.number("KVP") or np.inf) >= 1000
            yield "BeamLimitingDeviceSequence", _draw_aperture(tags, size) if once and portal else None
        yield from ((one, None) for one in ("DiaphragmPosition", "BlockSequence") if tags.get(one))


def read_mask(frames: Sequence[Tags], stored: NDArray) -> Mask | None:
    """Return (frames, rows, columns), True for the pixels that count; or None if all do."""
    mask, causes = np.ones(stored.shape, bool), dict[str, None]()
    for tags, image, measured in zip(frames, stored, mask, strict=True):
        openings = list(_draw_openings(tags, image.shape))
        if (padding := tags.number("PixelPaddingValue")) is not None:
            low, high = sorted((padding, *tags.optional("PixelPaddingRangeLimit", default=padding)))
            openings.append(("PixelPaddingValue", (image < low) | (image > high)))
        for cause, opening in openings:
            if opening is None or not (measured & opening).any():
                note(f"its {cause} is not applied as a mask; any shadow counts as depth")
            elif not opening.all():
                measured &= opening
                causes[cause] = None
    if causes:
        note(f"{1 - mask.mean():.1%} of the pixels hold no measurement, by its {' and '.join(causes)}")
    return mask if causes else None
