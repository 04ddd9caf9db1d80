"""Runs a function over a sequence in a DataLoader's worker processes."""

import os
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from fastadv.errors import InputError


class WorkerOptions(NamedTuple):
    """DataLoader's arguments of the same names. Without workers, the function runs in the calling process."""

    num_workers: int = 0
    multiprocessing_context: Any = None
    worker_init_fn: Callable[[int], None] | None = None


class _FunctionDataset(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self._function(argument)
        except InputError as error:
            return error  # A DataLoader would wrap a raised error's message in a traceback.


def _initialize_worker(user_function: Callable[[int], None] | None, worker_id: int) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # Only the parent process handles a SIGINT from the terminal.
    if user_function:
        user_function(worker_id)


def return_unchanged[Value](value: Value) -> Value:
    return value


def map_in_workers[Argument, Result](
    function: Callable[[Argument], Result],
    arguments: Sequence[Argument],
    options: WorkerOptions,
    *,
    pin_memory: bool = False,
) -> Generator[Result, None, None]:
    context = options.multiprocessing_context
    if context is None and options.num_workers and sys.platform == "linux":
        context = "fork"
    loader = DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=arguments,
        num_workers=options.num_workers,
        collate_fn=return_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=partial(_initialize_worker, options.worker_init_fn),
        multiprocessing_context=context,
        # Drawing from the global generator would change the model's dropout after a resume.
        generator=torch.Generator(),
    )
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield result
