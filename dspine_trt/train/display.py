"""Progress on standard error: a bar on a terminal, and in a log a line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30

Update = Callable[[float, str], None]
"""Takes the share that is done, and a few words on where things stand."""


@contextlib.contextmanager
def progress_bar(title: str, *, shown: bool) -> Iterator[Update]:
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
    columns = (
        TextColumn(title),
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    logged = -float("inf")

    def update(done: float, status: str) -> None:
        nonlocal logged
        bar.update(task, completed=done, description=status)
        if not console.is_terminal and time.monotonic() - logged >= _LOG_SECONDS:
            console.print(f"{title}: {done:.0%}, {status}")
            logged = time.monotonic()

    bar = Progress(*columns, console=console, refresh_per_second=1, speed_estimate_period=300)
    task = bar.add_task("", total=1)
    with bar if console.is_terminal else contextlib.nullcontext():
        yield update
