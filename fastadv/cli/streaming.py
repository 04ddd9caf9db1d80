"""Prints a slow command's results as they finish, and keeps them if it is stopped."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol


class _SummaryPrinter[Result](Protocol):
    def __call__(self, results: Sequence[Result], /, *, is_complete: bool) -> None: ...


def stream_results[Result](
    results: Iterable[Result], print_last: Callable[[Sequence[Result]], None], print_summary: _SummaryPrinter[Result]
) -> None:
    """Call `print_last` after each result, and `print_summary` once, unless an error precedes the first result."""
    finished: list[Result] = []
    try:
        for result in results:
            finished.append(result)
            print_last(finished)
    except (Exception, KeyboardInterrupt) as error:
        if finished or isinstance(error, KeyboardInterrupt):
            print_summary(finished, is_complete=False)
        raise
    print_summary(finished, is_complete=True)
