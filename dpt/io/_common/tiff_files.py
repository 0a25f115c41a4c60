"""Opening TIFF files, and reading their pages as one array."""

import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from dpt._limits import Limit
from dpt._whole_files import record_input
from dpt.contracts import ContractError
from dpt.io._common.formats import RADIOGRAPH_TAG, VOLUME_TAG
from dpt.io._common.reading import reading
from dpt.io._common.shapes import check_byte_count, check_fits, turn_upright, without_spare_axes

# What one byte can become: uncompressed, in LZW, in Deflate under its two numbers, and in PackBits.
_MOST_EXPANSION: dict[int, int] = {1: 1, 5: 4096, 8: 1032, 32946: 1032, 32773: 64}


@contextmanager
def open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF. tifffile logs a broken chain of pages and goes on, which would silently lose slices."""
    faults: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            faults.append(record.getMessage().split("> ")[-1])
        return False

    log = logging.getLogger("tifffile")
    log.addFilter(note)
    with reading(path, "TIFF"):
        try:
            with tifffile.TiffFile(path) as tiff:
                # tifffile makes a list of all the planes that a description claims.
                claims = (len(tiff.pages) and tiff.ome_metadata) or ""
                for sizes in re.findall(r"<(?:\w+:)?Pixels [^>]*", claims):
                    Limit.SIDE.check(math.prod(map(int, re.findall(r'\bSize[ZCT]="(\d+)"', sizes))), "it")
                if len(tiff.pages) and tiff.series and not faults:
                    yield tiff
                if faults or not len(tiff.pages):
                    raise tifffile.TiffFileError(faults[0] if faults else "no pages")
        except (tifffile.TiffFileError, struct.error) as error:
            raise ContractError(f"it is truncated or damaged ({error!s:.200})") from error
        finally:
            log.removeFilter(note)


def pages_shape(tiff: tifffile.TiffFile) -> tuple[int, ...]:
    """Return the shape of the pages, having checked that they are grey, alike and all present."""
    first = tiff.pages.first
    # Given an array with three or four slices, tifffile by default writes them as the planes of one page.
    planes_are_slices = tiff.is_shaped and first.planarconfig == tifffile.PLANARCONFIG.SEPARATE
    if first.samplesperpixel > 1 and not planes_are_slices:
        raise ContractError(f"it has {first.samplesperpixel} colour values per pixel; grey slices are needed")
    parts = find_series(tiff)
    if parts[0].kind == "ome":
        # tifffile would fill missing planes with zeros.
        if missing := sum(page is None for part in parts for page in part):
            raise ContractError(f"{missing} of the planes that its OME description lists are missing")
        for file in {page.parent.filehandle.path for page in parts[0] if page is not None}:
            record_input(file)
        if len(parts) > 1 and parts[0].shape != first.shape:
            raise ContractError(f"it holds {len(parts)} OME images; save the one that you need on its own")
    if len(parts) > 1 and any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
        raise ContractError("its pages differ in size or type; slices that are all alike are needed")
    return without_spare_axes(parts[0].shape if len(parts) == 1 else (len(parts), *first.shape))


def find_series(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """A stack written page by page has one series per page. Thumbnails are left out."""
    return [series for series in tiff.series if not series.keyframe.is_reduced]


def read_orientation(tiff: tifffile.TiffFile) -> int:
    """Return the Orientation tag. The geometry in dpt's own records is that of the pixels as stored."""
    tags = tiff.pages.first.tags
    return 1 if VOLUME_TAG in tags or RADIOGRAPH_TAG in tags else int(tags.valueof("Orientation", 1))


def read_pages(tiff: tifffile.TiffFile) -> NDArray:
    """Return the grey pages, upright. Those that lie one after another uncompressed are mapped."""
    shape, parts, first, last = pages_shape(tiff), find_series(tiff), tiff.pages.first, tiff.pages[-1]
    size, claimed = tiff.filehandle.size, math.prod(shape) * first.bitspersample // 8
    if len(parts) == 1 and not parts[0].is_multifile and parts[0].dataoffset:
        check_byte_count(min(size - parts[0].dataoffset, claimed), claimed)
        # ImageJ's stacks over 4 GB have one page of tags, which all the images follow.
        dtype = parts[0].dtype.newbyteorder(tiff.byteorder)
        values: NDArray = np.memmap(tiff.filehandle.path, dtype, "r", parts[0].dataoffset, shape)
    else:
        check_fits(shape)
        # A decoder may fill in what is missing, or call it corrupt.
        end = max(map(sum, zip(last.dataoffsets, last.databytecounts, strict=False)), default=0)
        most = math.inf if parts[0].is_multifile else size * _MOST_EXPANSION.get(first.compression, math.inf)
        if claimed > most or (end > size and last.compression != tifffile.COMPRESSION.NONE):
            raise ContractError(f"it is truncated: its pages describe {claimed:,} bytes of voxels")
        arrays = [part.asarray() for part in parts]
        values = (arrays[0] if len(arrays) == 1 else np.stack(arrays)).reshape(shape)
    return turn_upright(values, read_orientation(tiff))
