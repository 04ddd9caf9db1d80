"""The reference AutoAttack, from the optional `pyautoattack` package."""

import importlib
import importlib.util

from fastadv.attacks.base import select_per_sample
from fastadv.attacks.losses import MAX_TARGET_CLASSES, is_misclassified
from fastadv.attacks.runner import AttackResult, AttackRunner
from fastadv.data.dataset import Batch
from fastadv.errors import require


def require_autoattack(class_count: int) -> None:
    require(importlib.util.find_spec("pyautoattack"), "--suite autoattack needs a package: pip install pyautoattack")
    require(
        class_count >= 4,
        f"AutoAttack needs four or more classes, and this model has {class_count}. Use --suite standard.",
    )


def run_autoattack(runner: AttackRunner, batch: Batch, eps: float, seed: int) -> AttackResult:
    """Run the standard version on the eager fp32 surrogate, with no more target classes than the model has."""
    norm = {"linf": "Linf", "l2": "L2", "l1": "L1"}[runner.norm]
    attack = importlib.import_module("pyautoattack").AutoAttack(
        runner.program_cache.module, norm=norm, eps=eps, seed=seed, device=runner.device
    )
    target_count = min(MAX_TARGET_CLASSES, runner.compute_logits(batch.images[:1]).shape[1] - 1)
    attack.apgd_targeted.n_target_classes = min(attack.apgd_targeted.n_target_classes, target_count)
    attack.fab.n_target_classes = target_count
    images, _ = attack.run_standard_evaluation(batch.images.clone(), batch.labels, batch_size=runner.batch_size)
    success = is_misclassified(runner.compute_logits(images), batch.labels)
    return AttackResult.from_images(select_per_sample(success, images, batch.images), success)
