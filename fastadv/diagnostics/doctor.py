"""Runs each kernel and each execution config on one device against the reference."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.console import console
from fastadv.data.dataset import ImageDataset
from fastadv.data.loaders.factory import has_dali
from fastadv.device import can_compile, disable_tf32, enable_autotuning, get_amp_dtype, select_device
from fastadv.diagnostics import loader_parity
from fastadv.diagnostics.graph_parity import measure_replay_error
from fastadv.errors import summarize_error
from fastadv.instrumentation.dropout import DropoutPlan
from fastadv.models.convnets import build_lenet_plus
from fastadv.models.resnet import build_residual_network
from fastadv.runtime.parity_check import ParityChecker
from fastadv_kernels.dispatch import HAS_TRITON, can_use_triton
from fastadv_kernels.layer_cases import Layer, generate_fp8_cases, generate_layer_cases
from fastadv_kernels.quantize import supports_fp8
from fastadv_kernels.sample_inputs import TOLERANCE, KernelCase, generate_cases

Check = Callable[[], tuple[bool, str]]
_LAYERS = (Layer((2, 3, 6, 7), 8), Layer((2, 16, 7, 6), 24, stride=2, activation="silu"))
_FP8_LAYER = Layer((2, 32, 5, 4), 32)


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "FAILED", "skipped"]
    detail: str


def _check_kernel(cases: list[KernelCase], location: str) -> tuple[bool, str]:
    with disable_tf32():
        errors = torch.tensor([case.error() for case in cases])
    passed = bool((errors <= torch.tensor([case.tolerance for case in cases])).all())
    return passed, f"largest error {errors.max():.1e}, {location}"


def _check_gradients(
    model: torch.nn.Module, data: ImageDataset, execution: ExecutionConfig, device: torch.device
) -> tuple[bool, str]:
    images, labels = data[:32].to_batch(device)
    checker = ParityChecker(model, images, labels, training=True, dropout=DropoutPlan(model, images, "branches"))
    parity = checker.check_execution(execution)
    return parity.passed, f"cosine {parity.cosine:.5f} ({parity.quantity})"


def _check_replay(
    model: torch.nn.Module, data: ImageDataset, execution: ExecutionConfig, device: torch.device
) -> tuple[bool, str]:
    input_error, update_error = measure_replay_error(model, data, execution, device)
    tolerance = 0.02 if execution.dtype == torch.float32 else 0.25
    passed = input_error <= TOLERANCE and update_error <= tolerance
    return passed, f"input error {input_error:.1e}, update error {update_error:.1e}"


def _check_dali(device: torch.device) -> tuple[bool, str]:
    difference = loader_parity.measure_loader_difference(device)
    return difference <= loader_parity.TOLERANCE, f"largest mean error of an image: {difference:.2f} levels"


def _generate_kernel_checks(device: torch.device) -> Iterator[tuple[str, Check | str]]:
    on_gpu = device.type == "cuda"
    cases = [*generate_cases((3, 3, 19, 23), device), *generate_cases((2, 1, 28, 28), device)]
    # Triton's interpreter has no bf16 matrix product.
    dtype = get_amp_dtype(device) if on_gpu else torch.float32
    for layer in _LAYERS:
        cases += generate_layer_cases(layer, dtype, device)
    if not on_gpu or supports_fp8(torch.cuda.get_device_capability(device)):
        cases += generate_fp8_cases(_FP8_LAYER, dtype, device)
    else:
        yield "FP8 kernels", "they need compute capability 8.9"
    cases.sort(key=lambda case: case.kernel.name)
    location = "on the GPU" if on_gpu else "in Triton's interpreter"
    for name, kernel_cases in itertools.groupby(cases, lambda case: case.kernel.name):
        check: Check | str = partial(_check_kernel, list(kernel_cases), location)
        if not HAS_TRITON:
            check = "Triton is not installed, so PyTorch's operators are used"
        elif on_gpu and not can_use_triton(device):
            check = "Triton needs a C compiler and Python's headers, so PyTorch's operators are used"
        yield f"kernel {name}", check


def _generate_checks(device: torch.device, include_compile: bool) -> Iterator[tuple[str, Check | str]]:
    """Yield each check's name with its function, or with the reason why it is skipped on `device`."""
    on_gpu = device.type == "cuda"
    yield from _generate_kernel_checks(device)

    dali_check: Check | str = "DALI is not installed"
    if has_dali():
        dali_check = partial(_check_dali, device)
    yield "DALI against the torch loader", dali_check

    torch.manual_seed(0)
    shape = (1, 28, 28)
    data = ImageDataset(torch.randint(256, (128, 28, 28, 1), dtype=torch.uint8), torch.randint(10, (128,)))
    lenet = build_lenet_plus(shape, 10).to(device)
    resnet = build_residual_network(shape, 10, preactivation=False, stem=16, widths=(16, 32), depths=(1, 1)).to(device)

    executions = [ExecutionConfig(rewrites=Rewrite.ALL), ExecutionConfig(rewrites=Rewrite.ALL, trace=True)]
    if get_amp_dtype(device) == torch.float32:
        yield "mixed precision", "this CPU has no native bf16"
    else:
        dtypes = dict.fromkeys([torch.float16, get_amp_dtype(device)] if on_gpu else [torch.bfloat16])
        executions += [replace(executions[1], dtype=dtype) for dtype in dtypes]
    if on_gpu:
        executions.append(replace(executions[-1], cuda_graph=True))
    else:
        yield "CUDA graph", "needs a CUDA device"
    if not include_compile:
        yield "torch.compile", "--no-compile"
    elif can_compile(device):
        executions.append(replace(executions[-1], compile=True))
    else:
        yield "torch.compile", "no compiler was found"
    for execution in executions:
        yield f"LeNet+ gradients: {execution}", partial(_check_gradients, lenet, data, execution, device)
        yield f"ResNet gradients: {execution}", partial(_check_gradients, resnet, data, execution, device)
        if execution.trace:
            yield f"schedules and noise: {execution}", partial(_check_replay, lenet, data, execution, device)


def run_checks(device_name: str | None = None, include_compile: bool = True) -> list[Finding]:
    device = select_device(device_name)
    findings = []
    with enable_autotuning(device), console.status("Checking") as status:
        for name, check in _generate_checks(device, include_compile):
            if isinstance(check, str):
                findings.append(Finding(name, "skipped", check))
                continue
            status.update(name)
            try:
                passed, detail = check()
            except Exception as error:  # An exception fails this check only; the remaining checks still run.
                passed = False
                detail = summarize_error(error)
            findings.append(Finding(name, "ok" if passed else "FAILED", detail))
    return findings
