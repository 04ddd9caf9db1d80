"""Triton kernels for adversarial training. Each has a PyTorch reference that serves the CPU."""

from fastadv_kernels.assemble_batch import assemble_batch
from fastadv_kernels.dropout_masks import dropout_masks
from fastadv_kernels.l2_random_init import l2_random_init
from fastadv_kernels.l2_step import l2_step
from fastadv_kernels.linf_random_init import linf_random_init
from fastadv_kernels.linf_step import linf_step

__all__ = ["assemble_batch", "dropout_masks", "l2_random_init", "l2_step", "linf_random_init", "linf_step"]
