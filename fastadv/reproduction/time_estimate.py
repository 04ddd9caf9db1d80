"""Estimates the remaining time from FLOP counts and the device's measured FLOP/s."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fastadv import config_parsing, methods
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.data.sources import load_splits
from fastadv.device import get_amp_dtype, measure_matmul_flop_rate, select_device
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.suites import select_suite
from fastadv.instrumentation.model_analysis import count_forward_flops, require_logits
from fastadv.models.factory import build_model
from fastadv.reproduction.experiment import AttackMetric, Experiment, RunSpec, Table
from fastadv.reproduction.run_cache import RunCache
from fastadv.reproduction.selection import CHECKPOINTS, iterate_runs, list_cells
from fastadv.run_directory import Run
from fastadv.training.presets import PRESETS

_EFFICIENCY = {"cpu": 0.7, "cuda": 0.25}
"""The fraction of a large matrix product's FLOP/s that a step reaches. The GPU's is an assumption."""
_SETUP_SECONDS = 10
_UPDATE_PASSES = 3
_AUTOATTACK_PASSES = 10_000


class TimeEstimate(NamedTuple):
    runs: int
    training_seconds: float
    attack_seconds: float
    """An upper bound, which assumes that no attack stops early."""


@functools.cache
def _count_model_flops(model: str, data: str, data_path: str | None) -> float:
    shape = NAMED_DATASETS[data].shape
    class_count = NAMED_DATASETS[data].class_count
    if data_path:
        splits = load_splits(data_path)
        shape = (splits.train or splits.test).shape  # type: ignore[union-attr]
        class_count = len(splits.classes)
    with torch.random.fork_rng([]):
        network = build_model(model, shape, class_count)
        images = torch.zeros(2, *shape)
        require_logits(network, images, class_count)
        return count_forward_flops(network, images)


@functools.cache
def _measure_flop_rate(device_name: str | None, amp: bool) -> float:
    device = select_device(device_name)
    dtype = get_amp_dtype(device) if amp else torch.float32
    with torch.random.fork_rng([]):
        return _EFFICIENCY[device.type] * measure_matmul_flop_rate(device, dtype)


def _estimate_pass_seconds(cache: RunCache, spec: RunSpec, *, allow_amp: bool = True) -> float:
    model = cache.get_options(spec, 0).get("model", PRESETS[spec.data].settings["model"])
    flops = _count_model_flops(model, spec.data, cache.config.data_paths.get(spec.data))
    return flops / _measure_flop_rate(cache.config.device, cache.config.amp and allow_amp)


def _estimate_training_seconds(cache: RunCache, spec: RunSpec) -> float:
    values = PRESETS[spec.data].methods.get(spec.method, {}) | dict(spec.options)
    passes = config_parsing.build_config(methods.METHODS[spec.method], values).passes
    sample_count = cache.get_epochs(spec) * NAMED_DATASETS[spec.data].train_size
    update_seconds = _UPDATE_PASSES * _estimate_pass_seconds(cache, spec)
    # An ensemble attacks its sources as often as its own network, which can be far cheaper.
    attacked_specs = [spec, *spec.dependencies.get("source", ())]
    attack_pass_seconds = statistics.fmean(_estimate_pass_seconds(cache, attacked) for attacked in attacked_specs)
    return _SETUP_SECONDS + sample_count * (update_seconds + (passes - _UPDATE_PASSES) * attack_pass_seconds)


def _estimate_attack_seconds(cache: RunCache, spec: RunSpec, metric: AttackMetric) -> float:
    config = EvaluationConfig(**config_parsing.coerce_options(cache.get_attack_options(metric), EvaluationConfig))
    eps = PRESETS[spec.data].settings["eps"]
    channels = NAMED_DATASETS[spec.data].shape[0]
    suite = select_suite(config, eps, "linf", channels, metric.source is not None)
    passes = sum(stage.passes for stage in suite.stages)
    pass_seconds = _estimate_pass_seconds(
        cache, metric.source or spec, allow_amp=bool(passes) and not suite.is_minimum_norm
    )
    return (passes or _AUTOATTACK_PASSES) * cache.config.get_image_count(metric.costly) * pass_seconds


def estimate_time(cache: RunCache, experiments: Sequence[Experiment]) -> TimeEstimate:
    training_seconds: dict[Path, float] = {}
    attack_seconds: dict[object, float] = {}
    for experiment in experiments:
        for seed in range(cache.config.seeds):
            for spec in iterate_runs(experiment):
                if not Run(run_directory := cache.get_run_directory(spec, seed)).summary_path.exists():
                    training_seconds[run_directory] = _estimate_training_seconds(cache, spec)
            for cell in list_cells(experiment):
                if not isinstance(cell.metric, AttackMetric):
                    attack_seconds[cell.spec.method, cell.spec.data] = 3 * _SETUP_SECONDS
                    continue
                for checkpoint in CHECKPOINTS if isinstance(experiment, Table) else CHECKPOINTS[:1]:
                    if not (path := cache.get_score_path(cell.spec, seed, cell.metric, checkpoint)).exists():
                        attack_seconds[path] = _estimate_attack_seconds(cache, cell.spec, cell.metric)
    return TimeEstimate(len(training_seconds), sum(training_seconds.values()), sum(attack_seconds.values()))
