"""Opening image files from their headers alone, and checking that a series of them is complete and alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt._arguments import ceil_div, checked_shape
from dpt._scan import Stack, map_images
from dpt.contracts import ContractError
from dpt.io._common.formats import IMAGES, METAIMAGE, PICTURES, PNG_KEY, TIFF, is_dicom
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._common.npy_files import map_npy
from dpt.io._common.reading import PathLike, existing_path, files_in, reading, suffix
from dpt.io._common.shapes import check_view_count, stack_axes
from dpt.io._images import frame_files
from dpt.io._images.frames import Frames
from dpt.io._images.image_stacks import join_stacks, stack_raw_images, stack_rows, unmap, watch

if TYPE_CHECKING:
    from tifffile import TiffFrame, TiffPage

# The files of a series that had to be decoded in order to be opened are kept, up to this many bytes in all.
_KEPT_BYTES = 2**26
# The tags of the files in a DICOM series differ in length by less than this.
_TAG_BYTES = 256
_END_MARKS = {"PNG": b"IEND", "JPEG": b"\xff\xd9"}


def check_stack(sizes: tuple[int, ...], dtype: DTypeLike = np.float32) -> tuple[int, ...]:
    """Return (images, rows, columns). Only a single image has to keep within the kernels' limit."""
    count, *size = stack_axes(sizes, dtype)
    check_view_count(count)
    return (count, *checked_shape("its images' shape", size, ("rows", "columns"), "pixels"))


def _stack_tiff_page(path: Path, page: TiffPage | TiffFrame, layout: TiffPage) -> Stack:
    """Return one page, of which only the strips or tiles that hold the wanted rows are decoded."""
    absolute = path.absolute()
    (height, width), dtype = layout.shape[-2:], np.dtype(layout.dtype)
    offsets, lengths, decode = page.dataoffsets, page.databytecounts, layout.decode
    if not all(lengths) or max(np.add(offsets, lengths)) > page.parent.filehandle.size:
        raise ContractError(f"it is truncated, inside page {page.index + 1}")
    segment_rows = layout.tilelength or layout.rowsperstrip or height
    across = ceil_div(width, layout.tilewidth or width)
    if len(offsets) != ceil_div(height, segment_rows) * across:
        raise ContractError(f"it is damaged: page {page.index + 1} lacks some of its strips or tiles")

    def read(indices: range, rows: slice) -> NDArray:
        first, last = rows.start // segment_rows, ceil_div(rows.stop, segment_rows)
        top = first * segment_rows
        values = np.empty((min(last * segment_rows, height) - top, width), dtype)
        with reading(path, "TIFF"), absolute.open("rb") as file:
            for number in range(first * across, last * across):
                file.seek(offsets[number])
                segment, (*_, row, column, _), _ = decode(
                    file.read(lengths[number]), number, jpegtables=layout.jpegtables
                )
                part = np.asarray(segment)[0, : height - row, : width - column, 0]
                values[row - top : row - top + len(part), column : column + part.shape[1]] = part
        return values[None, rows.start - top : rows.stop - top].repeat(len(indices), axis=0)

    return stack_rows((1, height, width), dtype, read, whole=segment_rows >= height)


def _open_tiff(path: Path) -> Frames | None:
    from dpt.io._common.tiff_files import find_series, open_tiff, pages_shape

    with open_tiff(path) as tiff:
        first = tiff.pages.first
        if first.samplesperpixel > 1 or first.imagedepth > 1 or first.is_reduced:
            return None
        shape = check_stack(pages_shape(tiff, limited=False), np.dtype(first.dtype))
        if shape[1:] != first.shape:
            return None
        dtype, parts = np.dtype(first.dtype).newbyteorder(tiff.byteorder), []
        for series in find_series(tiff):
            if series.is_multifile:
                return None
            if series.dataoffset is not None:
                # ImageJ's stacks over 4 GB have one page of tags, which all the images follow.
                offsets = range(series.dataoffset, series.dataoffset + series.nbytes, first.nbytes)
                parts.append(stack_raw_images(path, offsets, shape[1:], dtype))
                continue
            for page in series.pages:
                if page is None:
                    raise ContractError("it is truncated: a page that it describes is missing")
                if series.keyframe.is_final and page.is_contiguous:
                    parts.append(stack_raw_images(path, page.dataoffsets[:1], shape[1:], dtype))
                else:
                    parts.append(_stack_tiff_page(path, page, series.keyframe))
        stored = join_stacks(parts)
        notices: list[str] = []
        dtype = frame_files.interpret_tiff_values(tiff, np.zeros((1, 1, 1), first.dtype), notices).dtype
        values = map_images(lambda block: frame_files.interpret_tiff_values(tiff, block, []), stored)
        return frame_files.describe_tiff(tiff, replace(values, dtype=dtype), notices)


@lru_cache(1)
def _find_nearest_measured(mask: bytes, size: tuple[int, ...]) -> NDArray:
    """Return the (2, rows, columns) indices. The files of a series nearly always share one mask."""
    from scipy.ndimage import distance_transform_edt

    hidden = ~np.frombuffer(mask, bool).reshape(size)
    return np.asarray(distance_transform_edt(hidden, return_distances=False, return_indices=True))


def _decode_file(path: Path, options: GeometryOptions, as_stored: bool, with_views: bool = False) -> Frames:
    """Read a file whole. What a shutter hides is filled in, since its edge would streak the whole volume."""
    frames = frame_files.read_frames(path, options, as_stored=as_stored, with_views=with_views)
    if frames.mask is None:
        return frames
    filled = [
        image[tuple(_find_nearest_measured(mask.tobytes(), mask.shape))] if mask.any() else image
        for image, mask in zip(frames.values, frames.mask, strict=True)
    ]
    notice = "the pixels without a measurement take the value of the nearest one that has one"
    return replace(
        frames, values=np.stack(filled), mask=frames.mask[:1].copy(), notices=[*frames.notices, notice]
    )


def _decode_on_demand(path: Path, header: Frames, dtype: DTypeLike, as_stored: bool = False) -> Frames:
    """Return `header` with values that are decoded whenever they are read, and checked against it."""
    shape, pixels, absolute = header.values.shape, header.pixels, path.absolute()

    def read(*index: slice) -> NDArray:
        frames = _decode_file(absolute, GeometryOptions(), as_stored)
        if (frames.values.shape, frames.pixels) != (shape, pixels) or not np.can_cast(
            frames.values.dtype, dtype
        ):
            raise ContractError(f"{path}: its size or its kind of values is not that of the other images")
        return frames.values[index].astype(dtype, copy=False)

    return replace(header, values=Stack(shape, read, None, np.dtype(dtype)))


def _open_picture(path: Path) -> Frames | None:
    from PIL import Image

    with Image.open(path, formats=frame_files.PICTURE_FORMATS) as image:
        mark, (width, height) = _END_MARKS.get(image.format or ""), image.size
        dtype = {"I;16": "u2", "I;16B": "u2", "I": "i4", "F": "f4"}.get(image.mode, "u1")
        if mark is None or PNG_KEY in image.info or getattr(image, "n_frames", 1) > 1:
            return None
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 16, 0))
        # Without its mark the file is probably cut short, which decoding it will show.
        if mark not in file.read():
            return None
    return _decode_on_demand(path, Frames(np.broadcast_to(0, (1, height, width))), dtype)


def _open_header(path: Path) -> Frames | None:
    """Open a file without decoding it, or return None if its format or its layout does not allow that."""
    ending = suffix(path)
    if is_dicom(path):
        return None
    if ending in TIFF:
        return _open_tiff(path)
    if ending in PICTURES:
        return _open_picture(path)
    if ending == ".npy":
        notices: list[str] = []
        values = map_npy(path, notices, check_stack)
        check_stack(values.shape, values.dtype)
        frame_files.refuse_colour_array(values)
        return Frames(unmap(values), notices=notices)
    if ending in METAIMAGE:
        frames = frame_files.read_itk_image(path, mapped=True)
        if isinstance(frames.values, np.memmap):
            return replace(
                frames, values=unmap(frames.values), data_files=(Path(str(frames.values.filename)),)
            )
    return None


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

    def is_long(frames: Frames) -> bool:
        return len(files) > 1 and len(files) * frames.values.size * frames.values.dtype.itemsize > _KEPT_BYTES

    for path in files:
        with reading(existing_path(path), "an image"):
            part = _open_header(path)
            # A DICOM file that is shorter than the first may be cut short, which only decoding shows.
            is_later = parts and is_long(parts[0]) and is_dicom(path)
            if is_later and path.stat().st_size + _TAG_BYTES >= files[0].stat().st_size:
                from dpt.io._images.radiograph_dicom import read_dicom

                # Only its tags are read, and its values are taken to be of the first one's kind.
                tags = replace(
                    read_dicom(path, options, False, with_views, header_only=True), pixels=parts[0].pixels
                )
                part = _decode_on_demand(path, tags, parts[0].values.dtype, as_stored)
        # What a picture's header does not show, such as whether it is in colour, is read from the first.
        if part is None or (not parts and suffix(path) in PICTURES):
            part = _decode_file(path, options, as_stored, with_views)
            if is_long(part):
                part = _decode_on_demand(path, part, part.values.dtype, as_stored)
        parts.append(replace(part, values=watch(part.values, [path, *part.data_files])))
    _check_alike(files, parts)
    if len({part.number for part in parts} - {None}) == len(parts):
        parts.sort(key=lambda part: part.number or 0)
    values = join_stacks([part.values for part in parts])
    check_view_count(len(values))
    views = tuple(view for part in parts for view in part.views or ())
    return replace(
        parts[0],
        values=values,
        data_files=tuple(file for part in parts for file in part.data_files),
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
