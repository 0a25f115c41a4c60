"""Writing a file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dpt.contracts import ContractError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Refuse an output path now, rather than after the work that fills it."""
    target = Path(path)
    if target.is_dir():
        raise ContractError(f"{target} is a folder; a file name is needed")
    if not target.parent.is_dir():
        raise ContractError(f"cannot write {target}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise ContractError(f"cannot write {target}: the folder {target.parent} is read-only")
    return target


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft path with the same file name, which replaces `path` if the block succeeds."""
    target = check_writable(path)
    folder = Path(tempfile.mkdtemp(prefix=".dpt-draft-", dir=target.parent))
    try:
        draft = folder / target.name
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
