"""Device selection, hardware capabilities, and the backend settings that suit them."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fastadv.console import log_info
from fastadv.errors import InputError, require
from fastadv_kernels.dispatch import can_use_triton

TYPICAL_FLOP_RATE = {"cpu": 1.25e11, "cuda": 1e14}
"""FLOP/s, for converting a time limit to a FLOP count where a decision must not depend on a timing."""
_CPU_COMPILE_FLOPS_PER_TENSOR = 2.5e12
"""The FLOP count above which compiling is amortized on a CPU. Compile time grows with the layer count."""
_GPU_COMPILE_FLOPS = 1e17
"""An estimate: about ten minutes on an H100, where compiling saves a sixth of a fused LeNet+ step at most."""
_GPU_UNFUSED_COMPILE_FLOPS = 2e15
"""For a model with `_UNFUSED_LAYERS`. An estimate: it is memory-bound, so a FLOP takes longer and fusion saves more."""
_UNFUSED_LAYERS = (torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.RMSNorm)
"""The fused kernels do not cover these layers, which transformers and ConvNeXts have."""


def select_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    require(device.type in ("cpu", "cuda"), f"The device {name!r} is not supported. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    device_count = torch.cuda.device_count()
    require(
        (device.index or 0) < device_count,
        f"--device {name}: PyTorch sees {device_count} CUDA device(s). Try --device cpu.",
    )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def get_amp_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest precision that `device` supports natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(features.get(name) for name in ("avx512_bf16", "amx_bf16")) else torch.float32


def select_dtype(device: torch.device, amp: bool) -> torch.dtype:
    dtype = get_amp_dtype(device) if amp else torch.float32
    if amp and dtype == torch.float32:
        log_info("This CPU has no native bf16, so --amp stays in fp32.")
    return dtype


def can_compile(device: torch.device) -> bool:
    return can_use_triton(device) if device.type == "cuda" else shutil.which(os.environ.get("CXX", "g++")) is not None


def should_compile(device: torch.device, flops: float, model: torch.nn.Module) -> bool:
    """Decide from the FLOP count, and not from a timing, so that the same config always gives the same run."""
    if device.type != "cuda":
        threshold = _CPU_COMPILE_FLOPS_PER_TENSOR * max(1, len(list(model.parameters())))
    elif any(isinstance(layer, _UNFUSED_LAYERS) for layer in model.modules()):
        threshold = _GPU_UNFUSED_COMPILE_FLOPS
    else:
        threshold = _GPU_COMPILE_FLOPS
    return flops >= threshold and can_compile(device)


def measure_call_seconds(function: Callable[[], object], call_count: int, device: torch.device | str) -> float:
    synchronize = getattr(torch, torch.device(device).type).synchronize
    synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / call_count


def measure_matmul_flop_rate(device: torch.device, dtype: torch.dtype | None = None) -> float:
    """Return the best FLOP/s of a large matrix product over five trials. `dtype` defaults to that of --amp."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(dtype or get_amp_dtype(device))
    return 2 * size**3 / min(measure_call_seconds(lambda: matrix @ matrix, 2, device) for _ in range(5))


@contextmanager
def _override_attribute(target: Any, name: str, value: object) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


@contextmanager
def enable_autotuning(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        yield
    else:
        with torch.cuda.device(device), _override_attribute(torch.backends.cudnn, "benchmark", True):
            yield


@contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """For shapes that occur too rarely to amortize cuDNN's algorithm search."""
    with _override_attribute(torch.backends.cudnn, "benchmark", False):
        yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """cuDNN rounds fp32 convolutions to TF32 by default, and a caller may have enabled that for any product."""
    backends: Any = torch.backends
    operators = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv]
    operators.append(backends.mkldnn.matmul)
    with ExitStack() as stack, disable_cudnn_benchmark():
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # `cudnn.flags()` in a model raises unless this legacy flag agrees. It is unreadable if they already disagree.
        with suppress(RuntimeError):
            stack.enter_context(_override_attribute(backends.cudnn, "allow_tf32", False))
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


def describe_device(name: str | None) -> str:
    device = select_device(name)
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return f"{hardware}, torch {torch.__version__}"
