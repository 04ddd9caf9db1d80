"""How closely a simulated FP8 attack follows fp32 on a trained run: `python -m bench.fp8_fidelity RUN`."""

import argparse
import json

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

import fastadv
from fastadv.attacks.inner_maximization import run_pgd
from fastadv.attacks.threat_model import ThreatModel
from fastadv.benchmarking.estimate import GPU_REWRITES
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.fusion.fp8 import allow_fp8_attack
from fastadv.console import log_info
from fastadv.data.dataset import Batch
from fastadv.data.sources import load_splits
from fastadv.rng import CounterRng
from fastadv.run_directory import Run
from fastadv.runtime.classifier import Classifier
from fastadv.runtime.program import build_program
from fastadv_kernels.rng import make_key


def run_attack(module: nn.Module, batch: Batch, eps: float, steps: int, *, fp8: bool) -> list[Tensor]:
    """Return the input gradient at the clean images, and PGD's last iterate."""
    device = batch.images.device
    key = make_key(0, device)
    radius = torch.tensor(eps, device=device)
    execution = ExecutionConfig(rewrites=GPU_REWRITES, trace=True)
    model = Classifier(module, execution, CounterRng(key))

    def compute_gradient(images: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return images, model.input_gradient(images, batch.labels)

    def attack() -> list[Tensor]:
        model.rng.reset(key)
        # FP8 applies only inside a loop.
        _, gradient = model.repeat(2, compute_gradient, batch.images, batch.images)
        return [gradient, run_pgd(model, batch, ThreatModel("linf", radius, model.rng), steps).images]

    with allow_fp8_attack(enabled=fp8, log_message=log_info):
        program = build_program(attack, execution, [], device)
    return list(program())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    run = Run.open(arguments.run_directory)
    module = fastadv.load(run).cpu().eval()
    test_set = load_splits(run.config["data"]).test
    assert test_set is not None
    batch = test_set[: arguments.limit].to_batch()
    results = {}
    gradients = []
    for name in ("fp32", "fp8"):
        gradient, adversarial = run_attack(module, batch, run.config["eps"], arguments.steps, fp8=name == "fp8")
        gradients.append(gradient.flatten(1).double())
        logits = module(adversarial)
        results[f"{name}_pgd_loss"] = cross_entropy(logits, batch.labels).item()
        results[f"{name}_pgd_accuracy"] = (logits.argmax(1) == batch.labels).float().mean().item()
    cosines = cosine_similarity(gradients[0], gradients[1], eps=1e-300)
    results["clean_loss"] = cross_entropy(module(batch.images), batch.labels).item()
    results["mean_cosine"] = cosines.mean().item()
    results["min_cosine"] = cosines.min().item()
    results["sign_agreement"] = (gradients[0].sign() == gradients[1].sign()).float().mean().item()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
