"""Writing files whole or not at all, and never over a file that the run has read."""

import errno
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from dpt.contracts import ContractError, Notice

PathLike = str | os.PathLike[str]

_REMEDIES = {
    errno.ENOSPC: "the disk is full; free some space, or write to another disk",
    errno.EDQUOT: "the disk quota is used up; free some space, or write to another disk",
    errno.EFBIG: "it is larger than the disk or 'ulimit -f' allows; raise the limit, or use another disk",
    errno.EROFS: "the disk is read-only; write to another folder",
}
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_FRAME_DIGITS = range(3, 8)


class _Inputs:
    """What one run has read. Files are keyed by device and inode, which all their names and links share."""

    def __init__(self) -> None:
        self.files: dict[tuple[int, int], Path] = {}
        self.folders: set[Path] = set()

    def include(self, target: Path) -> bool:
        """Whether an existing file was read, or is one of a series in a folder that was."""
        status = target.stat()
        known = self.files.get((status.st_dev, status.st_ino))
        # The inode of a deleted file may have been given to another.
        if known is not None and known.exists() and known.samefile(target):
            return True
        # A reader may skip some of a folder's images, and they are as precious as the rest.
        real = target.resolve()
        return not self.folders.isdisjoint(real.parents) and any(
            path.parent == real.parent and path.suffix.lower() == real.suffix.lower()
            for path in list(self.files.values())
        )


# These belong to the process, not to a thread, because readers use thread pools.
_runs: list[_Inputs] = []
_draft_folders: set[Path] = set()


@contextmanager
def protect_inputs(*paths: PathLike) -> Iterator[None]:
    """Within the block, refuse to write over any file that dpt has read in it. Each command runs in one.

    A file is known by any of its names and links. Detached data files count, and so do the images of a
    folder. The block covers all threads. Outside one, a file can be loaded and saved again in place.

    Args:
        paths: More files to protect, such as those that another library reads.
    """
    inputs = _Inputs()
    _runs.append(inputs)
    try:
        for path in paths:
            record_input(path)
        yield
    finally:
        _runs.remove(inputs)


def record_input(path: PathLike) -> None:
    """Tell the open `protect_inputs` blocks that a file or a folder is being read."""
    for inputs in list(_runs):
        # Saying that a file is missing is left to its reader.
        with suppress(OSError, ValueError):
            status, real = Path(path).stat(), Path(path).resolve()
            if real.is_dir():
                inputs.folders.add(real)
            else:
                inputs.files[status.st_dev, status.st_ino] = real


def _is_input(path: Path) -> bool:
    return path.exists() and any(inputs.include(path) for inputs in list(_runs))


def check_replaceable_folder(path: PathLike) -> None:
    """Refuse to replace a folder that holds an input, or that is one."""
    real = Path(path).resolve()
    for inputs in list(_runs):
        if any(known.is_relative_to(real) for known in [*inputs.files.values(), *inputs.folders]):
            raise ContractError(f"cannot write {path}, which holds an input; choose another output name")


def check_writable(path: PathLike) -> Path:
    """Refuse an output path now, rather than after the work that fills it."""
    target = Path(path)
    real = Path(os.path.realpath(target))
    folder = real.parent if target.is_symlink() else target.parent
    if target.is_dir():
        raise ContractError(f"{target} is a folder; a file name is needed")
    if not folder.is_dir():
        raise ContractError(f"cannot write {target}: the folder {folder} does not exist; create it first")
    if _is_input(target):
        raise ContractError(f"cannot write {target}, which is also an input; choose another output name")
    if os.path.lexists(real) and not real.is_file():
        raise ContractError(f"cannot write {target}: it is not an ordinary file; choose another name")
    if not os.access(folder, os.W_OK):
        raise ContractError(f"cannot write {target}: the folder {folder} is read-only; choose another")
    if real.exists() and not os.access(real, os.W_OK):
        raise ContractError(
            f"cannot write {target}: it is write-protected; remove it, or choose another name"
        )
    return target


def check_ending(path: PathLike, endings: Collection[str], what: str) -> str:
    """Return which of `endings` an output's name has, in any case."""
    for ending in endings:
        if Path(path).name.lower().endswith(ending):
            return ending
    listed = " or ".join(endings) if len(endings) < 3 else f"one of {', '.join(endings)}"
    raise ContractError(f"cannot write {what} to {path}; a name ending in {listed} is needed")


def _remove_drafts_and_stop(number: int, _: object) -> None:
    for folder in list(_draft_folders):
        shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # The first process of a container survives its own signals.
    raise SystemExit(128 + number)


@contextmanager
def _draft_folders_in(parents: set[Path]) -> Iterator[dict[Path, Path]]:
    """Yield a private folder in each parent. They are removed even if a signal ends the process."""
    folders = {parent: parent / f".dpt-draft-{os.urandom(8).hex()}" for parent in parents}
    # Only the main thread may set handlers, and a program's own are left alone.
    in_main = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _STOP_SIGNALS if in_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        _draft_folders.update(folders.values())
        for number in unhandled:
            signal.signal(number, _remove_drafts_and_stop)
        for folder in folders.values():
            folder.mkdir(mode=0o700)
        yield folders
    finally:
        for folder in folders.values():
            shutil.rmtree(folder, ignore_errors=True)
        _draft_folders.difference_update(folders.values())
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _check_room(draft: Path) -> None:
    """Raise the system's own error if a draft cannot grow. NumPy hides the cause of a short write."""
    with draft.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)
        os.fsync(file.fileno())


def replace_file(draft: Path, path: Path) -> None:
    """Put a finished draft in the place of `path`, or of the file that it links to, with that file's mode.

    The draft must be on the same disk, and `path` must have passed `check_writable`.
    """
    real = path.resolve()
    if real.exists():
        with suppress(OSError, AttributeError):
            os.chown(draft, real.stat().st_uid, real.stat().st_gid)
        # Some file systems, such as FAT, keep no permissions.
        with suppress(OSError):
            shutil.copymode(real, draft)
    draft.replace(real)


@contextmanager
def whole_files(paths: Sequence[PathLike]) -> Iterator[list[Path]]:
    """Yield a draft path of the same file name for each of `paths`, which it replaces if the block succeeds.

    A file that is replaced keeps its permissions, and a symbolic link is written through.
    """
    targets = [check_writable(path) for path in paths]
    reals = [target.resolve() for target in targets]
    if all(real.parent in _draft_folders for real in reals):
        # A writer was given the draft of an outer block, which will finish it.
        yield targets
        return
    try:
        with _draft_folders_in({real.parent for real in reals}) as folders:
            drafts = [folders[real.parent] / target.name for target, real in zip(targets, reals, strict=True)]
            try:
                yield drafts
            except OSError:
                for draft in filter(Path.exists, drafts):
                    _check_room(draft)
                raise
            for draft in drafts:
                # This raises if the block wrote nothing.
                draft.stat()
                _check_room(draft)
            for draft, real in zip(drafts, reals, strict=True):
                replace_file(draft, real)
    except OSError as error:
        cause = _REMEDIES.get(error.errno or 0) or error.strerror or error
        others = " and the files that go with it" if len(targets) > 1 else ""
        message = f"cannot write {targets[0]}{others}: {cause}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


@contextmanager
def whole_file(path: PathLike) -> Iterator[Path]:
    """`whole_files` for one file."""
    with whole_files([path]) as (draft,):
        yield draft


def _numbered(path: Path, index: int, digits: int) -> Path:
    return path.with_stem(f"{path.stem}_{index:0{digits}}")


def frame_paths(path: Path, frames: int) -> list[Path]:
    """Return `path` for one frame, and numbered names for several: a_000.png, a_001.png and so on."""
    digits = max(_FRAME_DIGITS[0], len(str(frames - 1)))
    return [_numbered(path, index, digits) for index in range(frames)] if frames > 1 else [path]


def remove_stale_frames(path: Path, frames: int, is_own: Callable[[Path], bool]) -> None:
    """Remove what is left of an earlier, longer series, after `frame_paths(path, frames)` were written.

    Only an unbroken run of numbers is followed. An input, or a file that fails `is_own`, is kept.
    """
    current = set(frame_paths(path, frames))
    for digits in _FRAME_DIGITS if frames > 1 else ():
        for stale in (_numbered(path, index, digits) for index in count()):
            if stale in current:
                continue
            if not stale.is_file():
                break
            if _is_input(stale) or not is_own(stale):
                notice = Notice(f"{stale} is not one of the {frames} frames just written; it was kept")
                warnings.warn(notice, stacklevel=3)
                break
            stale.unlink()
