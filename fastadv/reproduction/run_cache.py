"""Trains and evaluates what experiments need, once: each result is stored under a hash of its settings."""

import hashlib
import json
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from fastadv.atomic_io import write_json
from fastadv.benchmarking.epoch_timing import benchmark_methods
from fastadv.benchmarking.workload import WorkloadConfig
from fastadv.console import log_info
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.data.sources import load_splits
from fastadv.device import describe_device
from fastadv.evaluation.api import open_task, run_task
from fastadv.evaluation.saved_results import get_cache_key, read_evaluation
from fastadv.methods import METHODS
from fastadv.reproduction.config import ReproductionConfig
from fastadv.reproduction.experiment import AttackMetric, RunSpec
from fastadv.run_directory import Run, read_json
from fastadv.training.api import resume, train
from fastadv.training.config import TrainingConfig
from fastadv.training.presets import PRESETS
from fastadv.training.time_limit import MIN_STEPS

_TIMING_SECONDS = 10.0


def _hash_cache_key(cache_key: object) -> str:
    return hashlib.sha256(json.dumps(cache_key, sort_keys=True).encode()).hexdigest()[:10]


class RunCache:
    def __init__(self, config: ReproductionConfig) -> None:
        self.config = config
        self.root = Path(config.out).expanduser()
        self._verified_scores: dict[Path, dict[str, Any]] = {}
        self._data_fingerprints: dict[str, str] = {}

    def get_epochs(self, spec: RunSpec) -> float:
        steps = self.get_options(spec, 0).get("total_steps")
        preset_epochs = PRESETS[spec.data].settings["epochs"]
        return float(
            steps * TrainingConfig.batch_size / NAMED_DATASETS[spec.data].train_size if steps else preset_epochs
        )

    def get_options(self, spec: RunSpec, seed: int) -> dict[str, Any]:
        """Return every option that determines a run, apart from its dependencies."""
        config = self.config
        preset = PRESETS[spec.data]
        image_count = NAMED_DATASETS[spec.data].train_size
        preset_options = preset.settings | preset.methods.get(spec.method, {})
        options = dict(spec.options)
        if config.model:
            options["model"] = config.model
        options = {name: value for name, value in options.items() if preset_options.get(name) != value}
        options |= {"data": spec.data, "preset": spec.data}
        if data_path := config.data_paths.get(spec.data):
            options["data"] = str(Path(data_path).expanduser().absolute())
        if (fraction := config.get_scale(spec)) < 1:
            steps = max(MIN_STEPS, round(fraction * preset_options["epochs"] * image_count / TrainingConfig.batch_size))
            sample_count = steps * TrainingConfig.batch_size
            options["total_steps"] = steps
            if sample_count < image_count:
                options["limit"] = sample_count
        return options | {"seed": seed, "amp": config.amp}

    def _get_data_fingerprint(self, name: str) -> str | None:
        """Return a hash of the training set that the user supplied for the data set `name`, if any."""
        data_path = self.config.data_paths.get(name)
        if data_path and name not in self._data_fingerprints:
            training_set = load_splits(data_path).train
            self._data_fingerprints[name] = training_set.compute_fingerprint() if training_set else ""
        return self._data_fingerprints.get(name)

    def get_run_directory(self, spec: RunSpec, seed: int) -> Path:
        dependencies = {
            name: [self.get_run_directory(dependency, seed).name for dependency in specs]
            for name, specs in spec.dependencies.items()
        }
        preset = PRESETS[spec.data]
        defaults = {field.name: field.default for field in fields(METHODS[spec.method]) if field.default is not MISSING}
        settings = defaults | preset.settings | preset.methods.get(spec.method, {}) | self.get_options(spec, seed)
        identity = [settings, dependencies, self._get_data_fingerprint(spec.data)]
        return self.root / f"{spec.data}-{spec.method}-{_hash_cache_key(identity)}"

    def get_run(self, spec: RunSpec, seed: int) -> Run | None:
        """Return the finished run, training it if necessary, or None if it or one of its dependencies failed."""
        run_directory = self.get_run_directory(spec, seed)
        config = self.config
        if not Run(run_directory).summary_path.exists():
            dependencies: dict[str, Any] = {
                name: [self.get_run(dependency, seed) for dependency in runs]
                for name, runs in spec.dependencies.items()
            }
            if not all(map(all, dependencies.values())):
                return None
            log_info(f"Training {run_directory.name}, seed {seed}.", "bold")
            if Run(run_directory).config_path.exists():
                resume(run_directory, model=config.model)
            else:
                if "teacher" in dependencies:
                    dependencies["teacher"] = dependencies["teacher"][0]
                device_and_data_options: dict[str, Any] = {"data_dir": config.data_dir, "device": config.device}
                train(
                    spec.method,
                    out=run_directory,
                    **self.get_options(spec, seed),
                    **dependencies,
                    **device_and_data_options,
                )
        return None if Run(run_directory).summary["status"] == "failed" else Run(run_directory)

    def get_runs(self, spec: RunSpec) -> list[Run]:
        """Return the run of each seed that did not fail."""
        return [run for seed in range(self.config.seeds) if (run := self.get_run(spec, seed))]

    def get_attack_options(self, metric: AttackMetric) -> dict[str, Any]:
        return dict(metric.options) | {"limit": self.config.get_image_count(metric.costly), "amp": self.config.amp}

    def get_score_path(self, spec: RunSpec, seed: int, metric: AttackMetric, checkpoint: str) -> Path:
        """Where the best weights are the last, both checkpoints share one file."""
        run = Run(self.get_run_directory(spec, seed))
        if run.summary_path.exists() and run.summary["best_step"] == run.summary["steps"]:
            checkpoint = "last"
        source = metric.source and self.get_run_directory(metric.source, seed).name
        return run.path / "scores" / f"{checkpoint}-{_hash_cache_key([self.get_attack_options(metric), source])}.json"

    def evaluate_run(self, spec: RunSpec, seed: int, metric: AttackMetric, checkpoint: str) -> dict[str, Any] | None:
        run = self.get_run(spec, seed)
        config = self.config
        source = self.get_run(metric.source, seed) if metric.source else None
        if run is None or (metric.source and source is None):
            return None

        path = self.get_score_path(spec, seed, metric, checkpoint)
        if path in self._verified_scores:
            return self._verified_scores[path]
        options = {"checkpoint": checkpoint, "device": config.device, "data_dir": config.data_dir}
        source_model = source.load(config.model, "last") if source else None
        with open_task(run, None, config.model, source_model, options | self.get_attack_options(metric)) as task:
            result = read_evaluation(path)
            if result is None or not task.compute_cache_key().matches(get_cache_key(result)):
                log_info(f"Attacking {run.path.name}, {checkpoint} weights.", "bold")
                result = run_task(task)
                path.parent.mkdir(exist_ok=True)
                write_json(path, result.to_dict())
        self._verified_scores[path] = read_json(path)
        return self._verified_scores[path]

    def measure_epoch_seconds(self, spec: RunSpec) -> float:
        config = self.config
        # On a CPU, compiling a ResNet for each method takes longer than an entire scaled-down reproduction.
        compile = None if config.scale == 1 else False
        workload = WorkloadConfig(
            data=spec.data, model=config.model, device=config.device, amp=config.amp, compile=compile
        )
        digest = _hash_cache_key([asdict(workload), describe_device(config.device)])
        path = self.root / "timings" / f"{spec.method}-{digest}.json"
        if not path.exists():
            timing = next(benchmark_methods([spec.method], workload, _TIMING_SECONDS))
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, asdict(timing))
        return float(read_json(path)["epoch_seconds"])
