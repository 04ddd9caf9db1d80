"""Terminal output: log messages go to standard error, and results to standard output."""

from rich.console import Console

# Markup is disabled because class names, paths and error messages are user input.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stdout_console = Console(markup=False, highlight=False, emoji=False)


def log_info(message: str, style: str | None = None) -> None:
    console.print(message, style=style)


def log_warning(message: str) -> None:
    log_info(message, "bold yellow")
