"""Writes an evaluation's result for each image as CSV."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastadv.errors import require
from fastadv.evaluation.csv_output import require_creatable_file, write_csv
from fastadv.evaluation.sample_results import PerSampleResults
from fastadv.evaluation.task import EvaluationTask


@dataclass(frozen=True)
class PerSampleOptions:
    per_sample: str | None = None
    """Write each image's path, label, predictions and successful attack to this new .csv file."""


def require_new_per_sample_file(path: Path) -> None:
    require(path.suffix.lower() == ".csv", f"--per-sample {path} must end in .csv.")
    require_creatable_file(path, "--per-sample")


def write_per_sample_csv(path: Path, task: EvaluationTask, results: PerSampleResults) -> Path:
    class_names = dict(enumerate(task.target.classes))
    attack_names = dict(enumerate(results.robust_by_attack))
    image_paths = task.data.paths

    def name_classes(class_indices: Sequence[int]) -> list[str]:
        # A model can have more outputs than named classes.
        return [class_names.get(index, str(index)) for index in class_indices]

    columns = {
        "index": task.indices.tolist(),
        "path": [None] * len(task.data) if image_paths is None else image_paths.tolist(),
        "label": name_classes(task.data.labels.tolist()),
        "prediction": name_classes(results.prediction.tolist()),
        "adversarial_prediction": name_classes(results.adversarial_prediction.tolist()),
        "robust": results.robust.int().tolist(),
        "attack": [attack_names.get(index) for index in results.attack_index.tolist()],
    }
    return write_csv(path, list(columns), zip(*columns.values(), strict=True))
