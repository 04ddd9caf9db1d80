"""Takes a job from its first step, or its checkpoint, to its summary."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from fastadv.atomic_io import to_json, write_json
from fastadv.compiler.fusion.api import get_kernel_choices, restore_kernel_choices
from fastadv.config_parsing import parse_duration
from fastadv.console import log_info, log_warning
from fastadv.errors import Interrupted, require
from fastadv.instrumentation.module_state import fork_rng
from fastadv.metrics import ValidationMetrics
from fastadv.models.preprocessing import NormalizedModel
from fastadv.models.weights import hash_weights
from fastadv.run_directory import Run, name_damaged_file
from fastadv.training.checkpoint import TrainerState, load_checkpoint, save_checkpoint
from fastadv.training.engine import Engine
from fastadv.training.monitor import Monitor, schedule_validations
from fastadv.training.outcome import add_accuracies, determine_status
from fastadv.training.progress import ProgressBar
from fastadv.training.setup import Job
from fastadv.training.signals import defer_signals
from fastadv.training.summary import RunSummary
from fastadv.training.tensorboard import TensorBoardLogger
from fastadv.training.time_limit import MIN_STEPS, count_affordable_steps
from fastadv.training.validation import Validator

Callback = Callable[[dict[str, Any]], object]
_MAX_CHECKPOINT_TIME_FRACTION = 0.02
_CHECKPOINT_INTERVAL_SECONDS = 60


class Trainer:
    def __init__(
        self,
        job: Job,
        engine: Engine,
        run: Run,
        *,
        transfer_sources: Sequence[NormalizedModel] = (),
        callbacks: Sequence[Callback] = (),
        setup_seconds: float = 0.0,
        auxiliary_seconds: float = 0.0,
    ) -> None:
        """`setup_seconds` counts as training time. `auxiliary_seconds`, for the teacher or sources, does not."""
        self._start_time = time.perf_counter() - setup_seconds
        self._job = job
        self._engine = engine
        self._run = run
        self._callbacks = callbacks
        self._auxiliary_seconds = auxiliary_seconds
        self._model = cast(NormalizedModel, engine.eval_model)
        self._run_on_primary = engine.distributed_context.run_on_primary
        if job.config.budget and not job.config.total_steps:
            self._apply_time_limit(job.config.budget)

        self._config = self._run_on_primary(lambda: run.config)
        passes_per_step = job.method.passes * engine.sampler.batch_size
        self._validation_steps = schedule_validations(
            engine.total_steps, passes_per_step, len(job.validation_set), job.config.probes
        )
        self._validator = Validator(
            engine, job.validation_set, transfer_sources, job.gradient_diagnostics, len(self._validation_steps)
        )
        self._monitor = Monitor(
            job.method.adversarial,
            warm_up_steps=job.config.eps_warmup * engine.total_steps,
            prefers_later=job.method.recovers,
        )
        self._frozen_weight_hashes = [hash_weights(frozen.module) for frozen in engine.frozen_models]
        self._best_weights: dict[str, Tensor] = {}
        self._epoch_end_times: list[float] = []
        self._validation_seconds = 0.0
        self._diverged = False
        self._checkpoint_time = time.perf_counter()
        self._checkpoint_seconds = 0.0

    @property
    def _elapsed_seconds(self) -> float:
        """Wall-clock time over all attempts, without the steps that were lost after a checkpoint."""
        return time.perf_counter() - self._start_time

    def train(self) -> None:
        job = self._job
        if self._run_on_primary(self._run.checkpoint_path.exists):
            self._load_checkpoint()
        else:
            self._run_on_primary(lambda: self._run.initialize_files(job.splits.test_files, job.training_image_hashes))
            # A model's own dropout must differ between ranks, and must not depend on how the teacher was obtained.
            torch.manual_seed(job.config.seed + 1 + self._engine.distributed_context.rank)
            self._save_checkpoint()
        first_step = self._engine.completed_steps
        self._run_steps()
        summary = self._finalize_run(first_step)
        self._run_on_primary(lambda: write_json(self._run.summary_path, asdict(summary)))
        self._run_on_primary(self._run.checkpoint_path.unlink)

    def _apply_time_limit(self, time_limit: str) -> None:
        """Set the run's length and record it at once, so that a resume never times anything again."""
        engine = self._engine
        step_count = count_affordable_steps(engine, parse_duration(time_limit), self._start_time)
        if step_count < MIN_STEPS:
            log_warning(
                f"Set-up leaves no time to train within {time_limit}. Taking {MIN_STEPS} steps: try a longer --budget."
            )
        engine.set_total_steps(max(step_count, MIN_STEPS))
        log_info(f"{time_limit} comes to {engine.total_steps:,} steps, or {engine.epochs:.3g} epochs.")
        config = self._job.serialize_config() | {"total_steps": engine.total_steps}
        self._run_on_primary(lambda: self._run.write_config(config))

    def _save_checkpoint(self) -> None:
        start_time = time.perf_counter()
        state = TrainerState(
            best_weights=self._best_weights,
            validations=self._monitor.validations,
            epoch_end_times=self._epoch_end_times,
            elapsed_seconds=self._elapsed_seconds,
            validation_seconds=self._validation_seconds,
            metrics_byte_count=self._run_on_primary(self._run.sync_metrics),
            frozen_weight_hashes=self._frozen_weight_hashes,
            kernel_choices=get_kernel_choices(self._engine.device),
            config=self._config,
        )
        save_checkpoint(self._run.checkpoint_path, self._engine, state)
        self._checkpoint_time = time.perf_counter()
        self._checkpoint_seconds = self._checkpoint_time - start_time

    def _load_checkpoint(self) -> None:
        with name_damaged_file(self._run.checkpoint_path):
            state = load_checkpoint(self._run.checkpoint_path, self._engine)
        require(
            state.frozen_weight_hashes == self._frozen_weight_hashes,
            "The teacher or a source has changed since the run began.",
        )
        restore_kernel_choices(self._engine.device, state.kernel_choices)
        self._best_weights = state.best_weights
        self._monitor.validations = state.validations
        self._epoch_end_times = state.epoch_end_times
        self._validation_seconds = state.validation_seconds
        self._start_time -= state.elapsed_seconds
        self._run_on_primary(lambda: self._run.truncate_metrics(state.metrics_byte_count))
        if self._best_weights:
            self._save_best_weights()
        log_info(f"Resuming at step {self._engine.completed_steps} of {self._engine.total_steps}.")

    def _is_checkpoint_due(self, *, ends_epoch: bool) -> bool:
        unsaved_seconds = time.perf_counter() - self._checkpoint_time
        is_affordable = unsaved_seconds * _MAX_CHECKPOINT_TIME_FRACTION > self._checkpoint_seconds
        return is_affordable and (ends_epoch or unsaved_seconds > _CHECKPOINT_INTERVAL_SECONDS)

    def _save_best_weights(self) -> None:
        best_step, _ = self._monitor.select_best()
        self._run_on_primary(lambda: self._run.save_weights("best", self._best_weights, self._model, best_step))

    def _run_steps(self) -> None:
        engine = self._engine
        steps_per_epoch = engine.sampler.batches_per_epoch
        log_interval = max(1, min(engine.total_steps // 100, 100))
        if engine.completed_steps < engine.total_steps:
            engine.prepare_step()
        progress_bar = ProgressBar(
            engine.completed_steps, engine.total_steps, steps_per_epoch, engine.sampler.batch_size
        )
        with ExitStack() as stack, defer_signals() as signals, progress_bar:
            loggers = [progress_bar.log_record]
            if engine.distributed_context.is_primary and engine.config.tensorboard:
                tensorboard = TensorBoardLogger(self._run.path / "tensorboard", engine.completed_steps)
                loggers.append(stack.enter_context(closing(tensorboard)).log_record)
            while engine.completed_steps < engine.total_steps:
                engine.step()
                step = engine.completed_steps
                ends_epoch = step % steps_per_epoch == 0
                if ends_epoch or step % log_interval == 0 or step in self._validation_steps:
                    record = self._record_step()
                    for log_record in loggers:
                        log_record(record)
                    if self._diverged:
                        return
                if ends_epoch:
                    self._epoch_end_times.append(self._elapsed_seconds)
                self._save_stage_pictures()
                # Clocks and signals differ between ranks, which must still save and stop at the same step.
                is_due, signal_number = engine.distributed_context.all_reduce_max(
                    self._is_checkpoint_due(ends_epoch=ends_epoch), signals[0] if signals else 0
                )
                if is_due or signal_number or step in (steps_per_epoch, engine.total_steps):
                    self._save_checkpoint()
                if signal_number:
                    raise Interrupted(signal_number)

    def _save_stage_pictures(self) -> None:
        step = self._engine.completed_steps
        total_steps = self._engine.total_steps
        progress = (step - 1) / total_steps
        stage = self._job.method.stage(progress)
        if stage and (step == total_steps or stage != self._job.method.stage(step / total_steps)):
            pictures = self._validator.render_pictures(progress)
            self._run_on_primary(lambda: self._run.save_pictures(step, stage, pictures))

    def _record_step(self) -> dict[str, Any]:
        """Validate if that is due, and append the step's record to metrics.jsonl."""
        engine = self._engine
        step = engine.completed_steps
        loss = engine.pop_mean_loss()
        schedules = engine.compute_schedules(torch.tensor(step - 1))
        record: dict[str, Any] = {
            "step": step,
            "epoch": step / engine.sampler.batches_per_epoch,
            "loss": loss,
            "lr": schedules.lr.item(),
            "dropout_p": schedules.dropout_probability.item(),
        }
        self._diverged = not math.isfinite(loss)
        if step in self._validation_steps and not self._diverged:
            metrics = self._validate_model()
            record |= {"r_eps": metrics.r_eps, "probe": asdict(metrics)}
            record |= self._call_method_hooks(metrics)
        record["seconds"] = round(self._elapsed_seconds, 3)
        self._run_on_primary(lambda: self._publish_record(record))
        return record

    def _publish_record(self, record: dict[str, Any]) -> None:
        self._run.append_metrics(record)
        for callback in self._callbacks:
            # Each gets its own copy of the line, and its random draws do not change the model's dropout.
            with fork_rng(self._engine.device):
                callback(json.loads(to_json(record)))

    def _validate_model(self) -> ValidationMetrics:
        step = self._engine.completed_steps
        start_time = time.perf_counter()
        metrics = self._validator.compute_metrics()
        self._validation_seconds += time.perf_counter() - start_time
        # The last update can overflow after the last training loss was read.
        self._diverged = not math.isfinite(metrics.clean_loss)
        if self._diverged:
            return metrics
        was_collapsed = self._monitor.detect_collapse()
        self._monitor.validations.append((step, metrics))
        if (reason := self._monitor.detect_collapse()) and not was_collapsed:
            log_warning(f"Collapse at step {step}: {reason}.")
        if self._monitor.select_best()[0] == step:
            state_dict = self._model.network.state_dict()
            self._best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in state_dict.items()}
            self._save_best_weights()
        return metrics

    def _call_method_hooks(self, metrics: ValidationMetrics) -> dict[str, object]:
        """Call `on_collapse` or `on_probe`, and return the fields to log for any change that they made."""
        engine = self._engine
        if self._diverged or not self._monitor.warm_up_steps <= engine.completed_steps < engine.total_steps:
            return {}
        progress = engine.completed_steps / engine.total_steps
        previous_phase = engine.method.phase(progress, engine.state)
        changes: dict[str, object] = {}
        if self._monitor.detect_collapse() and engine.method.on_collapse(engine.state):
            best_step, _ = self._monitor.select_best()
            changes["rolled_back_to"] = best_step
            engine.rollback_weights(self._best_weights)
            log_warning(f"Continuing from the weights of step {best_step}, with a stronger attack.")
        else:
            engine.method.on_probe(metrics, engine.state)
        if (phase := engine.method.phase(progress, engine.state)) != previous_phase:
            changes["phase"] = phase
        return changes

    def _finalize_run(self, first_step: int) -> RunSummary:
        """Save the last weights, load the best ones, and score those."""
        job = self._job
        engine = self._engine
        train_seconds = self._elapsed_seconds
        if not self._diverged:
            last_weights = self._model.network.state_dict()
            step = engine.completed_steps
            self._run_on_primary(lambda: self._run.save_weights("last", last_weights, self._model, step))
        best_step = best_metrics = None
        if self._best_weights:
            for model in {self._model, job.model}:
                model.network.load_state_dict(self._best_weights)
            best_step, best_metrics = self._monitor.select_best()
        diverged_step = engine.completed_steps if self._diverged else None
        status, reason = determine_status(self._monitor, self._validator, job.train_set, diverged_step)
        summary = RunSummary(
            status=status,
            reason=reason,
            first_collapse_step=self._monitor.find_first_collapse_step(),
            method=job.method_name,
            eps=job.config.eps,
            norm=job.config.norm,
            best_step=best_step,
            best_probe=best_metrics,
            steps=engine.completed_steps,
            epochs=engine.epochs,
            resumed_from_step=first_step,
            train_seconds=train_seconds,
            probe_seconds=self._validation_seconds,
            teacher_seconds=self._auxiliary_seconds,
            epoch_seconds=[end - start for start, end in pairwise([0.0, *self._epoch_end_times])],
            fast_path=str(engine.execution),
            ranks=engine.distributed_context.world_size,
            skipped_files=job.splits.skipped,
            torch=torch.__version__,
            classes=job.model.classes,
            shape=job.model.shape,
            kernel_choices=get_kernel_choices(engine.device),
        )
        if status == "failed":
            return summary
        return add_accuracies(summary, self._validator, job)
