"""Shows whether a replayed step follows its schedules and draws fresh noise, by running it beside eager fp32."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.device import disable_tf32
from fastadv.methods import Context, Method
from fastadv.models.adapter import copy_model
from fastadv.training.config import TrainingConfig
from fastadv.training.engine import Engine
from fastadv_kernels.dispatch import use_triton

_STEP_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class _RecordingMethod(Method):
    """Uses every source of noise and every schedule, and no sign step, which would magnify rounding."""

    dropout_p: float = 0.5
    dropout_ratio: float = 1.0

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"inputs": torch.zeros_like(example.images)}

    def step(self, context: Context) -> None:
        model = context.model
        (noisy,) = model.repeat(3, lambda images: (context.threat.random_start(images),), context.batch.images)
        context.state["inputs"].copy_(noisy)
        context.update(cross_entropy(model(noisy), context.batch.labels))


class _StepRecord(NamedTuple):
    inputs: Tensor
    weight_change: Tensor


def _record_steps(
    model: nn.Module, dataset: ImageDataset, execution: ExecutionConfig, device: torch.device
) -> list[_StepRecord]:
    config = TrainingConfig(
        eps=0.1,
        epochs=2,
        batch_size=2 * len(dataset) // _STEP_COUNT,
        lr=0.01,
        momentum=0.0,
        crop_padding=2,
        flip=True,
        schedule="one-cycle",
    )
    engine = Engine(_RecordingMethod(), copy_model(model), dataset, config, execution, device)

    def flatten_weights() -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in engine.module.parameters()])

    records = []
    for _ in range(engine.total_steps):
        previous_weights = flatten_weights()
        engine.step()
        records.append(_StepRecord(cast(Tensor, engine.state["inputs"]).clone(), flatten_weights() - previous_weights))
    return records


def measure_replay_error(
    model: nn.Module, dataset: ImageDataset, execution: ExecutionConfig, device: torch.device
) -> tuple[float, float]:
    """Return the largest pixel error of the inputs and the largest relative error of an update, over eight steps."""
    with disable_tf32():
        with use_triton(False):
            reference = _record_steps(model, dataset, EAGER_FP32, device)
        records = _record_steps(model, dataset, execution, device)
    input_errors = []
    update_errors = []
    for actual, expected in zip(records, reference, strict=True):
        input_errors.append((actual.inputs - expected.inputs).abs().max())
        update_errors.append((actual.weight_change - expected.weight_change).norm() / expected.weight_change.norm())
    return torch.stack(input_errors).max().item(), torch.stack(update_errors).max().item()
