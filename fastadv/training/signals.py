"""Defers SIGINT and SIGTERM to a step boundary, where the state is consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fastadv.errors import Interrupted


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first signal, for the caller to act on. A second signal raises at once."""
    signal_numbers: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        signal_numbers.append(signal_number)
        if len(signal_numbers) > 1:
            raise Interrupted(signal_number)

    deferred = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in deferred}
    try:
        yield signal_numbers
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
