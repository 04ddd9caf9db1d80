"""Each kernel as training calls it on this device. On a GPU, that is Triton, beside its compiled reference."""

import pytest
import torch

from bench.baselines import DEVICE
from fastadv.device import measure_call_seconds
from fastadv_kernels.sample_inputs import TOLERANCE, generate_cases

VARIANTS = ("nhwc", "nhwc-float32", "half", "uint8-augmented")


@pytest.fixture(scope="module")
def cifar_cases():
    return {case.kernel.name: case for case in generate_cases((128, 3, 32, 32), DEVICE) if case.variant in VARIANTS}


@pytest.mark.parametrize(
    "name", ["linf_random_init", "linf_step", "l2_random_init", "l2_step", "dropout_masks", "assemble_batch"]
)
def test_kernel(benchmark, publish, cifar_cases, name):
    case = cifar_cases[name]
    benchmark.group = "kernels, 128 x 3 x 32 x 32"
    benchmark.pedantic(
        measure_call_seconds, (lambda: case.kernel(*case.arguments), 1, DEVICE), rounds=50, warmup_rounds=2
    )
    # On a CPU the timed call is the reference, and the operator runs in Triton's interpreter.
    torch.testing.assert_close(
        case.kernel.operator(*case.arguments), case.kernel.reference(*case.arguments), atol=TOLERANCE, rtol=0
    )
    if DEVICE == "cuda":
        implementations = {"triton": case.kernel.launcher, "compiled reference": torch.compile(case.kernel.reference)}
        rounds = {
            key: [
                measure_call_seconds(lambda function=implementation: function(*case.arguments), 100, DEVICE)
                for _ in range(3)
            ]
            for key, implementation in implementations.items()
        }
        publish(f"kernel-{name}", {"kernel": name, "ms": {key: 1e3 * min(times) for key, times in rounds.items()}})
