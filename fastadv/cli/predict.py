import sys
from dataclasses import dataclass

from fastadv.atomic_io import to_json
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.errors import require
from fastadv.prediction import PredictionConfig, predict


@dataclass(frozen=True)
class PredictInputs:
    model: str | None = None
    """Needed for a run on your own code, which a run directory never imports by itself."""


def run(tokens: list[str]) -> int:
    summary = "Print the class and its probability for each image file, or for each image in a directory."
    option_classes = (PredictInputs, PredictionConfig, OutputOptions)
    flags = parse_flags("predict", summary, tokens, *option_classes, positional={"run": str, "paths": list[str]})
    require(flags.get("paths"), "Name the run directory and the images, as in `fastadv predict runs/NAME photo.jpg`.")
    as_json = flags.pop("json", False)
    predictions = predict(**flags)
    if as_json:
        print(to_json([prediction.to_dict() for prediction in predictions], indent=2))
        return 0
    encoding = sys.stdout.encoding or "utf-8"
    for prediction in predictions:
        line = f"{prediction.path}\t{prediction.class_name}\t{prediction.probability:.4f}"
        # A file name need not be valid in the output's encoding.
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    return 0
