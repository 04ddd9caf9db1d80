from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from rich.table import Column, Table

from fastadv import config_parsing
from fastadv.atomic_io import to_json
from fastadv.benchmarking.estimate import StepEstimate, Totals, estimate_methods
from fastadv.benchmarking.profiler import Profile, get_plot_path, profile_methods
from fastadv.benchmarking.workload import WorkloadConfig
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.cli.streaming import stream_results
from fastadv.compiler.profiler_ranges import PROFILER_RANGES
from fastadv.console import console, stdout_console
from fastadv.errors import require

_OPERATOR_ROW_COUNT = 12


@dataclass(frozen=True)
class ProfileOptions:
    out: str | None = None
    """A new or empty directory for the plot and the Chrome traces. Unset: a new one under ./runs."""
    estimate: bool = False
    """Count the launches, bytes and FLOPs of an uncompiled GPU step, in place of timing it. Needs no GPU."""
    card: str | None = None
    """The GPU for the roofline time of --estimate: a100, h100 or h200. Unset: h100."""


def _format_range(profile: Profile, name: str) -> str:
    count = f"{profile.passes[name]} x, " if name in profile.passes else ""
    return f"{count}{profile.section_ms[name]:,.1f} ms {profile.section_ms[name] / profile.step_ms:4.0%}"


def _build_section_table(profiles: Sequence[Profile]) -> Table:
    table = Table("", *(Column(profile.method, justify="right") for profile in profiles), box=None)
    for name in PROFILER_RANGES:
        table.add_row(name, *(_format_range(profile, name) for profile in profiles))
    step_times = [f"{profile.step_ms:,.1f} ms {profile.step_ms / profiles[0].step_ms:3.1f}x" for profile in profiles]
    table.add_row("step", *step_times, style="bold")
    return table


def _print_profiles(profiles: Iterable[Profile], *, as_json: bool) -> None:
    row_console = console if as_json else stdout_console

    def print_last(finished: Sequence[Profile]) -> None:
        profile = finished[-1]
        title = f"{profile.method} on {profile.model} ({profile.path})"
        operators = Table(title, Column("ms", justify="right"), box=None)
        for name, milliseconds in profile.operator_ms.items():
            operators.add_row(name, f"{milliseconds:,.1f}")
        row_console.print(_build_section_table([profile]), "", operators, "")

    def print_summary(finished: Sequence[Profile], *, is_complete: bool) -> None:
        plot_path = get_plot_path(finished[0]) if finished else None
        if as_json:
            results = [asdict(profile) for profile in finished]
            print(
                to_json({"results": results, "plot": plot_path and str(plot_path), "complete": is_complete}, indent=2)
            )
        elif plot_path:
            if len(finished) > 1:
                stdout_console.print(_build_section_table(finished), "")
            message = f"The plot, and traces for chrome://tracing or Perfetto, are in {plot_path.parent}"
            stdout_console.print(message, soft_wrap=True)

    stream_results(profiles, print_last, print_summary)


def _format_totals(totals: Totals) -> list[str]:
    return [f"{totals.launches:,}", f"{totals.gigabytes:,.2f}", f"{totals.gigaflops:,.1f}", f"{totals.roofline_ms:.2f}"]


def _print_estimates(estimates: Iterable[StepEstimate], *, as_json: bool) -> None:
    row_console = console if as_json else stdout_console

    def print_last(finished: Sequence[StepEstimate]) -> None:
        estimate = finished[-1]
        headings = "launches", "GB", "GFLOP", f"{estimate.card.upper()} ms"
        columns = [Column(heading, justify="right") for heading in headings]
        table = Table(f"{estimate.method} on {estimate.model} ({estimate.precision})", *columns, box=None)
        for name, totals in list(estimate.operators.items())[:_OPERATOR_ROW_COUNT]:
            table.add_row(name, *_format_totals(totals))
        table.add_row("whole step", *_format_totals(estimate.fused), style="bold")
        table.add_row("whole step, no fused kernels", *_format_totals(estimate.unfused))
        row_console.print(table)
        row_console.print(
            f"Outside convolutions and matrix products: {estimate.fused.gigabytes_outside_products:.2f} GB, "
            f"or {estimate.unfused.gigabytes_outside_products:.2f} GB with no fused kernels.\n"
        )

    def print_summary(finished: Sequence[StepEstimate], *, is_complete: bool) -> None:
        if as_json:
            print(
                to_json({"estimates": [asdict(estimate) for estimate in finished], "complete": is_complete}, indent=2)
            )
        elif finished:
            stdout_console.print(
                "This is an estimate, not a measurement. It assumes the card's peak rates, no cache, no launch "
                "overhead, and that every fused kernel wins its timing."
            )

    stream_results(estimates, print_last, print_summary)


def run(tokens: list[str]) -> int:
    summary = "Show where each method's step spends its time. Unset, --data is mnist, and a CPU does not compile."
    flags = parse_flags(
        "profile", summary, tokens, WorkloadConfig, ProfileOptions, OutputOptions, positional={"methods": list[str]}
    )
    names = flags.pop("methods", [])
    as_json = flags.pop("json", False)
    options = ProfileOptions(flags.pop("out", None), flags.pop("estimate", False), flags.pop("card", None))
    config = config_parsing.build_config(WorkloadConfig, config_parsing.coerce_options(flags, WorkloadConfig))
    if options.estimate:
        require(options.out is None, "--estimate writes no files, so it takes no --out. Redirect --json to a file.")
        require(not config.compile, "--estimate counts the uncompiled step, so it takes no --compile.")
        _print_estimates(estimate_methods(names, config, options.card or "h100"), as_json=as_json)
    else:
        require(options.card is None, "--card applies only with --estimate.")
        _print_profiles(profile_methods(names, config, options.out), as_json=as_json)
    return 0
