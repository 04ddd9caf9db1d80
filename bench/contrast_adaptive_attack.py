"""An adaptive attack on a network with an input curve: `python -m bench.contrast_adaptive_attack RUN`.

The curve is monotonic and elementwise, so it maps the Linf ball onto a box. This attacks that box directly.
"""

import argparse

import torch
from torch import Tensor, nn

import fastadv
from fastadv.attacks.losses import gather_class_logits, is_misclassified
from fastadv.data.sources import load_splits

_IMAGE_COUNT = 1000
_BATCH_SIZE = 125
_STEP_COUNT = 50


def attack_box(network: nn.Module, lower: Tensor, upper: Tensor, labels: Tensor) -> Tensor:
    """Return which samples withstand targeted PGD on each other class, with a linearly decaying step size."""
    robust = torch.ones_like(labels, dtype=torch.bool)
    class_count = network(lower[:1]).shape[1]
    for offset in range(1, class_count):
        targets = (labels + offset) % class_count
        adversarial = lower.lerp(upper, torch.rand_like(lower))
        for step in range(_STEP_COUNT):
            logits = network(adversarial.requires_grad_())
            robust &= ~is_misclassified(logits, labels)
            margin = gather_class_logits(logits, targets) - gather_class_logits(logits, labels)
            (gradient,) = torch.autograd.grad(margin.sum(), adversarial)
            step_size = (upper - lower) * 0.5 * (1 - step / _STEP_COUNT)
            adversarial = (adversarial.detach() + step_size * gradient.sign()).clamp(lower, upper)
    return robust


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=fastadv.Run.open)
    run = parser.parse_args().run
    contrast, *layers = fastadv.load(run).network.children()
    images, labels = load_splits(run.config["data"]).test[:_IMAGE_COUNT].to_batch()
    lower = contrast((images - run.config["eps"]).clamp(0, 1))
    upper = contrast((images + run.config["eps"]).clamp(0, 1))
    torch.manual_seed(0)
    batches = zip(lower.split(_BATCH_SIZE), upper.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True)
    robust = torch.cat([attack_box(nn.Sequential(*layers), *batch) for batch in batches])
    print(f"{robust.float().mean():.1%} of the first {len(robust):,} test images withstand the attack.")


if __name__ == "__main__":
    main()
