from dataclasses import dataclass

from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.cli.train import report_run_status
from fastadv.errors import require
from fastadv.training.api import resume


@dataclass(frozen=True)
class ResumeInputs:
    model: str | None = None
    """Needed for a run on your own code, which a run directory never imports by itself."""
    data: str | None = None
    """Where the same data is now, if it has moved."""
    extra_data: str | None = None
    """Where the same extra data is now, if it has moved."""
    method: str | None = None
    """Needed for a run on your own method, as file.py:Class."""


def run(tokens: list[str]) -> int:
    flags = parse_flags(
        "resume", "Continue a stopped run.", tokens, ResumeInputs, OutputOptions, positional={"run": str}
    )
    require("run" in flags, "Name the run directory, as in `fastadv resume runs/NAME`.")
    as_json = flags.pop("json", False)
    return report_run_status(resume(**flags), as_json)
