"""Dropout after each activation of any model, without editing the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from fastadv.errors import require
from fastadv.instrumentation.call_graph import (
    ACTIVATIONS,
    GATES,
    Call,
    CallId,
    CallInterceptor,
    is_in_place,
    record_call_graph,
)

Placement = Literal["branches", "all", "dense"]
_DENSE_FUNCTIONS = ("linear", "matmul")


@dataclass(frozen=True)
class DropoutSite:
    """One activation, and its columns in the matrix of masks."""

    columns: slice
    batch_axis: int
    feature_axis: int
    write_back: bool
    """Whether an in-place activation must store the masked result in its argument, which later calls read."""

    def select_mask(self, activations: Tensor, masks: Tensor) -> Tensor:
        mask = masks[:, self.columns].to(activations.dtype)
        row_count = activations.shape[self.batch_axis]
        if row_count != len(mask):
            # Windows or patches of one image, folded into the batch, share that image's mask.
            mask = mask[:, None].expand(-1, row_count // len(mask), -1).flatten(0, 1)
        mask = mask[(..., *[None] * (activations.dim() - 2))]
        return mask.movedim((0, 1), (self.batch_axis, self.feature_axis))


def apply_mask(activations: Tensor, mask: Tensor) -> Tensor:
    """Multiply through an interceptable function, so that a rewrite can move the product after a pooling."""
    if has_torch_function((activations,)):
        return handle_torch_function(apply_mask, (activations,), activations, mask)
    return activations * mask


def _follows_residual_sum(call: Call) -> bool:
    producer = call.inputs[0]
    return producer.name in ("add", "iadd") and len(producer.inputs) == 2


def _find_preceding_layer(call: Call) -> Call:
    """Return the dense layer or convolution that precedes `call`."""
    while call.inputs and call.name not in _DENSE_FUNCTIONS and not call.name.startswith("conv"):
        call = call.inputs[0]
    return call


def _find_feature_axis(call: Call) -> int:
    """Return the channel axis after a convolution, and the last axis after a dense layer (token features)."""
    return len(call.shape) - 1 if _find_preceding_layer(call).name in _DENSE_FUNCTIONS else 1


def _find_batch_axis(shape: Sequence[int], larger_shape: Sequence[int]) -> int | None:
    sizes = zip(shape, larger_shape, strict=True)
    return next((axis for axis, (size, larger_size) in enumerate(sizes) if size != larger_size), None)


def _select_activations(calls: Sequence[Call], placement: Placement) -> list[Call]:
    activations = [call for call in calls if call.name in ACTIVATIONS]
    if not activations:
        activations = [call for call in calls if call.name in GATES]
    if placement == "dense":
        return [call for call in activations if _find_preceding_layer(call).name in _DENSE_FUNCTIONS]
    return activations


class DropoutPlan:
    """A model's dropout sites. A mask drops whole channels of a feature map, and single units of a vector."""

    def __init__(self, model: nn.Module, example: Tensor, placement: Placement) -> None:
        calls = record_call_graph(model, example[[0, 0]], training=True)
        # Comparing two batch sizes identifies each activation's batch axis.
        larger_shapes = {call.id: call.shape for call in record_call_graph(model, example[[0, 0, 0]], training=True)}
        activations = _select_activations(calls, placement)
        branch_activations = [call for call in activations if not _follows_residual_sum(call)]
        self.skip_path_count = 0
        if placement == "branches" and branch_activations:
            self.skip_path_count = len(activations) - len(branch_activations)
            activations = branch_activations
        self.sites: dict[CallId, DropoutSite] = {}
        self.column_count = 0
        for call in activations:
            batch_axis = _find_batch_axis(call.shape, larger_shapes.get(call.id, call.shape))
            feature_axis = _find_feature_axis(call)
            if batch_axis is None or batch_axis == feature_axis or len(call.shape) < 2:
                continue
            start = self.column_count
            self.column_count += call.shape[feature_axis]
            write_back = call.mutates_view or len(call.inputs[0].users) > 1
            self.sites[call.id] = DropoutSite(slice(start, self.column_count), batch_axis, feature_axis, write_back)
        require(self.sites or placement != "dense", "No activation follows a dense layer here. Change --dropout-at.")
        require(
            self.sites,
            "This model has no activation function (ReLU, GELU, SiLU, tanh and so on) to put dropout after. "
            "Choose a method without dropout, such as pgd.",
        )


class DropoutInterceptor(CallInterceptor):
    """Applies one matrix of masks to one forward pass."""

    def __init__(self, plan: DropoutPlan, masks: Tensor) -> None:
        super().__init__()
        self._sites = plan.sites
        self._masks = masks

    def on_call(self, call: CallId, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self._sites.get(call)
        if site is None:
            return function(*args, **kwargs)
        write_back = site.write_back and is_in_place(function, kwargs)
        activations = function(args[0].clone() if write_back else args[0], *args[1:], **kwargs)
        masked = apply_mask(activations, site.select_mask(activations, self._masks))
        return args[0].copy_(masked) if write_back else masked
