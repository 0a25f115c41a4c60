"""Writing files whole or not at all, a run's files together, and never over what is not dpt's to replace.

The rule: dpt replaces or removes a file only if the caller named it, or if an earlier run made it and chose
its name. Such a file says so in its header. No file that a run has read is ever replaced by it.
"""

import errno
import os
import re
import shutil
import signal
import threading
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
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
MARK = "Output of a dpt run"
_HEADER_BYTES = 2**16
_PNG_HEADER_BYTES = 33
# Files that hold no MARK, by their names and what they hold instead: tables, and those of release 0.1.
_UNMARKED = {
    r"poses\.csv": rb"\Aframe,.*,version\r?\n",
    r"pose(_\d+)?\.json": rb'(?s)"dpt-pose".*"trusted"',
    r".*\.geometry\.json": rb'"dpt-views"',
    r".*_\d{3,}\.png": rb"tEXtdpt\0",
}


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


def _read_header(path: Path) -> bytes:
    with suppress(OSError, zlib.error), path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
        return zlib.decompressobj(31).decompress(start, _HEADER_BYTES) if path.suffix == ".gz" else start
    return b""


def is_run_output(path: Path) -> bool:
    """Whether a run made this file. It is then replaced without being named, and never read unasked."""
    header = _read_header(path) if path.is_file() else b""
    if MARK.encode() in header:
        return True
    if sibling := re.fullmatch(r"(?:pose(_\d+)?\.tfm|(?:overlay|poses)(_\d+)?\.png)", path.name):
        # Release 0.1 left no sign in these, but wrote them together with a record.
        record = path.with_name(f"pose{sibling[1] or sibling[2] or ''}.json")
        return is_run_output(record) and MARK.encode() not in _read_header(record)
    return any(re.fullmatch(name, path.name) and re.search(sign, header) for name, sign in _UNMARKED.items())


def _stamp(draft: Path) -> None:
    """Put MARK in a picture, a record or a transform, where their readers pass over it."""
    if draft.suffix.lower() not in (".png", ".json", ".tfm"):
        return
    content, mark = draft.read_bytes(), MARK.encode()
    if draft.suffix.lower() == ".png":
        chunk = b"tEXtComment\0" + mark
        framed = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        draft.write_bytes(content[:_PNG_HEADER_BYTES] + framed + content[_PNG_HEADER_BYTES:])
    elif draft.suffix.lower() == ".json":
        draft.write_bytes(content.replace(b"{", b'{\n  "comment": "' + mark + b'",', 1))
    else:
        draft.write_bytes(content + b"#" + mark + b"\n")


def check_replaceable_folder(path: PathLike, is_own: Callable[[Path], bool]) -> None:
    """Refuse to put a folder of results in the place of anything but one that holds only dpt's files."""
    if not Path(path).is_dir():
        if check_writable(path).exists():
            raise ContractError(f"{path} is a file, and this output is a folder; choose another name")
        return
    real = Path(path).resolve()
    for inputs in list(_runs):
        if any(known.is_relative_to(real) for known in [*inputs.files.values(), *inputs.folders]):
            raise ContractError(f"cannot write {path}, which holds an input; choose another output name")
    if Path.cwd().is_relative_to(real):
        raise ContractError(f"cannot replace {path}, the current folder; name a folder for the output alone")
    for file in (one for one in real.rglob("*") if one.is_symlink() or not one.is_dir()):
        # File managers leave these in any folder that they show.
        if file.name not in (".DS_Store", "Thumbs.db", "desktop.ini") and not is_own(file):
            raise ContractError(
                f"cannot replace {path}: it holds {file.relative_to(real)}, which dpt did not write as part "
                "of it; move that, or choose another name"
            )
    if not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)):
        raise ContractError(f"cannot replace {path}: it or its folder is read-only; choose another name")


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
            # On Windows 0o700 makes an owner-only list of access, which files keep when they move out.
            folder.mkdir(mode=0o777 if os.name == "nt" else 0o700)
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

    The draft must be on the same disk, and `path` must have passed `check_writable`, or for a folder
    `check_replaceable_folder`. An old folder is moved beside the draft.
    """
    real = path.resolve()
    if real.exists():
        with suppress(OSError, AttributeError):
            os.chown(draft, real.stat().st_uid, real.stat().st_gid)
        # Some file systems, such as FAT, keep no permissions.
        with suppress(OSError):
            shutil.copymode(real, draft)
        if real.is_dir():
            shutil.rmtree(draft.with_name("replaced"), ignore_errors=True)
            real.rename(draft.with_name("replaced"))
    draft.replace(real)


@contextmanager
def whole_files(paths: Sequence[PathLike]) -> Iterator[list[Path]]:
    """Yield a draft path of the same file name for each of `paths`, which it replaces if the block succeeds.

    A file that is replaced keeps its permissions, and a symbolic link is written through. Files that a run
    has claimed wait for its others.
    """
    targets = [check_writable(path) for path in paths]
    reals = [target.resolve() for target in targets]
    if all(real.parent in _draft_folders for real in reals):
        # A writer was given the draft of an outer block, which will finish it.
        yield targets
        return
    try:
        with ExitStack() as stack:
            run, parents = _outputs.get(), {real.parent for real in reals}
            run = run if run and not run.claimed.keys().isdisjoint(reals) else None
            folders = run.make_folders(parents) if run else stack.enter_context(_draft_folders_in(parents))
            drafts = [folders[real.parent] / target.name for target, real in zip(targets, reals, strict=True)]
            try:
                yield drafts
            except OSError:
                for draft in filter(Path.exists, drafts):
                    _check_room(draft)
                raise
            for draft, real in zip(drafts, reals, strict=True):
                # This raises if the block wrote nothing.
                draft.stat()
                if run and not run.claimed.get(real, True):
                    _stamp(draft)
                _check_room(draft)
            for draft, real in zip(drafts, reals, strict=True):
                if run:
                    run.waiting[real] = draft
                else:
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


@contextmanager
def whole_folder(path: PathLike) -> Iterator[Path]:
    """Yield the path of a draft folder, which replaces one that has passed `check_replaceable_folder`."""
    real = Path(path).resolve()
    with _draft_folders_in({real.parent}) as folders:
        yield folders[real.parent] / "folder"
        replace_file(folders[real.parent] / "folder", real)


class _Outputs:
    """The files of one run.

    Attributes:
        claimed: For each real path, whether the caller named it.
        waiting: The finished draft of each real path.
        retired: The names under which an earlier run's files may be.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self.claimed: dict[Path, bool] = {}
        self.waiting: dict[Path, Path] = {}
        self.retired: list[Path] = []
        self._cleanup = cleanup
        self._folders: dict[Path, Path] = {}
        self._published: set[Path] = set()

    def make_folders(self, parents: set[Path]) -> dict[Path, Path]:
        self._folders |= self._cleanup.enter_context(_draft_folders_in(parents - self._folders.keys()))
        return self._folders

    def _is_stale(self, path: Path, *, is_frame: bool) -> bool:
        real = path.resolve()
        if real in self.waiting or real in self._published or self.claimed.get(real) or not path.is_file():
            return False
        if not _is_input(path) and is_run_output(path):
            return True
        if is_frame or not _is_input(path):
            warnings.warn(Notice(f"{path} is not from this run, and may be yours; it was kept"), stacklevel=4)
        return False

    def _find_stale(self, path: Path) -> Iterator[Path]:
        """Only an unbroken run of numbers is followed."""
        if self._is_stale(path, is_frame=False):
            yield path
        for digits in _FRAME_DIGITS:
            for frame in (_numbered(path, index, digits) for index in count()):
                if self._is_stale(frame, is_frame=True):
                    yield frame
                elif frame.resolve() not in self.claimed:
                    break

    def publish(self) -> None:
        # The old go first, so that a run that is killed here leaves fewer files, but never those of two runs.
        stale = {one for path in dict.fromkeys(self.retired) for one in self._find_stale(path)}
        if not self._published:
            stale.update(path for path in self.claimed if self._is_stale(path, is_frame=False))
        for path in stale:
            path.unlink(missing_ok=True)
        for real, draft in self.waiting.items():
            replace_file(draft, real)
        self._published.update(self.waiting)
        self.retired, self.waiting = [], {}


_outputs: ContextVar[_Outputs | None] = ContextVar("outputs", default=None)


@contextmanager
def change_together() -> Iterator[None]:
    """Hold back what is written to claimed paths until the block succeeds. Each command runs in one."""
    if _outputs.get():
        yield
        return
    with ExitStack() as cleanup:
        cleanup.callback(_outputs.reset, _outputs.set(run := _Outputs(cleanup)))
        yield
        run.publish()


def _claim(path: Path, named: bool) -> Path:
    if check_writable(path).exists() and not named and not is_run_output(path):
        raise ContractError(
            f"cannot write {path}: it is not an earlier run's output; move it, or choose another output name"
        )
    if run := _outputs.get():
        run.claimed[path.resolve()] = named
    return path


def claim_output(path: PathLike, *, named: bool = False) -> Path:
    """Refuse now what may not be written, and make a file one of the run's. Returns the path to write.

    Args:
        named: Whether the caller gave this very name. If not, and a picture of someone else's has it, the
            run's picture gets another.
    """
    target = Path(path)
    is_foreign = not named and target.is_file() and not is_run_output(target)
    if is_foreign and target.suffix.lower() == ".png" and not _is_input(target):
        target = target.with_suffix(".dpt.png")
        warnings.warn(Notice(f"{path} is not a run's output, so it is kept; see {target.name}"), stacklevel=2)
    return _claim(target, named)


def claim_frames(path: PathLike, frames: int, *, named: bool = False) -> list[Path]:
    """`claim_output` for `frame_paths`. What is left of an earlier, longer series is retired."""
    if frames > 1 or not named:
        retire_outputs(path)
    if frames == 1:
        return [claim_output(path, named=named)]
    return [_claim(frame, False) for frame in frame_paths(Path(path), frames)]


def retire_outputs(*paths: PathLike) -> None:
    """Have an earlier run's files of these names, and their numbered frames, go when this run's come."""
    if run := _outputs.get():
        run.retired += map(Path, paths)


def publish_outputs() -> None:
    """Put the run's files so far in their places, and remove the retired ones."""
    if run := _outputs.get():
        run.publish()


def _numbered(path: Path, index: int, digits: int) -> Path:
    return path.with_stem(f"{path.stem}_{index:0{digits}}")


def frame_paths(path: Path, frames: int) -> list[Path]:
    """Return `path` for one frame, and numbered names for several: a_000.png, a_001.png and so on."""
    digits = max(_FRAME_DIGITS[0], len(str(frames - 1)))
    return [_numbered(path, index, digits) for index in range(frames)] if frames > 1 else [path]
