"""From what a reader found to a scan: its views, its fields, its usable images, and its identity."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._limits import Limit
from dpt._scan import Images, Scan, Stack
from dpt.contracts import ContractError
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._common.reading import PathLike, existing_path, note, noting, reading, suffix
from dpt.io._images.depths import VIEWS_TO_JUDGE, broadcast_reference, convert
from dpt.io._images.image_headers import open_images
from dpt.io._images.image_stacks import join_stacks, stamp
from dpt.io._images.references import Reference, note_clipping
from dpt.io._scans.inspection import doubt_axis, find_lit
from dpt.io._scans.reference_files import read_given_reference
from dpt.io._scans.row_cache import cache_rows
from dpt.io._scans.scan_sources import align_axis, find_views, read_source, reduce_views
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

# Opening a scan reads about this much of it, to find the open beam's level and the pixels that never count.
_SAMPLED_BYTES = 2**26
HELD = "it cannot be read by rows"


def _prepare_images(stored: StoredScan, request: ScanRequest) -> tuple[Stack, NDArray]:
    """Return the images upright, and the indices of a sample of them."""
    images = Stack.of(stored.values)
    size = images.size * images.dtype.itemsize
    if isinstance(stored.values, np.ndarray) and size > 4 * _SAMPLED_BYTES:
        note(
            f"{HELD}, so its {size / 1e9:.2g} GB are held in memory; to avoid that, save it uncompressed, "
            "as TIFF, MetaImage or a C-ordered .npy"
        )
    if images.reads_whole_images and size <= _SAMPLED_BYTES:
        # The sample would decode all of a small scan anyway.
        stored.values = images = Stack.of(images[:])
    images = images.transpose() if request.horizontal else images
    if images.reads_whole_images:
        images = cache_rows(images, request.resources) if size > _SAMPLED_BYTES else Stack.of(images[:])
    count = min(max(_SAMPLED_BYTES * len(images) // size, VIEWS_TO_JUDGE), len(images))
    return images, np.arange(count) * len(images) // count


def _read_field(kind: str, stored: StoredScan, request: ScanRequest) -> Reference | None:
    """Return the flat or dark field, upright: the caller's, or else the scan's own if it holds counts."""
    field = read_given_reference(kind, getattr(request, kind), len(stored.values))
    if field is None and (request.pixels or stored.pixels) in (None, "counts"):
        field = stored.read_field(kind)
    if field is not None and request.horizontal and field.images.ndim == 3:
        field = replace(field, images=field.images.swapaxes(1, 2))
    return field


def _read_weights(given: PathLike | ArrayLike, shape: tuple[int, ...], horizontal: bool) -> Stack:
    """Return weights that are laid out as the stored projections, as a stack of the upright `shape`."""
    if not isinstance(given, str | os.PathLike):
        name, weights = "`weights`", np.asarray(given)
    elif suffix(name := os.fspath(given)) == ".npy":
        # Mapping the file keeps a large stack on disk, and takes the booleans that no image format holds.
        with reading(existing_path(given), "weights"):
            weights = np.lib.format.open_memmap(given, "r")
    else:
        weights = open_images([Path(given)], GeometryOptions(), as_stored=True).values[:]
    upright = weights[None] if weights.ndim == 2 else weights
    if upright.ndim == 3:
        upright = upright.swapaxes(1, 2) if horizontal else upright
        # A fan beam's weights may be laid out as its sinogram.
        upright = upright.swapaxes(0, 1) if upright.shape[:2] == (1, shape[0]) and shape[1] == 1 else upright
    if (
        upright.shape[1:] != shape[1:]
        or len(upright) not in (1, shape[0])
        or upright.dtype.kind not in "biuf"
    ):
        raise ContractError(
            f"{name} has shape {weights.shape}; weights need the size of the stored projections, as one "
            "image or as one for each projection"
        )
    return Stack.of(np.broadcast_to(upright, shape))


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
) -> str | None:
    """Return the digest that dpt 0.1 wrote into an unfinished volume, unless it read other values."""
    # That version averaged all flats, applied no record, and did not look at a file behind a header.
    is_plain = flat is None or np.allclose(flat.mix(len(stored.values), stored.doses), 1)
    if not is_plain or stored.bad_pixels is not None or stored.data_files:
        return None
    fields = [None if flat is None else flat.images[0], dark]
    files = [(path.name, *status) for path, status in zip(stored.files, stamp(stored.files), strict=True)]
    axis = "horizontal" if request.horizontal else "vertical"
    options = (request.pixels or stored.pixels, axis, request.binning, request.every)
    digest = hashlib.sha256(repr((files, options, [field is None for field in fields])).encode())
    digest.update(b"".join(field.tobytes() for field in fields if field is not None))
    return digest.hexdigest()


def _convert(stored: StoredScan, request: ScanRequest, binning: tuple[int, int]) -> tuple[Scan, NDArray]:
    """Return the scan without its views, and which of its images are usable."""
    flat, darks = (_read_field(kind, stored, request) for kind in ("flat", "dark"))
    dark = None if darks is None else darks.images[0]
    if flat:
        note_clipping(flat)
    images, sampled = _prepare_images(stored, request)
    chosen, upright = slice(None, None, request.every), np.transpose if request.horizontal else np.asarray
    bad = None if stored.bad_pixels is None else upright(stored.bad_pixels)
    given = request.weights
    weights = None if given is None else _read_weights(given, images.shape, request.horizontal)
    fields = [*(vars(flat).values() if flat else ()), dark, stored.doses, bad, request.horizontal]
    pixels, lit = request.pixels or stored.pixels, np.ones(len(images), bool)
    if pixels in (None, "counts"):
        offset = broadcast_reference("dark", dark, images.shape[1:])
        lit = find_lit(stored, upright(offset))
    scan = convert(
        replace(images, fingerprint=_fingerprint(stored, fields, len(sampled) == len(images))),
        pixels,
        flat,
        dark,
        doses=stored.doses,
        bad_pixels=bad,
        shuttered=None if stored.mask is None else upright(~stored.mask[0]),
        weights=weights,
        sampled=sampled[lit[sampled]],
        every=request.every,
        binning=binning,
    )
    if request.scan_angles_deg and not (request.rise_per_turn_mm or request.axis_tilt_deg):
        doubt_axis(images.select(sampled[lit[sampled]]), scan.counts is not None, request.horizontal)
    usable = np.ones(len(images), bool) if stored.usable is None else stored.usable
    if scan.counts is not None and not lit.all():
        usable, listed = usable & lit, ", ".join(map(str, np.flatnonzero(~lit)[:5]))
        note(f"{np.count_nonzero(~lit)} images were taken without a beam, and were left out (view {listed})")
    # A binned pixel is no better than its worst part, so a ray that is left out spoils no other.
    weights = weights and weights.select(chosen).bin(*binning, add=True, by=np.minimum)
    identity = _identify_as_before(stored, request, flat, dark)
    return replace(scan, weights=weights, former_identity=identity), usable[chosen]


def assemble_scan(source: Path, request: ScanRequest) -> tuple[Scan, float | None]:
    """Open one scan. Returns it, and how far its stage was raised if its file says."""
    with reading(source, "a scan"), noting() as notices:
        stored = read_source(source, request)
        # The views are refused before any image is read, but what is said of them comes last.
        with noting() as view_notices:
            views = find_views(stored, request)
        views = align_axis(views, request.axis_offset_pixels, request.axis_roll_deg)
        rows, columns = stored.values.shape[1:][:: -1 if request.horizontal else 1]
        if request.binning > columns:
            raise ContractError(f"`binning` is {request.binning}, but the images have only {columns} columns")
        # A fan beam keeps its one row.
        binning = (min(request.binning, rows), request.binning)
        views = reduce_views(views, stored, (len(stored.values), rows, columns), request.every, binning)
        scan, usable = _convert(stored, request, binning)
        if not usable.any():
            raise ContractError("none of its images is usable")
    scan = replace(
        scan,
        views=views,
        notices=(*notices, *view_notices),
        places_axis=stored.places_axis or bool(request.axis_offset_pixels),
        energy_kev=stored.energy_kev,
        distance_mm=stored.distance_mm,
    )
    return scan if usable.all() else replace(scan.select(usable), source=None), stored.height_mm


def stack_scans(parts: list[tuple[Scan, float | None]], sources: list[Path], step_mm: float | None) -> Scan:
    """Return as one the scans of a sample at several heights, which are centred on the origin."""
    scans, stages = [scan for scan, _ in parts], np.array([stage for _, stage in parts], float)
    if step_mm is None and not np.ptp(stages) > 0:
        raise MissingArgumentError("the scans do not say how high each lies; give `stack_step_mm`")
    kinds = [(scan.depths.shape[1:], scan.counts is None) for scan in scans]
    if odd := [source for source, kind in zip(sources, kinds, strict=True) if kind != kinds[0]]:
        raise ContractError(f"{odd[0]}: its images differ in size or kind from those of {sources[0]}")
    Limit.VIEWS.check(sum(len(scan.views) for scan in scans), "the stack of scans")
    heights = -stages if step_mm is None else step_mm * np.arange(len(scans))
    heights = heights - (heights.min() + heights.max()) / 2
    moved = (scan.trajectory.transform(np.eye(3), (0, 0, z)) for scan, z in zip(scans, heights, strict=True))
    joined: dict[str, Any] = {"views": tuple(view for views in moved for view in views)}
    identities = [Stack.of(scan.depths).fingerprint for scan in scans]

    def spread(scan: Scan, name: str) -> Images:
        images = True if getattr(scan, name) is None else getattr(scan, name)
        return images if isinstance(images, Stack) else np.broadcast_to(images, scan.depths.shape)

    for name in ("depths", "counts", "open_beam", "mask", "weights"):
        if any(getattr(scan, name) is not None for scan in scans):
            stack = Stack.of(join_stacks([spread(scan, name) for scan in scans]))
            joined[name] = replace(stack, fingerprint=None if name == "weights" else f"{name} {identities}")
    notices = tuple(dict.fromkeys(notice for scan in scans for notice in scan.notices))
    places_axis = all(scan.places_axis for scan in scans)
    return replace(scans[0], notices=notices, former_identity=None, places_axis=places_axis, **joined)
