"""The scaled dropout masks of all layers, concatenated by column into one matrix.

A convolution takes one column for each channel and a dense layer one for each unit. The multiplication is left to the
compiler, which fuses it into the activation and keeps it twice differentiable.
"""

from __future__ import annotations

from torch import Tensor

from fastadv_kernels.dispatch import BLOCK_SIZE, LAUNCH_OPTIONS, Kernel, count_blocks, jit, tl
from fastadv_kernels.layout import materialize_tensor
from fastadv_kernels.rng import compute_row_state, draw_uniform, sample_uniform


def compute_reference(probability: Tensor, key: Tensor, stream: int, rows: int, columns: int) -> Tensor:
    """Each entry is 0 with the given probability, and otherwise 1 / (1 - probability)."""
    # Column-major, because a CPU's matrix-product convolutions keep the batch innermost.
    noise = draw_uniform(key, stream, rows, columns, column_major=True)
    return materialize_tensor((noise >= probability) / (1 - probability))


@jit
def dropout_masks_kernel(
    out: tl.tensor, probability: tl.tensor, key: tl.tensor, stream: int, columns: int, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    drop_probability = tl.load(probability)
    keep = sample_uniform(compute_row_state(key, stream, row), column) >= drop_probability
    tl.store(out + row * columns + column, tl.where(keep, 1 / (1 - drop_probability), 0.0), mask=column < columns)


def allocate_output(probability: Tensor, key: Tensor, stream: int, rows: int, columns: int) -> Tensor:
    return probability.new_empty(rows, columns)


def launch_kernel(probability: Tensor, key: Tensor, stream: int, rows: int, columns: int) -> Tensor:
    out = allocate_output(probability, key, stream, rows, columns)
    dropout_masks_kernel[rows, count_blocks(columns)](
        out, probability, key, stream, columns, BLOCK_SIZE, **LAUNCH_OPTIONS
    )
    return out


dropout_masks = Kernel("dropout_masks", compute_reference, launch_kernel, allocate_output)
