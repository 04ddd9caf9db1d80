from dataclasses import dataclass

from fastadv.atomic_io import to_json
from fastadv.attacks.threat_model import AttackNorm
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.common_options import PrecisionOptions
from fastadv.evaluation.target_config import TargetConfig
from fastadv.report.api import write_report


@dataclass(frozen=True, kw_only=True)
class ReportFlags(PrecisionOptions):
    out: str | None = None
    """An .html file or a directory. Unset: report/ in the run or here, or comparison/ in the first of several runs."""
    model: str | None = None
    """A model, as in eval. A run on your own code needs it too, since a run directory never causes an import."""
    data: str | None = None
    """The test data, as in eval. Unset: the run's."""
    eps: tuple[float, ...] | None = None
    """The perturbation bound: 8/255, or 2/255,4/255,8/255 for a curve. Unset: the run's, or the named data set's."""
    norm: AttackNorm | None = None
    """The norm that eps bounds. Unset: the run's, or linf."""
    limit: int | None = None
    """Score N representative test images. Unset: reuse the largest saved evaluation, or make one on 1,000."""
    batch_size: int | None = None
    """Affects speed only. Unset: chosen from the device, the model and the image size."""


def run(tokens: list[str]) -> int:
    summary = "Write one self-contained HTML page about one or more runs, or any model given by --model and --weights."
    option_classes = (ReportFlags, TargetConfig, OutputOptions)
    flags = parse_flags("report", summary, tokens, *option_classes, positional={"runs": list[str]})
    as_json = flags.pop("json", False)
    page = write_report(flags.pop("runs", []), **flags)
    print(to_json({"page": str(page)}) if as_json else page)
    return 0
