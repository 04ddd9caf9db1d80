"""Applies the rewrites to one forward pass by intercepting its torch calls. The model is not modified."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastadv.compiler.execution_config import ExecutionConfig, Rewrite
from fastadv.instrumentation.call_graph import (
    RESHAPES,
    BatchNormOperands,
    CallId,
    CallInterceptor,
    get_batch_norm_operands,
    iterate_tensors,
)
from fastadv.instrumentation.dropout import apply_mask
from fastadv.rewrites.cpu import fft_conv, hwcn_ops
from fastadv.rewrites.cpu.attention import compute_attention
from fastadv.rewrites.geometry import MAX_STEM_CHANNELS, Pair, is_plain_convolution, parse_pooling_arguments, to_pair
from fastadv.rewrites.plan import MONOTONIC_ACTIVATIONS, RewritePlan

_MIN_HWCN_BATCH_SIZE = 32


class _DeferredCall(NamedTuple):
    """An elementwise call that runs after the pooling."""

    function: Callable[..., Tensor]
    operands: tuple[Any, ...]
    """The arguments after the first. Tensors are NCHW."""


def _fold_batch_norm(weight: Tensor, bias: Tensor | None, norm: BatchNormOperands) -> tuple[Tensor, Tensor]:
    gamma = 1 if norm.weight is None else norm.weight
    beta = 0 if norm.bias is None else norm.bias
    scale = (norm.running_var + norm.eps).rsqrt() * gamma
    centered_bias = (0 if bias is None else bias) - norm.running_mean
    return weight * scale.view(-1, 1, 1, 1), centered_bias * scale + beta


class RewriteInterceptor(CallInterceptor):
    def __init__(self, plan: RewritePlan, execution: ExecutionConfig, *, training: bool) -> None:
        super().__init__()
        self._plan = plan
        self._execution = execution
        self._rewrites = execution.rewrites
        if training or not (execution.trace or execution.emulates_trace):
            # These transform weights, which is amortized only in a traced attack loop.
            self._rewrites &= ~(Rewrite.FOLD_BATCH_NORM | Rewrite.REORDER_DENSE)
        self._transposes_dense_layers = not training and execution.dtype == torch.float32
        self._folded_batch_norms: dict[CallId, BatchNormOperands] = {}
        # Both are keyed by a tensor's id, and hold that tensor so that the id is not reused.
        self._flattened: dict[int, tuple[Tensor, Tensor]] = {}
        self._deferred: dict[int, tuple[Tensor, list[_DeferredCall]]] = {}

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = call[0]
        has_deferred_calls = bool(args) and id(args[0]) in self._deferred
        if name == "max_pool2d":
            pooled = self._run_max_pool(function, *args, **kwargs)
            return self._run_deferred_calls(args[0], pooled) if has_deferred_calls else pooled
        is_deferrable = name in MONOTONIC_ACTIVATIONS and self._can_pool_first(call)
        if is_deferrable or (function is apply_mask and has_deferred_calls):
            return self._defer_call(args[0], partial(function, **kwargs), *args[1:])
        if any(id(tensor) in self._deferred for tensor in iterate_tensors((args, kwargs))):
            result = function(*args, **kwargs)
            if list(iterate_tensors(result)):
                raise RuntimeError(f"the model calls {name} where its first forward pass called max_pool2d")
            return result
        if call in self._folded_batch_norms:
            self._require_same_batch_norm(call, get_batch_norm_operands(function, args, kwargs))
            return args[0]
        if name == "conv2d":
            return self._run_convolution(call, *args, **kwargs)
        if name == "scaled_dot_product_attention" and args and self._uses_attention_matmul(args[0]):
            return compute_attention(*args, **kwargs)
        if name == "linear":
            return self._run_dense(call, function, args, kwargs)
        if name in RESHAPES and args and isinstance(args[0], Tensor):
            return self._run_reshape(call, function, args, kwargs)
        return function(*args, **kwargs)

    def _can_pool_first(self, call: CallId) -> bool:
        return Rewrite.POOL_FIRST in self._rewrites and call in self._plan.before_pooling

    def _uses_attention_matmul(self, query: Tensor) -> bool:
        return Rewrite.ATTENTION_MATMUL in self._rewrites and self._execution.dtype == torch.bfloat16 and query.is_cpu

    def _require_same_batch_norm(self, call: CallId, operands: BatchNormOperands | None) -> None:
        folded = self._folded_batch_norms.pop(call)
        if operands is None or any(actual is not expected for actual, expected in zip(operands, folded, strict=True)):
            raise RuntimeError(f"the operands of BatchNorm call {call[1]} differ from those of the first forward pass")

    def _defer_call(self, features: Tensor, function: Callable[..., Tensor], *operands: Any) -> Tensor:
        _, deferred_calls = self._deferred.setdefault(id(features), (features, []))
        deferred_calls.append(_DeferredCall(function, operands))
        return features

    def _run_deferred_calls(self, features: Tensor, pooled: Tensor) -> Tensor:
        _, deferred_calls = self._deferred.pop(id(features))
        is_hwcn = hwcn_ops.is_hwcn(pooled)

        # Inductor stores a result in the order of its axes, so they must be in memory order.
        def to_memory_order(value: Any) -> Any:
            return hwcn_ops.to_hwcn(value) if is_hwcn and isinstance(value, Tensor) else value

        pooled = to_memory_order(pooled)
        for function, operands in deferred_calls:
            pooled = function(pooled, *map(to_memory_order, operands))
        return hwcn_ops.from_hwcn(pooled) if is_hwcn else pooled

    def _run_dense(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if len(args) > 1 and id(args[0]) in self._flattened:
            _, features = self._flattened[id(args[0])]
            weight = args[1].unflatten(1, features.shape[1:])
            args = features.permute(0, 2, 3, 1).flatten(1), weight.permute(0, 2, 3, 1).flatten(1), *args[2:]
        if Rewrite.FP32_HEAD in self._rewrites and call == self._plan.head and self._execution.dtype != torch.float32:
            with torch.autocast(args[0].device.type, enabled=False):
                return function(args[0].float(), *args[1:], **kwargs)
        if self._transposes_dense_layers and not kwargs and hwcn_ops.is_flattened(args[0]) and args[1].dim() == 2:
            return hwcn_ops.apply_dense(*args)
        return function(*args, **kwargs)

    def _run_hwcn_convolution(
        self, call: CallId, images: Tensor, weight: Tensor, stride: Pair, padding: Pair
    ) -> Tensor | None:
        """Return the convolution as matrix products in HWCN layout, or None where no such rewrite applies."""
        uses_fft = Rewrite.FFT_CONV in self._rewrites and stride == (1, 1)
        if uses_fft and fft_conv.is_faster(images.shape, weight.shape, padding):
            return fft_conv.convolve_with_fft(hwcn_ops.to_hwcn(images), weight, padding)
        is_stem = weight.shape[1] <= MAX_STEM_CHANNELS and call in self._plan.allows_hwcn
        if Rewrite.HWCN_STEM in self._rewrites and is_stem and len(images) >= _MIN_HWCN_BATCH_SIZE:
            return hwcn_ops.convolve_with_im2col(hwcn_ops.to_hwcn(images), weight, stride, padding)
        return None

    def _run_convolution(
        self,
        call: CallId,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if images.dim() != 4:
            return torch.conv2d(images, weight, bias, stride, padding, dilation, groups)
        norm_call = self._plan.foldable_batch_norms.get(call)
        if Rewrite.FOLD_BATCH_NORM in self._rewrites and norm_call and norm_call.batch_norm:
            self._folded_batch_norms[norm_call.id] = norm_call.batch_norm
            weight, bias = _fold_batch_norm(weight, bias, norm_call.batch_norm)

        output = None
        has_cpu_matmul = images.is_cpu and images.dtype != torch.float64 and self._execution.dtype != torch.float16
        if has_cpu_matmul and is_plain_convolution(padding, dilation, groups):
            images = images.to(self._execution.dtype)
            output = self._run_hwcn_convolution(call, images, weight, to_pair(stride), to_pair(padding))
        if output is None:
            if Rewrite.CHANNELS_LAST in self._rewrites:
                # `to` sets the strides of a single channel, and `contiguous` copies an expanded tensor.
                images = images.to(memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)
                weight = weight.to(memory_format=torch.channels_last)
            return torch.conv2d(images, weight, bias, stride, padding, dilation, groups)

        output = hwcn_ops.from_hwcn(output)
        if bias is None:
            return output
        bias = bias.to(output.dtype)[None, :, None, None]
        if self._can_pool_first(call):
            return self._defer_call(output, torch.add, bias)
        return output + bias

    def _run_max_pool(self, function: Any, images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        geometry = parse_pooling_arguments(*args, **kwargs)
        if not (hwcn_ops.is_hwcn(images) and geometry):
            return function(images, *args, **kwargs)
        pooled = hwcn_ops.apply_max_pool(hwcn_ops.to_hwcn(images), *geometry, fusible=self._execution.compile)
        return hwcn_ops.from_hwcn(pooled)

    def _run_reshape(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        features = args[0]
        if function is torch.Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            # Models written for NCHW often call `view`, which fails in other layouts.
            function = torch.Tensor.reshape
        result = function(*args, **kwargs)
        if features.dim() != 4 or result.dim() != 2 or len(result) != len(features):
            return result
        if hwcn_ops.is_hwcn(features):
            return hwcn_ops.flatten_features(hwcn_ops.to_hwcn(features))
        is_reorderable = call in self._plan.before_dense and not features.is_contiguous()
        if Rewrite.REORDER_DENSE in self._rewrites and is_reorderable:
            self._flattened[id(result)] = result, features
        return result
