"""A series of image files as one stack, opened from their headers where it is long."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Stack
from dpt.contracts import ContractError
from dpt.io._common.formats import IMAGES, is_dicom
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.reading import PathLike, existing_path, files_in, suffix
from dpt.io._common.shapes import check_view_count
from dpt.io._images import frame_files
from dpt.io._images.frames import Frames, join_tables
from dpt.io._images.image_stacks import join_stacks, watch

# The files of a series that had to be decoded in order to be opened are kept, up to this many bytes in all.
_KEPT_BYTES = 2**26
# The tags of the files in a DICOM series differ in length by less than this.
_TAG_BYTES = 256


@lru_cache(1)
def _find_nearest_measured(mask: bytes, size: tuple[int, ...]) -> NDArray:
    """Return the (2, rows, columns) indices. The files of a series nearly always share one mask."""
    from scipy.ndimage import distance_transform_edt

    hidden = ~np.frombuffer(mask, bool).reshape(size)
    return np.asarray(distance_transform_edt(hidden, return_distances=False, return_indices=True))


def _fill_masked(frames: Frames) -> Frames:
    """Fill in what a shutter hides, since its edge would streak the whole volume."""
    if frames.mask is None:
        return frames
    filled = [
        image[tuple(_find_nearest_measured(mask.tobytes(), mask.shape))] if mask.any() else image
        for image, mask in zip(frames.values, frames.mask, strict=True)
    ]
    frames.notices.append("the pixels without a measurement take the value of the nearest one that has one")
    return replace(frames, values=np.stack(filled), mask=frames.mask[:1].copy())


def _decode_on_demand(path: Path, shape: tuple[int, ...], like: Frames, as_stored: bool) -> Stack:
    """Return values that are decoded whenever they are read, and must then be of the kind of `like`."""
    pixels, dtype, absolute = like.pixels, like.values.dtype, path.absolute()

    def read(*index: slice) -> NDArray:
        frames = _fill_masked(frame_files.read_frames(absolute, GeometryOptions(), as_stored))
        is_alike = (frames.values.shape, frames.pixels) == (shape, pixels)
        if not is_alike or not np.can_cast(frames.values.dtype, dtype):
            raise ContractError(f"{path}: its size or its kind of values is not that of the other images")
        return frames.values[index].astype(dtype, copy=False)

    return Stack(shape, read, None, dtype)


def _check_alike(files: Sequence[Path], parts: Sequence[Frames]) -> None:
    """Name a file that differs from most of the others."""
    sizes = [part.values.shape[1:] for part in parts]
    kinds = [(part.pixels, part.values.dtype.kind == "f", part.values.dtype.itemsize == 1) for part in parts]
    usual_size, usual_kind = Counter(sizes).most_common(1)[0][0], Counter(kinds).most_common(1)[0][0]
    for path, size, kind in zip(files, sizes, kinds, strict=True):
        if size != usual_size:
            other = files[sizes.index(usual_size)].name
            raise ContractError(f"{path}: its size is {size}, but {other} has {usual_size}; replace it")
        if kind != usual_kind:
            other = files[kinds.index(usual_kind)].name
            raise ContractError(f"{path}: its values are of another kind than those of {other}; replace it")


def open_images(
    files: Sequence[Path], options: GeometryOptions, *, as_stored: bool = False, with_views: bool = False
) -> Frames:
    """Open files of one image size as one stack. The keywords are those of `read_frames`."""
    parts: list[Frames] = []
    is_long = False
    for path in map(existing_path, files):
        # A DICOM file that is shorter than the first may be cut short, which only decoding shows.
        size, has_tags = path.stat().st_size, is_long and is_dicom(path)
        header_only = is_long and not (has_tags and size + _TAG_BYTES < files[0].stat().st_size)
        part = _fill_masked(frame_files.read_frames(path, options, as_stored, with_views, header_only))
        values, like = part.values, parts[0] if has_tags and header_only else part
        if len(files) > 1 and not isinstance(values, Stack):
            is_long = is_long or len(files) * values.nbytes > _KEPT_BYTES
            # A copy, since a map holds its file open.
            values = _decode_on_demand(path, values.shape, like, as_stored) if is_long else np.array(values)
        part.values, part.pixels = watch(values, [path, *part.data_files]), like.pixels
        part.stored_bytes = part.stored_bytes or [size / len(values)] * len(values)
        parts.append(part)
    _check_alike(files, parts)
    if len({part.number for part in parts} - {None}) == len(parts):
        parts.sort(key=lambda part: part.number or 0)
    join_tables(parts)
    values = join_stacks([part.values for part in parts])
    check_view_count(len(values))
    views = tuple(view for part in parts for view in part.views or ())
    return replace(
        parts[0],
        values=values,
        data_files=tuple(file for part in parts for file in part.data_files),
        stored_bytes=np.concatenate([part.stored_bytes for part in parts]),
        views=views if len(views) == len(values) else None,
        missing=next((part.missing for part in parts if part.missing), ()),
        notices=list(dict.fromkeys(notice for part in parts for notice in part.notices)),
    )


def list_images(folder: Path) -> list[Path]:
    """Return a folder's image files, ordered as people count."""
    return [path for path in files_in(folder) if suffix(path) in IMAGES or is_dicom(path)]


def list_field(kind: str, given: PathLike) -> list[Path]:
    """Return the files of a flat or dark field that the caller named as a file or a folder."""
    path = existing_path(given)
    if not (files := list_images(path) if path.is_dir() else [path]):
        raise ContractError(
            f"{path}: it holds no images; give `{kind}` as a folder of them, a file or a number"
        )
    return files
