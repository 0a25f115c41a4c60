"""A scratch file that lets a few rows be read from images that can only be decoded whole."""

import os
import shutil
import tempfile
import threading
from contextlib import ExitStack
from functools import cache
from io import BufferedRandom

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Stack
from dpt.contracts import Notice, warn
from dpt.io._images.image_stacks import read_exactly, stack_rows

_NO_ROOM = (
    "the decoded images cannot be kept on disk ({}), so each is decoded again for every slab; for speed, set "
    "TMPDIR to a folder with room"
)


def cache_rows(images: Stack, resources: ExitStack) -> Stack:
    """Return a stack that decodes each image at most twice, however many slabs of rows are read from it.

    An image is stored the second time that a part of it is read, so that a single slice writes nothing.
    """
    count, height, width = images.shape
    row_bytes, lock, process = width * images.dtype.itemsize, threading.Lock(), os.getpid()
    seen, offsets, has_room = np.zeros(count, bool), dict[int, int](), True

    @cache
    def open_scratch() -> BufferedRandom:
        # /tmp is often held in memory, which is what the cache is there to save.
        use_var = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        folder = "/var/tmp" if use_var else tempfile.gettempdir()
        # The result may be bound for the same disk.
        if shutil.disk_usage(folder).free < (needed := 2 * count * height * row_bytes):
            raise OSError(f"{folder} has less than {needed / 1e9:.3g} GB free")
        return resources.enter_context(tempfile.TemporaryFile(dir=folder))

    def store(index: int, image: NDArray) -> None:
        nonlocal has_room
        try:
            if has_room and index not in offsets:
                offset = (file := open_scratch()).seek(0, os.SEEK_END)
                file.write(image.data)
                file.flush()
                offsets[index] = offset
        except OSError as error:
            has_room = False
            warn(Notice(_NO_ROOM.format(error)))

    def read(indices: range, rows: slice) -> NDArray:
        values = np.empty((len(indices), rows.stop - rows.start, width), images.dtype)
        # A forked process would share the file's position with its parent.
        is_owner, is_part = os.getpid() == process, values.shape[1] < height
        for index, target in zip(indices, values, strict=True):
            if is_owner and index in offsets:
                with lock:
                    read_exactly(open_scratch(), offsets[index] + rows.start * row_bytes, target)
            elif is_owner and is_part and seen[index] and has_room:
                target[:] = (image := images[index])[rows]
                with lock:
                    store(index, image)
            else:
                target[:], seen[index] = images[index, rows], seen[index] or is_part
        return values

    return stack_rows(images.shape, images.dtype, read, whole=True)
