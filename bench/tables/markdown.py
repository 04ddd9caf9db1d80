"""What all result tables share."""

from collections.abc import Iterable, Sequence

from bench.results import RESULTS_DIRECTORY, Record, load_result


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], records: Iterable[Record]) -> str:
    """Return a Markdown table, followed by the machines that `records` were measured on."""
    lines = [headings, ["---"] * len(headings), *rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    machines = "; ".join(dict.fromkeys(record["machine"] for record in records))
    if not machines:
        return table
    return f"{table}\nOn {machines}.\n"


def load_matching_results(pattern: str) -> list[Record]:
    return [load_result(path.stem) for path in sorted(RESULTS_DIRECTORY.glob(f"{pattern}.json"))]
