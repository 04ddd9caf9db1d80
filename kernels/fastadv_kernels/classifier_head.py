"""The last dense layer, each sample's cross-entropy and its gradient with respect to the features, all in fp32."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from fastadv_kernels.dispatch import LAUNCH_OPTIONS, Kernel, jit, round_up_to_power_of_two, tl

MAX_CLASSES = 128
"""Each program reads the whole weight matrix, so a matrix product is faster for many classes."""
IGNORE_INDEX = -100
_TILE_SIZE = 8192


def compute_reference(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, relu: bool) -> list[Tensor]:
    """The gradient of `features`, the logits and the losses. With `relu`, the layer reads relu(features)."""
    logits = functional.linear(features.float().relu() if relu else features.float(), weight, bias)
    is_label = labels[:, None] == torch.arange(len(weight), device=labels.device)
    gradient = ((logits.softmax(1) - is_label.float()) * (labels != IGNORE_INDEX)[:, None]) @ weight
    if relu:
        gradient = gradient.masked_fill(features <= 0, 0)
    return [gradient.to(features.dtype), logits, functional.cross_entropy(logits, labels, reduction="none")]


@jit
def classifier_head_kernel(
    gradient_out: tl.tensor,
    logits_out: tl.tensor,
    losses_out: tl.tensor,
    features: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    class_count: tl.constexpr,
    feature_count: tl.constexpr,
    relu: tl.constexpr,
    ignore_index: tl.constexpr,
    block_classes: tl.constexpr,
    block_features: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    features += sample * feature_count
    classes = tl.arange(0, block_classes)
    in_classes = classes < class_count
    weight_rows = weight + classes[:, None] * feature_count

    logits = tl.load(bias + classes, mask=in_classes, other=0.0)
    for start in range(0, feature_count, block_features):
        columns = start + tl.arange(0, block_features)
        in_features = columns < feature_count
        values = tl.load(features + columns, mask=in_features, other=0.0).to(tl.float32)
        if relu:
            values = tl.where(values < 0, 0.0, values)
        weights = tl.load(weight_rows + columns[None, :], mask=in_classes[:, None] & in_features[None, :], other=0.0)
        logits += tl.sum(weights * values[None, :], 1)
    tl.store(logits_out + sample * class_count + classes, logits, mask=in_classes)

    logits = tl.where(in_classes, logits, float("-inf"))
    shifted = logits - tl.max(logits)
    log_probabilities = shifted - tl.log(tl.sum(tl.exp(shifted)))
    label = tl.load(labels + sample)
    tl.store(losses_out + sample, tl.sum(tl.where(classes == label, -log_probabilities, 0.0)))
    logit_gradient = tl.exp(log_probabilities) - tl.where(classes == label, 1.0, 0.0)
    logit_gradient *= tl.where(label == ignore_index, 0.0, 1.0)

    for start in range(0, feature_count, block_features):
        columns = start + tl.arange(0, block_features)
        in_features = columns < feature_count
        weights = tl.load(weight_rows + columns[None, :], mask=in_classes[:, None] & in_features[None, :], other=0.0)
        gradient = tl.sum(weights * logit_gradient[:, None], 0)
        if relu:
            values = tl.load(features + columns, mask=in_features, other=0.0).to(tl.float32)
            gradient = tl.where(values <= 0, 0.0, gradient)
        tl.store(gradient_out + sample * feature_count + columns, gradient, mask=in_features)


def _allocate(features: Tensor, weight: Tensor, *_: object) -> list[Tensor]:
    sample_count = len(features)
    return [
        features.new_empty(features.shape),
        weight.new_empty(sample_count, len(weight)),
        weight.new_empty(sample_count),
    ]


def launch_kernel(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, relu: bool) -> list[Tensor]:
    outputs = _allocate(features, weight)
    block_classes = round_up_to_power_of_two(len(weight))
    block_features = min(_TILE_SIZE // block_classes, round_up_to_power_of_two(weight.shape[1]))
    classifier_head_kernel[(len(features),)](
        *outputs,
        *(tensor.contiguous() for tensor in (features, weight, bias, labels)),
        *weight.shape,
        relu,
        IGNORE_INDEX,
        block_classes,
        block_features,
        num_warps=8,
        **LAUNCH_OPTIONS,
    )
    return outputs


classifier_head = Kernel("classifier_head", compute_reference, launch_kernel, _allocate)
