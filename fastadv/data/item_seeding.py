"""Seeds the global generators that a Dataset's random transforms draw from."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from fastadv.data.content_hash import hash_bytes


class Draw(NamedTuple):
    """Identifies one outcome of the random transforms of every item."""

    seed: int
    batch_index: int
    """Finer than the epoch, within which class-balanced sampling repeats an item."""


FIXED_DRAW = Draw(seed=0, batch_index=-1)
"""The draw that is evaluated, validated and hashed."""


def seed_item(draw: Draw, index: int) -> None:
    item_seed = hash_bytes(b"%d,%d,%d" % (draw.seed, draw.batch_index, index))
    random.seed(item_seed)
    # NumPy and torch share an algorithm, so equal seeds would give them equal streams.
    np.random.seed(item_seed >> 32)
    torch.default_generator.manual_seed(item_seed & 0xFFFFFFFF)


def serialize_rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()))


@contextlib.contextmanager
def preserve_rng_states() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
