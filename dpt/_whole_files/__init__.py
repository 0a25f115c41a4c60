"""Writing files whole or not at all, a run's files together, and never over what is not dpt's to replace.

The rule: dpt replaces or removes a file only if the caller named it, or if an earlier run made it and chose
its name. Such a file says so in its header. No file that a run has read is ever replaced by it.
"""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dpt._whole_files.drafts import check_ending as check_ending
from dpt._whole_files.drafts import check_writable as check_writable
from dpt._whole_files.drafts import draft_folders
from dpt._whole_files.inputs import PathLike as PathLike
from dpt._whole_files.inputs import protect_inputs as protect_inputs
from dpt._whole_files.inputs import record_input as record_input
from dpt._whole_files.runs import MARK as MARK
from dpt._whole_files.runs import Outputs, add_mark, current_run
from dpt._whole_files.runs import change_together as change_together
from dpt._whole_files.runs import claim_frames as claim_frames
from dpt._whole_files.runs import claim_output as claim_output
from dpt._whole_files.runs import is_run_output as is_run_output
from dpt._whole_files.runs import publish_outputs as publish_outputs
from dpt._whole_files.runs import retire_outputs as retire_outputs

_REMEDIES = {
    errno.ENOSPC: "the disk is full; free some space, or write to another disk",
    errno.EDQUOT: "the disk quota is used up; free some space, or write to another disk",
    errno.EFBIG: "it is larger than the disk or 'ulimit -f' allows; raise the limit, or use another disk",
    errno.EROFS: "the disk is read-only; write to another folder",
}


def _check_room(draft: Path) -> None:
    """Raise the system's own error if a draft cannot grow. NumPy hides the cause of a short write."""
    with draft.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)
        os.fsync(file.fileno())


@contextmanager
def whole_files(paths: Sequence[PathLike]) -> Iterator[list[Path]]:
    """Yield a draft path of the same file name for each of `paths`, which it replaces if the block succeeds.

    A file that is replaced keeps its permissions, and a symbolic link is written through. Files that a run
    has claimed wait for its others.
    """
    targets = [check_writable(path) for path in paths]
    reals = [target.resolve() for target in targets]
    if all(real.parent in draft_folders for real in reals):
        # A writer was given the draft of an outer block, which will finish it.
        yield targets
        return
    try:
        with Outputs() as own:
            run = run if (run := current_run.get()) and not run.claimed.keys().isdisjoint(reals) else own
            drafts = [run.folder_in(real.parent) / one.name for one, real in zip(targets, reals, strict=True)]
            try:
                yield drafts
            except OSError:
                for draft in filter(Path.exists, drafts):
                    _check_room(draft)
                raise
            for real, draft in (finished := dict(zip(reals, drafts, strict=True))).items():
                # This raises if the block wrote nothing.
                draft.stat()
                if not run.claimed.get(real, True):
                    add_mark(draft)
                _check_room(draft)
            run.waiting |= finished
            own.publish()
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
