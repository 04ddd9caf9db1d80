"""The kernel launches, memory traffic and FLOPs of each operator on a GPU, counted from its arguments.

Each tensor counts once for each time that a kernel reads or writes it, as if there were no cache.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_NO_LAUNCH = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "section"}
_SHAPE_ONLY_INPUTS = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros", "fill_", "zero_"}
_GATHERS = {"assemble_batch", "gather", "index", "index_select"}
_FUSED_CONVOLUTIONS = {"convolution", "input_gradient", "stem_gradient"}
_LAUNCH_COUNTS = {
    "batch_norm": 2,
    "batch_norm_backward": 2,
    "native_batch_norm_backward": 2,
    "max_pool2d_with_indices_backward": 2,
    "nll_loss_backward": 2,
}
"""A reduction and then an elementwise kernel, or a zero fill and then a scatter."""
_TENSORS_PER_LAUNCH = 36
"""The smallest limit among PyTorch's multi-tensor kernels that a step uses."""


class Cost(NamedTuple):
    operator: str
    launches: int
    bytes: int
    flops: int = 0
    """Counted for convolutions and matrix products only."""


def _count_bytes(values: Any) -> int:
    """An axis with stride 0 is broadcast, and takes no memory."""
    return sum(
        tensor.element_size() * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tree_leaves(values)
        if isinstance(tensor, Tensor)
    )


def _count_convolution_flops(output: Tensor, weight: Tensor) -> int:
    return 2 * output.numel() * weight.shape[1:].numel()


def _count_library_convolution(name: str, args: tuple[Any, ...], result: Any) -> Iterator[Cost]:
    """cuDNN has a kernel for each gradient, and PyTorch handles the bias with another."""
    if name == "convolution":
        images, weight, bias = args[:3]
        yield Cost(name, 1, _count_bytes([images, weight, result]), _count_convolution_flops(result, weight))
        if bias is not None:
            yield Cost("convolution bias", 1, _count_bytes([result, bias, result]))
        return
    gradient, images, weight = args[:3]
    *output_mask, has_bias_gradient = args[-1]
    for is_computed in output_mask:
        if is_computed:
            yield Cost(name, 1, _count_bytes([gradient, images, weight]), _count_convolution_flops(gradient, weight))
    if has_bias_gradient:
        yield Cost("convolution bias", 1, _count_bytes(gradient))


def _count_bytes_read(name: str, args: tuple[Any, ...], result: Any) -> int:
    if name in _SHAPE_ONLY_INPUTS:
        return 0
    if name in _GATHERS:
        return result.numel() * args[0].element_size() + _count_bytes(args[1:])
    if name == "copy_":
        return _count_bytes(args[1])
    if name == "max_pool2d_with_indices_backward":
        return _count_bytes([args[0], args[-1], result])  # The result stands for its zero fill.
    if name == "batch_norm" or (name == "native_batch_norm" and args[5]):
        return _count_bytes([args, args[0]])
    if name in ("batch_norm_backward", "native_batch_norm_backward"):
        return _count_bytes([args, args[:2]])
    return _count_bytes(args)


def _count_bytes_written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if result is not None:
        return _count_bytes(result)
    # A fused optimizer stores gradients only to unscale them.
    skipped = "grads" if kwargs.get("grad_scale") is None else None
    pairs = zip(operator._schema.arguments, args, strict=False)
    return _count_bytes([value for p, value in pairs if p.alias_info and p.alias_info.is_write and p.name != skipped])


def count_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Cost]:
    name = operator.overloadpacket.__name__
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_view or name in _NO_LAUNCH or operator.namespace == "prim":
        return
    is_own_kernel = operator.namespace == "fastadv"
    if not is_own_kernel and name in ("convolution", "convolution_backward"):
        yield from _count_library_convolution(name, args, result)
        return
    launches = _LAUNCH_COUNTS.get(name, 1)
    if name == "native_batch_norm":
        launches = 3 if args[5] else 2
    elif name.startswith(("_foreach", "_fused")):
        launches = math.ceil(len(args[0]) / _TENSORS_PER_LAUNCH)
    flops = 0
    if is_own_kernel and name == "convolution":
        pooled_pixels = 4 if args[4] else 1
        flops = pooled_pixels * _count_convolution_flops(result[0], args[1])
    elif is_own_kernel and name in _FUSED_CONVOLUTIONS:
        flops = _count_convolution_flops(*args[:2])
    elif name == "classifier_head":
        flops = 4 * len(args[0]) * args[1].numel()
    elif operator.overloadpacket in flop_registry:
        flops = flop_registry[operator.overloadpacket](*args, **kwargs, out_val=result)
    if name == "max_pool_backward" and not args[0].is_contiguous(memory_format=torch.channels_last):
        yield Cost("clone", 1, 2 * _count_bytes(args[0]))
    byte_count = _count_bytes_read(name, args, result) + _count_bytes_written(operator, args, kwargs, result)
    yield Cost(f"fastadv::{name}" if is_own_kernel else name, launches, byte_count, flops)
