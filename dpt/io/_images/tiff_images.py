"""The pages of a TIFF as images, which stay in the file where its layout allows."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, TiffFile, TiffFrame, TiffPage

from dpt._arguments import ceil_div
from dpt._scan import Stack, map_images
from dpt.contracts import ContractError
from dpt.io._common.formats import RADIOGRAPH_TAG
from dpt.io._common.reading import note, reading
from dpt.io._common.shapes import check_fits, stack_shape, turn_upright
from dpt.io._common.tiff_calibration import calibrate_values, read_pixel_size
from dpt.io._common.tiff_files import find_series, open_tiff, pages_shape, read_orientation, read_pages
from dpt.io._images.frames import Frames, restore_saved_frames, to_grey
from dpt.io._images.image_stacks import join_stacks, stack_raw_images, stack_rows, unmap


def _stack_page(path: Path, page: TiffPage | TiffFrame) -> Stack:
    """Return one page, of which only the strips or tiles that hold the wanted rows are decoded."""
    layout, absolute, offsets, lengths = page.keyframe, path.absolute(), page.dataoffsets, page.databytecounts
    assert layout is not None
    (height, width), dtype, decode = layout.shape[-2:], np.dtype(layout.dtype), layout.decode
    if layout.is_final and page.is_contiguous:
        return stack_raw_images(path, offsets[:1], (height, width), dtype.newbyteorder(page.parent.byteorder))
    segment_rows = layout.tilelength or layout.rowsperstrip or height
    across = ceil_div(width, layout.tilewidth or width)
    is_whole = all(lengths) and len(offsets) == ceil_div(height, segment_rows) * across
    if not is_whole or max(np.add(offsets, lengths)) > page.parent.filehandle.size:
        raise ContractError(f"it is truncated or damaged, inside page {page.index + 1}")

    def read(indices: range, rows: slice) -> NDArray:
        first, last = rows.start // segment_rows, ceil_div(rows.stop, segment_rows)
        top = first * segment_rows
        values = np.empty((min(last * segment_rows, height) - top, width), dtype)
        with reading(path, "TIFF"), absolute.open("rb") as file:
            for number in range(first * across, last * across):
                file.seek(offsets[number])
                encoded = file.read(lengths[number])
                segment, (*_, row, column, _), _ = decode(encoded, number, jpegtables=layout.jpegtables)
                part = np.asarray(segment)[0, : height - row, : width - column, 0]
                values[row - top : row - top + len(part), column : column + part.shape[1]] = part
        return values[None, rows.start - top : rows.stop - top]

    return stack_rows((1, height, width), dtype, read, whole=segment_rows >= height)


def _interpret(tiff: TiffFile, values: NDArray) -> NDArray:
    """Apply the palette, the polarity and the calibration to some of the stored values."""
    page = tiff.pages.first
    # ImageJ saves its display's colours and polarity in these tags, and measures the stored values.
    if tiff.is_imagej and page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE):
        note("ImageJ's lookup table was not applied; the values are those that ImageJ measures")
    elif page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        values = to_grey(page.colormap.T)[values]
    elif page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
        values = (2**page.bitspersample - 1) - values
        note("the TIFF stores white as zero, so its values were inverted")
    return calibrate_values(tiff, values)


def read_tiff(path: Path) -> Frames:
    with open_tiff(path) as tiff:
        first, parts, orientation = tiff.pages.first, find_series(tiff), read_orientation(tiff)
        is_scattered, sizes = (len(parts) > 1 or not parts[0].dataoffset) and not parts[0].is_multifile, []
        if parts[0].axes.endswith("YXS") and first.samplesperpixel in (3, 4):
            check_fits(parts[0].shape)
            values = unmap(turn_upright(to_grey(parts[0].asarray()), orientation))
        elif is_scattered and orientation == 1 and (shape := pages_shape(tiff))[-2:] == first.shape:
            pages = [page for part in parts for page in part.pages if page is not None]
            if len(pages) != stack_shape(shape, np.dtype(first.dtype))[0]:
                raise ContractError("it is truncated: a page that it describes is missing")
            values = join_stacks([_stack_page(path, page) for page in pages])
            sizes = [sum(page.databytecounts) for page in pages]
        else:
            values = unmap(read_pages(tiff))
        if isinstance(values, Stack):
            dtype = _interpret(tiff, np.zeros(1, first.dtype)).dtype
            values = replace(map_images(partial(_interpret, tiff), values), dtype=dtype)
        else:
            values = _interpret(tiff, values)
        if isinstance(record := first.tags.valueof(RADIOGRAPH_TAG), str) and "dpt-radiograph" in record:
            return restore_saved_frames(values, record)
        return Frames(values, spacing_mm=read_pixel_size(tiff), stored_bytes=sizes)
