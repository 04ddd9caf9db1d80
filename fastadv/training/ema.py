"""An exponential moving average (EMA) of a model's parameters and buffers."""

import torch
from torch import Tensor, nn

from fastadv.models.adapter import copy_model


def _list_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class ModelEma:
    def __init__(self, module: nn.Module) -> None:
        self._source = module
        self.module = copy_model(module)

    @torch.no_grad()
    def update(self, step: Tensor, window: Tensor) -> None:
        """`window` is the EMA's time constant, in steps."""
        # Early in the run the window is a fifth of the steps so far, so that the initial weights decay quickly.
        weight = torch.maximum(5 / (step + 5), 1 / window.clamp(min=1))
        tensors_by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for average, current in zip(_list_tensors(self.module), _list_tensors(self._source), strict=True):
            averages, currents = tensors_by_dtype.setdefault(current.dtype, ([], []))
            averages.append(average)
            currents.append(current)
        for dtype, (averages, currents) in tensors_by_dtype.items():
            if not dtype.is_floating_point:
                torch._foreach_copy_(averages, currents)
                continue
            # `_foreach_lerp_` has no multi-tensor kernel for a weight that is one scalar tensor.
            differences = torch._foreach_sub(currents, averages)
            torch._foreach_add_(averages, torch._foreach_mul(differences, weight.to(dtype)))
