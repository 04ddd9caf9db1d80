"""Writes adversarial images losslessly, and classifies them again after reloading."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from fastadv.atomic_io import require_new_file, write_atomically
from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.quantization import MAX_LEVEL
from fastadv.attacks.runner import AttackRunner
from fastadv.data.arrays import read_npz
from fastadv.errors import require


def require_new_npz(path: Path) -> None:
    require(path.suffix == ".npz", f"--save-adversarial {path} must end in .npz, which stores pixels losslessly.")
    require_new_file(path)


def save_adversarial(
    path: Path,
    *,
    images: Tensor,
    labels: Tensor,
    indices: Tensor,
    robust: Tensor,
    classes: Sequence[str],
    runner: AttackRunner,
) -> int:
    """Write an .npz file that `--data` accepts. Return the number of images that are misclassified after reloading."""
    if runner.constraints.quantize:
        images = (images * MAX_LEVEL).round().byte()
    buffer = io.BytesIO()
    np.savez(
        buffer,
        x_test=images.permute(0, 2, 3, 1).numpy(),
        y_test=labels.numpy(),
        index=indices.numpy(),
        robust=robust.numpy(),
        classes=classes,
    )
    write_atomically(path, buffer.getvalue())
    reloaded = read_npz(path).test
    assert reloaded is not None
    batches = (
        reloaded[start : start + runner.batch_size].to_batch(runner.device)
        for start in range(0, len(reloaded), runner.batch_size)
    )
    return sum(int(is_misclassified(runner.compute_logits(batch.images), batch.labels).sum()) for batch in batches)
