"""The interface between a loader and the training step."""

from typing import Protocol

from torch import Tensor

from fastadv.data.dataset import Batch


class Loader(Protocol):
    def prepare(self, batch_index: int) -> None:
        """Do the host-side work for batch `batch_index`, before the step."""

    def get_batch(self, batch_index: Tensor, key: Tensor, stream: int) -> Batch:
        """Assemble the batch on the device, inside the step. `key` and `stream` seed the augmentation."""

    def close(self) -> None: ...
