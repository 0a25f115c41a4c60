"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpt import Progress

_LOG_SECONDS = 60


@contextmanager
def progress_bar(
    label: str, total: int | None = None, *, unit: str = "step", initial: int = 0
) -> Iterator[Callable[..., None]]:
    """Yield `report(done, total=None)`, which takes the count so far, and the total if it changed."""
    from tqdm import tqdm

    # Its monitor only speeds up slow redraws, and would fail where no thread can be started.
    tqdm.monitor_interval = 0
    # A container's terminal may report a size of zero, in which tqdm would draw nothing.
    width, height = shutil.get_terminal_size()
    hidden = True if total == 1 else None
    with tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        disable=hidden,
        leave=False,
        ncols=width - 1,
        nrows=height,
    ) as bar:

        def report(done: int, total: int | None = None) -> None:
            if total is not None:
                bar.total = total
            bar.update(done - bar.n)

        yield report


@contextmanager
def show_progress(method: str) -> Iterator[Callable[[Progress], None]]:
    """Yield a job's callback. Rates are counted from its first report, which is late in a resumed run."""
    from tqdm import tqdm

    report, first, started, logged = None, 0, 0.0, 0.0
    unit = "view" if method == "fdk" else "iteration"
    with ExitStack() as bars:
        # This bar shows that the work has begun, until the first report gives the total.
        bars.enter_context(progress_bar(method, unit=unit))

        def show(progress: Progress) -> None:
            nonlocal report, first, started, logged
            now = time.monotonic()
            if report is None:
                bars.close()
                report = bars.enter_context(
                    progress_bar(method, progress.total, unit=unit, initial=progress.done)
                )
                first, started, logged = progress.done, now, now
            report(progress.done, progress.total)
            if now - logged >= _LOG_SECONDS and progress.done > first and not sys.stderr.isatty():
                left = (now - started) * (progress.total - progress.done) / (progress.done - first)
                share, logged = progress.done / progress.total, now
                print(f"{method}: {share:.0%} done, {tqdm.format_interval(left)} left", file=sys.stderr)

        yield show
