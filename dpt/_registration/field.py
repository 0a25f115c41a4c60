"""The part of an X-ray image that shows the patient: inside the collimator's opening, and free of text.

An opening is convex, and the depth steps up across its edge and stays up. The closed path along the best such
steps is found by dynamic programming in polar coordinates, and each stretch of its convex hull is kept if the
steps follow it all along. Text is told by small shapes of exactly one value.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull

from dpt._arguments import Floats
from dpt._scan import bin_pixels

Mask = NDArray[np.bool_]

# The opening is found in an image with about this many pixels across, along spokes that end at its border.
_SIDE, _SPOKES, _SAMPLES = 128, 120, 80
# In samples: half the width of the softest edge, and how far its crest strays as the contrast changes.
_PENUMBRA, _STRAY = 6, 3
# The path moves at most this many samples from one spoke to the next. Each costs this much of an edge's 1.
_MOST_JUMP, _JUMP_COST = 8, 0.03
# What counts as an edge, and so what the image's border is worth.
_EDGE = 0.35
# A blade shows along this share of its length; metal may cross the rest.
_MIN_SUPPORT = 0.8
# Behind a lone blade the gradient stays under this share of the edge's. Anatomy has more detail.
_MAX_DETAIL = 0.3
# Text stands out from what is around it by this share of the image's range.
_TEXT_CONTRAST = 0.08


def _find_text(image: NDArray[np.float32], dense: bool) -> Mask:
    contrast, text = _TEXT_CONTRAST * np.ptp(image), np.zeros(image.shape, bool)
    # An upright stroke has equal neighbours along it and a jump beside it, which noise and blur rule out.
    rows, columns = np.nonzero(image[1:, 1:-1] == image[:-1, 1:-1])
    values, beside = image[rows, columns + 1], [image[rows, columns + side] for side in (0, 2)]
    inks, counts = np.unique(values[(np.abs(beside - values) > contrast).any(axis=0)], return_counts=True)
    for ink in inks[np.argsort(-counts)[: min(2, (counts >= 6).sum())]]:
        labels = ndimage.label(is_ink := image == ink, np.ones((3, 3)))[0]
        areas, side = np.bincount(labels.ravel()), 2 * max(2, max(image.shape) // 80) + 1
        others = ndimage.uniform_filter(np.float32(~is_ink), side)
        steps = ndimage.uniform_filter(image - ink, side) / np.maximum(others, 1e-3)
        strokes = ((areas >= 3) & (areas < image.size / 200))[labels] & is_ink
        text |= ndimage.maximum_filter(strokes & ((np.abs(steps) if dense else steps) > contrast), side)
    return text


def _follow_edges(strengths: Floats) -> NDArray[np.intp]:
    """Return the sample on each spoke of the closed path with the most strength."""
    jumps = np.arange(-_MOST_JUMP, _MOST_JUMP + 1)
    totals, costs = np.full(_SAMPLES + 2 * _MOST_JUMP, -np.inf), _JUMP_COST * np.abs(jumps)
    own, before = totals[_MOST_JUMP:-_MOST_JUMP], sliding_window_view(totals, len(jumps))
    # Running on past both ends closes the path.
    spokes, choices, own[:] = np.arange(-_SPOKES // 6, _SPOKES + _SPOKES // 6), [], 0
    for spoke in spokes:
        choices.append(before - costs)
        own[:] = choices[-1].max(axis=1) + strengths[spoke % _SPOKES]
    path = [own.argmax()]
    for options in choices[:0:-1]:
        path.append(path[-1] + jumps[options[path[-1]].argmax()])
    return np.array(path[::-1])[(spokes >= 0) & (spokes < _SPOKES)]


def _find_blades(image: NDArray[np.float32], has_metal: bool) -> Floats:
    """Return the opening as half planes (K, 3), in which (row, column, 1) gives less than 0."""
    image, last = ndimage.gaussian_filter(image, 1), np.array(image.shape) - 1
    lit = image <= min(np.quantile(image[::2, ::2], 0.4), image.max() - 0.05 * np.ptp(image))
    centre = np.argwhere(lit).mean(axis=0).clip(0.1 * last, 0.9 * last)
    angles = 2 * np.pi * (np.arange(_SPOKES) + 0.5) / _SPOKES
    spokes = np.c_[np.sin(angles), np.cos(angles)]
    spokes *= np.maximum((last - centre) / spokes, -centre / spokes).min(axis=1)[:, None] / (_SAMPLES - 1)
    places = centre + spokes[:, None] * np.arange(_SAMPLES)[:, None]
    depths = ndimage.map_coordinates(image, np.moveaxis(places, -1, 0), order=1, mode="nearest")
    gradients = np.gradient(depths, axis=1)

    def along(values: np.ndarray, samples: int) -> np.ndarray:
        return values[:, np.clip(np.arange(_SAMPLES) + samples, 0, _SAMPLES - 1)]

    inside, beyond = along(depths, -_PENUMBRA), along(depths, _PENUMBRA)
    lasting = np.cumsum(beyond[:, ::-1], axis=1)[:, ::-1] / np.arange(_SAMPLES, 0, -1) - inside
    crests = np.maximum(gradients - np.maximum(along(gradients, -_PENUMBRA), 0), 0)
    crests *= (lasting > np.abs(beyond - inside) / 2) & (
        gradients > 1.5 * along(gradients, _PENUMBRA) * (np.arange(_SAMPLES) < _SAMPLES - _PENUMBRA)
    )
    if has_metal:
        # An implant may be as dark as a blade, but the depth falls again beyond it, and as abruptly.
        lowest, steepest = np.minimum.accumulate(np.flip([beyond, gradients], 2), axis=2)[..., ::-1]
        crests *= (lowest > (inside + beyond) / 2) | (steepest > -gradients / 2)
    strengths = crests / (crests + max(2 * np.median(np.abs(gradients)), 0.004 * np.ptp(image), 1e-30))
    strengths[:, :_PENUMBRA], strengths[:, -1] = -1, _EDGE
    planes = ConvexHull(places[np.arange(_SPOKES), _follow_edges(strengths)]).equations
    with np.errstate(divide="ignore"):
        reaches = -(planes @ [*centre, 1]) / np.maximum(spokes @ planes[:, :2].T, 0)
    at = np.arange(_SPOKES), np.rint(reaches.min(axis=1)).clip(0, _SAMPLES - 1).astype(int)
    strongest, edges = (
        ndimage.maximum_filter1d(each[:, :-1], 2 * _STRAY + 1)[at[0], at[1].clip(max=_SAMPLES - 2)]
        for each in (strengths, gradients)
    )

    is_inner = at[1] < _SAMPLES - 2
    stretches = np.cumsum(~is_inner) % max((~is_inner).sum(), 1)
    blades = [np.zeros((0, 3))]
    for stretch in np.unique(stretches[is_inner]):
        own = is_inner & (stretches == stretch)
        bounds, edge = planes[np.unique(reaches[own].argmin(axis=1))], np.median(edges[own])
        if np.mean(strongest[own] > _EDGE) < _MIN_SUPPORT:
            continue
        # A collimator leaves the middle of the detector open, unless it closes on all sides.
        behind = np.abs(gradients[own][np.arange(_SAMPLES) > at[1][own, None] + _PENUMBRA])
        is_lone = own.mean() < 0.4 and behind.size and np.quantile(behind, 0.9) > _MAX_DETAIL * edge
        if not own.all() and ((bounds @ [*last / 2, 1]).max() > 0 or (is_lone and is_inner.mean() < 0.4)):
            continue
        # The smoothing alone makes a step 3 pixels wide.
        width = np.median(((beyond - inside)[at] * np.hypot(*spokes.T))[own]) / edge
        blades.append(bounds + np.array([0, 0, 1.5 + np.sqrt(max(width**2 - 9, 0))]))
    return np.vstack(blades)


def find_field(image: NDArray, *, has_metal: bool = False) -> Mask:
    """Return the pixels of finite depths (rows, columns) that are neither behind the collimator nor text.

    With `has_metal`, dense shapes are less readily taken for either, as they may be what is registered.
    """
    image = np.asarray(image, np.float32)
    field = ~_find_text(image, dense=not has_metal)
    factor = int(np.clip(round(max(image.shape) / _SIDE), 1, max(min(image.shape) // 12, 1)))
    small = bin_pixels(image, factor, factor)
    if not field.all() and not (text := bin_pixels(~field, factor, factor) > 0).all():
        small = small[
            tuple(ndimage.distance_transform_edt(text, return_distances=False, return_indices=True))
        ]
    down, across, offsets = _find_blades(small, has_metal).T
    rows, columns = ((np.arange(size) + 0.5) / factor - 0.5 for size in image.shape)
    bounds = -(rows[:, None] * down + offsets) / np.where(across == 0, 1e-12, across)
    field &= columns > bounds[:, across < 0].max(axis=1, initial=-np.inf)[:, None]
    field &= columns < bounds[:, across >= 0].min(axis=1, initial=np.inf)[:, None]
    return field if field.mean() > 0.01 else np.ones_like(field)
