"""The standard suite beside `full` on models with masked gradients: `python -m bench.compare_masked_models`."""

import tempfile
import time
from pathlib import Path

from torch import nn

import fastadv
from bench.masking_defenses import MASKING_DEFENSES, DefendedModel
from bench.results import RESULTS_DIRECTORY, Record, save_result
from bench.timing import DEVICE
from fastadv.data.sources import load_splits


def time_suite(model: nn.Module, suite: str) -> Record:
    batch = load_splits("sample").test.to_batch()
    start_time = time.perf_counter()
    result = fastadv.evaluate(model, batch, eps=0.1, suite=suite, device=DEVICE)
    seconds = time.perf_counter() - start_time
    return {"robust_accuracy": result.robust_accuracy, "verdict": result.verdict, "seconds": seconds}


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        model = fastadv.load(fastadv.train("normal", model="slim", out=Path(directory, "run")))
    rows = {
        name: {suite: time_suite(DefendedModel(model, defense), suite) for suite in ("standard", "full")}
        for name, defense in MASKING_DEFENSES.items()
    }
    save_result(RESULTS_DIRECTORY / f"{DEVICE}-masked-models.json", {"defenses": rows})


if __name__ == "__main__":
    main()
