"""The Muon optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.instrumentation.call_graph import Call, iterate_tensors, record_call_graph
from fastadv.newton_schulz import QUINTIC_COEFFICIENTS, orthogonalize_batches
from fastadv.training.optimizers import AdamW, Gradients

_MUON_ITERATIONS = 5
_LAUNCH_FLOPS = {"cpu": 0.0, "cuda": 4e9}
"""The work that takes as long as launching one iteration's three matrix products."""
_LAYER_PREFIXES = ("conv", "linear", "matmul", "multi_head_attention")


class Muon(AdamW):
    """Orthogonalized momentum (Jordan et al., 2024) for the hidden layers' weights, and AdamW for the rest."""

    def __init__(self, *args: Any, dtype: torch.dtype = torch.float32, boundary_weights: Sequence[Tensor] = ()) -> None:
        """`dtype` is for the orthogonalization. `boundary_weights` are those of the first and last layers.

        By default they are the first and last matrices that the module registers.
        """
        super().__init__(*args)
        self._dtype = dtype
        matrices = {index: weight for index, weight in enumerate(self._weights) if weight.shape[1:].numel() > 1}
        matrix_list = list(matrices.values())
        boundary_ids = set(map(id, boundary_weights or matrix_list[:1] + matrix_list[-1:]))
        self._hidden_indices = {
            index for index, weight in matrices.items() if id(weight) not in boundary_ids and len(weight) > 1
        }

    def _apply_gradients(
        self, gradients: Gradients, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        adamw_gradients = {}
        hidden_gradients = {}
        for index, gradient in gradients.items():
            if index not in self._hidden_indices:
                adamw_gradients[index] = gradient
                continue
            if grad_scale is not None:
                gradient = gradient / grad_scale
            if found_inf is not None:
                # This leaves the momentum unchanged.
                gradient = gradient.where(found_inf == 0, self._exp_avgs[index])
            hidden_gradients[index] = gradient
        hidden_lr = lr if found_inf is None else lr * (1 - found_inf)
        if hidden_gradients:
            self._update_hidden_weights(hidden_gradients, hidden_lr)
        if adamw_gradients:
            super()._apply_gradients(adamw_gradients, lr, grad_scale, found_inf)

    def _update_momentum(self, gradients: Gradients) -> dict[torch.Size, Gradients]:
        """Return the Nesterov momenta, grouped by shape."""
        exp_avgs = [self._exp_avgs[index] for index in gradients]
        torch._foreach_lerp_(exp_avgs, list(gradients.values()), 1 - self._momentum)
        momenta = torch._foreach_lerp(list(gradients.values()), exp_avgs, self._momentum)
        groups: dict[torch.Size, Gradients] = defaultdict(dict)
        for index, momentum in zip(gradients, momenta, strict=True):
            groups[momentum.shape][index] = momentum
        return groups

    def _update_hidden_weights(self, gradients: Gradients, lr: Tensor) -> None:
        groups = self._update_momentum(gradients)
        batches = [torch.stack(list(group.values())).flatten(2).to(self._dtype) for group in groups.values()]
        launch_flops = _LAUNCH_FLOPS[lr.device.type]
        directions = orthogonalize_batches(batches, _MUON_ITERATIONS, QUINTIC_COEFFICIENTS, launch_flops)
        weights: list[Tensor] = []
        updates: list[Tensor] = []
        for (shape, group), direction in zip(groups.items(), directions, strict=True):
            weights += [self._weights[index] for index in group]
            # This scale matches the size of AdamW's updates, so one learning rate serves both (Liu et al., 2025).
            scale = 0.2 * max(direction.shape[1:]) ** 0.5
            updates += (direction.to(weights[-1].dtype).reshape(-1, *shape) * (-scale * lr)).unbind()
        torch._foreach_mul_(weights, 1 - lr * self._weight_decay)
        torch._foreach_add_(weights, updates)


def find_boundary_weights(model: nn.Module, images: Tensor) -> list[Tensor]:
    """Return the weight matrices of the first and last layers, by data flow. Registration order is arbitrary."""
    calls = record_call_graph(model, images[[0, 0]], training=False)
    weights_by_call = {
        call: [
            tensor
            for tensor in iterate_tensors((call.args, call.kwargs))
            if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and call.name.startswith(_LAYER_PREFIXES)
        ]
        for call in calls
    }

    def find_nearest_layers(ordered_calls: Iterable[Call], get_neighbors: Callable[[Call], list[Call]]) -> list[Tensor]:
        shielded: set[Call] = set()
        weights: list[Tensor] = []
        for call in ordered_calls:
            if any(neighbor in shielded or weights_by_call[neighbor] for neighbor in get_neighbors(call)):
                shielded.add(call)
            else:
                weights += weights_by_call[call]
        return weights

    first_weights = find_nearest_layers(calls, lambda call: call.inputs)
    last_weights = find_nearest_layers(reversed(calls), lambda call: call.users)
    return first_weights + last_weights
