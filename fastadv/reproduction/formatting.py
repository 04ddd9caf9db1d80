"""Formats a table result as rows of text, for the terminal and the docs."""

from collections.abc import Mapping
from typing import Any

from fastadv.reproduction.result import CellResult

LEGEND = "The paper's figure is in brackets. Best weights are those that validation selected."
_SCALE_AND_FORMAT_BY_UNIT = {"share": (100, ".2f"), "l2": (1, ".3f"), "seconds": (1, ",.1f")}


def _format_cell(cell: CellResult) -> str:
    scale, format_spec = _SCALE_AND_FORMAT_BY_UNIT[cell["unit"]]

    def format_value(value: float) -> str:
        return format(scale * value, format_spec)

    failed_count = cell.get("failed_seeds")
    if (mean := cell["mean"]) is None:
        parts = ["failed" if failed_count else "-"]
    else:
        parts = [format_value(mean)]
        if (deviation := cell.get("deviation")) is not None:
            parts.append(f"± {format_value(deviation)}")
        if failed_count:
            parts.append(f"[{failed_count} failed]")
    if cell.get("masked_seeds"):
        parts.append("masked")
    if (published := cell.get("published")) is not None:
        parts.append(f"({format_value(published)})")
    return " ".join(parts)


def format_rows(document: Mapping[str, Any]) -> list[list[str]]:
    """Return the header row, then the data rows. Equal `last` and `best` rows are merged into one, labelled `both`."""
    label_keys = [key for key in ("name", "epochs", "weights") if key in document["rows"][0]]
    rows = [["" if key == "name" else key.capitalize() for key in label_keys] + document["columns"]]
    previous_row: dict[str, Any] = {}
    for row in document["rows"]:
        if (row["name"], row["cells"]) == (previous_row.get("name"), previous_row.get("cells")):
            rows[-1][label_keys.index("weights")] = "both"
        else:
            rows.append([row[key] for key in label_keys] + [_format_cell(cell) for cell in row["cells"]])
        previous_row = row
    return rows
