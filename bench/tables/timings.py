"""Tables of timings."""

from bench.results import Record, load_result
from bench.tables.markdown import format_table

_CONTENDER_HEADINGS = {
    "fastadv": "fastadv",
    "fastadv compiled": "fastadv `--compile`",
    "fastadv fp8": "fastadv `--fp8-attack`",
    "torchattacks": "torchattacks",
    "art": "ART",
    "tuned eager": "Tuned, eager",
    "tuned compiled": "Tuned, compiled",
    "cuda graph": "Tuned, compiled, CUDA graph",
}


def _format_ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def _format_with_ratio(milliseconds: float | None, reference_ms: float) -> str:
    if milliseconds is None:
        return "-"
    return f"{_format_ms(milliseconds)} ({milliseconds / reference_ms:.2f}x)"


def format_step_table(*names: str) -> str:
    records = [load_result(name) for name in names]
    baselines = [name for name in _CONTENDER_HEADINGS if any(name in record["ms"] for record in records)][1:]
    headings = ["Step", "fastadv", *(_CONTENDER_HEADINGS[name] for name in baselines)]
    has_memory = all("peak_mb" in record for record in records)
    if has_memory:
        headings.append("Peak MB")

    def format_row(record: Record) -> list[str]:
        fastadv_ms = record["ms"]["fastadv"]
        cells = [record["task"], _format_ms(fastadv_ms)]
        cells += [_format_with_ratio(record["ms"].get(name), fastadv_ms) for name in baselines]
        if has_memory:
            cells.append(" / ".join(f"{peak:,.0f}" for peak in record["peak_mb"].values()))
        return cells

    return format_table(headings, map(format_row, records), records)


def format_comparison_table(name: str) -> str:
    """Return one comparison, with each ratio to its first row."""
    record = load_result(name)
    reference_ms = next(iter(record["ms"].values()))
    rows = ([label, _format_with_ratio(milliseconds, reference_ms)] for label, milliseconds in record["ms"].items())
    return format_table(["", "Milliseconds"], rows, [record])


def format_epoch_table(device: str) -> str:
    record = load_result(f"{device}-table-4")
    normal_rows = {row["data"]: row for row in record["results"] if row["method"] == "normal"}

    def format_seconds(row: Record, key: str) -> str:
        return f"{_format_ms(row[key])} ({row[key] / normal_rows[row['data']][key]:.1f}x)"

    rows = (
        [
            f"{row['data']}, {row['model']}, batch {row['batch_size']}",
            f"`{row['method']}`",
            format_seconds(row, "epoch_seconds"),
            format_seconds(row, "paper_epoch_seconds"),
        ]
        for row in record["results"]
    )
    return format_table(["", "Method", "Seconds", "The paper's Titan Xp"], rows, [record])


def format_command_table(name: str) -> str:
    record = load_result(name)
    rows = (
        [f"`fastadv {command.replace(' --out RUN', '')}`", f"{seconds['cold']:.1f}", f"{seconds['warm']:.1f}"]
        for command, seconds in record["seconds"].items()
    )
    return format_table(["Command", "Empty caches, s", "Warm caches, s"], rows, [record])


def format_optimization_table() -> str:
    record = load_result("cpu-optimization-ablation")
    rows = (
        [
            row["optimization"],
            row["workload"],
            row["precision"],
            _format_ms(row["with"]),
            _format_with_ratio(row["without"], row["with"]),
        ]
        for row in record["rows"]
    )
    return format_table(["Optimization", "Workload", "Precision", "With, ms", "Without, ms"], rows, [record])


def format_scaling_table() -> str:
    record = load_result("dataset-scaling")
    rows = (
        [
            f"{int(file_count):,}",
            f"{row['start_up_seconds']:.1f}",
            f"{row['start_up_mb']:.0f}",
            ", ".join(f"{size:.0f}" for size in row["mb_after_each_quarter"]),
        ]
        for file_count, row in record["files"].items()
    )
    return format_table(["Files", "Start-up, s", "Start-up, MB", "MB after each quarter of an epoch"], rows, [record])


def format_own_loop_table(name: str) -> str:
    record = load_result(name)
    labels = {
        "torchattacks": "torchattacks",
        "torchattacks without TF32": "torchattacks without TF32",
        "function": "`fastadv.attacks`",
        "build_attack": "`build_attack`",
        "build_attack amp": "`build_attack`, `amp`",
    }
    rows = (
        [
            f"{row['attack']} on {row['model']}, batch {row['batch_size']}",
            label,
            f"{_format_ms(row['ms'][contender])} ({row['ms']['torchattacks'] / row['ms'][contender]:.2f}x)",
            _format_ms(row["first_call_ms"][contender]),
            f"{row['accuracy'][contender]:.1%}",
            f"{row['loss'][contender]:.3f}",
        ]
        for row in record["rows"]
        for contender, label in labels.items()
        if contender in row["ms"]
    )
    return format_table(["Attack", "Library", "ms a call", "First call, ms", "Accuracy", "Loss"], rows, [record])
