"""Attacks in a caller's own loop, beside torchattacks: `python -m bench.compare_own_loop [RESULT_FILE]`.

Every contender attacks the same batch with the same radius, step size and step count. The calls are interleaved in one
process. The accuracy and the loss on each contender's images are measured with the plain model in fp32.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

import fastadv
from bench.results import RESULTS_DIRECTORY, Record, describe_machine, load_result, save_result
from bench.timing import DEVICE, choose_call_count, measure_interleaved_ms
from fastadv.attacks.input_validation import set_attack_modes
from fastadv.data.dataset import Batch
from fastadv.data.sources import load_splits
from fastadv.device import get_amp_dtype, measure_call_seconds
from fastadv.models.factory import build_model

BatchAttack = Callable[[Tensor, Tensor], Tensor]
_ATTACK_STEPS = {"pgd": 10, "fgsm": 1, "ifgsm": 10, "apgd-ce": 100, "square": 1000}
_TRAINING_BATCH_SIZE = 32


@dataclass(frozen=True)
class Workload:
    side: int
    channels: int
    eps: float
    training_steps: int
    """Clean updates before the attack, so that the accuracy under attack can distinguish the contenders."""


WORKLOADS = {
    "lenet-plus": Workload(side=28, channels=1, eps=0.03, training_steps=60),
    "resnet18": Workload(side=32, channels=3, eps=2 / 255, training_steps=20),
    "compact": Workload(side=28, channels=1, eps=0.03, training_steps=60),
}


def _load_batch(workload: Workload, count: int, device: str) -> Batch:
    """Return the bundled Fashion-MNIST images, padded to the workload's shape."""
    train_set = load_splits("sample").train
    assert train_set is not None
    images, labels = train_set[:count].to_batch(torch.device(device))
    padded = pad(images, [(workload.side - images.shape[-1]) // 2] * 4)
    return Batch(padded.expand(-1, workload.channels, -1, -1).contiguous(), labels)


def _train_model(name: str, batch: Batch) -> nn.Module:
    torch.manual_seed(0)
    model = build_model(name, tuple(batch.images.shape[1:]), 10).to(batch.images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for images, labels in zip(*(tensor.split(_TRAINING_BATCH_SIZE) for tensor in batch), strict=True):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    # The running statistics lag behind so short a training run.
    torch.optim.swa_utils.update_bn(batch.images.split(_TRAINING_BATCH_SIZE)[:4], model)
    return model.eval()


def _call_without_tf32(attack: BatchAttack, images: Tensor, labels: Tensor) -> Tensor:
    with set_attack_modes(images.device), torch.enable_grad():
        return attack(images, labels)


def _build_contenders(attack_name: str, model: nn.Module, eps: float, device: str) -> dict[str, BatchAttack]:
    import torchattacks

    steps = _ATTACK_STEPS[attack_name]
    reference, options = {
        "fgsm": (torchattacks.FGSM(model, eps), {}),
        "pgd": (torchattacks.PGD(model, eps, eps / 4, steps), {"steps": steps, "step_size": eps / 4}),
        "ifgsm": (torchattacks.BIM(model, eps, eps / steps, steps), {"steps": steps}),
        "apgd-ce": (torchattacks.APGD(model, eps=eps, steps=steps), {"steps": steps}),
        "square": (torchattacks.Square(model, eps=eps, n_queries=steps), {"steps": steps}),
    }[attack_name]
    options["eps"] = eps
    contenders = {
        "torchattacks": reference,
        "build_attack": fastadv.build_attack(model, attack_name, **options),
        "function": partial(getattr(fastadv.attacks, attack_name.replace("-", "_")), model, **options),
    }
    if device == "cuda":
        # The functions disable TF32, which cuDNN otherwise uses for fp32 convolutions.
        contenders["torchattacks without TF32"] = partial(_call_without_tf32, reference)
    if get_amp_dtype(torch.device(device)) != torch.float32:
        contenders["build_attack amp"] = fastadv.build_attack(model, attack_name, amp=True, **options)
    return contenders


def _compare_contenders(contenders: dict[str, BatchAttack], model: nn.Module, batch: Batch, round_count: int) -> Record:
    device = batch.images.device.type
    outputs: dict[str, Tensor] = {}

    def run_attack(name: str) -> None:
        outputs[name] = contenders[name](*batch)

    calls = {name: partial(run_attack, name) for name in contenders}
    first_call_ms = {name: 1e3 * measure_call_seconds(call, 1, device) for name, call in calls.items()}
    # The function traces in its second call.
    calls["function"]()
    call_count = 1 if first_call_ms["torchattacks"] > 1e3 else choose_call_count(calls["torchattacks"], device)
    timers = {name: partial(measure_call_seconds, call, call_count, device) for name, call in calls.items()}
    milliseconds = measure_interleaved_ms(timers, round_count)
    with torch.no_grad():
        logits = {name: model(images) for name, images in (outputs | {"clean": batch.images}).items()}
    return {
        "ms": milliseconds,
        "first_call_ms": first_call_ms,
        "accuracy": {name: (value.argmax(1) == batch.labels).float().mean().item() for name, value in logits.items()},
        "loss": {name: cross_entropy(value, batch.labels).item() for name, value in logits.items()},
    }


def _format_attack_label(attack_name: str) -> str:
    return f"{attack_name.upper()}-{_ATTACK_STEPS[attack_name]}".removesuffix("-1")


def _save_row(path: Path, row: Record, device: str) -> None:
    """Keep the other rows that this machine measured, so that a long comparison can run in parts."""
    saved = load_result(path.stem, path.parent)
    saved_rows = saved["rows"] if saved.get("machine") == describe_machine(device) else []
    rows_by_key = {(item["model"], item["attack"], item["batch_size"]): item for item in (*saved_rows, row)}
    save_result(path, {"rows": list(rows_by_key.values())}, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result_file", nargs="?", type=Path)
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--attacks", nargs="+", choices=_ATTACK_STEPS, default=["pgd", "fgsm"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device = arguments.device
    result_file = arguments.result_file or RESULTS_DIRECTORY / f"{device}-own-loop.json"
    for model_name in arguments.models:
        workload = WORKLOADS[model_name]
        data = _load_batch(workload, arguments.batch_size + workload.training_steps * _TRAINING_BATCH_SIZE, device)
        model = _train_model(model_name, Batch(*(tensor[arguments.batch_size :] for tensor in data)))
        batch = Batch(*(tensor[: arguments.batch_size] for tensor in data))
        for attack_name in arguments.attacks:
            contenders = _build_contenders(attack_name, model, workload.eps, device)
            row = {
                "model": model_name,
                "attack": _format_attack_label(attack_name),
                "batch_size": arguments.batch_size,
                "eps": workload.eps,
            }
            row |= _compare_contenders(contenders, model, batch, arguments.rounds)
            print(row, flush=True)
            _save_row(result_file, row, device)


if __name__ == "__main__":
    main()
