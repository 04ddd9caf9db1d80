"""Caches the checks and the programs of a model that its owner keeps training, moving or editing between calls."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from fastadv.attacks.bpda import BpdaMode
from fastadv.attacks.input_validation import select_attack_execution
from fastadv.attacks.surrogate import GradientDiagnostics, apply_surrogate, diagnose_gradients
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite
from fastadv.console import log_warning
from fastadv.data.dataset import Batch
from fastadv.device import can_compile
from fastadv.errors import require
from fastadv.instrumentation.dropout import DropoutPlan, Placement
from fastadv.instrumentation.model_analysis import measure_activation_bytes, require_logits
from fastadv.instrumentation.module_state import fork_rng, preserve_module_state, set_training_mode
from fastadv.instrumentation.signature import Signature, record_signature
from fastadv.models.function_module import Model, to_module
from fastadv.models.preprocessing import NormalizedModel
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.parity_check import PARITY_SAMPLE_COUNT, ParityChecker
from fastadv.runtime.program_store import ProgramStore

ChannelValues = float | Sequence[float] | Tensor | None
_MAX_EAGER_CALL_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class LiveModelConfig:
    mean: ChannelValues = None
    std: ChannelValues = None
    rewrites: Rewrite = Rewrite.ALL
    trace: bool = True
    compile: bool = False
    max_graph_bytes: int | None = None
    """A batch whose activations exceed this runs without a CUDA graph, which would keep them allocated."""
    eager_call_count: int = 0
    """The number of calls before the first trace."""
    emulates_trace: bool = False
    """Whether untraced calls return the same bits as traced ones."""
    training: bool = False
    """Whether the programs run training passes, and not only attack passes."""
    dropout_placement: Placement | None = None

    def to_execution(self, dtype: torch.dtype, device: torch.device) -> ExecutionConfig:
        eager = ExecutionConfig(dtype, self.rewrites, emulates_trace=self.emulates_trace)
        if not self.trace:
            return eager
        should_compile = self.compile and can_compile(device)
        if self.compile and not should_compile:
            log_warning("Running without compiling, which is slower: no compiler was found.")
        return replace(eager, trace=True, compile=should_compile, cuda_graph=device.type == "cuda")


def unwrap_model(model: Model) -> nn.Module:
    """Return the module inside any `torch.compile`, DistributedDataParallel and DataParallel wrappers."""
    module = to_module(model)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(module.module)
    compiled_module = dict(module.named_children()).get("_orig_mod")
    if compiled_module is not None:
        return unwrap_model(compiled_module)
    return module


def get_first_row(batch_size: int) -> int:
    """Return this rank's offset in the global batch, so that ranks with one seed draw different noise."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() * batch_size
    return 0


def _to_list(values: ChannelValues) -> list[float] | None:
    if values is None:
        return None
    return torch.as_tensor(values, dtype=torch.float64).flatten().tolist()


class _AttachableAdapter(NormalizedModel):
    """References the network only during a call. Its training mode is the set of modes that the caller chose."""

    _frozen_layers: Sequence[nn.Module] = ()

    def attach_network(self, network: nn.Module) -> None:
        self.network = network
        self._frozen_layers = [layer for layer in network.modules() if not layer.training]

    def detach_network(self) -> None:
        del self.network
        self._frozen_layers = ()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen_layers:
            if layer.training:
                layer.training = False
        return self


class CheckedModel:
    """The results of the checks on one network, which stay valid while its signature does."""

    def __init__(self, network: nn.Module, batch: Batch, config: LiveModelConfig) -> None:
        self.use_count = 0
        """The number of calls that used these results, the current one included."""
        self._config = config
        self._device = batch.images.device
        # BatchNorm needs two images in a training pass.
        rows = torch.arange(min(max(len(batch.labels), 2), PARITY_SAMPLE_COUNT)) % len(batch.labels)
        self._example = Batch(batch.images[rows], batch.labels[rows])
        self._program_stores: dict[torch.dtype, ProgramStore] = {}
        _, channels, height, width = batch.images.shape
        with preserve_module_state(network, include_parameters=False), set_training_mode(network, False):
            mean = _to_list(config.mean)
            self.adapter = _AttachableAdapter(network, (channels, height, width), [], mean, _to_list(config.std))
            self.adapter.mean = self.adapter.mean.to(self._device)
            self.adapter.std = self.adapter.std.to(self._device)
            self.class_count = require_logits(self.adapter, batch.images, int(batch.labels.max()) + 1)
            self.diagnostics = diagnose_gradients(self.adapter, batch)
        self.adapter.attach_network(network)
        # The temperature depends on the weights, so the attacks determine it on each call.
        diagnostics = replace(self.diagnostics, temperature=1.0)
        self.surrogate = apply_surrogate(self.adapter, diagnostics, training=config.training)
        self._signature = self.record_signature(training=False)

    def record_signature(self, *, training: bool) -> Signature:
        """Run one pass on the fewest images possible. The buffers, the modes and the RNG state are restored."""
        images = self._example.images[: 2 if training else 1].clone()
        with (
            preserve_module_state(self.adapter.network, include_parameters=False),
            fork_rng(self._device),
            set_training_mode(self.adapter, training),
        ):
            return record_signature(self.adapter, images)

    def is_valid_for(self, images: Tensor) -> bool:
        has_same_input = images.device == self._device and images.shape[1] == self._example.images.shape[1]
        return has_same_input and self.record_signature(training=False) == self._signature

    @property
    def is_stable(self) -> bool:
        """Whether the network has stayed unchanged for long enough to be traced."""
        return self.use_count > self._config.eager_call_count

    def matches_diagnostics(self, diagnostics: GradientDiagnostics) -> bool:
        """Return whether `diagnostics` equal the cached ones, apart from the temperature."""
        return replace(diagnostics, temperature=self.diagnostics.temperature) == self.diagnostics

    def require_class_indices(self, labels: Tensor) -> None:
        max_label = int(labels.max())
        require(
            max_label < self.class_count,
            f"labels holds the index {max_label}, so the model needs one logit for each of {max_label + 1} classes, "
            f"but it returns {self.class_count}.",
        )

    def require_probability_shape(self, labels: Tensor) -> None:
        require(
            labels.shape[1] == self.class_count,
            f"labels has {labels.shape[1]} probabilities for each image, but the model has {self.class_count} classes.",
        )

    @functools.cached_property
    def dropout_plan(self) -> DropoutPlan | None:
        if self._config.dropout_placement is None:
            return None
        return DropoutPlan(self.adapter, self._example.images, self._config.dropout_placement)

    def get_program_store(self, dtype: torch.dtype) -> ProgramStore:
        if dtype not in self._program_stores:
            requested = self._config.to_execution(dtype, self._device)
            self._program_stores[dtype] = ProgramStore(
                requested,
                self._select_execution,
                self._device,
                self._config.eager_call_count,
                self._compute_max_captured_batch_size() if requested.cuda_graph else 0,
            )
        return self._program_stores[dtype]

    def _compute_max_captured_batch_size(self) -> float:
        if self._config.max_graph_bytes is None:
            return math.inf
        return self._config.max_graph_bytes / max(1, measure_activation_bytes(self.surrogate, self._example.images))

    def _select_execution(self, requested: ExecutionConfig) -> ExecutionConfig:
        if not self._config.training:
            return select_attack_execution(self.surrogate, self._example, requested)
        if self.diagnostics.bpda_mode is not BpdaMode.OFF:
            # The parity check cannot notice that a trace has frozen the result of a NumPy step.
            return EAGER_FP32
        checker = ParityChecker(self.adapter, *self._example, training=True, dropout=self.dropout_plan)
        return select_execution_config(requested, checker.find_error, log_warning)


class LiveModel:
    """Holds no reference to the network between calls. A copy, or a pickle, starts with an empty cache."""

    def __init__(self, config: LiveModelConfig) -> None:
        self._config = config
        self._checked: CheckedModel | None = None
        self._check_count = 0

    def __reduce__(self) -> tuple[type["LiveModel"], tuple[LiveModelConfig]]:
        return LiveModel, (self._config,)

    def invalidate_checks(self) -> None:
        self._checked = None

    @contextmanager
    def attach_network(self, network: nn.Module, batch: Batch) -> Iterator[CheckedModel]:
        """Yield the cached checks, having repeated them if `network` changed. `batch` has class indices as labels."""
        checked = self._checked
        if checked:
            checked.adapter.attach_network(network)
        if checked is None or not checked.is_valid_for(batch.images):
            self._checked = None
            # Exponential backoff, so that a model that changes on every call is not traced on every call.
            backoff = min(2 ** min(self._check_count, 16) - 1, _MAX_EAGER_CALL_COUNT)
            config = replace(self._config, eager_call_count=max(self._config.eager_call_count, backoff))
            checked = CheckedModel(network, batch, config)
            self._checked = checked
            self._check_count += 1
        checked.use_count += 1
        try:
            checked.require_class_indices(batch.labels)
            yield checked
        finally:
            checked.adapter.detach_network()
