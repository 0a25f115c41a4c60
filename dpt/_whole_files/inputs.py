"""The files that a run has read, none of which it may replace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

# For each open block, the real path of each file and folder, by the device and inode that all its names
# share. They belong to the process, not to a thread, because readers use thread pools.
_runs: dict[object, dict[tuple[int, int], Path]] = {}


@contextmanager
def protect_inputs(*paths: PathLike) -> Iterator[None]:
    """Within the block, refuse to write over any file that dpt has read in it. Each command runs in one.

    A file is known by any of its names and links. Detached data files count, and so do the images of a
    folder. The block covers all threads. Outside one, a file can be loaded and saved again in place.

    Args:
        paths: More files to protect, such as those that another library reads.
    """
    _runs[key := object()] = {}
    try:
        for path in paths:
            record_input(path)
        yield
    finally:
        del _runs[key]


def record_input(path: PathLike) -> None:
    """Tell the open `protect_inputs` blocks that a file or a folder is being read."""
    for inputs in list(_runs.values()):
        # Saying that a file is missing is left to its reader.
        with suppress(OSError, ValueError):
            status = Path(path).stat()
            # Resolving is slow, and a file that is read in parts comes here for each.
            if inputs.get(key := (status.st_dev, status.st_ino)) != Path(path).absolute():
                inputs[key] = Path(path).resolve()


def list_inputs() -> set[Path]:
    """Return the real paths of the files and folders that the open blocks have read."""
    return {path for inputs in list(_runs.values()) for path in list(inputs.values())}


def is_input(path: Path) -> bool:
    """Whether a file was read, or is one of a series in a folder that was."""
    if not path.exists():
        return False
    status, real, read = path.stat(), path.resolve(), list_inputs()
    alike = (inputs.get((status.st_dev, status.st_ino)) for inputs in list(_runs.values()))
    # The inode of a deleted file may have been given to another.
    if any(known and known.exists() and known.samefile(path) for known in alike):
        return True
    # A reader may skip some of a folder's images, and they are as precious as the rest.
    siblings = (
        one for one in read if one.parent == real.parent and one.suffix.lower() == real.suffix.lower()
    )
    return not read.isdisjoint(real.parents) and any(not one.is_dir() for one in siblings)
