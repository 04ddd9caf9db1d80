"""Where SADS's dropout belongs in a residual block: `python -m bench.dropout_placement --data cifar10.npz`.

Trains a ResNet-18 at an eighth of its width both ways, small enough for a CPU.
"""

import argparse
import json
import tempfile

import torch

import fastadv
from fastadv.models.resnet import build_residual_network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    for placement in ("branches", "all"):
        torch.manual_seed(0)
        model = build_residual_network(
            (3, 32, 32), 10, preactivation=False, stem=8, widths=(8, 16, 32, 64), depths=[2] * 4
        )
        with tempfile.TemporaryDirectory() as run_directory:
            run = fastadv.train(
                "sads",
                model=model,
                data=arguments.data,
                preset="cifar10",
                epochs=arguments.epochs,
                dropout_at=placement,
                out=run_directory,
            )
            result = fastadv.evaluate(run, model=model, attack="pgd", limit=1000)
            record = {"dropout_at": placement, "status": run.summary["status"], "clean": result.clean_accuracy}
            print(json.dumps(record | result.attacks), flush=True)


if __name__ == "__main__":
    main()
