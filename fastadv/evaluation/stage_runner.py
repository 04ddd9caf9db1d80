"""Runs one stage of a suite on a subset of the images: shared among the ranks, in chunks, and resumable."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.base import select_per_sample
from fastadv.attacks.checkpoint import AttackCheckpoint
from fastadv.attacks.decision_rules import NOT_TARGET_LABEL
from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.restarts import (
    MAX_RESTART_SUCCESS_RATE,
    run_targets_together,
    run_with_fp32_stage,
    run_with_restarts,
)
from fastadv.attacks.runner import AttackResult, AttackRunner
from fastadv.attacks.screen import run_screen
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.distributed import get_distributed_context
from fastadv.evaluation.autoattack import run_autoattack
from fastadv.evaluation.progress_cache import ProgressCache, StageRecord
from fastadv.evaluation.progress_display import show_progress
from fastadv.evaluation.sample_results import PerSampleResults
from fastadv.evaluation.suites import Stage, Suite

_BATCHES_PER_CHUNK = 8
_SEED_STRIDE = 7919


@dataclass(frozen=True, kw_only=True)
class StageRunner:
    """`classify_clean_images` and `run` are collectives of all ranks."""

    data: ImageDataset
    runner: AttackRunner
    scoring_runner: AttackRunner
    """Predicts the data's own classes. It differs from `runner` only with `target_index`."""
    target_index: int | None
    source_runner: AttackRunner | None
    seed: int
    progress_cache: ProgressCache
    keep_images: bool
    _call_counter: Iterator[int] = field(default_factory=itertools.count)

    def classify_clean_images(self) -> PerSampleResults:
        def classify_chunk(rows: slice, _shard: slice) -> StageRecord:
            batch = self.data[rows].to_batch(self.runner.device)
            logits = self.scoring_runner.compute_logits(batch.images)
            return {"correct": ~is_misclassified(logits, batch.labels).cpu(), "prediction": logits.argmax(1).cpu()}

        results = PerSampleResults.from_clean(**self._map_chunks(len(self.data), classify_chunk))
        if self.keep_images:
            results.adversarial = self.data.to_batch().images.clone()
        return results

    def load_batch(self, indices: Tensor) -> Batch:
        """Return the images at `indices`, with the labels that `runner` attacks."""
        batch = self.data[indices].to_batch(self.runner.device)
        if self.target_index is None:
            return batch
        return Batch(batch.images, torch.full_like(batch.labels, NOT_TARGET_LABEL))

    def run(
        self, suite: Suite, stage: Stage, eps: float, indices: Tensor, targets: Tensor | None = None
    ) -> StageRecord:
        """Attack the images at `indices`, of which there is at least one. The `restarts` stage takes `targets`."""
        call_index = next(self._call_counter)
        # A record is valid only for the images that it was computed on.
        checksum = zlib.crc32(indices.contiguous().numpy().data)
        with show_progress(stage.name, len(indices.unique())) as display:

            def run_chunk(rows: slice, shard: slice) -> StageRecord:
                def report_progress(fraction: float) -> None:
                    finished_count = rows.start - shard.start + fraction * (rows.stop - rows.start)
                    display.set_fraction(finished_count / (shard.stop - shard.start))

                def compute_record(checkpoint: AttackCheckpoint) -> StageRecord:
                    batch = self.load_batch(indices[rows])
                    options: dict[str, Any] = {
                        # A distinct seed gives each call distinct random starts.
                        "seed": self.seed + _SEED_STRIDE * call_index,
                        "first_row": rows.start,
                        "on_progress": report_progress,
                        "checkpoint": checkpoint,
                    }
                    if targets is not None:
                        options["state_overrides"] = {"targets": targets[rows].to(self.runner.device)}
                    return self._compute_record(suite, stage, batch, eps, options)

                name = f"{call_index}-{rows.start}-{rows.stop}-{checksum:08x}-{int(self.keep_images)}"
                return self.progress_cache.get_or_compute(name, compute_record)

            # Each target class multiplies a chunk's memory.
            batch_count = 1 if stage.runs_targets_together else _BATCHES_PER_CHUNK
            return self._map_chunks(len(indices), run_chunk, batch_count)

    def _map_chunks(
        self, row_count: int, run_chunk: Callable[[slice, slice], StageRecord], batch_count: int = _BATCHES_PER_CHUNK
    ) -> StageRecord:
        """Concatenate `run_chunk(rows, shard)` over each chunk of `batch_count` batches of every rank's shard."""
        chunk_size = batch_count * self.runner.batch_size

        def run_shard(shard: slice) -> list[StageRecord]:
            starts = range(shard.start, shard.stop, chunk_size)
            return [run_chunk(slice(start, min(start + chunk_size, shard.stop)), shard) for start in starts]

        records = list(itertools.chain.from_iterable(get_distributed_context().map_shards(row_count, run_shard)))
        return {name: torch.cat([record[name] for record in records]) for name in records[0]}

    def _compute_record(
        self, suite: Suite, stage: Stage, batch: Batch, eps: float, options: dict[str, Any]
    ) -> StageRecord:
        record: StageRecord = {}
        if stage.category == "screen":
            screen = run_screen(self.runner, batch, eps, **options)
            result = screen.worst_case
            record = {name: getattr(screen, name) for name in ("targets", "margins", "untargeted_success")}
        else:
            result = self._run_attack(suite, stage, batch, eps, options)
        distance = (result.images - batch.images).flatten(1).norm(dim=1)
        success = result.success
        images = result.images
        if suite.is_minimum_norm:
            success = success & (distance <= eps)
            images = select_per_sample(distance <= eps, images, batch.images)
        prediction = batch.labels.clone()
        if success.any():
            prediction[success] = self.scoring_runner.compute_logits(images[success]).argmax(1)
        if self.keep_images:
            record["images"] = images
        return record | {
            "success": success,
            "has_nonfinite_gradient": result.has_nonfinite_gradient,
            "distance": distance,
            "prediction": prediction,
            "margin": result.margin,
        }

    def _run_attack(
        self, suite: Suite, stage: Stage, batch: Batch, eps: float, options: dict[str, Any]
    ) -> AttackResult:
        if stage.attack is None:
            return run_autoattack(self.runner, batch, eps, self.seed)
        if stage.category == "restarts":
            return self.runner.run(stage.attack, batch, eps, **options)
        if stage.runs_targets_together:
            return run_targets_together(self.runner, stage.attack, batch, eps, **options)
        run_attack = partial(
            run_with_restarts if suite.has_fp32_stage else run_with_fp32_stage,
            batch=batch,
            eps=torch.inf if stage.attack.is_minimum_norm else eps,
            restarts=stage.restarts,
            keep=stage.keep,
            **options,
        )
        if stage.category == "fp32":
            checkpoint = options["checkpoint"]
            fp32_runner = self.runner.with_fp32_search()
            result = run_attack(fp32_runner, stage.attack, checkpoint=checkpoint.open_scope("untargeted"))
            if result.success.sum() <= MAX_RESTART_SUCCESS_RATE * len(batch.labels):
                return result
            targeted_result = run_attack(
                fp32_runner,
                Apgd(targeted=True),
                active_mask=result.robust,
                seed=options["seed"] + 1,
                checkpoint=checkpoint.open_scope("targeted"),
            )
            return result.merge_worst_case(targeted_result)
        if stage.category == "transfer" and self.source_runner:
            images = run_attack(self.source_runner, stage.attack).images
            return AttackResult.from_images(images, is_misclassified(self.runner.compute_logits(images), batch.labels))
        return run_attack(self.runner, stage.attack)
