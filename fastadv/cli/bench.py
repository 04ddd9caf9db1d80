from collections.abc import Sequence
from dataclasses import asdict, dataclass

from fastadv import config_parsing
from fastadv.atomic_io import to_json
from fastadv.benchmarking.epoch_timing import Timing, benchmark_methods
from fastadv.benchmarking.workload import WorkloadConfig
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.cli.streaming import stream_results
from fastadv.common_options import Options
from fastadv.config_parsing import bounded_field
from fastadv.console import console, stdout_console
from fastadv.device import describe_device

_COLUMN_WIDTHS = {"Epoch, s": 17, "Paper, s": 13, "Step, ms (range)": 22, "Set-up, s": 10, "Peak MB": 8, "GFLOP/s": 8}


@dataclass(frozen=True, kw_only=True)
class TimingOptions(Options):
    seconds: float = bounded_field(10.0, 0, exclude_low=True)
    """How long to time each method. An epoch that takes longer is projected from steps."""


def _format_with_ratio(seconds: float | None, base: float | None) -> str:
    return "-" if seconds is None or base is None else f"{seconds:,.1f} ({seconds / base:.1f}x)"


def _format_row(method: str, cells: Sequence[str], method_width: int) -> str:
    """The widths are fixed, since each row is printed before the next is measured."""
    aligned = [cell.rjust(width) for cell, width in zip(cells, _COLUMN_WIDTHS.values(), strict=True)]
    return " ".join([method.ljust(method_width), *aligned])


def _format_last_timing(timings: Sequence[Timing], method_width: int) -> str:
    """Return the last timing's row, after a header if it is the first of its data set."""
    row = timings[-1]
    first = next(timing for timing in timings if timing.data == row.data)
    lines = []
    if row is first:
        lines.append(f"{row.model} on {row.data}, batch {row.batch_size} ({row.path})")
        lines.append(_format_row("Method", list(_COLUMN_WIDTHS), method_width))
    if row is first and len(timings) > 1:
        lines.insert(0, "")
    cells = [
        _format_with_ratio(row.epoch_seconds, first.epoch_seconds) + ("*" if row.timed == "projected" else " "),
        _format_with_ratio(row.paper_epoch_seconds, first.paper_epoch_seconds),
        "{:,.1f} ({:,.0f}-{:,.0f})".format(row.step_ms, *row.step_ms_range),
        *(f"{value:,.0f}" for value in (row.compile_seconds, row.peak_memory_mb, row.gflops)),
    ]
    lines.append(_format_row(row.method, cells, method_width))
    if row.path != first.path:
        lines[-1] += f"  ({row.path})"
    return "\n".join(lines)


def run(tokens: list[str]) -> int:
    summary = "Time an epoch of each method on random images. With no method, Table 4 of the SADS paper."
    flags = parse_flags(
        "bench", summary, tokens, WorkloadConfig, TimingOptions, OutputOptions, positional={"methods": list[str]}
    )
    names = flags.pop("methods", [])
    as_json = flags.pop("json", False)
    values = config_parsing.coerce_options(flags, WorkloadConfig, TimingOptions)
    seconds = config_parsing.build_config(TimingOptions, values).seconds
    machine = describe_device(flags.get("device"))
    method_width = max(map(len, ["ensemble", *names]))
    row_console = console if as_json else stdout_console

    def print_row(timings: Sequence[Timing]) -> None:
        row_console.print(_format_last_timing(timings, method_width), soft_wrap=True)

    def print_summary(timings: Sequence[Timing], *, is_complete: bool) -> None:
        if as_json:
            results = [asdict(timing) for timing in timings]
            print(to_json({"device": machine, "results": results, "complete": is_complete}, indent=2))
        elif timings:
            stdout_console.print(f"\n{machine}. Ratios are to the first row. The paper used a Titan Xp.")
            stdout_console.print("* Projected from steps. Other epochs were timed whole.")

    config = config_parsing.build_config(WorkloadConfig, values)
    stream_results(benchmark_methods(names, config, seconds), print_row, print_summary)
    return 0
