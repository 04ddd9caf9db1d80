from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastadv.atomic_io import to_json
from fastadv.cli.eval_output import print_evaluation, print_summary
from fastadv.cli.flags import OutputOptions, parse_flags, pop_config
from fastadv.console import log_info, log_warning
from fastadv.distributed import init_distributed
from fastadv.errors import require
from fastadv.evaluation.api import evaluate
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.csv_output import require_creatable_file
from fastadv.evaluation.multiple_runs import evaluate_runs, name_model
from fastadv.evaluation.per_sample_output import PerSampleOptions
from fastadv.evaluation.seed_groups import NamedEvaluation, group_by_seed
from fastadv.evaluation.summary_table import build_rows, write_summary_csv
from fastadv.evaluation.target_config import TargetConfig
from fastadv.evaluation.thresholds import THRESHOLD_EXIT_STATUS, Thresholds
from fastadv.run_directory import Run


@dataclass(frozen=True)
class EvalInputs:
    model: str | None = None
    """A built-in name, torchvision:NAME, timm:NAME, hf:NAME, FILE.onnx, FILE.pt2, module:factory, file.py:factory."""
    data: str | None = None
    """A named data set, an image directory, or an .npz with x_test and y_test. Unset: the run's."""
    source: str | None = None
    """A run whose model makes the black-box transfer attack."""


@dataclass(frozen=True)
class EvalOutputs(OutputOptions):
    csv: str | None = None
    """Write one row for each run, and the mean and standard deviation over seeds, to this new CSV file."""

    @property
    def csv_path(self) -> Path | None:
        return None if self.csv is None else Path(self.csv).expanduser()


def _evaluate_all(run_paths: Sequence[str], flags: dict[str, Any]) -> Iterator[NamedEvaluation]:
    if len(run_paths) > 1:
        yield from evaluate_runs(run_paths, **flags)
    elif run_paths:
        opened_run = Run.open(run_paths[0])
        yield NamedEvaluation(str(opened_run.path), opened_run, evaluate(opened_run, distributed=True, **flags))
    else:
        result = evaluate(distributed=True, **flags)
        yield NamedEvaluation(name_model(flags.get("model"), flags.get("weights")), None, result)


def _write_results(evaluations: Sequence[NamedEvaluation], run_count: int, outputs: EvalOutputs) -> None:
    """`evaluations` has fewer than `run_count` entries if a later run failed."""
    is_complete = len(evaluations) >= run_count
    groups, notes = group_by_seed(evaluations)
    rows = build_rows(evaluations, groups)
    try:
        if run_count > 1 and outputs.json:
            document = {
                "runs": [{"run": evaluation.name, **evaluation.result.to_dict()} for evaluation in evaluations],
                "groups": [group.to_dict() for group in groups],
                "notes": notes,
                "complete": is_complete,
            }
            print(to_json(document, indent=2), flush=True)
        elif run_count > 1:
            print_summary(evaluations, rows, notes)
        elif outputs.json:
            print(to_json(evaluations[0].result.to_dict(), indent=2), flush=True)
        else:
            print_evaluation(evaluations[0].result)
    finally:
        # A closed standard output must not lose the file.
        if path := outputs.csv_path:
            if not is_complete:
                # The requested name stays unused, so that the same command can continue.
                path = path.with_stem(f"{path.stem}-partial")
            log_info(f"Wrote {write_summary_csv(path, rows)}.")


def _check_thresholds(evaluations: Sequence[NamedEvaluation], thresholds: Thresholds) -> int:
    """Log each failure, and return the exit status."""
    exit_status = 0
    for evaluation in evaluations:
        failures = thresholds.list_failures(evaluation.result)
        for failure in failures:
            log_info(f"Failed: {evaluation.name}: {failure}", "bold red")
        if failures:
            exit_status = THRESHOLD_EXIT_STATUS
        elif thresholds.min_robust_accuracy is not None and evaluation.result.verdict == "unchecked":
            log_warning(f"{evaluation.name} meets --min-robust-accuracy, but was not checked for gradient masking.")
    return exit_status


def run(tokens: list[str]) -> int:
    summary = "Attack the models of one or more runs, or any model given by --model with --weights or --pretrained."
    option_classes = (EvalInputs, EvaluationConfig, TargetConfig, Thresholds, PerSampleOptions, EvalOutputs)
    flags = parse_flags("eval", summary, tokens, *option_classes, positional={"runs": list[str]})
    run_paths = flags.pop("runs", [])
    thresholds = pop_config(Thresholds, flags)
    outputs = pop_config(EvalOutputs, flags)
    with init_distributed() as distributed_context:
        if csv_path := outputs.csv_path:
            per_sample_path = Path(flags.get("per_sample", "")).expanduser()
            require(csv_path.resolve() != per_sample_path.resolve(), "--csv and --per-sample name the same file.")
            distributed_context.run_on_primary(lambda: require_creatable_file(csv_path, "--csv"))
        evaluations: list[NamedEvaluation] = []
        try:
            for evaluation in _evaluate_all(run_paths, flags):
                evaluations.append(evaluation)
        except BaseException:
            if evaluations and distributed_context.is_primary:
                _write_results(evaluations, len(run_paths), outputs)
                log_warning(f"Only {len(evaluations)} of {len(run_paths)} runs finished. The same command continues.")
            raise
        # torchrun stops every rank when one exits with a failure, so the others wait here for the primary's output.
        distributed_context.run_on_primary(lambda: _write_results(evaluations, len(run_paths), outputs))
        return distributed_context.run_on_primary(lambda: _check_thresholds(evaluations, thresholds))
