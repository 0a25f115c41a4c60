"""What every reader shares: one-line refusals, notices, name order, suffixes and text as people save it."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from dpt._limits import Limit
from dpt._whole_files import PathLike as PathLike
from dpt._whole_files import record_input
from dpt.contracts import ContractError, InputNotice, warn

_LONGEST_CAUSE = 300
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NOTICES: ContextVar[list[str]] = ContextVar("notices")


def existing_path(path: PathLike) -> Path:
    """Return the path of a folder, or of an ordinary file that is not empty, and record it as an input."""
    if not isinstance(path, str | os.PathLike):
        raise ContractError(f"path is a {type(path).__name__}; a file name is needed")
    if path == "":
        raise ContractError("path is empty; a file name is needed")
    source = Path(path)
    record_input(source)
    if source.is_dir():
        return source
    if not source.exists():
        raise ContractError(f"{source}: no such file or folder")
    if not source.is_file():
        raise ContractError(f"{source}: not an ordinary file")
    if source.stat().st_size == 0:
        raise ContractError(f"{source}: the file is empty")
    return source


def one_line(text: object) -> str:
    """Return printable text on one line. A library's message may quote the bytes of a damaged file."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


@contextmanager
def reading(path: PathLike, kind: str = "", *, is_input: bool = True) -> Iterator[None]:
    """Turn any failure in the block into a one-line `ContractError` that begins with the file's name.

    Format libraries raise almost every type of exception on a damaged file, so all are caught, and kept as
    the cause. A `ContractError` keeps its words, and gains the name unless it has it. Blocks may nest.
    The file is recorded as an input, which no output may replace, unless `is_input` is False.
    """
    if is_input:
        record_input(path)
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except ContractError as error:
        # The error itself goes on, with its class and attributes.
        if not str(error).startswith(os.fspath(path)):
            error.args = (f"{path}: {one_line(error)}",)
        raise
    except Exception as error:
        cause = one_line(getattr(error, "strerror", None) or error)[:_LONGEST_CAUSE] or type(error).__name__
        if isinstance(error, EOFError):
            raise ContractError(f"{path}: it is truncated ({cause})") from error
        as_kind = f" as {kind}" if kind else ""
        raise ContractError(f"{path}: cannot be read{as_kind} ({cause})") from error


@contextmanager
def noting() -> Iterator[list[str]]:
    """Collect what the block passes to `note`, in order and without repeats. An inner block keeps its own."""
    token = _NOTICES.set([])
    try:
        yield _NOTICES.get()
    finally:
        _NOTICES.reset(token)


def note(*notices: str) -> None:
    """Say what was assumed or repaired. Outside `noting`, as when an image is read again, it is dropped."""
    collected = _NOTICES.get([])
    collected += (notice for notice in notices if notice not in collected)


def warn_of(path: PathLike, notices: Iterable[str]) -> None:
    """Give a file's notices as warnings, placed at the call of the public function."""
    for notice in notices:
        warn(InputNotice(f"{path}: {notice}"))


def suffix(path: PathLike) -> str:
    """Return the extension in lower case, with the one before it for a compressed file: ".nii.gz"."""
    name = Path(Path(path).name.lower())
    if name.suffix in (".gz", ".bz2", ".xz"):
        return Path(name.stem).suffix + name.suffix
    return name.suffix


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths as people count: 2 before 10, and whatever the case."""

    def key(path: Path) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", str(path).casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)

    return sorted(paths, key=key)


def files_in(folder: Path, suffixes: Iterable[str] | None = None) -> list[Path]:
    """Return a folder's files in natural order, without hidden ones such as macOS's "._" companions."""
    wanted = None if suffixes is None else set(suffixes)
    return natural_order(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.is_file() and (wanted is None or suffix(path) in wanted)
    )


def decode_text(content: bytes) -> str:
    """Decode UTF-8, Windows-1252, or UTF-16 or UTF-32 with its mark. Lines end in LF."""
    from charset_normalizer import from_bytes

    # No threshold, since tables of symbols and numbers look like noise to the library.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # Bytes hardly ever form UTF-8 by chance, which says more of a short text than the library's score does.
    text = max(readings, key=lambda reading: reading.multi_byte_usage)
    # DOS programs end a file with Ctrl-Z.
    return str(text).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def start_of_text(path: Path) -> str:
    """Return enough of a file to tell what it is."""
    with path.open("rb") as file:
        return decode_text(file.read(2**16))


def read_text(path: PathLike, *, most_bytes: int = Limit.TEXT_BYTES.most) -> str:
    """Return a text file's contents by `decode_text`, refusing one that is too long or binary."""
    source = existing_path(path)
    with reading(source, "text"):
        if source.stat().st_size > most_bytes:
            raise ContractError(f"it has {source.stat().st_size:,} bytes; the limit is {most_bytes:,}")
        text = decode_text(source.read_bytes())
        if "\0" in text:
            raise ContractError(
                "it holds binary data, or UTF-16 with no byte order mark; UTF-8 text is needed"
            )
        return text
