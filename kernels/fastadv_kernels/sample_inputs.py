"""Example calls of every kernel, shared by `fastadv doctor`, the ahead-of-time build, the tests and the benchmarks."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fastadv_kernels import assemble_batch, dropout_masks, l2_random_init, l2_step, linf_random_init, linf_step
from fastadv_kernels.dispatch import Kernel

TOLERANCE = 2e-6
"""A few fp32 roundings of a pixel."""


@dataclass(frozen=True)
class KernelCase:
    kernel: Kernel[..., Any]
    variant: str
    arguments: tuple[Any, ...]
    tolerance: float = TOLERANCE

    @property
    def name(self) -> str:
        return f"{self.kernel.name}-{self.variant}"

    def _run(self, function: Callable[..., Any]) -> list[torch.Tensor]:
        """The outputs of `function`, and its tensor arguments, which it may update."""
        arguments = copy.deepcopy(self.arguments)
        outputs = function(*arguments)
        if isinstance(outputs, torch.Tensor):
            outputs = [outputs]
        tensors = [value for value in (*outputs, *arguments) if isinstance(value, torch.Tensor)]
        return [tensor.double() for tensor in tensors if tensor.numel()]

    def error(self) -> float:
        """The largest difference between the Triton kernel and its reference, relative for outputs that exceed 1."""
        pairs = zip(self._run(self.kernel.operator), self._run(self.kernel.reference), strict=True)
        errors = [(actual - expected).abs().max() / expected.abs().max().clamp(min=1) for actual, expected in pairs]
        return torch.stack(errors).max().item()


def generate_cases(shape: tuple[int, int, int, int], device: torch.device | str = "cpu") -> Iterator[KernelCase]:
    """Every kernel on a batch of this NCHW shape, in both layouts and with every dtype that it takes."""
    rows, channels, height, width = shape
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=generator).to(device)

    key = torch.tensor([2**32 - 5, 17, 3, 64], device=device)
    radius = torch.tensor(0.1, device=device)
    for name, layout in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last)):
        origin = sample_uniform(*shape).to(memory_format=layout)
        current = (origin + 0.2 * (sample_uniform(*shape) - 0.5)).clamp(0, 1)
        for kernel in (linf_random_init, l2_random_init):
            yield KernelCase(kernel, name, (origin, radius, key, 2))
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            gradient = (sample_uniform(*shape) - 0.5).to(dtype, memory_format=layout)
            step_size = radius / 4 if dtype == torch.float32 else sample_uniform(rows) / 10
            for step_kernel in (linf_step, l2_step):
                yield KernelCase(
                    step_kernel, f"{name}-{str(dtype)[6:]}", (current, gradient, origin, step_size, radius)
                )

    yield KernelCase(dropout_masks, "half", (torch.tensor(0.5, device=device), key, 1, rows, channels * height * width))

    pixels = sample_uniform(2 * rows, height, width, channels)
    indices = (sample_uniform(rows) * len(pixels)).long()
    for name, images in (("uint8", (pixels * 256).byte()), ("float32", pixels)):
        yield KernelCase(assemble_batch, f"{name}-plain", (images, indices, key, 0, 0, False))
        yield KernelCase(assemble_batch, f"{name}-augmented", (images, indices, key, 0, 4, True))
