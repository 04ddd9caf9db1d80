"""Example calls of every layer kernel, for `fastadv doctor`, the ahead-of-time build, the tests and the benchmarks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastadv_kernels.batch_norm import batch_norm, batch_norm_backward
from fastadv_kernels.cast_tensors import cast_tensors
from fastadv_kernels.classifier_head import classifier_head
from fastadv_kernels.convolution import convolution
from fastadv_kernels.epilogue import epilogue
from fastadv_kernels.fixed_batch_norm import fixed_batch_norm
from fastadv_kernels.fp8_convolution import fp8_convolution, list_fp8_tiles
from fastadv_kernels.implicit_gemm import list_tiles
from fastadv_kernels.input_gradient import input_gradient
from fastadv_kernels.layout import to_nhwc
from fastadv_kernels.max_pool import max_pool, max_pool_backward
from fastadv_kernels.quantize import quantize
from fastadv_kernels.sample_inputs import KernelCase
from fastadv_kernels.stem_gradient import MAX_CHANNELS, list_stem_tiles, stem_gradient

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""Two roundings in half precision, and the order of a long sum in fp32."""


class Layer(NamedTuple):
    """A convolution on inputs of NCHW `shape`."""

    shape: tuple[int, int, int, int]
    out_channels: int
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1
    activation: str = "relu"

    @property
    def output_shape(self) -> list[int]:
        size = [(side + 2 * self.padding - self.kernel_size) // self.stride + 1 for side in self.shape[2:]]
        return [self.shape[0], self.out_channels, *size]

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.shape[1], self.kernel_size, self.kernel_size


class _Sampler:
    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self._dtype = dtype
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def sample_normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = (scale * torch.randn(shape, generator=self._generator)).to(self._device, self._dtype)
        return to_nhwc(values) if len(shape) == 4 else values

    def sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._device)

    def sample_epilogue(self, shape: list[int], activation: str, *, backward: bool = False) -> tuple[Any, ...]:
        addend = self.sample_normal(*shape)
        mask = self.sample_normal(*shape[:2], 1, 1)
        if backward:
            return None, addend, mask, self.sample_normal(*shape), activation, False
        return self.sample_normal(shape[1]), addend, mask, None, activation, activation != "relu"


def generate_layer_cases(layer: Layer, dtype: torch.dtype, device: torch.device | str = "cpu") -> Iterator[KernelCase]:
    """Each kernel that could run on `layer` or on its output, with each tile that selection would try."""
    sampler = _Sampler(dtype, device)
    sample_count, in_channels = layer.shape[:2]
    shape = layer.output_shape
    pooled_shape = [*shape[:2], *(side // 2 for side in shape[2:])]
    tap_count = layer.kernel_size**2
    weight_shape = layer.weight_shape
    weight = sampler.sample_normal(*weight_shape, scale=(tap_count * in_channels) ** -0.5)
    geometry = weight, layer.stride, [layer.padding] * 2
    images = sampler.sample_normal(*layer.shape)
    features = sampler.sample_normal(*shape)
    forward = sampler.sample_epilogue(shape, layer.activation)
    pooled_forward = sampler.sample_epilogue(pooled_shape, layer.activation)

    def make_case(kernel: Any, variant: object, *arguments: Any) -> KernelCase:
        return KernelCase(kernel, str(variant), arguments, _TOLERANCES[dtype])

    for index, tile in enumerate(list_tiles(layer.out_channels, tap_count * in_channels, dtype.itemsize)):
        yield make_case(convolution, index, images, *geometry, False, list(tile), *forward)
        # Small integers make every sum exact, so that the indices cannot depend on rounding.
        exact = images.round(), weight.sign(), *geometry[1:]
        yield make_case(convolution, f"pooled-{index}", *exact, True, list(tile), *pooled_forward)
    if in_channels > MAX_CHANNELS:
        backward = sampler.sample_epilogue(list(layer.shape), layer.activation, backward=True)
        for index, tile in enumerate(list_tiles(in_channels, tap_count * layer.out_channels, dtype.itemsize)):
            yield make_case(input_gradient, index, features, *geometry, list(layer.shape), list(tile), *backward)
    else:
        origin = sampler.sample_uniform(*layer.shape)
        step = [to_nhwc(origin * 0.9), origin, sampler.sample_uniform(sample_count) / 4, origin.new_tensor(0.2)]
        divisor = sampler.sample_uniform(in_channels, 1, 1) - 0.5
        for index, tile in enumerate(list_stem_tiles(dtype.itemsize)):
            options = *geometry[1:], list(layer.shape), list(tile)
            yield make_case(stem_gradient, index, features, weight, *options, None, [])
            yield make_case(stem_gradient, f"step-{index}", features.round(), weight.sign(), *options, divisor, step)

    yield make_case(epilogue, "forward", features, *forward)
    yield make_case(epilogue, "backward", features, *sampler.sample_epilogue(shape, layer.activation, backward=True))
    for window, padding in ((2, 0), (3, 1)):
        arguments: tuple[Any, ...] = features, window, 2, padding, pooled_shape[2:], *pooled_forward
        yield make_case(max_pool, window, *arguments)
        indices = max_pool.reference(*arguments)[-1]
        gradient = sampler.sample_normal(*pooled_shape)
        yield make_case(max_pool_backward, window, gradient, indices, window, 2, padding, shape)

    scale, mean, variance = (sampler.sample_uniform(layer.out_channels) + 0.5 for _ in range(3))
    yield make_case(batch_norm, "forward", features + 3, scale, mean, variance, 0.1, 1e-5, *forward)
    yield make_case(batch_norm_backward, "backward", sampler.sample_normal(*shape), features, scale, mean, variance)
    yield make_case(fixed_batch_norm, "forward", features, scale, mean, variance, 0.1, *forward)

    weights = [sampler.sample_uniform(*weight_shape), sampler.sample_uniform(3, 5, *weight_shape[2:])]
    yield make_case(cast_tensors, "weights", weights, [scale, sampler.sample_uniform(3)], dtype, True)
    yield make_case(cast_tensors, "gradients", [weight, -weight], [], torch.float32, False)

    dense = sampler.sample_uniform(10, layer.out_channels) - 0.5, sampler.sample_uniform(10)
    labels = (10 * sampler.sample_uniform(sample_count)).long()
    hidden = sampler.sample_normal(*shape[:2])
    yield make_case(classifier_head, layer.activation, hidden, *dense, labels, layer.activation == "relu")


def generate_fp8_cases(
    layer: Layer, dtype: torch.dtype, device: torch.device | str = "cpu", *, all_tiles: bool = False
) -> Iterator[KernelCase]:
    """The FP8 kernels on `layer` in both directions. With ReLU, every sum is exact, so that FP8 outputs are equal."""
    sampler = _Sampler(dtype, device)
    shapes = list(layer.shape), layer.output_shape
    weight = sampler.sample_normal(*layer.weight_shape)
    for direction, transposed in {"forward": False, "backward": True}.items():
        source_shape, shape = reversed(shapes) if transposed else shapes
        source = sampler.sample_normal(*source_shape)
        yield KernelCase(quantize, f"weight-{direction}", (weight, transposed), 0.0)
        yield KernelCase(quantize, f"source-{direction}", (source, False), 0.0)
        fp8_source, _ = quantize.reference(source.round(), False)
        fp8_weight, _ = quantize.reference(weight.sign(), transposed)
        sample_scales, column_scales = ((-6 * sampler.sample_uniform(size) - 2).round().exp2() for size in shape[:2])
        operands = fp8_source, sample_scales, fp8_weight, column_scales
        options = layer.stride, [layer.padding] * 2, transposed, shape, dtype
        epilogue_operands = sampler.sample_epilogue(shape, layer.activation, backward=transposed)
        tiles = list_fp8_tiles(shape[1], source_shape[1])
        for index, tile in enumerate(tiles if all_tiles else tiles[-1:]):
            arguments = *operands, *options, list(tile), *epilogue_operands
            yield KernelCase(fp8_convolution, f"{direction}-{index}", arguments, _TOLERANCES[dtype])
