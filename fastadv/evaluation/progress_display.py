"""Shows the running attack, a counter and the time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from fastadv.console import console, log_info

_LOG_INTERVAL_SECONDS = 30.0


class ProgressDisplay:
    """Updates a progress bar on a terminal, and otherwise logs a line per attack and per `_LOG_INTERVAL_SECONDS`."""

    def __init__(self, progress_bar: Progress, description: str, image_count: int) -> None:
        self._progress_bar = progress_bar
        self._description = description
        self._image_count = image_count
        self._task_id = progress_bar.add_task(description, total=1)
        self._started_at = time.monotonic()
        self._logged_at = self._started_at

    def set_fraction(self, fraction: float) -> None:
        now = time.monotonic()
        time_left = timedelta(seconds=round((now - self._started_at) * (1 - fraction) / fraction))
        text = f"{self._description}: {int(fraction * self._image_count):,} of {self._image_count:,}, {time_left} left"
        self._progress_bar.update(self._task_id, description=text, completed=fraction)
        if not console.is_terminal and now - self._logged_at > _LOG_INTERVAL_SECONDS:
            log_info(text)
            self._logged_at = now


@contextmanager
def show_progress(description: str, image_count: int) -> Iterator[ProgressDisplay]:
    if not console.is_terminal:
        log_info(f"{description} on {image_count:,} image(s)")
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as progress_bar:
        yield ProgressDisplay(progress_bar, description, image_count)
