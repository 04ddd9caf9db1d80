"""Fails a CI job unless a model is shown to be robust enough.

    python examples/audit.py model.onnx photos/test --eps 4/255 --min-robust-accuracy 0.4

It is stricter than `fastadv eval --min-robust-accuracy`: the whole 95% interval must clear the threshold, so a test
set that is too small fails too.
"""

import argparse
import sys
from pathlib import Path

import fastadv


def main() -> int:
    parser = argparse.ArgumentParser(description="Fail unless a model is shown to be robust enough.")
    parser.add_argument("model", help="a run directory, FILE.onnx, FILE.pt2 or hf:NAME")
    parser.add_argument("data", help="held-out images, in any form that --data takes")
    parser.add_argument("--eps", required=True, help="the Linf bound, such as 4/255")
    parser.add_argument("--min-robust-accuracy", type=float, required=True)
    parser.add_argument("--class-map", help="NAME=INDEX pairs, if the model has other classes than the data")
    arguments = parser.parse_args()

    options = {"data": arguments.data, "eps": arguments.eps, "norm": "linf", "class_map": arguments.class_map}
    if Path(arguments.model).is_dir():
        result = fastadv.evaluate(arguments.model, **options)
    else:
        result = fastadv.evaluate(model=arguments.model, **options)

    lower_bound, upper_bound = result.robust_interval
    print(f"{result.n} images, {result.suite} suite, Linf eps {arguments.eps}: {result.clean_accuracy:.1%} clean")
    print(f"{result.robust_accuracy:.1%} robust (95% interval {lower_bound:.1%} to {upper_bound:.1%})")
    if result.verdict != "sound":
        print(f"FAILED: the verdict is {result.verdict}. {result.reason}")
        return 1
    if lower_bound < arguments.min_robust_accuracy:
        print(f"FAILED: the interval starts below {arguments.min_robust_accuracy:.1%}.")
        return 1
    print("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
