"""Counter-based random numbers that are the same in Triton and in PyTorch.

A key is an int64 tensor in device memory: seed, step, loop iteration, and the index of the first row in the global
batch. A number depends only on the key, the stream, its row and its column. The mixer is a 32-bit xorshift-multiply
hash: Philox would cost the PyTorch reference six times as many operators.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fastadv_kernels.dispatch import jit, tl

SEED, STEP, ITERATION, FIRST_ROW = range(4)
_LOW_32 = 0xFFFFFFFF


def make_key(seed: int, device: torch.device | str) -> Tensor:
    return torch.tensor([seed, 0, 0, 0], device=device)


def offset_key(key: Tensor, field: int, amount: Tensor | int) -> Tensor:
    return key + amount * (torch.arange(len(key), device=key.device) == field)


def _mix_bits(bits: Tensor) -> Tensor:
    # Both multipliers are under 2**31, so int64 never overflows.
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _LOW_32
    return bits ^ (bits >> 15)


def _compute_row_states(key: Tensor, stream: int, rows: int) -> Tensor:
    state = _mix_bits((key[SEED] + 0x3C6EF372) & _LOW_32)
    for word in (key[STEP], key[ITERATION], stream, key[FIRST_ROW] + torch.arange(rows, device=key.device)):
        state = _mix_bits((state + word) & _LOW_32)
    return state


def _hash_to_uniform(states: Tensor, columns: Tensor) -> Tensor:
    """Uniform samples from [0, 1), for row states and column indices that broadcast together."""
    return (_mix_bits(states ^ _mix_bits(columns + 1)) >> 8).float() * 2.0**-24


def draw_uniform(key: Tensor, stream: int, rows: int, columns: int, *, column_major: bool = False) -> Tensor:
    """A `rows` x `columns` matrix of uniform samples; `column_major` selects its memory layout."""
    states = _compute_row_states(key, stream, rows)
    column_indices = torch.arange(columns, device=key.device)
    if column_major:
        return _hash_to_uniform(states, column_indices[:, None]).T
    return _hash_to_uniform(states[:, None], column_indices)


@jit
def mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@jit
def compute_row_state(key: tl.tensor, stream: int, row: tl.tensor) -> tl.tensor:
    state = mix_bits((tl.load(key) + 0x3C6EF372).to(tl.uint32))
    state = mix_bits((state.to(tl.int64) + tl.load(key + 1)).to(tl.uint32))
    state = mix_bits((state.to(tl.int64) + tl.load(key + 2)).to(tl.uint32))
    state = mix_bits((state.to(tl.int64) + stream).to(tl.uint32))
    return mix_bits((state.to(tl.int64) + tl.load(key + 3) + row).to(tl.uint32))


@jit
def sample_uniform(state: tl.tensor, column: tl.tensor) -> tl.tensor:
    bits = mix_bits(state ^ mix_bits(tl.cast(column + 1, tl.uint32)))
    return (bits >> 8).to(tl.float32) * (1.0 / 16777216.0)
