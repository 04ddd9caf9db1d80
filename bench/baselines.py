"""One training step, as fastadv runs it and as the users of other libraries write it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.timing import DEVICE
from fastadv.benchmarking.workload import Workload, build_workload
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.device import enable_autotuning, get_amp_dtype
from fastadv.models.factory import build_model
from fastadv.training.presets import PRESETS
from fastadv.types import Shape

Step = Callable[[], Tensor]
_CLASS_COUNT = 10


@dataclass(frozen=True)
class Task:
    method: Literal["sads", "pgd"]
    model: str
    device: str = DEVICE
    batch_size: int = 128
    image_size: int | None = None
    """None: the data set's."""
    steps: int | None = None
    """PGD steps. None: the preset's."""

    @property
    def data(self) -> str:
        return "mnist" if self.model == "lenet-plus" else "cifar10"

    @property
    def eps(self) -> float:
        return NAMED_DATASETS[self.data].eps

    @property
    def attack_steps(self) -> int:
        if self.method == "sads":
            return 1
        return self.steps or PRESETS[self.data].methods["pgd"]["steps"]

    @property
    def step_size(self) -> float:
        return self.eps / min(self.attack_steps, 4)

    @property
    def shape(self) -> Shape:
        channels, default_size, _ = NAMED_DATASETS[self.data].shape
        size = self.image_size or default_size
        return channels, size, size

    def __str__(self) -> str:
        method = "sads" if self.method == "sads" else f"pgd-{self.attack_steps}"
        parts = [f"{method} on {self.model}"]
        if self.image_size:
            parts.append(f"{self.image_size} pixels")
        if self.batch_size != 128:
            parts.append(f"batch {self.batch_size}")
        return ", ".join(parts)


def build_fastadv_workload(task: Task, *, compile: bool | None = None, fp8_attack: bool = False) -> Workload:
    """Build the step of `fastadv train --amp`. `compile=None` follows the preset. SADS has its dropout on."""
    with enable_autotuning(torch.device(task.device)):
        workload = build_workload(
            task.method,
            task.data,
            model=task.model,
            batch_size=task.batch_size,
            image_size=task.image_size,
            steps=task.steps,
            device=task.device,
            amp=True,
            compile=compile,
            fp8_attack=fp8_attack,
        )
        workload.engine.prepare_step()
    return workload


def _insert_dropout(model: nn.Module) -> nn.Module:
    """Return a copy with dropout after the activations that fastadv selects in the built-in networks."""
    model = copy.deepcopy(model)
    dropout_class: type[nn.Module] = nn.Dropout2d
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Flatten):
            dropout_class = nn.Dropout
        if isinstance(layer, nn.ReLU):
            model.set_submodule(name, nn.Sequential(layer, dropout_class(0.5)))
    return model


class _Setup(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    images: Tensor
    labels: Tensor


def _build_setup(task: Task, *, tuned: bool = False) -> _Setup:
    torch.manual_seed(0)
    model = build_model(task.model, task.shape, _CLASS_COUNT)
    if task.method == "sads":
        model = _insert_dropout(model)
    memory_format = torch.channels_last if tuned else torch.contiguous_format
    model.to(task.device, memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=tuned or None)
    images = torch.rand(task.batch_size, *task.shape, device=task.device).to(memory_format=memory_format)
    labels = torch.randint(_CLASS_COUNT, (task.batch_size,), device=task.device)
    return _Setup(model, optimizer, images, labels)


def _update_weights(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def build_torchattacks_step(task: Task) -> Step:
    import torchattacks

    model, optimizer, images, labels = _build_setup(task)
    if task.method == "sads":
        attack = torchattacks.FGSM(model, task.eps)
        attack.set_model_training_mode(model_training=True, batchnorm_training=True, dropout_training=True)
    else:
        attack = torchattacks.PGD(model, task.eps, task.step_size, task.attack_steps)
    return lambda: _update_weights(optimizer, cross_entropy(model(attack(images, labels)), labels))


def build_art_step(task: Task) -> Step:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainer
    from art.estimators.classification import PyTorchClassifier

    model, optimizer, images, labels = _build_setup(task)
    device_type = "gpu" if task.device == "cuda" else "cpu"
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), task.shape, _CLASS_COUNT, optimizer, clip_values=(0, 1), device_type=device_type
    )
    attack = ProjectedGradientDescent(
        classifier,
        eps=task.eps,
        eps_step=task.step_size,
        max_iter=task.attack_steps,
        num_random_init=int(task.method == "pgd"),
        batch_size=task.batch_size,
        verbose=False,
    )
    trainer = AdversarialTrainer(classifier, attack, ratio=1.0)
    image_array = images.cpu().numpy()
    label_array = nn.functional.one_hot(labels, _CLASS_COUNT).cpu().numpy()

    def run_step() -> Tensor:
        trainer.fit(image_array, label_array, batch_size=task.batch_size, nb_epochs=1)
        return next(model.parameters()).detach().sum()

    return run_step


def build_tuned_step(task: Task, *, compile: bool) -> Step:
    """Hand-tuned PyTorch: native bf16, channels_last, data on the device, `autograd.grad` and fused SGD."""
    torch.backends.cudnn.benchmark = True
    model, optimizer, images, labels = _build_setup(task, tuned=True)
    use_bf16 = get_amp_dtype(images.device) == torch.bfloat16
    is_single_step = task.method == "sads"
    eps = task.eps
    step_size = task.step_size

    @torch.compile(disable=not compile)
    def compute_loss(inputs: Tensor) -> Tensor:
        with torch.autocast(task.device, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
            return cross_entropy(model(inputs), labels)

    @torch.compile(disable=not compile)
    def take_sign_step(adversarial: Tensor, gradient: Tensor) -> Tensor:
        stepped = adversarial + step_size * gradient.sign()
        return stepped.clamp(images - eps, images + eps).clamp(0, 1)

    def run_step() -> Tensor:
        # Frozen weights keep a compiled backward pass from computing their gradients in the attack.
        model.train(is_single_step).requires_grad_(False)
        adversarial = images
        if not is_single_step:
            adversarial = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(0, 1)
        for _ in range(task.attack_steps):
            inputs = adversarial.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(compute_loss(inputs), inputs)
            adversarial = take_sign_step(inputs.detach(), gradient)
        model.train().requires_grad_(True)
        return _update_weights(optimizer, compute_loss(adversarial))

    return run_step


def build_cuda_graph_step(task: Task) -> Step:
    """The strongest baseline: the compiled, tuned step as one CUDA graph. A CPU has no graph to capture."""
    run_step = build_tuned_step(task, compile=True)
    if task.device == "cpu":
        return run_step
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run_step()

    # The graph holds only addresses, so the closure that owns the model must outlive it.
    def replay_graph(_owner: Step = run_step) -> Tensor:
        graph.replay()
        return loss

    return replay_graph


BASELINES: dict[str, Callable[[Task], Step]] = {
    "tuned eager": partial(build_tuned_step, compile=False),
    "torchattacks": build_torchattacks_step,
    "art": build_art_step,
    "tuned compiled": partial(build_tuned_step, compile=True),
    "cuda graph": build_cuda_graph_step,
}


def build_baseline_step(name: str, task: Task) -> Step:
    """Build the step of `BASELINES[name]` and run it once."""
    step = BASELINES[name](task)
    if not step().isfinite():
        raise RuntimeError(f"The baseline {name!r} diverged on {task}, so its timing would be invalid.")
    return step
