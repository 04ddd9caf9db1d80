"""`auto` beside a short PGD training in plain PyTorch, one after the other: `python -m bench.pytorch_baseline DATA`."""

import argparse
import tempfile
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import fastadv
from bench.auto_accuracy import get_paper_pgd_options
from bench.results import RESULTS_DIRECTORY, save_result
from bench.timing import Subprocess
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.data.sources import load_splits
from fastadv.models.factory import build_model

_STEPS_AND_EPOCHS = {"mnist": (4, 8), "fashion-mnist": (2, 12)}
_BATCH_SIZE = 128
_LEARNING_RATE = 4e-3
_WARMUP_FRACTION = 0.2


def train_with_pytorch(data: str) -> tuple[nn.Module, float]:
    """Return the model, and the seconds of its training loop alone."""
    torch.manual_seed(0)
    attack_steps, epochs = _STEPS_AND_EPOCHS[data]
    images, labels = load_splits(data).train.to_batch()
    model = build_model("compact", images.shape[1:], 10).to(memory_format=torch.channels_last)
    batches = [indices for _ in range(epochs) for indices in torch.randperm(len(images)).split(_BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, len(batches))

    @torch.autocast("cpu", torch.bfloat16)
    def compute_loss(inputs: Tensor, indices: Tensor) -> Tensor:
        return cross_entropy(model(inputs), labels[indices])

    start_time = time.perf_counter()
    for step, indices in enumerate(batches):
        clean = images[indices]
        eps = NAMED_DATASETS[data].eps * min(1, step / (_WARMUP_FRACTION * len(batches)))
        adversarial = (clean + torch.empty_like(clean).uniform_(-eps, eps)).clamp(0, 1)
        for _ in range(attack_steps):
            (gradient,) = torch.autograd.grad(compute_loss(adversarial.requires_grad_(), indices), adversarial)
            stepped = adversarial.detach() + 1.5 * eps / attack_steps * gradient.sign()
            adversarial = stepped.clamp(clean - eps, clean + eps).clamp(0, 1)
        compute_loss(adversarial, indices).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model, time.perf_counter() - start_time


def train_with_auto(data: str) -> tuple[nn.Module, float]:
    with tempfile.TemporaryDirectory() as run_directory:
        run = fastadv.train("auto", data=data, amp=True, device="cpu", out=run_directory)
        return run.load(), run.summary["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=_STEPS_AND_EPOCHS)
    data = parser.parse_args().data
    with Subprocess() as process:
        contenders = {"Plain PyTorch": process.call(train_with_pytorch, data)}
    contenders["`auto`"] = train_with_auto(data)
    rows = {}
    for name, (model, seconds) in contenders.items():
        result = fastadv.evaluate(model, data, amp=True, **get_paper_pgd_options(data))
        rows[name] = {"seconds": seconds, "clean": result.clean_accuracy, "pgd": result.robust_accuracy}
    save_result(RESULTS_DIRECTORY / f"cpu-pytorch-baseline-{data}.json", {"data": data, "rows": rows}, "cpu")


if __name__ == "__main__":
    main()
