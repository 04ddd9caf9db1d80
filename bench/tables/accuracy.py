"""Tables of accuracies."""

import statistics

from bench.auto_ablation import list_variants
from bench.auto_accuracy import list_overrides
from bench.results import Record, load_result
from bench.tables.markdown import format_table, load_matching_results
from fastadv.reproduction.formatting import format_rows
from fastadv.reproduction.tables import TABLES


def _format_seed_statistics(record: Record, key: str) -> str:
    percentages = [100 * seed[key] for seed in record["seeds"] if key in seed]
    if not percentages:
        return "-"
    if len(percentages) == 1:
        return f"{percentages[0]:.2f}"
    return f"{statistics.mean(percentages):.2f} ± {statistics.stdev(percentages):.2f}"


def format_auto_table(device: str) -> str:
    def format_row(record: Record) -> list[str]:
        flags = " ".join(f"{flag} {value}" for flag, value in [("--data", record["data"]), *list_overrides(record)])
        return [
            f"`{flags}`",
            ", ".join(f"{seed['seconds']:,.0f}" for seed in record["seeds"]),
            f"{record['seeds'][0]['flops']:.1e}" if "flops" in record["seeds"][0] else "-",
            *(_format_seed_statistics(record, key) for key in ("clean", "pgd", "standard")),
            ", ".join(dict.fromkeys(seed.get("verdict", "-") for seed in record["seeds"])),
        ]

    records = load_matching_results(f"{device}-auto-*")
    headings = [
        "`fastadv train auto --amp`",
        "Seconds, by seed",
        "FLOP",
        "Clean, %",
        "PGD, %",
        "`standard`, %",
        "Verdict",
    ]
    return format_table(headings, map(format_row, records), records)


def format_baseline_table() -> str:
    record = load_result("cpu-pytorch-baseline-mnist")
    rows = (
        [name, f"{row['seconds']:.0f}", f"{row['clean']:.2%}", f"{row['pgd']:.2%}"]
        for name, row in record["rows"].items()
    )
    return format_table(["MNIST", "Seconds", "Clean", "PGD-40"], rows, [record])


def format_ablation_table() -> str:
    records = [load_result(f"auto-ablation-{data}") for data in ("mnist", "fashion-mnist")]

    def format_cell(record: Record, label: str) -> str:
        row = record["rows"].get(label)
        return f"{row['clean']:.1%} / {row['screen']:.1%}" if row else "-"

    labels = [label for label in list_variants("mnist") if any(label in record["rows"] for record in records)]
    rows = ([label, *(format_cell(record, label) for record in records)] for label in labels)
    return format_table(["Change", "MNIST: clean / screen", "Fashion-MNIST: clean / screen"], rows, records)


def format_reproduction_table(name: str) -> str:
    """Merge the documents that `fastadv reproduce` wrote for the table `name`, in the paper's row order."""
    documents = load_matching_results(f"reproduction-{name}-*")
    row_names = list(TABLES[name].rows)
    results = [row for document in documents for row in document["rows"]]
    results.sort(key=lambda row: row_names.index(row["name"]))
    headings, *rows = format_rows({"columns": documents[0]["columns"], "rows": results})
    return format_table(headings, rows, documents)


def _describe_model(record: Record) -> str:
    unit = "epoch" if record["epochs"] == 1 else "epochs"
    return f"`{record['method']}`, `{record['model']}`, {record['data']}, {record['epochs']:.3g} {unit}"


def format_reference_table(device: str, reference_name: str) -> str:
    """`standard` beside `reference_name`, which is autoattack or full."""

    def format_row(record: Record) -> list[str]:
        verdicts = dict.fromkeys(filter(None, [record["verdict"], record["reference_verdict"]]))
        return [
            _describe_model(record),
            f"{record['eps']:.3g}",
            f"{record['n']:,}",
            *(f"{record[key]:.1%}" for key in ("clean", "standard", "reference")),
            f"{len(record['broken_only_by_standard'])} / {len(record['broken_only_by_reference'])}",
            " / ".join(verdicts),
            f"{record['seconds']:.0f} / {record['reference_seconds']:.0f}",
            f"{record['reference_seconds'] / record['seconds']:.1f}x",
        ]

    records = load_matching_results(f"{device}-{reference_name}-*")
    reference = {"autoattack": "AutoAttack", "full": "`full`"}[reference_name]
    accuracy_headings = ["Clean", "`standard`", reference, "Broken by one only"]
    headings = ["Model", "eps", "Images", *accuracy_headings, "Verdict", "Seconds", "Speed-up"]
    return format_table(headings, map(format_row, records), records)


def format_whole_test_set_table(device: str) -> str:
    def format_row(record: Record) -> list[str]:
        whole = record["whole_test_set"]
        speed_up = record["reference_seconds"] * whole["n"] / record["n"] / whole["seconds"]
        cells = [f"{whole['n']:,}", f"{whole['standard']:.2%}", whole["verdict"], f"{whole['seconds']:.0f}"]
        return [_describe_model(record), *cells, f"{speed_up:.0f}x"]

    records = [record for record in load_matching_results(f"{device}-autoattack-*") if "whole_test_set" in record]
    headings = ["Model", "Images", "`standard`", "Verdict", "Seconds", "Speed-up"]
    return format_table(headings, map(format_row, records), [])


def format_masked_model_table(device: str) -> str:
    def format_row(name: str, row: Record) -> list[str]:
        suites = (row["standard"], row["full"])
        return [
            name,
            *(f"{suite['robust_accuracy']:.1%}" for suite in suites),
            " / ".join(dict.fromkeys(suite["verdict"] for suite in suites)),
            " / ".join(f"{suite['seconds']:.0f}" for suite in suites),
        ]

    record = load_result(f"{device}-masked-models")
    headings = ["Defense", "`standard`", "`full`", "Verdict", "Seconds"]
    return format_table(headings, (format_row(name, row) for name, row in record["defenses"].items()), [record])


def format_method_table() -> str:
    def format_row(name: str, row: Record) -> list[str]:
        label = f"`{name}`"
        if row["status"] != "ok":
            label += f" ({row['status']})"
        if "full" not in row:
            return [label, "-", "-", "-", "-"]
        accuracies = [f"{row[key]:.1%}" for key in ("clean_accuracy", "robust_accuracy", "full")]
        return [label, *accuracies, row["verdict"]]

    record = load_result("methods")
    ranked = sorted(record["methods"].items(), key=lambda entry: -entry[1].get("full", 0))
    headings = ["Method", "Clean", "PGD-40", "`full`", "Verdict"]
    return format_table(headings, (format_row(name, row) for name, row in ranked), [record])
