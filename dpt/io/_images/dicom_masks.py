"""The pixels of a DICOM radiograph that hold no measurement: shuttered, collimated or padded."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dpt.io._common.frame_tags import FrameTags
from dpt.io._geometry.rt_image_views import project_to_collimator

Mask = NDArray[np.bool_]
_EDGES = ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal")


def _read_outlines(tags: FrameTags) -> Iterator[tuple[str, str, tuple[float, ...]]]:
    """Yield (device, shape, numbers). Rows and columns count from 1, and unreadable tags are left out."""
    for device in ("Shutter", "Collimator"):
        for shape in tags.words(f"{device}Shape"):
            keywords = {
                "RECTANGULAR": [f"{device}{edge}Edge" for edge in _EDGES],
                "CIRCULAR": [f"CenterOfCircular{device}", f"RadiusOfCircular{device}"],
                "POLYGONAL": [f"VerticesOfThePolygonal{device}"],
            }.get(shape, [])
            parts = [tags.numbers(keyword) for keyword in keywords]
            yield device, shape, tuple(n for part in parts if part is not None for n in part.tolist())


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


def _draw_aperture(tags: FrameTags, size: tuple[int, ...]) -> Mask | None:
    """Return the pixels that a treatment beam's jaws and leaves leave open, or None if that is unknown."""
    if (points := project_to_collimator(tags, size)) is None:
        return None
    opening = np.ones(size, bool)
    for device in (FrameTags([item]) for item in tags.get("BeamLimitingDeviceSequence")):
        kind, positions = device.word("RTBeamLimitingDeviceType"), device.numbers("LeafJawPositions")
        along, across = points[::-1] if kind.endswith("Y") else points
        # A pair of jaws is one pair of leaves without end. Beyond the last leaf, the jaws alone count.
        edges = device.numbers("LeafPositionBoundaries") if "MLC" in kind else np.array([-np.inf, np.inf])
        if positions is None or edges is None or len(positions) != 2 * (len(edges) - 1):
            return None
        low, high = np.pad(positions.reshape(2, -1), ((0, 0), (1, 1)), constant_values=np.nan)
        leaf = np.searchsorted(edges, across)
        opening &= ~((along < low[leaf]) | (along > high[leaf]))
    return opening


def _draw_openings(
    frames: Sequence[FrameTags], size: tuple[int, ...]
) -> Iterator[tuple[int, str, Mask | None]]:
    """Yield a frame's index, a tag that limits it, and the pixels left open; None if dpt cannot tell."""
    draw = lru_cache(8)(_draw_outline)
    for index, tags in enumerate(frames):
        width, height = tags.pitch("ImagerPixelSpacing") or tags.pitch("PixelSpacing") or (1, 1)
        for device, shape, numbers in _read_outlines(tags):
            yield index, f"{device}Shape ({shape})", draw(device, shape, numbers, size, height / width)
        if tags.word("FieldOfViewShape") in ("ROUND", "HEXAGONAL"):
            circle = ((size[0] + 1) / 2, (size[1] + 1) / 2, max(size[0] * height / width, size[1]) / 2)
            yield index, "FieldOfViewShape", draw("", "CIRCULAR", circle, size, height / width)
        # A DRR records the planned field, and shows what is outside it too.
        if "DRR" not in tags.words("ImageType"):
            if tags.get("BeamLimitingDeviceSequence"):
                # A double exposure adds an open field, and a kV imager does not look through these jaws.
                once = len(tags.get("ExposureSequence") or []) <= len(frames)
                portal = "PORTAL" in tags.words("ImageType") and (tags.number("KVP") or np.inf) >= 1000
                aperture = _draw_aperture(tags, size) if once and portal else None
                yield index, "BeamLimitingDeviceSequence", aperture
            for keyword in ("DiaphragmPosition", "BlockSequence"):
                if tags.get(keyword):
                    yield index, keyword, None


def read_mask(frames: Sequence[FrameTags], stored: NDArray, notices: list[str]) -> Mask | None:
    """Return (frames, rows, columns), True for the pixels that count; or None if all do."""
    mask, causes, unused = None, [], []
    for index, cause, opening in _draw_openings(frames, stored.shape[1:]):
        if opening is None or not opening.any():
            unused.append(cause)
        elif not opening.all():
            mask = np.ones(stored.shape, bool) if mask is None else mask
            mask[index] &= opening
            causes.append(cause)
    notices += (
        f"its {cause} is not applied as a mask; any shadow counts as depth" for cause in dict.fromkeys(unused)
    )
    if (padding := frames[0].number("PixelPaddingValue")) is not None:
        low, high = sorted((padding, *frames[0].numbers_or("PixelPaddingRangeLimit", padding)))
        if not (unpadded := (stored < low) | (stored > high)).all():
            mask = unpadded if mask is None else mask & unpadded
            causes.append("PixelPaddingValue")
    if mask is None:
        return None
    cause = " and ".join(dict.fromkeys(causes))
    if not mask.any():
        notices.append(f"its {cause} would leave no pixel, and is not applied")
        return None
    notices.append(f"{1 - mask.mean():.1%} of the pixels hold no measurement, according to its {cause}")
    return mask
