"""The training progress bar. Where standard error is not a terminal, it prints one line an epoch."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fastadv.console import console, log_info


class ProgressBar:
    def __init__(self, first_step: int, total_steps: int, steps_per_epoch: int, batch_size: int) -> None:
        self._first_step = first_step
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        self._batch_size = batch_size
        self._start_time = time.perf_counter()
        self._robust_accuracy = "-"
        text_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        bar_column = BarColumn(None, table_column=Column(ratio=1))
        self._progress = Progress(
            text_column, bar_column, console=console, disable=not console.is_terminal, refresh_per_second=4, expand=True
        )
        self._task = self._progress.add_task("", total=total_steps, completed=first_step)

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._progress.stop()

    def log_record(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        if "probe" in record:
            self._robust_accuracy = f"{record['probe']['robust_accuracy']:.1%}"
        steps_per_second = (step - self._first_step) / (time.perf_counter() - self._start_time)
        remaining = timedelta(seconds=round((self._total_steps - step) / steps_per_second))
        epoch = math.ceil(step / self._steps_per_epoch)
        epoch_count = math.ceil(self._total_steps / self._steps_per_epoch)
        line = (
            f"{epoch}/{epoch_count}  {steps_per_second * self._batch_size:,.0f} img/s  {remaining} left  "
            f"loss {record['loss']:.3f}  dropout {record['dropout_p']:.2f}  val {self._robust_accuracy}"
        )
        self._progress.update(self._task, completed=step, description=line)
        if not console.is_terminal and step % self._steps_per_epoch == 0:
            log_info(f"epoch {line}")
