"""Randomness as a function of seed, step, stream and position in the batch."""

from torch import Tensor

from fastadv_kernels.rng import draw_uniform


class CounterRng:
    """Supplies the key and stream arguments of the random kernels.

    The key is a tensor, so a replay draws new numbers when the key changes. Streams are numbered in order of use.
    """

    def __init__(self, key: Tensor) -> None:
        self.reset(key)

    def reset(self, key: Tensor, stream: int = 0) -> None:
        self.key = key
        self.stream = stream

    def next_stream(self) -> tuple[Tensor, int]:
        self.stream += 1
        return self.key, self.stream - 1

    def sample_uniform(self, reference: Tensor) -> Tensor:
        """Return samples from [0, 1) in the shape of `reference`, whose first axis is the batch."""
        return draw_uniform(*self.next_stream(), len(reference), reference.shape[1:].numel()).view(reference.shape)

    def sample_normal(self, reference: Tensor) -> Tensor:
        # An offset of half the generator's resolution keeps the argument inside (-1, 1).
        return 2**0.5 * (2 * self.sample_uniform(reference) - 1 + 2**-24).erfinv()
