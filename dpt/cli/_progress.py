"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LOG_SECONDS = 60


@contextmanager
def progress_bar(
    label: str, total: int | None = None, *, unit: str = "step"
) -> Iterator[Callable[..., None]]:
    """Yield `report(done, total=None)`, which takes the count so far, and the total if it changed.

    Without a total, rates are counted from the first report, which is late in a resumed run.
    """
    # Its monitor only speeds up slow redraws, and would fail where no thread can be started.
    tqdm.monitor_interval = 0
    # A container's terminal may report a size of zero, in which tqdm would draw nothing.
    width, height = shutil.get_terminal_size()
    style = {"desc": label, "unit": unit, "leave": False, "ncols": width - 1, "nrows": height}
    bar, first = tqdm(total=total, disable=True if total == 1 else None, **style), 0
    started = logged = time.monotonic()

    def report(done: int, total: int | None = None) -> None:
        nonlocal bar, first, started, logged
        now = time.monotonic()
        if bar.total is None and total is not None:
            bar.close()
            bar, first, started, logged = (
                tqdm(total=total, initial=done, disable=None, **style),
                done,
                now,
                now,
            )
        bar.total = total or bar.total
        bar.update(done - bar.n)
        if now - logged >= _LOG_SECONDS and first < done < (bar.total or 0) and not sys.stderr.isatty():
            left, logged = tqdm.format_interval((now - started) * (bar.total - done) / (done - first)), now
            print(f"{label}: {done / bar.total:.0%} done, {left} left", file=sys.stderr)

    try:
        yield report
    finally:
        bar.close()
