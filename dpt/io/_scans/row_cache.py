"""A scratch file that lets a few rows be read from images that can only be decoded whole."""

import os
import shutil
import tempfile
import threading
import warnings
from contextlib import ExitStack
from io import BufferedRandom

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Stack
from dpt.contracts import Notice
from dpt.io._images.image_stacks import read_exactly, stack_rows


def _scratch_folder() -> str:
    # /tmp is often held in memory, which is what the cache is there to save.
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()


class _RowCache:
    """Stores an image the second time that a part of it is read, so that a single slice writes nothing."""

    def __init__(self, images: Stack, resources: ExitStack) -> None:
        self._images, self._resources = images, resources
        self._row_bytes = images.shape[2] * images.dtype.itemsize
        self._seen = np.zeros(len(images), bool)
        self._offsets: dict[int, int] = {}
        self._file: BufferedRandom | None = None
        self._full = False
        self._lock, self._process = threading.Lock(), os.getpid()

    def _open(self) -> BufferedRandom:
        folder, needed = _scratch_folder(), self._images.size * self._images.dtype.itemsize
        # The result may be bound for the same disk.
        if shutil.disk_usage(folder).free < 2 * needed:
            raise OSError(f"{folder} has less than {2 * needed / 1e9:.3g} GB free")
        return self._resources.enter_context(tempfile.TemporaryFile(dir=folder))

    def _store(self, index: int, image: NDArray) -> None:
        with self._lock:
            if self._full or index in self._offsets:
                return
            try:
                self._file = self._file or self._open()
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(np.ascontiguousarray(image, self._images.dtype).data)
                self._file.flush()
                self._offsets[index] = offset
            except OSError as error:
                self._full = True
                notice = Notice(
                    f"the decoded images cannot be kept on disk ({error}), so each is decoded again for "
                    "every slab; for speed, set TMPDIR to a folder with room"
                )
                warnings.warn(notice, stacklevel=2)

    def read(self, indices: range, rows: slice) -> NDArray:
        # A forked process would share the file's position with its parent.
        if os.getpid() != self._process:
            return self._images[indices, rows]
        _, height, width = self._images.shape
        values = np.empty((len(indices), rows.stop - rows.start, width), self._images.dtype)
        for index, target in zip(indices, values, strict=True):
            if self._file is not None and index in self._offsets:
                with self._lock:
                    read_exactly(self._file, self._offsets[index] + rows.start * self._row_bytes, target)
                continue
            if self._seen[index] and len(target) < height and not self._full:
                image = self._images[index]
                target[:] = image[rows]
                self._store(index, image)
            else:
                target[:] = self._images[index, rows]
                self._seen[index] |= len(target) < height
        return values


def cache_rows(images: Stack, resources: ExitStack) -> Stack:
    """Return a stack that decodes each image at most twice, however many slabs of rows are read from it."""
    return stack_rows(images.shape, images.dtype, _RowCache(images, resources).read, whole=True)
