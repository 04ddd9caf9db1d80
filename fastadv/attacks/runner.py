"""Runs an attack over many samples with an optimized execution config, and verifies each success on a reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fastadv.attacks.base import Attack, AttackState, select_per_sample, select_rows
from fastadv.attacks.batch_size_policy import BatchSizePolicy
from fastadv.attacks.checkpoint import NO_CHECKPOINT, AttackCheckpoint
from fastadv.attacks.constraints import Constraints
from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.program_cache import ProgramCache
from fastadv.attacks.threat_model import AttackNorm
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.data.dataset import Batch
from fastadv.device import disable_cudnn_benchmark, disable_tf32
from fastadv.runtime.classifier import Classifier

IterateSelection = Literal["first", "latest", "last"]
"""Which iterate to return: the first misclassified one, which stops that sample early; the latest misclassified one,
after all steps; or the last one, misclassified or not. Without a success, it is always the last one."""
_COSTLY_MODEL_FLOPS = 3e9
"""From this forward pass on, one wasted iteration costs more than running it eagerly and checking its result."""


class AttackResult(NamedTuple):
    images: Tensor
    success: Tensor
    has_nonfinite_gradient: Tensor
    """Such a sample never counts as robust."""
    margin: Tensor
    """The largest margin loss of any iterate, or negative infinity if the attack does not record `best_margin`."""

    @classmethod
    def from_images(cls, images: Tensor, success: Tensor) -> "AttackResult":
        """Return the result of an attack that reports neither gradients nor margins."""
        return cls(images, success, torch.zeros_like(success), images.new_full(success.shape, -torch.inf))

    @property
    def robust(self) -> Tensor:
        return ~(self.success | self.has_nonfinite_gradient)

    def merge_worst_case(self, other: "AttackResult") -> "AttackResult":
        """Return the per-sample worst case. Where both succeeded, keep the image of `self`."""
        return AttackResult(
            images=select_per_sample(other.success & ~self.success, other.images, self.images),
            success=self.success | other.success,
            has_nonfinite_gradient=self.has_nonfinite_gradient | other.has_nonfinite_gradient,
            margin=torch.fmax(self.margin, other.margin),
        )


def ignore_progress(fraction: float) -> None:
    """The default progress callback."""


def _get_compaction_interval(attack: Attack) -> int:
    """Return a divisor of `attack.steps`, so that one program serves every interval."""
    return next(length for length in range(attack.max_compaction_interval, 0, -1) if attack.steps % length == 0)


def _write_result(result: AttackResult, state: AttackState, first_row: int, constraints: Constraints) -> None:
    rows = state["sample_index"] - first_row
    result.images[rows] = constraints.round_images(state["best_adversarial"], state["clean"], state["eps"])
    result.success[rows] = state["success"]
    result.has_nonfinite_gradient[rows] = state["has_nonfinite_gradient"]
    if "best_margin" in state:
        result.margin[rows] = state["best_margin"]


def _save_checkpoint(checkpoint: AttackCheckpoint, end_step: int, state: AttackState, result: AttackResult) -> None:
    entries = {f"state.{name}": tensor for name, tensor in state.items()}
    checkpoint.save({"end_step": torch.tensor(end_step), **entries, **result._asdict()})


class AttackRunner:
    """Reuse one runner across attacks and weight updates: it caches traced programs."""

    def __init__(
        self,
        module: nn.Module,
        execution: ExecutionConfig,
        constraints: Constraints | AttackNorm,
        device: torch.device,
        batch_size: int = 128,
        reference_execution: ExecutionConfig = EAGER_FP32,
        *,
        surrogate: nn.Module | None = None,
        flops_per_sample: float = torch.inf,
        select_execution: Callable[[float], ExecutionConfig] | None = None,
        program_cache: ProgramCache | None = None,
        batch_size_policy: BatchSizePolicy | None = None,
    ) -> None:
        """The attack runs on `surrogate` (default: `module`). Successes are verified on `module`.

        `select_execution` maps an attack's estimated total FLOPs to an execution config, so that compilation can be
        deferred. Runners of the same model can share a `program_cache` and a `batch_size_policy`.
        """
        if not isinstance(constraints, Constraints):
            constraints = Constraints(constraints)
        if surrogate is None:
            surrogate = module
        if program_cache is None:
            program_cache = ProgramCache(surrogate, constraints, device)
        self.execution = execution
        self.constraints = constraints
        self.norm = constraints.norm
        self.device = device
        self.batch_size = batch_size
        self.program_cache = program_cache
        self.reference_model = Classifier(module, reference_execution, program_cache.rng)
        eager_execution = replace(execution, trace=False, compile=False, cuda_graph=False)
        self._eager_model = Classifier(surrogate, eager_execution, program_cache.rng)
        self._flops_per_sample = flops_per_sample
        self._expects_early_successes = _COSTLY_MODEL_FLOPS <= flops_per_sample < torch.inf
        self._select_execution = select_execution or (lambda _total_flops: execution)
        self._batch_size_policy = batch_size_policy or BatchSizePolicy(device, batch_size, flops_per_sample)

    def with_fp32_reference(self) -> "AttackRunner":
        """Return a runner that shares this one's programs and verifies successes in eager fp32."""
        return self._derive_runner(self.execution, EAGER_FP32, self._select_execution)

    def with_fp32_search(self) -> "AttackRunner":
        """Return a runner that shares this one's program cache and attacks in fp32, without compilation."""
        execution = replace(self.execution, dtype=torch.float32, compile=False)
        return self._derive_runner(execution, self.reference_model.execution, select_execution=None)

    def _derive_runner(
        self,
        execution: ExecutionConfig,
        reference_execution: ExecutionConfig,
        select_execution: Callable[[float], ExecutionConfig] | None,
    ) -> "AttackRunner":
        return AttackRunner(
            self.reference_model.module,
            execution,
            self.constraints,
            self.device,
            self.batch_size,
            reference_execution,
            surrogate=self.program_cache.module,
            flops_per_sample=self._flops_per_sample,
            select_execution=select_execution,
            program_cache=self.program_cache,
            batch_size_policy=self._batch_size_policy,
        )

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits of the reference model."""
        with disable_tf32():
            return torch.cat([self.reference_model.predict(chunk) for chunk in images.split(self.batch_size)])

    def run(
        self,
        attack: Attack,
        batch: Batch,
        eps: float,
        *,
        active_mask: Tensor | None = None,
        keep: IterateSelection = "first",
        seed: int = 0,
        run_index: int = 0,
        first_row: int = 0,
        state_overrides: AttackState | None = None,
        on_progress: Callable[[float], None] = ignore_progress,
        checkpoint: AttackCheckpoint = NO_CHECKPOINT,
    ) -> AttackResult:
        """Attack the samples in `active_mask`, and call `on_progress` with the completed fraction of the steps.

        Noise depends on `seed`, `run_index` and a sample's index in the data set (`first_row` plus its index in
        `batch`), and not on the batch size. The attack resumes from `checkpoint`, and updates it.
        """
        images = batch.images.contiguous()
        all_false = torch.zeros(len(images), dtype=torch.bool, device=self.device)
        result = AttackResult.from_images(images.clone(), all_false.clone())
        self.program_cache.seed_rng(seed, run_index, first_row)
        state = {
            "clean": images,
            "labels": batch.labels,
            "eps": images.new_full((len(images),), eps),
            "sample_index": first_row + torch.arange(len(images), device=self.device),
            "best_adversarial": images,
            "success": all_false,
            "has_nonfinite_gradient": all_false,
        }
        state |= attack.init_state(state, self.constraints.build_threat(images.new_tensor(eps), self.program_cache.rng))
        state |= state_overrides or {}
        if active_mask is not None:
            state = select_rows(state, active_mask)
        end_step = 0
        if saved := checkpoint.load():
            end_step = int(saved["end_step"])
            state = {name: saved[f"state.{name}"].to(self.device) for name in state}
            result = AttackResult(*(saved[name].to(self.device) for name in AttackResult._fields))

        interval = _get_compaction_interval(attack)
        initial_count = len(state["sample_index"])
        # An undefended model fails on most samples in the first few iterations.
        checks_each_step = self._expects_early_successes and keep == "first" and attack.uses_gradients
        while end_step < attack.steps:
            active_count = len(state["sample_index"])
            if active_count == 0:
                return result
            length = 1 if checks_each_step and end_step < interval else interval - end_step % interval
            end_step += length
            self.program_cache.sample_iteration_counts[attack.cache_key] += active_count * length
            state = self._run_interval(attack, length, end_step, state)
            if keep == "first":
                state = self._remove_finished_samples(state, result, first_row)
            if checks_each_step and end_step == interval:
                self._expects_early_successes = len(state["sample_index"]) < initial_count / 2
            _save_checkpoint(checkpoint, end_step, state, result)
            on_progress(end_step / attack.steps)

        _write_result(result, self._select_final_iterates(state, keep), first_row, self.constraints)
        return result

    def _run_interval(self, attack: Attack, interval: int, end_step: int, state: AttackState) -> AttackState:
        """Run the `interval` iterations that end at `end_step`, in batches of at most `batch_size`."""
        active_count = len(state["sample_index"])
        estimated_iterations = self.program_cache.sample_iteration_counts[attack.cache_key]
        # Remaining steps count only after the first interval, in which a non-robust model fails on every sample.
        if end_step > _get_compaction_interval(attack):
            estimated_iterations += active_count * (attack.steps - end_step)
        execution = self._select_execution(self._flops_per_sample * attack.rows_per_sample * estimated_iterations)
        max_sample_count = max(1, self.batch_size // attack.rows_per_sample)
        batch_states = [
            self._run_batch(execution, attack, interval, select_rows(state, slice(start, start + max_sample_count)))
            for start in range(0, active_count, max_sample_count)
        ]
        return {name: torch.cat([batch_state[name] for batch_state in batch_states]) for name in state}

    def _run_batch(self, execution: ExecutionConfig, attack: Attack, interval: int, state: AttackState) -> AttackState:
        row_count = len(state["sample_index"]) * attack.rows_per_sample
        padded_size = None
        if self.execution.trace and interval == _get_compaction_interval(attack):
            padded_size = self._batch_size_policy.select_padded_size(attack, interval, row_count)
        if padded_size is None:
            with disable_cudnn_benchmark():
                return self.program_cache.run_iterations(self._eager_model, attack, interval, state)
        if padded_size != self.batch_size:
            # Only the full batch size runs often enough to amortize compilation.
            execution = replace(execution, compile=False)
        return self.program_cache.run_program(execution, attack, interval, state, padded_size // attack.rows_per_sample)

    def _remove_finished_samples(self, state: AttackState, result: AttackResult, first_row: int) -> AttackState:
        """Verify new successes, write the finished samples to `result`, and return the state of the others."""
        candidate_mask = state["success"] & state.get("finished", True)
        verified_mask = self._verify_success(state, "best_adversarial", candidate_mask)
        state = state | {"success": (state["success"] & ~candidate_mask) | verified_mask}
        finished_mask = state.get("finished", verified_mask)
        if not finished_mask.any():
            return state
        _write_result(result, select_rows(state, finished_mask), first_row, self.constraints)
        return select_rows(state, ~finished_mask)

    def _select_final_iterates(self, state: AttackState, keep: IterateSelection) -> AttackState:
        last_success = self._verify_success(state, "adversarial", torch.ones_like(state["success"]))
        candidate_mask = state["success"] & ~last_success & (keep != "last")
        earlier_success = self._verify_success(state, "best_adversarial", candidate_mask)
        return state | {
            "best_adversarial": select_per_sample(earlier_success, state["best_adversarial"], state["adversarial"]),
            "success": last_success | earlier_success,
        }

    def _verify_success(self, state: AttackState, images_key: str, candidate_mask: Tensor) -> Tensor:
        """Return the mask of candidates in `state[images_key]` that the reference model misclassifies."""
        verified_mask = torch.zeros_like(candidate_mask)
        if candidate_mask.any():
            clean = state["clean"][candidate_mask]
            threat = self.constraints.build_threat(state["eps"][candidate_mask], self.program_cache.rng)
            images = self.constraints.round_images(state[images_key][candidate_mask], clean, threat.eps)
            if torch.stack(list(threat.find_violations(images, clean).values())).any():
                raise RuntimeError(f"An attack violated its {self.norm} threat model. Please report this fastadv bug.")
            labels = state["labels"][candidate_mask]
            verified_mask[candidate_mask] = is_misclassified(self.compute_logits(images), labels)
        return verified_mask
