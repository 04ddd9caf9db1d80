"""What each rewrite is worth on a CPU, by switching it off: `python -m bench.optimization_ablation`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from bench.results import RESULTS_DIRECTORY, Record, save_result
from bench.timing import measure_interleaved_ms
from fastadv.benchmarking.workload import build_workload
from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.device import get_amp_dtype, measure_call_seconds

_CPU = torch.device("cpu")
_ROUND_COUNT = 15
Step = Callable[[], object]


def build_pgd_step(execution: ExecutionConfig, **options: Any) -> Step:
    return build_workload("pgd", execution=execution, device="cpu", **options).engine.step


WORKLOADS: dict[str, Callable[[ExecutionConfig], Step]] = {
    "PGD-10 step, `lenet-plus`": functools.partial(build_pgd_step, data="mnist", steps=10),
    "PGD-2 step, MobileNetV3, 64 pixels, batch 32": functools.partial(
        build_pgd_step, data="cifar10", steps=2, model="timm:mobilenetv3_small_100", image_size=64, batch_size=32
    ),
    "PGD-7 step, `resnet18`, batch 8": functools.partial(
        build_pgd_step, data="cifar10", model="resnet18", batch_size=8
    ),
    "PGD-2 step, ViT-Tiny, 64 pixels, batch 32": functools.partial(
        build_pgd_step, data="cifar10", steps=2, model="timm:vit_tiny_patch16_224", image_size=64, batch_size=32
    ),
    "PGD-4 step, `slim`": functools.partial(build_pgd_step, data="mnist", model="slim", steps=4),
    "PGD-2 step, `resnet18`, batch 32": functools.partial(
        build_pgd_step, data="cifar10", model="resnet18", steps=2, batch_size=32
    ),
}
_LENET, _MOBILENET, _RESNET, _VIT, _SLIM, _RESNET_BATCH_32 = WORKLOADS
_BOTH_PRECISIONS = (torch.float32, torch.bfloat16)
CASES = [
    (Rewrite.HWCN_STEM, _LENET, _BOTH_PRECISIONS),
    (Rewrite.FFT_CONV, _LENET, _BOTH_PRECISIONS),
    (Rewrite.WINOGRAD, _RESNET_BATCH_32, (torch.float32,)),
    (Rewrite.DEPTHWISE_BACKWARD, _MOBILENET, (torch.bfloat16,)),
    (Rewrite.IM2COL_BACKWARD, _SLIM, (torch.float32,)),
    (Rewrite.ATTENTION_MATMUL, _VIT, (torch.bfloat16,)),
    (Rewrite.POOL_FIRST, _LENET, _BOTH_PRECISIONS),
    (Rewrite.FOLD_BATCH_NORM, _RESNET, _BOTH_PRECISIONS),
]


def measure_cases(dtype: torch.dtype) -> Iterator[Record]:
    baseline = ExecutionConfig(dtype, Rewrite.ALL, trace=True)
    for rewrite, workload, precisions in CASES:
        if dtype not in precisions:
            continue
        executions = {"with": baseline, "without": replace(baseline, rewrites=Rewrite.ALL & ~rewrite)}
        timers = {}
        for label, execution in executions.items():
            step = WORKLOADS[workload](execution)
            step()
            timers[label] = functools.partial(measure_call_seconds, step, 1, _CPU)
        row = {"optimization": f"`{rewrite.name}`", "workload": workload, "precision": baseline.precision_name}
        yield row | measure_interleaved_ms(timers, _ROUND_COUNT)


def main() -> None:
    native_dtypes = dict.fromkeys([torch.float32, get_amp_dtype(_CPU)])
    rows = [row for dtype in native_dtypes for row in measure_cases(dtype)]
    save_result(RESULTS_DIRECTORY / "cpu-optimization-ablation.json", {"rows": rows}, "cpu")


if __name__ == "__main__":
    main()
