"""3D Slicer's segmentations: NRRD files that name their segments, and keep overlapping ones in layers."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError

# A segment's name, and its ids: its own first, then those of its overlaps with other segments.
Segment = tuple[str, list[int]]


def find_segments(pairs: Mapping[str, str]) -> dict[tuple[int, int], str]:
    """Return the name of each (layer, label value) from an NRRD header's `key:=value` pairs."""
    numbers = sorted({int(match[1]) for key in pairs if (match := re.match(r"Segment(\d+)_(ID|Name)$", key))})
    names = {}
    for number in numbers:
        key = f"Segment{number}_"
        # Files from before Slicer had shared layers give each segment a layer of its own.
        place = int(pairs.get(key + "Layer", number)), int(pairs.get(key + "LabelValue", 1))
        names[place] = pairs.get(key + "Name") or pairs.get(key + "ID", "")
    return names


def merge_layers(layers: NDArray, names: dict[tuple[int, int], str]) -> tuple[NDArray, list[Segment]]:
    """Turn (layers, nz, ny, nx) into one label map, in which each overlap has an id of its own.

    The first layer keeps its values. The other layers' segments take the next ids, and the overlaps follow.
    """
    if len(layers) == 1:
        return layers[0], [(name, [value]) for (layer, value), name in names.items() if layer == 0]
    if layers.dtype.kind == "f":
        raise ContractError("its layers hold a fractional segmentation; save it as a binary label map")
    merged = layers[0].astype(np.int32)
    last = max([int(merged.max()), *(value for layer, value in names if layer == 0)])
    own = {place: place[1] for place in names if place[0] == 0}
    own |= {place: last + count for count, place in enumerate((p for p in names if p[0] != 0), 1)}
    last = max(last, *own.values())
    # The segments that each id stands for.
    members = {label: {label} for label in own.values()}
    for (layer, value), label in own.items():
        if not 0 <= layer < len(layers):
            raise ContractError(f"a segment is in layer {layer}, but it has only {len(layers)} layers")
        if layer > 0:
            inside = layers[layer] == value
            covered, where = np.unique(merged[inside], return_inverse=True)
            ids = np.where(covered == 0, label, last + np.cumsum(covered != 0))
            for old, new in zip(covered.tolist(), ids.tolist(), strict=True):
                members[new] = members.get(old, set()) | {label}
            merged[inside], last = ids[where], last + int(np.count_nonzero(covered))
    return merged, [
        (name, [label for label, parts in members.items() if own[place] in parts])
        for place, name in names.items()
    ]
