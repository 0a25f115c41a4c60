"""The files of one run, which change together, and the mark by which a later run knows them."""

import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import count
from pathlib import Path

from dpt._whole_files.drafts import check_writable, draft_folder, replace_file
from dpt._whole_files.inputs import PathLike, is_input
from dpt.contracts import ContractError, Notice, warn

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


def add_mark(draft: Path) -> None:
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


class Outputs(ExitStack):
    """The files of one run.

    Attributes:
        claimed: For each real path, whether the caller named it.
        waiting: The finished draft of each real path.
        retired: The names under which an earlier run's files may be.
        folder_in: Returns the run's folder of drafts within a folder. It goes when the run is closed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.claimed: dict[Path, bool] = {}
        self.waiting: dict[Path, Path] = {}
        self.retired: list[Path] = []
        self._published: set[Path] = set()
        self.folder_in = cache(lambda parent: self.enter_context(draft_folder(parent)))

    def _is_stale(self, path: Path, *, is_frame: bool) -> bool:
        real = path.resolve()
        if real in self.waiting or real in self._published or self.claimed.get(real) or not path.is_file():
            return False
        if not is_input(path) and is_run_output(path):
            return True
        if is_frame or not is_input(path):
            warn(Notice(f"{path} is not from this run, and may be yours; it was kept"))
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


current_run: ContextVar[Outputs | None] = ContextVar("outputs", default=None)


@contextmanager
def change_together() -> Iterator[None]:
    """Hold back what is written to claimed paths until the block succeeds. Each command runs in one."""
    if current_run.get():
        yield
        return
    with Outputs() as run:
        run.callback(current_run.reset, current_run.set(run))
        yield
        run.publish()


def _claim(path: Path, named: bool) -> Path:
    if check_writable(path).exists() and not named and not is_run_output(path):
        raise ContractError(
            f"cannot write {path}: it is not an earlier run's output; move it, or choose another output name"
        )
    if run := current_run.get():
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
    if is_foreign and target.suffix.lower() == ".png" and not is_input(target):
        target = target.with_suffix(".dpt.png")
        warn(Notice(f"{path} is not a run's output, so it is kept; see {target.name}"))
    return _claim(target, named)


def claim_frames(path: PathLike, frames: int, *, named: bool = False) -> list[Path]:
    """`claim_output` for one frame, or for a_000.png, a_001.png and so on. Earlier frames are retired."""
    if frames > 1 or not named:
        retire_outputs(path)
    if frames == 1:
        return [claim_output(path, named=named)]
    digits = max(_FRAME_DIGITS[0], len(str(frames - 1)))
    return [_claim(_numbered(Path(path), index, digits), False) for index in range(frames)]


def retire_outputs(*paths: PathLike) -> None:
    """Have an earlier run's files of these names, and their numbered frames, go when this run's come."""
    if run := current_run.get():
        run.retired += map(Path, paths)


def publish_outputs() -> None:
    """Put the run's files so far in their places, and remove the retired ones."""
    if run := current_run.get():
        run.publish()


def _numbered(path: Path, index: int, digits: int) -> Path:
    return path.with_stem(f"{path.stem}_{index:0{digits}}")
