import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.table import Column, Table

from fastadv import config_parsing
from fastadv.atomic_io import to_json
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.console import log_info, stdout_console
from fastadv.distributed import init_distributed
from fastadv.errors import Interrupted, require
from fastadv.reproduction import formatting
from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.experiment import Experiment
from fastadv.reproduction.result import ExperimentResult
from fastadv.reproduction.run_cache import RunCache
from fastadv.reproduction.runner import require_dependencies, run_experiment, select_experiments
from fastadv.reproduction.time_estimate import TimeEstimate, estimate_time

_TIMEOUT_EXIT_STATUS = 124
"""As for the `timeout` command."""


@dataclass(frozen=True)
class InvocationOptions:
    dry_run: bool = False
    """Print time estimates without running anything. This is the default when no experiment is named."""
    timeout: str | None = None
    """Save and stop after this long, as in 9m, with exit status 124. The same command continues from there."""


@contextmanager
def _terminate_after(seconds: float | None) -> Iterator[threading.Event]:
    """Raise SIGTERM, on which training and evaluation save their state. The event is set if `seconds` have passed."""
    timed_out = threading.Event()

    def raise_termination() -> None:
        timed_out.set()
        signal.raise_signal(signal.SIGTERM)

    timer = threading.Timer(seconds or 0, raise_termination)
    if seconds:
        timer.start()
    try:
        yield timed_out
    finally:
        timer.cancel()


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _print_estimates(titles: dict[str, str], estimates: dict[str, TimeEstimate]) -> None:
    headings = (Column(name, justify="right") for name in ("Runs left", "Training", "Attacks, at most"))
    table = Table("Name", "", *headings, box=None, pad_edge=False)
    for name, (run_count, training_seconds, attack_seconds) in estimates.items():
        table.add_row(
            name, titles[name], str(run_count), _format_duration(training_seconds), _format_duration(attack_seconds)
        )
    stdout_console.print(
        table, "", "These are estimates. Name what to run, or all. --scale and --only make it shorter."
    )


def _print_document(document: ExperimentResult) -> None:
    stdout_console.print(f"\n{document['name']}: {document['title']}", style="bold")
    if "rows" in document:
        headings, *rows = formatting.format_rows(document)
        table = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        stdout_console.print(table)
    stdout_console.print(" ".join([*document["notes"], document.get("picture", formatting.LEGEND)]), soft_wrap=True)


def _run_experiments(cache: RunCache, experiments: dict[str, Experiment], *, as_json: bool) -> None:
    require_dependencies(list(experiments.values()))
    run_count, training_seconds, attack_seconds = estimate_time(cache, list(experiments.values()))
    log_info(
        f"{run_count} run(s) to train: about {_format_duration(training_seconds)}, "
        f"and up to {_format_duration(attack_seconds)} of attacks.",
        "bold",
    )
    cache.root.mkdir(parents=True, exist_ok=True)
    documents = []
    for name, experiment in experiments.items():
        documents.append(run_experiment(cache, name, experiment))
        if not as_json:
            _print_document(documents[-1])
    if as_json:
        print(to_json({"results": documents}, indent=2))


def run(tokens: list[str]) -> int:
    summary = "Run the papers' tables and figures, and show our figures beside theirs. With no name, list them."
    option_classes = ReproductionConfig, InvocationOptions, OutputOptions
    flags = parse_flags("reproduce", summary, tokens, *option_classes, positional={"names": list[str]})
    names = flags.pop("names", [])
    as_json = flags.pop("json", False)
    dry_run = flags.pop("dry_run", False)
    timeout = config_parsing.parse_duration(flags.pop("timeout")) if "timeout" in flags else None
    config = config_parsing.build_config(ReproductionConfig, config_parsing.coerce_options(flags, ReproductionConfig))
    with init_distributed() as distributed_context:
        require(
            distributed_context.world_size == 1,
            "reproduce runs as one process. To share the work, give each process its own --only.",
        )
    cache = RunCache(config)
    selected = select_experiments(names or ["all"], config)
    if dry_run or not names:
        estimates = {name: estimate_time(cache, [experiment]) for name, experiment in selected.items()}
        if as_json:
            print(to_json({"estimates": {name: estimate._asdict() for name, estimate in estimates.items()}}, indent=2))
        else:
            _print_estimates({name: experiment.title for name, experiment in selected.items()}, estimates)
        return 0

    with _terminate_after(timeout) as timed_out:
        try:
            _run_experiments(cache, selected, as_json=as_json)
        except KeyboardInterrupt as interrupt:
            if not timed_out.is_set():
                raise Interrupted.from_interrupt(interrupt, "Stopped. The same command continues from here.") from None
            log_info("Reached --timeout. The same command continues from here.")
            return _TIMEOUT_EXIT_STATUS
    return 0
