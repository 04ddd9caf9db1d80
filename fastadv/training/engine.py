"""One training step, from loading the batch to advancing the schedules, as a program that can be replayed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastadv.attacks.threat_model import ThreatModel
from fastadv.compiler.cuda_graph import GraphMemoryPool
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.fusion.fp8 import allow_fp8_attack
from fastadv.compiler.profiler_ranges import mark_profiler_range
from fastadv.compiler.tracing import Program
from fastadv.console import log_info
from fastadv.data.dataset import ImageDataset
from fastadv.distributed import get_distributed_context, suspend_all_reduce
from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.methods import Context, Method
from fastadv.methods.base import PerSample, SecondOptimizer
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier, Dropout
from fastadv.runtime.fallback import select_execution_config
from fastadv.runtime.program import build_program, raise_compile_error
from fastadv.training.batch_pipeline import build_batch_pipeline, build_sampler
from fastadv.training.config import TrainingConfig
from fastadv.training.ema import ModelEma
from fastadv.training.muon import Muon, find_boundary_weights
from fastadv.training.optimizers import AdamW, LossScale, Optimizer, Sgd
from fastadv.training.sample_state import SampleStateStore
from fastadv.training.schedules import LEARNING_RATES, compute_dropout_probability
from fastadv_kernels.rng import FIRST_ROW, STEP, make_key, offset_key


class FrozenModel(NamedTuple):
    """A teacher or a source model."""

    module: nn.Module
    execution: ExecutionConfig
    """The precision and rewrites that passed its own parity check."""
    surrogate: nn.Module | None = None
    """Runs in place of `module`, on the same weights."""


class ScheduleValues(NamedTuple):
    progress: Tensor
    lr: Tensor
    dropout_probability: Tensor


class _ProgramKey(NamedTuple):
    uses_dropout: bool
    phase: Hashable


def _raise_on_fallback(message: str) -> None:
    raise RuntimeError(message)


class Engine:
    """Owns all state that a step mutates. Without `on_fallback`, falling back to a slower path is an error."""

    def __init__(
        self,
        method: Method,
        module: nn.Module,
        dataset: ImageDataset,
        config: TrainingConfig,
        execution: ExecutionConfig,
        device: torch.device,
        frozen_models: Sequence[FrozenModel] = (),
        on_fallback: Callable[[str], None] = _raise_on_fallback,
        surrogate: nn.Module | None = None,
        extra_set: ImageDataset | None = None,
    ) -> None:
        """`surrogate` runs in place of `module`, on the same weights, to restore blocked gradients."""
        self.method = method
        self.module = module
        self.config = config
        self.execution = execution
        self.device = device
        self.frozen_models = frozen_models
        self.distributed_context = get_distributed_context()
        self._on_fallback = on_fallback
        self._surrogate = surrogate or module

        self.sampler = build_sampler(dataset, config)
        self.total_steps = config.total_steps or config.epochs * self.sampler.batches_per_epoch
        self.completed_steps = 0
        # A tensor, so that a time limit can change the length after the step is compiled and timed.
        self._total_steps = torch.tensor(self.total_steps, dtype=torch.float64, device=device)
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._key = offset_key(make_key(config.seed, device), FIRST_ROW, self.sampler.local_rows.start)
        self._eps = torch.tensor(config.eps, device=device)
        self._loss_sum = torch.zeros((), device=device)
        self._loss_count = torch.zeros((), device=device)

        example = dataset[: self.sampler.local_batch_size].to_batch(device)
        self.loader = build_batch_pipeline(self.sampler, extra_set, config, module, example.images)
        self._dropout_plan = DropoutPlan(module, example.images, method.dropout_at) if method.dropout_p else None
        initial_state = method.setup(example)
        batch_rows = {
            name: value.rows.to(device) for name, value in initial_state.items() if isinstance(value, PerSample)
        }
        self.state = {
            name: value.to(device) if isinstance(value, Tensor | nn.Module) else value
            for name, value in (initial_state | batch_rows).items()
        }
        self._sample_state = None
        if batch_rows:
            require(extra_set is None, "This method keeps state for each training image, and cannot use --extra-data.")
            self._sample_state = SampleStateStore(batch_rows, self.sampler, device)
        extra_modules = {name: value for name, value in self.state.items() if isinstance(value, nn.Module)}
        model_aliases = {name: module for name, value in self.state.items() if isinstance(value, SecondOptimizer)}
        self._modules = {"model": module} | extra_modules
        self._optimizers = {
            name: self._build_optimizer(optimized, example.images)
            for name, optimized in (self._modules | model_aliases).items()
        }
        self._ema = ModelEma(module) if config.averaging else None
        self.eval_model = self._ema.module if self._ema else module
        """The model that is validated and saved."""
        self._programs: dict[_ProgramKey, Program] = {}
        self._memory_pool = GraphMemoryPool()
        self.distributed_context.broadcast_tensors(list(self.get_replicated_tensors().values()))

    def _build_optimizer(self, module: nn.Module, images: Tensor) -> Optimizer:
        loss_scale = LossScale(self.device) if self.execution.dtype == torch.float16 else None
        arguments = module, self.config.momentum, self.config.weight_decay, loss_scale, self.distributed_context
        if self.config.optimizer == "sgd":
            return Sgd(*arguments)
        if self.config.optimizer == "adamw":
            return AdamW(*arguments)
        # fp16 has too little range for the orthogonalization.
        dtype = torch.bfloat16 if self.execution.dtype == torch.bfloat16 else torch.float32
        boundary_weights = find_boundary_weights(module, images) if module is self.module else []
        return Muon(*arguments, dtype=dtype, boundary_weights=boundary_weights)

    @property
    def epochs(self) -> float:
        return self.total_steps / self.sampler.batches_per_epoch

    def set_total_steps(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self._total_steps.fill_(total_steps)

    def get_replicated_tensors(self) -> dict[str, Tensor]:
        """Return the mutable tensors that are equal on every rank, by checkpoint key."""
        modules = dict(self._modules)
        if self._ema:
            modules["average"] = self._ema.module
        tensors = {"step": self._step}
        for name, module in modules.items():
            module_tensors = dict(module.named_parameters()) | dict(module.named_buffers())
            tensors |= {f"module.{name}.{key}": tensor for key, tensor in module_tensors.items()}
        for name, optimizer in self._optimizers.items():
            tensors |= {f"optimizer.{name}.{key}": tensor for key, tensor in optimizer.state_dict().items()}
        return tensors

    def get_local_tensors(self) -> dict[str, Tensor]:
        """Return the mutable tensors that differ between ranks, by checkpoint key."""
        tensors = {f"state.{name}": value for name, value in self.state.items() if isinstance(value, Tensor)}
        if self._sample_state:
            tensors |= {f"sample_state.{name}": table for name, table in self._sample_state.tables.items()}
        return tensors | {"loss_sum": self._loss_sum, "loss_count": self._loss_count}

    def state_dict(self) -> dict[str, Tensor]:
        return self.get_replicated_tensors() | self.get_local_tensors()

    def get_host_state(self) -> dict[str, Any]:
        device_types = Tensor | nn.Module | SecondOptimizer
        return {name: value for name, value in self.state.items() if not isinstance(value, device_types)}

    @torch.no_grad()
    def load_state_dict(self, tensors: dict[str, Tensor], host_state: dict[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(tensors[name])
        self.state.update(host_state)
        self.completed_steps = int(self._step)

    def rollback_weights(self, weights: dict[str, Tensor]) -> None:
        """Load `weights` and reset the optimizer. The schedules continue, so the run keeps its length."""
        for model in {self.module, self.eval_model}:
            model.get_submodule("network").load_state_dict(weights)
        self._optimizers["model"].reset_state()

    def seek_to(self, progress: float) -> None:
        self.completed_steps = round(progress * self.total_steps)
        self._step.fill_(self.completed_steps)

    def warm_up(self, progress: float, step_count: int) -> None:
        """Seek to `progress`, having built every program that the next `step_count` steps need."""
        for offset in reversed(range(step_count)):
            self.seek_to(progress + offset / self.total_steps)
            self.prepare_step()

    def compute_schedules(self, step: Tensor) -> ScheduleValues:
        # In float64, a step on a schedule's boundary falls on the same side under every execution config.
        progress = (step.double() + 1e-3) / self._total_steps
        lr = self.config.lr * LEARNING_RATES[self.config.schedule](progress)
        probability = compute_dropout_probability(progress, self.method.dropout_p, self.method.dropout_span)
        return ScheduleValues(progress.float(), lr.float(), probability.float())

    def pop_mean_loss(self) -> float:
        """Return the mean loss since the previous call. This synchronizes with the device."""
        losses = self.distributed_context.all_gather((self._loss_sum / self._loss_count).item())
        self._loss_sum.zero_()
        self._loss_count.zero_()
        return sum(losses) / len(losses)

    @property
    def _batch_index(self) -> int:
        return self.completed_steps // self.method.steps_per_batch

    def prepare_step(self) -> Program:
        """Load the next batch and return the program for the next step, building it if its phase is new."""
        progress = self.completed_steps / self.total_steps
        uses_dropout = self._dropout_plan is not None and progress < self.method.dropout_span
        key = _ProgramKey(uses_dropout, self.method.phase(progress, self.state))
        self.loader.prepare(self._batch_index)
        if self._sample_state:
            self._sample_state.load_rows(self._batch_index)
        if key not in self._programs:
            self._programs[key] = self._build_with_fallback(key)
        return self._programs[key]

    def step(self) -> None:
        # No local variable holds the program, since a traceback would then keep its CUDA graph alive.
        self.prepare_step()()
        if self._sample_state:
            self._sample_state.save_rows(self._batch_index)
        self.completed_steps += 1

    def close(self) -> None:
        """Stop the loader and free the programs. NCCL's teardown waits for any CUDA graph that is still alive."""
        self.loader.close()
        self._programs.clear()

    def _build_with_fallback(self, key: _ProgramKey) -> Program:
        programs: dict[ExecutionConfig, Program] = {}

        def try_build(execution: ExecutionConfig) -> str | None:
            try:
                # Without collectives in the trial steps, one rank's failure cannot leave the others waiting.
                with suspend_all_reduce():
                    programs[execution] = self._build_program(key, execution)
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # A user's method may fail to trace, compile or be captured in any way.
                return summarize_error(error)
            return None

        def find_error(execution: ExecutionConfig) -> str | None:
            errors = self.distributed_context.run_on_all(partial(try_build, execution))
            return next(filter(None, errors), None)

        eager = self.execution.to_eager()
        self.execution = select_execution_config(self.execution, find_error, self._on_fallback, baseline=eager)
        return programs.get(self.execution) or self._build_program(key, eager)

    def _build_program(self, key: _ProgramKey, execution: ExecutionConfig) -> Program:
        rng = CounterRng(self._key)
        model = Classifier(self._surrogate, execution, rng)
        frozen_classifiers = [
            Classifier(surrogate or module, replace(execution, dtype=checked.dtype, rewrites=checked.rewrites), rng)
            for module, checked, surrogate in self.frozen_models
        ]
        function = partial(self._run_step, model, frozen_classifiers, key)
        state = list(self.state_dict().values())
        with allow_fp8_attack(enabled=self.config.fp8_attack, log_message=log_info):
            # All ranks must fall back together, so a compile error propagates to `_build_with_fallback`.
            return build_program(function, execution, state, self.device, self._memory_pool, raise_compile_error)

    def _update_weights(
        self, lr: Tensor, loss: Tensor, name: str = "model", *, lr_scale: float = 1.0, **kwargs: Any
    ) -> Tensor | None:
        if name == "model":
            self._loss_sum.add_(loss.detach())
            self._loss_count.add_(1)
        return self._optimizers[name].update(loss, lr * lr_scale, **kwargs)

    @torch.enable_grad()
    def _run_step(self, model: Classifier, frozen_classifiers: list[Classifier], key: _ProgramKey) -> list[Tensor]:
        mark_profiler_range("data")
        progress, lr, dropout_probability = self.compute_schedules(self._step)
        model.rng.reset(offset_key(self._key, STEP, self._step), stream=1)
        if key.uses_dropout and self._dropout_plan:
            model.dropout = Dropout(self._dropout_plan, dropout_probability)
        batch_index = self._step // self.method.steps_per_batch
        batch = self.loader.get_batch(batch_index, offset_key(self._key, STEP, batch_index), 0)

        mark_profiler_range("perturbation")
        eps = self._eps
        if self.config.eps_warmup:
            eps = eps * (progress / self.config.eps_warmup).clamp(max=1)
        context = Context(
            model=model,
            batch=batch,
            threat=ThreatModel(self.config.norm, eps, model.rng),
            progress=progress,
            phase=key.phase,
            state=self.state,
            update=partial(self._update_weights, lr),
            step_index=self._step,
            frozen=frozen_classifiers,
            compute_gradients=self._optimizers["model"].compute_gradients,
        )
        self.method.step(context)
        if self._ema:
            self._ema.update(self._step, self.config.averaging * self._total_steps)
        self._step.add_(1)
        return []
