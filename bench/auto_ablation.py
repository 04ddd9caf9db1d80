"""One change at a time at equal FLOPs, under the screen on held-out images: `python -m bench.auto_ablation DATA`."""

import argparse
import tempfile
from dataclasses import fields
from typing import Any

import torch
from torch import nn

import fastadv
from bench.auto_variants import AutoVariant, NetworkVariant, ResidualVariant
from bench.results import Record, add_result_row
from bench.timing import DEVICE
from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.runner import AttackRunner
from fastadv.attacks.screen import run_screen
from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.data.dataset import ImageDataset
from fastadv.data.sources import load_splits
from fastadv.device import get_amp_dtype
from fastadv.instrumentation.model_analysis import count_forward_flops
from fastadv.instrumentation.module_state import get_module_device
from fastadv.metrics import compute_fraction

TRAINING_FLOPS = {"mnist": 3e12, "fashion-mnist": 3e12, "cifar10": 2e14}
_HELD_OUT_COUNT = 4000
_SCREEN_BATCH_SIZES = {"cpu": 256, "cuda": 4000}
_SCHEDULE = {"optimizer": "muon", "lr": 0.012, "schedule": "one-cycle", "batch_size": 256, "eps_warmup": 0.1}
BASELINES: dict[str, dict[str, Any]] = {
    "mnist": {"input_curve": "contrast", "overshoot": 1.2, "reach": 2.5, "weight_decay": 0.1, "crop_padding": 1},
    "fashion-mnist": {"overshoot": 1.15},
    "cifar10": {"steps": 1, "reach": 1.5},
}


def _list_grayscale_variants() -> dict[str, dict[str, Any]]:
    deep_convolutions = ((16, 4, 2, 1), (32, 4, 2, 1), (32, 3, 1, 1), (64, 3, 2, 0))
    return {
        "The foreground input curve": {"input_curve": "foreground"},
        "BatchNorm": {"batch_norm": True},
        "Deeper and narrower": {"convolutions": deep_convolutions, "hidden_width": 128},
        "Wider": {"convolutions": ((32, 4, 2, 1), (64, 4, 2, 1), (128, 3, 2, 0))},
    }


def _list_color_variants() -> dict[str, dict[str, Any]]:
    return {
        "Deeper and narrower": {"widths": (48, 96, 192), "depths": (1, 2, 2)},
        "Wider": {"widths": (96, 192, 384)},
        "A stem that keeps the resolution": {"halves_image": False},
        "Two attack steps": {"steps": 2, "reach": 2.0},
        "Weight decay 0.1": {"weight_decay": 0.1},
        "Shifts of 1 pixel in place of 4": {"crop_padding": 1},
    }


def list_variants(data: str) -> dict[str, dict[str, Any]]:
    """Return the options that each row changes, by its label."""
    reused_perturbation = {"reuse_perturbation": True, "steps": 1, "reach": 1.5 if data == "mnist" else 1.0}
    return {
        "Baseline": {},
        "One step from the previous perturbation": reused_perturbation,
        "Generalized cross-entropy, q 0.7, smoothing 0.1": {"loss_exponent": 0.7, "label_smoothing": 0.1},
        "Margin loss in the attack": {"attack_loss": "margin"},
        "Consistency with the attack's start": {"consistency": 2.0},
        "Self-distillation from an EMA": {"distillation": 0.5},
        "EMA over a twentieth of the run": {"averaging": 0.05},
        "Ramp of eps over the whole run": {"eps_warmup": 1.0},
        "Training against 1.3 eps": {"overshoot": 1.3},
        "Five steps in the last quarter": {"late_steps": 5},
        "Batch 512": {"batch_size": 512},
        "SiLU": {"activation": nn.SiLU},
        **(_list_color_variants() if data == "cifar10" else _list_grayscale_variants()),
    }


def _pop_fields(options: dict[str, Any], dataclass_type: type) -> dict[str, Any]:
    return {field.name: options.pop(field.name) for field in fields(dataclass_type) if field.name in options}


def score_with_screen(model: nn.Module, dataset: ImageDataset, eps: float) -> Record:
    device = get_module_device(model)
    batch = dataset.to_batch(device)
    execution = ExecutionConfig(get_amp_dtype(device), Rewrite.ALL & ~Rewrite.FUSE_KERNELS, trace=True)
    flops_per_sample = count_forward_flops(model, batch.images[:2])
    batch_size = _SCREEN_BATCH_SIZES[device.type]
    runner = AttackRunner(model, execution, "linf", device, batch_size, flops_per_sample=flops_per_sample)
    correct = ~is_misclassified(runner.compute_logits(batch.images), batch.labels)
    robust = correct & run_screen(runner, batch, eps, active_mask=correct).worst_case.robust
    return {"clean": compute_fraction(correct), "screen": compute_fraction(robust)}


def split_held_out(dataset: ImageDataset) -> tuple[ImageDataset, ImageDataset]:
    """Return the images to train on, and those to tune on."""
    order = dataset.compute_stratified_order(0)
    return dataset[order[_HELD_OUT_COUNT:]], dataset[order[:_HELD_OUT_COUNT]]


def measure_variant(preset: str, dataset: ImageDataset, changes: dict[str, Any], flops: float) -> Record:
    """Train on all but the held-out images of `dataset`, for the steps that `flops` cover."""
    train_set, held_out = split_held_out(dataset)
    options = _SCHEDULE | {"label_smoothing": 0.3} | BASELINES[preset] | changes
    torch.manual_seed(0)
    network_type = ResidualVariant if preset == "cifar10" else NetworkVariant
    network = network_type(**_pop_fields(options, network_type)).build_network(dataset.shape, 10)
    options["parameter_count"] = sum(weight.numel() for weight in network.parameters())
    options["most_steps"] = options.get("steps", AutoVariant.steps)
    method = AutoVariant(**_pop_fields(options, AutoVariant))
    step_flops = count_forward_flops(network, torch.zeros(2, *dataset.shape)) * method.passes * options["batch_size"]
    options |= {"total_steps": int(flops / step_flops), "probes": 1, "compile": False, "amp": True}
    # A run scores its test split, which is not needed here.
    splits = {"train": train_set, "test": held_out[:16]}
    with tempfile.TemporaryDirectory() as run_directory:
        run = fastadv.train(method, model=network, data=splits, preset=preset, out=run_directory, **options)
        return score_with_screen(run.load(network).to(DEVICE), held_out, run.config["eps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=BASELINES)
    parser.add_argument("--file", help="a copy of the data set")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="rows whose label contains it")
    arguments = parser.parse_args()
    dataset = load_splits(arguments.file or arguments.data).train
    name = f"auto-ablation-{arguments.data}"
    for label, changes in list_variants(arguments.data).items():
        if any(text in label for text in arguments.only):
            row = measure_variant(arguments.data, dataset, changes, TRAINING_FLOPS[arguments.data])
            add_result_row(name, label, row, data=arguments.data)


if __name__ == "__main__":
    main()
