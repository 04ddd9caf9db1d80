"""Saves all that a resume needs in one file, so that its parts can never be from different steps."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastadv.errors import require
from fastadv.metrics import ValidationMetrics
from fastadv.models.weights import read_tensors, save_tensors
from fastadv.run_directory import FORMAT_VERSION, Run, require_known_format
from fastadv.training.engine import Engine

_BEST_PREFIX = "best."
_EDITABLE_OPTIONS = frozenset(
    {
        "data",
        "data_dir",
        "extra_data",
        "teacher",
        "source",
        "probe_source",
        "device",
        "loader",
        "compile",
        "cuda_graph",
        "tensorboard",
    }
)
"""Locations and hardware, which may change when a run moves to another machine."""


@dataclass(frozen=True)
class TrainerState:
    best_weights: dict[str, Tensor]
    validations: list[tuple[int, ValidationMetrics]]
    epoch_end_times: list[float]
    elapsed_seconds: float
    validation_seconds: float
    metrics_byte_count: int
    """The length of metrics.jsonl at this step."""
    frozen_weight_hashes: list[str]
    kernel_choices: dict[str, str]
    config: dict[str, Any]
    """The content of config.toml."""


def _get_rank_prefix(rank: int) -> str:
    return f"rank{rank}." if rank else ""


def save_checkpoint(path: Path, engine: Engine, state: TrainerState) -> None:
    local_tensors = {name: tensor.cpu() for name, tensor in engine.get_local_tensors().items()}
    local_tensors["random.cpu"] = torch.get_rng_state()
    if engine.device.type == "cuda":
        local_tensors["random.cuda"] = torch.cuda.get_rng_state()
    tensors = engine.get_replicated_tensors()
    tensors |= {_BEST_PREFIX + name: tensor for name, tensor in state.best_weights.items()}
    for rank, rank_tensors in enumerate(engine.distributed_context.all_gather(local_tensors)):
        tensors |= {_get_rank_prefix(rank) + name: tensor for name, tensor in rank_tensors.items()}
    metadata = {
        "format_version": FORMAT_VERSION,
        "host_state": engine.get_host_state() | {"frozen_weights": state.frozen_weight_hashes},
        "probes": [(step, asdict(metrics)) for step, metrics in state.validations],
        "epoch_ends": state.epoch_end_times,
        "seconds": state.elapsed_seconds,
        "probe_seconds": state.validation_seconds,
        "metrics_bytes": state.metrics_byte_count,
        "config": state.config,
        "kernel_choices": state.kernel_choices,
    }
    engine.distributed_context.run_on_primary(lambda: save_tensors(path, tensors, metadata))


def require_unedited_config(run: Run) -> None:
    """Refuse a config.toml that differs from the copy in the checkpoint. Checkpoints of release 0.1.0 have none."""
    config = run.config
    recorded = read_tensors(run.checkpoint_path)[1].get("config", config)
    for name in sorted((config.keys() | recorded.keys()) - _EDITABLE_OPTIONS):
        require(
            config.get(name) == recorded.get(name),
            f"{run.config_path} was edited: {name} is {config.get(name)!r}, but the run began with "
            f"{recorded.get(name)!r}. Restore it, or start a new run with --config.",
        )


def load_checkpoint(path: Path, engine: Engine) -> TrainerState:
    """Restore `engine` and torch's RNG. A rank that is new to the run starts from the primary's state."""
    tensors, metadata = read_tensors(path)
    require_known_format(metadata.get("format_version"), path)
    prefix = _get_rank_prefix(engine.distributed_context.rank)
    tensors |= {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    for name, tensor in engine.state_dict().items():
        require(
            name in tensors and tensors[name].shape == tensor.shape,
            f"{path} does not fit this model, precision or number of ranks (at {name}). Resume as the run began.",
        )
    frozen_weight_hashes = metadata["host_state"].pop("frozen_weights", [])
    engine.load_state_dict(tensors, metadata["host_state"])
    torch.set_rng_state(tensors["random.cpu"])
    if engine.device.type == "cuda" and "random.cuda" in tensors:
        torch.cuda.set_rng_state(tensors["random.cuda"])
    # The weights are cloned, since a view would keep the whole file memory-mapped.
    return TrainerState(
        best_weights={
            name.removeprefix(_BEST_PREFIX): tensor.clone()
            for name, tensor in tensors.items()
            if name.startswith(_BEST_PREFIX)
        },
        validations=[(step, ValidationMetrics(**metrics)) for step, metrics in metadata["probes"]],
        epoch_end_times=metadata["epoch_ends"],
        elapsed_seconds=metadata["seconds"],
        validation_seconds=metadata["probe_seconds"],
        metrics_byte_count=metadata["metrics_bytes"],
        frozen_weight_hashes=frozen_weight_hashes,
        kernel_choices=metadata.get("kernel_choices", {}),
        config=metadata.get("config", {}),
    )
