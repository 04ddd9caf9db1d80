"""Validation during training, with FGSM and one run of PGD. It can overstate robustness, and never understates it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastadv.attacks.algorithms.margin_pgd import MarginPgd
from fastadv.attacks.algorithms.pgd import Pgd, make_fgsm
from fastadv.attacks.functional import fgsm
from fastadv.attacks.input_validation import select_attack_execution, set_attack_modes
from fastadv.attacks.losses import cross_entropy, is_misclassified
from fastadv.attacks.restarts import refine_in_fp32
from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.screen import run_screen
from fastadv.attacks.surrogate import GradientDiagnostics, apply_surrogate, diagnose_gradients
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.device import should_compile
from fastadv.distributed import get_distributed_context
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.metrics import ValidationMetrics, compute_balanced_accuracy, compute_fraction
from fastadv.run_directory import PICTURE_COUNT
from fastadv.runtime.classifier import Classifier
from fastadv.training.engine import Engine
from fastadv.training.monitor import VALIDATION_BATCH_SIZE, VALIDATION_PGD_STEPS

_FP32_ATTACK = MarginPgd(steps=30)
_CONSTANT_PREDICTION_FRACTION = 0.98
_CHANCE_TEST_SIZE = 512
_MIN_ERROR_REDUCTION = 0.1
"""A model has learned something if it removes this fraction of chance's errors, or doubles chance's accuracy."""


class _SampleResults(NamedTuple):
    clean_logits: Tensor
    fgsm_logits: Tensor
    pgd_logits: Tensor
    fgsm_robust: Tensor
    pgd_robust: Tensor


def _is_constant_predictor(logits: Tensor, labels: Tensor) -> bool:
    correct_count = (~is_misclassified(logits, labels)).sum()
    top_prediction_count = torch.bincount(logits.argmax(1)).max()
    top_label_count = torch.bincount(labels).max()
    is_concentrated = top_prediction_count >= _CONSTANT_PREDICTION_FRACTION * len(labels)
    return bool(is_concentrated and correct_count <= top_label_count < len(labels))


def compute_validation_metrics(
    runner: AttackRunner, batch: Batch, eps: float, pgd_steps: int, transfer_images: Sequence[Tensor] = ()
) -> ValidationMetrics:
    attack = Pgd(steps=pgd_steps)

    def attack_shard(rows: slice) -> list[Tensor]:
        shard = Batch(batch.images[rows], batch.labels[rows])
        fgsm_result = runner.run(make_fgsm(), shard, eps, keep="last", first_row=rows.start)
        pgd_result = runner.run(attack, shard, eps, keep="latest", first_row=rows.start)
        logits = [runner.compute_logits(images) for images in (shard.images, fgsm_result.images, pgd_result.images)]
        return [tensor.cpu() for tensor in (*logits, fgsm_result.robust, pgd_result.robust)]

    labels = batch.labels.cpu()
    shards = get_distributed_context().map_shards(len(labels), attack_shard)
    results = _SampleResults(*map(torch.cat, zip(*shards, strict=True)))
    correct = ~is_misclassified(results.clean_logits, labels)
    clean_loss = cross_entropy(results.clean_logits, labels).mean()
    return ValidationMetrics(
        n=len(labels),
        attack=attack.name,
        clean_accuracy=compute_fraction(correct),
        fgsm_accuracy=compute_fraction(results.fgsm_robust),
        robust_accuracy=compute_fraction(correct & results.fgsm_robust & results.pgd_robust),
        clean_loss=clean_loss.item(),
        r_eps=(cross_entropy(results.fgsm_logits, labels).mean() / clean_loss).item(),
        r_eps_pgd=(cross_entropy(results.pgd_logits, labels).mean() / clean_loss).item(),
        constant=_is_constant_predictor(results.clean_logits, labels),
        transfer_losses=[
            cross_entropy(runner.compute_logits(images), batch.labels).mean().item() for images in transfer_images
        ],
    )


class Validator:
    """Attacks the engine's `eval_model`, reading its current weights on each call."""

    def __init__(
        self,
        engine: Engine,
        dataset: ImageDataset,
        transfer_sources: Sequence[nn.Module],
        diagnostics: GradientDiagnostics,
        validation_count: int,
    ) -> None:
        config = engine.config
        self._engine = engine
        self._batch = dataset.to_batch(engine.device)
        self._transfer_images = [
            fgsm(source, *self._batch, eps=config.eps, norm=config.norm) for source in transfer_sources
        ]
        self._diagnostics = diagnostics
        self._validation_count = validation_count
        self._runner = self._build_runner()

    def _should_compile(self) -> bool:
        """Whether the run's validations alone amortize compiling their attack."""
        model = self._engine.eval_model
        iteration_count = self._validation_count * len(self._batch.labels) * VALIDATION_PGD_STEPS
        # An iteration is a forward pass and a backward pass of the same cost.
        flops = 2 * count_forward_flops(model, self._batch.images[:2]) * iteration_count
        return should_compile(self._engine.device, flops, model)

    def _build_runner(self) -> AttackRunner:
        engine = self._engine
        surrogate = apply_surrogate(engine.eval_model, self._diagnostics)
        execution = replace(engine.execution, compile=engine.execution.compile and self._should_compile())
        if surrogate is not engine.eval_model:
            execution = select_attack_execution(surrogate, self._batch, execution)
        batch_size = min(VALIDATION_BATCH_SIZE, max(engine.config.batch_size * 2, 16))
        reference = ExecutionConfig(rewrites=execution.rewrites)
        return AttackRunner(
            engine.eval_model, execution, engine.config.norm, engine.device, batch_size, reference, surrogate=surrogate
        )

    def update_surrogate(self) -> GradientDiagnostics:
        """Diagnose the current weights and attack them accordingly, since training can saturate the logits."""
        diagnostics = self._engine.distributed_context.run_on_primary(
            lambda: diagnose_gradients(self._engine.eval_model, self._batch)
        )
        if diagnostics != self._diagnostics:
            self._diagnostics = diagnostics
            self._runner = self._build_runner()
        return diagnostics

    def compute_metrics(self) -> ValidationMetrics:
        return compute_validation_metrics(
            self._runner, self._batch, self._engine.config.eps, VALIDATION_PGD_STEPS, self._transfer_images
        )

    def detect_chance_level(self, train_set: ImageDataset) -> str | None:
        """Return a message if the model has not even fit its training images. Those outnumber the validation set."""
        subset = train_set[train_set.compute_stratified_order(0)[:_CHANCE_TEST_SIZE]]
        batch = subset.to_batch(self._engine.device)
        correct = ~is_misclassified(self._runner.compute_logits(batch.images), batch.labels)
        accuracy = compute_balanced_accuracy(correct, batch.labels)
        chance = 1 / len(subset.labels.unique())
        if accuracy >= chance + min(chance, _MIN_ERROR_REDUCTION * (1 - chance)):
            return None
        return f"balanced accuracy on {len(subset):,} training images is {accuracy:.1%}, and chance is {chance:.1%}"

    def score_dataset(self, dataset: ImageDataset) -> tuple[Tensor, Tensor]:
        """Return which samples the unmodified fp32 model gets right when clean, and also under the screen."""
        runner = self._runner.with_fp32_reference()
        eps = self._engine.config.eps

        def score_shard(rows: slice) -> tuple[Tensor, Tensor]:
            batch = dataset[rows].to_batch(runner.device)
            correct = ~is_misclassified(runner.compute_logits(batch.images), batch.labels)
            result = run_screen(runner, batch, eps, active_mask=correct, first_row=rows.start).worst_case
            result = refine_in_fp32(runner, _FP32_ATTACK, batch, eps, result, active_mask=correct, first_row=rows.start)
            return correct.cpu(), (correct & result.robust).cpu()

        with set_attack_modes(runner.device):
            shards = get_distributed_context().map_shards(len(dataset), score_shard)
        correct, robust = map(torch.cat, zip(*shards, strict=True))
        return correct, robust

    def render_pictures(self, progress: float) -> dict[str, Tensor]:
        """Return the first validation images, and the method's `pictures` of them."""
        model = self._runner.reference_model
        teachers = [Classifier(frozen.module, EAGER_FP32, model.rng) for frozen in self._engine.frozen_models]
        batch = Batch(self._batch.images[:PICTURE_COUNT], self._batch.labels[:PICTURE_COUNT])
        progress_tensor = torch.tensor(progress, device=self._engine.device)
        return {"image": batch.images} | self._engine.method.pictures(model, teachers, batch, progress_tensor)
