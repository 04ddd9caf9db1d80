"""Other libraries' evaluations of a run's model, as their users write them."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastadv
from bench.timing import DEVICE
from fastadv.data.sources import load_splits

Attack = Callable[[Tensor, Tensor], Tensor]
_BATCH_SIZE = 128


class Score(NamedTuple):
    robust_accuracy: float
    seconds: float
    robust: tuple[bool, ...] = ()
    """For each image."""


def _apply_in_batches(attack: Attack) -> Attack:
    def attack_all(images: Tensor, labels: Tensor) -> Tensor:
        return torch.cat(list(map(attack, images.split(_BATCH_SIZE), labels.split(_BATCH_SIZE))))

    return attack_all


def build_torchattacks_pgd(model: nn.Module, eps: float) -> Attack:
    import torchattacks

    return _apply_in_batches(torchattacks.PGD(model, eps, eps / 10, 40))


def build_foolbox_pgd(model: nn.Module, eps: float) -> Attack:
    import foolbox

    foolbox_model = foolbox.PyTorchModel(model, (0, 1), device=next(model.parameters()).device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.1, steps=40)
    return _apply_in_batches(lambda images, labels: attack(foolbox_model, images, labels, epsilons=eps)[1])


def build_autoattack(model: nn.Module, eps: float) -> Attack:
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, eps=eps, seed=0, device=next(model.parameters()).device)
    return lambda images, labels: attack.run_standard_evaluation(images, labels)[0]


@torch.no_grad()
def _predict_classes(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(_BATCH_SIZE)])


def score_baseline(
    build_attack: Callable[[nn.Module, float], Attack],
    run: fastadv.Run,
    model_name: str | None,
    indices: Sequence[int],
    eps: float,
    device: str = DEVICE,
) -> Score:
    """Attack the test images at `indices`. `model_name` is for a run on user code."""
    model = fastadv.load(run, model=model_name).to(device)
    images, labels = load_splits(run.config["data"]).test[torch.tensor(indices)].to_batch(device)
    attack = build_attack(model, eps)
    start_time = time.perf_counter()
    adversarial = attack(images, labels)
    robust = (_predict_classes(model, images) == labels) & (_predict_classes(model, adversarial) == labels)
    return Score(robust.sum().item() / len(labels), time.perf_counter() - start_time, tuple(robust.tolist()))
