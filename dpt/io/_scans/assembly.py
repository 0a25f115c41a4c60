"""From what a reader found to a scan: its views, its fields, its usable images, and its identity."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._limits import Limit
from dpt._scan import Scan, Stack
from dpt.contracts import ContractError
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.reading import reading
from dpt.io._images.depths import VIEWS_TO_JUDGE, convert, mask_pixels
from dpt.io._images.image_stacks import join_stacks, stamp
from dpt.io._images.references import Reference, describe_clipping
from dpt.io._scans.reference_files import read_given_reference
from dpt.io._scans.row_cache import cache_rows
from dpt.io._scans.scan_sources import align_axis, find_views, read_source, read_weights, reduce_views
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

# Opening a scan reads about this much of it, to find the open beam's level and the pixels that never count.
_SAMPLED_BYTES = 2**26
# An image that is nowhere brighter than this share of the usual one was taken without a beam.
_BLANK = 0.02
HELD = "it cannot be read by rows"


def _prepare_images(stored: StoredScan, request: ScanRequest) -> tuple[Stack, NDArray, bool]:
    """Return the images upright, the indices of a sample, and whether a row is cheap to read."""
    images = Stack.of(stored.values)
    size = images.size * images.dtype.itemsize
    if isinstance(stored.values, np.ndarray) and size > 4 * _SAMPLED_BYTES:
        stored.notices.append(
            f"{HELD}, so its {size / 1e9:.2g} GB are held in memory; to avoid that, save it uncompressed, "
            "as TIFF, MetaImage or a C-ordered .npy"
        )
    images = images.transpose() if request.horizontal else images
    is_costly = images.reads_whole_images and size > _SAMPLED_BYTES
    if images.reads_whole_images:
        # The sample would decode all of a small scan anyway.
        images = cache_rows(images, request.resources) if is_costly else Stack.of(images[:])
    count = min(max(_SAMPLED_BYTES * len(images) // size, VIEWS_TO_JUDGE), len(images))
    return images, np.arange(count) * len(images) // count, not is_costly


def _read_references(stored: StoredScan, request: ScanRequest) -> tuple[Reference | None, NDArray | None]:
    """Return the flat and dark fields, upright: the caller's, or else the scan's own if it holds counts."""
    fields = []
    for kind, given, read in (
        ("flat", request.flat, stored.read_flat),
        ("dark", request.dark, stored.read_dark),
    ):
        field = read_given_reference(kind, given, stored.notices, len(stored.values))
        if field is None and (request.pixels or stored.pixels) in (None, "counts"):
            field = read(stored.notices)
        if field is not None and request.horizontal and field.images.ndim == 3:
            field = replace(field, images=field.images.swapaxes(1, 2))
        fields.append(field)
    flat, dark = fields
    stored.notices += describe_clipping(flat) if flat else []
    return flat, None if dark is None else dark.images[0]


def _find_blank(images: Stack, dark: NDArray | None) -> NDArray[np.bool_]:
    """Return which images have no beam. One row of each shows which are worth reading whole."""
    offset, row = np.broadcast_to(0.0 if dark is None else dark, images.shape[1:]), images.shape[1] // 2

    def find_level(values: NDArray, less: NDArray, axis: int | None) -> NDArray:
        return np.percentile(np.nan_to_num(np.subtract(values, less, dtype=np.float32)), 98, axis)

    step = slice(None, None, images.shape[2] // 256 + 1)
    levels = find_level(images[:, row, step], offset[row, step], 1)
    least = _BLANK * max(float(np.median(levels)), 0)
    blank = levels < least
    blank[blank] = [find_level(images[view], offset, None) < least for view in np.flatnonzero(blank)]
    return blank


def _fingerprint(stored: StoredScan, fields: list[Any], is_sampled_whole: bool) -> str:
    """Return what stands for the stored values, together with the sample of them that `convert` adds."""
    digest = hashlib.sha256(repr([np.shape(field) for field in fields]).encode())
    for field in fields:
        digest.update(b"" if field is None else np.asarray(field, np.float32).tobytes())
    if not is_sampled_whole:
        digest.update(repr(stamp([*stored.files, *stored.data_files])).encode())
    return digest.hexdigest()


def _identify_as_before(
    stored: StoredScan, request: ScanRequest, flat: Reference | None, dark: NDArray | None
) -> str:
    """Return the digest that dpt 0.1 wrote into an unfinished volume."""
    fields = [None if flat is None else flat.images[0], dark]
    files = [(path.name, *status) for path, status in zip(stored.files, stamp(stored.files), strict=True)]
    axis = "horizontal" if request.horizontal else "vertical"
    options = (request.pixels or stored.pixels, axis, request.binning, request.every)
    digest = hashlib.sha256(repr((files, options, [field is None for field in fields])).encode())
    digest.update(b"".join(field.tobytes() for field in fields if field is not None))
    return digest.hexdigest()


def assemble_scan(source: Path, request: ScanRequest) -> tuple[Scan, float | None]:
    """Open one scan. Returns it, and how far its stage was raised if its file says."""
    with reading(source, "a scan"):
        stored, view_notices = read_source(source, request), list[str]()
        views = align_axis(
            find_views(stored, request, view_notices), request.axis_offset_pixels, request.axis_roll_deg
        )
        flat, dark = _read_references(stored, request)
        images, sampled, has_cheap_rows = _prepare_images(stored, request)
        if request.binning > images.shape[2]:
            raise ContractError(
                f"`binning` is {request.binning}, but the images have only {images.shape[2]} columns"
            )
        # A fan beam keeps its one row.
        binning, chosen = (
            (min(request.binning, images.shape[1]), request.binning),
            slice(None, None, request.every),
        )
        views = reduce_views(views, stored, images.shape, request.every, binning)
        weights = (
            None
            if request.weights is None
            else read_weights(request.weights, images.shape, request.horizontal)
        )
        shuttered = None if stored.mask is None else ~stored.mask[0]
        bad, shuttered = (
            one.T if one is not None and request.horizontal else one for one in (stored.bad_pixels, shuttered)
        )
        fields = [*(vars(flat).values() if flat else ()), dark, stored.doses, bad, request.horizontal]
        scan = convert(
            replace(images, fingerprint=_fingerprint(stored, fields, len(sampled) == len(images))),
            request.pixels or stored.pixels,
            flat,
            dark,
            stored.notices,
            doses=stored.doses,
            bad_pixels=bad,
            weights=weights,
            sampled=sampled,
            every=request.every,
            binning=binning,
        )
        usable = np.ones(len(images), bool) if stored.usable is None else stored.usable
        if scan.counts is not None and has_cheap_rows and (blank := _find_blank(images, dark)).any():
            listed = ", ".join(map(str, np.flatnonzero(blank)[:5]))
            stored.notices.append(
                f"{blank.sum()} images were taken without a beam, and were left out (view {listed})"
            )
            usable = usable & ~blank
        if not usable[chosen].any():
            raise ContractError("none of its images is usable")
    if (mask := mask_pixels(shuttered, binning, len(views))) is not None:
        scan = replace(
            scan, mask=mask if scan.mask is None else np.broadcast_to(mask[0] & scan.mask[0], mask.shape)
        )
    # That version averaged all flats, applied no record, and did not look at a file behind a header.
    is_plain = flat is None or (len(flat.images) == 1 and np.allclose(flat.mix(len(images), stored.doses), 1))
    is_as_before = is_plain and bad is None and not stored.data_files
    scan = replace(
        scan,
        views=views,
        notices=(*stored.notices, *view_notices),
        # A binned pixel is no better than its worst part, so a ray that is left out spoils no other.
        weights=weights and weights.select(chosen).bin(*binning, add=True, by=np.minimum),
        places_axis=stored.places_axis or bool(request.axis_offset_pixels),
        energy_kev=stored.energy_kev,
        distance_mm=stored.distance_mm,
        former_identity=_identify_as_before(stored, request, flat, dark) if is_as_before else None,
    )
    return scan if usable[chosen].all() else replace(
        scan.select(usable[chosen]), source=None
    ), stored.height_mm


def stack_scans(parts: list[tuple[Scan, float | None]], sources: list[Path], step_mm: float | None) -> Scan:
    """Return as one the scans of a sample at several heights, which are centred on the origin."""
    scans, stages = [scan for scan, _ in parts], np.array([stage for _, stage in parts], float)
    if step_mm is None and not np.ptp(stages) > 0:
        raise MissingArgumentError(
            "the scans do not say how high each lies; give `stack_step_mm`", ["stack_step_mm"]
        )
    for scan, source in zip(scans, sources, strict=True):
        if (scan.depths.shape[1:], scan.counts is None) != (
            scans[0].depths.shape[1:],
            scans[0].counts is None,
        ):
            raise ContractError(f"{source}: its images differ in size or kind from those of {sources[0]}")
    Limit.VIEWS.check(sum(len(scan.views) for scan in scans), "the stack of scans")
    heights = -stages if step_mm is None else step_mm * np.arange(len(scans))
    heights = heights - (heights.min() + heights.max()) / 2
    moved = (scan.trajectory.transform(np.eye(3), (0, 0, z)) for scan, z in zip(scans, heights, strict=True))
    joined: dict[str, Any] = {"views": tuple(view for views in moved for view in views)}
    for name in ("depths", "counts", "open_beam", "mask", "weights"):
        if any(getattr(scan, name) is not None for scan in scans):
            given = [
                (True if getattr(scan, name) is None else getattr(scan, name), scan.depths.shape)
                for scan in scans
            ]
            stack = Stack.of(
                join_stacks(
                    [one if isinstance(one, Stack) else np.broadcast_to(one, shape) for one, shape in given]
                )
            )
            identities = (
                " ".join(str(Stack.of(scan.depths).fingerprint) for scan in scans)
                if name != "weights"
                else None
            )
            joined[name] = replace(stack, fingerprint=identities and f"{name} of {identities}")
    notices = tuple(dict.fromkeys(notice for scan in scans for notice in scan.notices))
    return replace(scans[0], notices=notices, former_identity=None, **joined)
