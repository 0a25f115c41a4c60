"""Progress bars, on stderr and only when it is a terminal."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
