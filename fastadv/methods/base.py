"""The interface between a training method and the runtime."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn
from torch.nn import functional

from fastadv.attacks.threat_model import ThreatModel
from fastadv.config_parsing import bounded_field, validate_bounds
from fastadv.data.dataset import Batch
from fastadv.instrumentation.dropout import Placement
from fastadv.metrics import ValidationMetrics
from fastadv.runtime.classifier import Classifier


class Update(Protocol):
    def __call__(
        self,
        loss: Tensor,
        name: str = "model",
        *,
        lr_scale: float = 1.0,
        condition: Tensor | None = None,
        gradient_input: Tensor | None = None,
        keep_graph: bool = False,
    ) -> Any:
        """Take one optimizer step on the model, or on `state[name]`, with the learning rate times `lr_scale`.

        It is skipped unless `condition` is true. Returns `gradient_input`'s gradient from the same backward pass.
        """


class SecondOptimizer:
    """In `setup`'s result, requests a second optimizer for the model, with separate momentum."""


@dataclass(frozen=True)
class PerSample:
    """In `setup`'s result, a tensor that is kept for each training image. A step sees and mutates its batch's rows."""

    rows: Tensor
    """One row per image of the example batch. The first is every image's initial value."""


@dataclass(frozen=True)
class Context:
    """All that a step may use."""

    model: Classifier
    batch: Batch
    threat: ThreatModel
    progress: Tensor
    """The fraction of the run that is done, from 0 to 1."""
    phase: Hashable
    state: dict[str, Any]
    """What `setup` returned."""
    update: Update
    step_index: Tensor
    """How many steps came before this one."""
    frozen: Sequence[Classifier]
    """The teacher, or the sources."""
    compute_gradients: Callable[[Tensor, Sequence[Tensor]], list[Tensor]]
    """Of a loss for some of the model's weights, over the whole global batch, without an update."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """Mathematics only. Fields are the method's options, and become flags.

    A step is traced once and replayed, so it must be a function of tensors: fixed shapes, no `.item()`, and no Python
    branch on a tensor's value.
    """

    adversarial: ClassVar[bool] = True
    """Whether robustness selects the weights, and whether the run can collapse."""
    fine_tunes: ClassVar[bool] = False
    """Whether the model starts as its teacher."""
    recovers: ClassVar[bool] = False
    """Whether it recovers from a collapse, so that later weights are selected unless they are significantly worse."""
    accepts_soft_labels: ClassVar[bool] = False
    """Whether `batch.labels` may be N x classes probabilities, as `--augment cutmix` makes them."""

    dropout_p: float = bounded_field(0.0, 0, 1, exclude_high=True)
    """P_d: the dropout probability after each activation, at the start."""
    dropout_ratio: float = bounded_field(0.5, 0, 1, exclude_low=True)
    """r_d: the fraction of the run over which dropout falls to zero."""
    dropout_at: Placement = "branches"
    """After every activation (all), those off a residual skip path (branches), or those of dense layers (dense)."""
    dropout_fades: bool = True
    """Decay the dropout probability. Without this, it stays at P_d to the end."""
    label_smoothing: float = bounded_field(0.0, 0, 1, exclude_high=True)
    """The fraction of each training label that is spread over all classes. Attacks use the true label."""

    def __post_init__(self) -> None:
        validate_bounds(self)

    @property
    def passes(self) -> float:
        """The cost of a step in forward passes: 2 for an input gradient, 3 for an update. It sizes validation."""
        return 5

    @property
    def dropout_span(self) -> float:
        """The fraction of the run after which there is no dropout."""
        return self.dropout_ratio if self.dropout_fades else math.inf

    @property
    def steps_per_batch(self) -> int:
        return 1

    def cross_entropy(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        return functional.cross_entropy(logits, labels, reduction=reduction, label_smoothing=self.label_smoothing)

    def loss(self, model: Classifier, batch: Batch, threat: ThreatModel) -> Tensor:
        raise NotImplementedError

    def step(self, context: Context) -> None:
        context.update(self.loss(context.model, context.batch, context.threat))

    def setup(self, example: Batch) -> dict[str, Any]:
        """Return extra state to move to the device and checkpoint: modules, tensors to mutate, and host values."""
        return {}

    def phase(self, progress: float, state: dict[str, Any]) -> Hashable:
        """Selects a compiled step. Anything discrete that `step` depends on must be part of it."""
        return None

    def on_probe(self, result: ValidationMetrics, state: dict[str, Any]) -> None:
        """Called on the host after each validation, once any eps warm-up is over."""

    def on_collapse(self, state: dict[str, Any]) -> bool:
        """Return True to roll back to the best weights, having changed `state` to prevent another collapse."""
        return False

    @staticmethod
    def adapt(network: nn.Module, example: Tensor) -> nn.Module:
        """The network to train and to load weights into, for a method that adds layers."""
        return network

    def frozen_runs(self, grey: bool) -> dict[str, str | dict[str, Any]]:
        """Return the runs behind `context.frozen` by name: a directory, or the method and options to train one."""
        return {}

    def stage(self, progress: float) -> str | None:
        """A name for this part of the run. Where it changes, `pictures` are kept for the report."""
        return None

    def pictures(
        self, model: Classifier, frozen: Sequence[Classifier], batch: Batch, progress: Tensor
    ) -> dict[str, Tensor]:
        return {}
