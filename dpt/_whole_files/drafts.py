"""Drafts: where they are written, whose place they may take, and how they take it."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from dpt._whole_files.inputs import PathLike, is_input, list_inputs
from dpt.contracts import ContractError

LOCK = "dpt.lock"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Those of this process, in all its threads.
draft_folders: set[Path] = set()


def check_replaceable_folder(path: PathLike, is_own: Callable[[Path, str], bool]) -> None:
    """Refuse to put a folder of results in the place of anything but one that holds only dpt's files.

    `is_own` is given each file, and its name within the folder.
    """
    if not Path(path).is_dir():
        if check_writable(path).exists():
            raise ContractError(f"{path} is a file, and this output is a folder; choose another name")
        return
    real = Path(path).resolve()
    if any(known.is_relative_to(real) for known in list_inputs()):
        raise ContractError(f"cannot write {path}, which holds an input; choose another output name")
    if Path.cwd().is_relative_to(real):
        raise ContractError(f"cannot replace {path}, the current folder; name a folder for the output alone")
    for file in (one for one in real.rglob("*") if one.is_symlink() or not one.is_dir()):
        name = file.relative_to(real).as_posix()
        # File managers leave these in any folder that they show.
        if file.name not in (".DS_Store", "Thumbs.db", "desktop.ini") and not is_own(file, name):
            raise ContractError(
                f"cannot replace {path}: it holds {name}, which dpt did not write as part of it; move that, "
                "or choose another name"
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
    if is_input(target):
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


def take_lock(folder: Path, held: ExitStack) -> bool | None:
    """Lock a folder until `held` closes. Returns False if another run has, and None without locks."""
    from filelock import FileLock, Timeout

    try:
        held.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout:
        return False
    # Some network file systems have none.
    except (OSError, NotImplementedError):
        return None
    return True


@cache
def _remove_abandoned(parent: Path) -> None:
    """Remove the drafts of runs that were killed, which no longer hold their locks."""
    for folder in parent.glob(".dpt-draft-*/drafts"):
        with ExitStack() as held, suppress(OSError):
            # A run that was killed between the two moves of `replace_file` has both results in there.
            if (
                folder not in draft_folders
                and not (folder / "replaced").exists()
                and take_lock(folder.parent, held)
            ):
                held.close()
                shutil.rmtree(folder.parent)


def _remove_drafts_and_stop(number: int, _: object) -> None:
    for folder in list(draft_folders):
        shutil.rmtree(folder.parent, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # The first process of a container survives its own signals.
    raise SystemExit(128 + number)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a private folder within `parent`. It is removed even if a signal ends the process."""
    _remove_abandoned(parent)
    folder = parent / f".dpt-draft-{os.urandom(8).hex()}" / "drafts"
    with ExitStack() as cleanup:
        draft_folders.add(folder)
        cleanup.callback(draft_folders.discard, folder)
        # Only the main thread may set handlers, and a program's own are left alone.
        for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                cleanup.callback(signal.signal, number, signal.signal(number, _remove_drafts_and_stop))
        cleanup.callback(shutil.rmtree, folder.parent, ignore_errors=True)
        # On Windows 0o700 makes an owner-only list of access, which files keep when they move out.
        folder.parent.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)
        # The lock comes first, so that no other run takes the folder for an abandoned one.
        take_lock(folder.parent, cleanup)
        folder.mkdir()
        yield folder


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
