"""The command line. A command's file is imported only when it is named, so `--help` does not wait for torch."""

import importlib
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastadv import __version__
from fastadv.console import log_info
from fastadv.errors import InputError, Interrupted, make_unknown_choice_error

_RESEND_DELAY_SECONDS = 0.1
COMMANDS = {
    "train": ("METHOD", "Train a model and write a run directory."),
    "resume": ("RUN", "Continue a stopped run."),
    "eval": ("[RUN...]", "Attack models, and check their robustness for gradient masking."),
    "report": ("[RUN...]", "Write an HTML page about one or more runs, or about any model."),
    "predict": ("RUN PATH...", "Classify image files, with the run's own preprocessing."),
    "export": ("RUN", "Write the model as ONNX or torch.export."),
    "bench": ("[METHOD...]", "Time an epoch of each method on this machine."),
    "profile": ("METHOD...", "Show where a training step spends its time."),
    "reproduce": ("[TABLE]", "Run the papers' tables and figures, ours beside theirs."),
    "list": ("", "Show the methods, models, data sets and presets."),
    "doctor": ("", "Check every kernel and fast path on this device against the reference."),
}


def _format_overview() -> str:
    lines = [f"  {f'{name} {argument}':21}{summary}" for name, (argument, summary) in COMMANDS.items()]
    return "\n".join(
        [
            "Usage: fastadv COMMAND [OPTIONS]\n",
            "Train image classifiers that withstand adversarial attacks, and measure how well they do.\n",
            *lines,
            "\nStart with `fastadv train sads --amp`. `fastadv COMMAND --help` lists a command's options.",
        ]
    )


def _resend_lost_interrupt(default_hook: Callable[[Any], object], unraisable: Any) -> None:
    """Python discards an exception that a signal raises inside a finalizer, and the command would then run on."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        default_hook(unraisable)
        return
    signal_number = getattr(unraisable.exc_value, "signal_number", signal.SIGINT)
    threading.Timer(_RESEND_DELAY_SECONDS, signal.raise_signal, [signal_number]).start()


def _raise_interrupted(signal_number: int, _frame: object) -> None:
    raise Interrupted(signal_number)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _format_overview())
        return 0
    previous = signal.signal(signal.SIGTERM, _raise_interrupted)
    previous_hook = sys.unraisablehook
    sys.unraisablehook = partial(_resend_lost_interrupt, previous_hook)
    try:
        if command not in COMMANDS:
            raise make_unknown_choice_error("command", command, COMMANDS)
        return int(importlib.import_module(f"fastadv.cli.{command}").run(rest))
    except (InputError, OSError) as error:
        log_info("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]), "bold red")
        return 2
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        log_info(f"Error: the GPU ran out of memory. Try a smaller --batch-size, or --amp. {error}", "bold red")
        return 2
    except KeyboardInterrupt as interrupt:
        log_info(str(interrupt) or "Stopped.")
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
        sys.unraisablehook = previous_hook
