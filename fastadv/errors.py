"""User-facing exceptions."""

import difflib
import signal
from collections.abc import Iterable

_MIN_SIMILARITY = 0.8
"""difflib's default of 0.6 takes --steps for --eps."""
_MIN_PREFIX_LENGTH = 3


class InputError(ValueError):
    """Invalid input. The message names the cause and the remedy; the command line exits with status 2."""


class Interrupted(KeyboardInterrupt):
    """A signal interrupted the command. The message explains how to resume it."""

    def __init__(self, signal_number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal_number = signal_number

    @classmethod
    def from_interrupt(cls, interrupt: KeyboardInterrupt, message: str) -> "Interrupted":
        return cls(getattr(interrupt, "signal_number", signal.SIGINT), message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def _is_either_prefix(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return len(shorter) >= _MIN_PREFIX_LENGTH and longer.startswith(shorter)


def find_close_match(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `name` misspells, transposes, abbreviates or extends, if there is one."""
    name = name.lower().replace("_", "-")
    choices_by_key = {choice.lower().replace("_", "-"): choice for choice in choices}
    matches = difflib.get_close_matches(name, choices_by_key, n=1, cutoff=_MIN_SIMILARITY)
    if not matches:
        matches = [key for key in choices_by_key if sorted(key) == sorted(name) or _is_either_prefix(key, name)]
    return choices_by_key[matches[0]] if len(matches) == 1 else None


def make_unknown_choice_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    names = list(choices)
    match = find_close_match(name, names)
    hint = f" Did you mean {match!r}?" if match else ""
    return InputError(f"Unknown {category} {name!r}.{hint} Choose from: {', '.join(names)}.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated to 300 characters, or its type name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
