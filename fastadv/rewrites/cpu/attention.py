"""Attention as two matrix products. On a CPU the fused kernel's bf16 backward pass is two to seven times slower."""

from typing import Any

from torch import Tensor
from torch.nn import functional

_MAX_KEY_COUNT = 256
"""Beyond this the scores, which the fused kernel never stores, would take too much memory."""


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    if attn_mask is not None or dropout_p or is_causal or kwargs.get("enable_gqa") or key.shape[-2] > _MAX_KEY_COUNT:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
    scale = kwargs.get("scale")
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query * scale) @ key.mT
    return scores.softmax(-1) @ value
