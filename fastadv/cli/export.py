from dataclasses import asdict, dataclass
from typing import Literal

from fastadv.atomic_io import to_json
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.errors import require
from fastadv.exporter import Format, export


@dataclass(frozen=True)
class ExportFlags:
    format: Format | None = None
    """onnx, or pt2 for torch.export. Unset: by the suffix of --out, or onnx."""
    out: str | None = None
    """A new file. Unset: model.onnx or model.pt2 in the run directory."""
    checkpoint: Literal["best", "last"] | None = None
    """Which of the run's weights. Unset: best."""
    model: str | None = None
    """Needed for a run on your own code, which a run directory never imports by itself."""
    data: str | None = None
    """Images to check the export on. Unset: the run's test images."""


def run(tokens: list[str]) -> int:
    summary = "Write a run's model as one file that takes pixels in [0, 1]."
    flags = parse_flags("export", summary, tokens, ExportFlags, OutputOptions, positional={"run": str})
    require("run" in flags, "Name the run directory, as in `fastadv export runs/NAME --out model.onnx`.")
    as_json = flags.pop("json", False)
    result = export(**flags)
    print(to_json(asdict(result) | {"path": str(result.path)}) if as_json else result.path)
    return 0
