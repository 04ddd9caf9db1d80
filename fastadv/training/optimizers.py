"""Optimizers whose whole state is tensors that exist before the first step, as tracing and CUDA graphs require."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fastadv.compiler.profiler_ranges import mark_profiler_range
from fastadv.distributed import SINGLE_PROCESS, DistributedContext
from fastadv_kernels.layout import match_strides

_GROWTH_INTERVAL = 2000
Gradients = dict[int, Tensor]
"""By the index of the weight. A weight that the loss does not depend on has no entry."""


class LossScale:
    """Dynamic loss scaling for fp16, as in `torch.amp.GradScaler`, but traceable."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(2.0**12, device=device)
        self._finite_step_count = torch.zeros((), device=device)

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self._finite_step_count}

    def update_scale(self, overflowed: Tensor) -> None:
        finite_step_count = torch.where(overflowed, 0, self._finite_step_count + 1)
        growth = torch.where(finite_step_count == _GROWTH_INTERVAL, 2.0, 1.0)
        self.scale.mul_(torch.where(overflowed, 0.5, growth))
        self._finite_step_count.copy_(finite_step_count % _GROWTH_INTERVAL)


class Optimizer:
    def __init__(
        self,
        module: nn.Module,
        momentum: float,
        weight_decay: float,
        loss_scale: LossScale | None,
        distributed_context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._exp_avgs = [torch.zeros_like(weight) for weight in self._weights]
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._loss_scale = loss_scale
        self._distributed_context = distributed_context
        self._running_stats = [
            buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))
        ]

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"velocity.{index}": exp_avg for index, exp_avg in enumerate(self._exp_avgs)}
        if self._loss_scale:
            state |= self._loss_scale.state_dict()
        return state

    def reset_state(self) -> None:
        for name, tensor in self.state_dict().items():
            if name != "scale":
                tensor.zero_()

    def _scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self._loss_scale.scale if self._loss_scale else loss

    def _unscale_gradient(self, gradient: Tensor) -> Tensor:
        return (gradient / self._loss_scale.scale).nan_to_num(0, 0, 0) if self._loss_scale else gradient

    def compute_gradients(self, loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return gradients that are averaged over the ranks. Entries that overflowed are zero."""
        mark_profiler_range("update backward")
        gradients = torch.autograd.grad(self._scale_loss(loss), list(weights), materialize_grads=True)
        return [self._unscale_gradient(gradient) for gradient in self._distributed_context.all_reduce_mean(gradients)]

    def update(
        self,
        loss: Tensor,
        lr: Tensor,
        condition: Tensor | None = None,
        gradient_input: Tensor | None = None,
        keep_graph: bool = False,
    ) -> Tensor | None:
        """Take a step unless `condition` is false. Return `gradient_input`'s gradient from the same backward pass."""
        mark_profiler_range("update backward")
        inputs: list[Tensor] = list(self._weights)
        if gradient_input is not None:
            inputs.append(gradient_input)
        results = torch.autograd.grad(self._scale_loss(loss), inputs, allow_unused=True, retain_graph=keep_graph)
        mark_profiler_range("optimizer")
        with torch.no_grad():
            gradients = {index: results[index] for index in range(len(self._weights)) if results[index] is not None}
            input_gradient = None if gradient_input is None else self._unscale_gradient(results[-1])
            skip = None if condition is None else ~condition
            self._apply_unless_skipped(self._average_over_ranks(gradients), lr, skip)
        return input_gradient

    def _average_over_ranks(self, gradients: Gradients) -> Gradients:
        # Running statistics join the all-reduce, so that all ranks hold the same model.
        running_stats = self._running_stats if self._distributed_context.world_size > 1 else []
        means = self._distributed_context.all_reduce_mean([*gradients.values(), *running_stats])
        for statistic, mean in zip(running_stats, means[len(gradients) :], strict=True):
            statistic.copy_(mean)
        # The fused kernels index raw memory, so each gradient needs the strides of its weight.
        return {index: match_strides(self._weights[index], mean) for index, mean in zip(gradients, means, strict=False)}

    def _apply_unless_skipped(self, gradients: Gradients, lr: Tensor, skip: Tensor | None) -> None:
        if self._loss_scale is None:
            self._apply_gradients(gradients, lr, None, None if skip is None else skip.float())
            return
        overflowed = ~torch.stack([gradient.norm() for gradient in gradients.values()]).isfinite().all()
        skip = overflowed if skip is None else skip | overflowed
        self._apply_gradients(gradients, lr, self._loss_scale.scale, skip.float())
        self._loss_scale.update_scale(overflowed)

    def _apply_gradients(
        self, gradients: Gradients, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        """`grad_scale` and `found_inf` mean what they do to torch's fused optimizers."""
        raise NotImplementedError


class Sgd(Optimizer):
    def _apply_gradients(
        self, gradients: Gradients, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        sgd(
            [self._weights[index] for index in gradients],
            list(gradients.values()),
            [self._exp_avgs[index] for index in gradients],
            fused=True,
            weight_decay=self._weight_decay,
            momentum=self._momentum,
            lr=lr,  # type: ignore[arg-type, unused-ignore]
            dampening=0.0,
            nesterov=False,
            maximize=False,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )


class AdamW(Optimizer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._exp_avg_sqs = [torch.zeros_like(weight) for weight in self._weights]
        self._step_count = torch.zeros((), device=self._weights[0].device)

    def state_dict(self) -> dict[str, Tensor]:
        exp_avg_sqs = {f"square.{index}": exp_avg_sq for index, exp_avg_sq in enumerate(self._exp_avg_sqs)}
        return super().state_dict() | exp_avg_sqs | {"count": self._step_count}

    def _apply_gradients(
        self, gradients: Gradients, lr: Tensor, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        # torch's wrapper keeps a step count for each weight, and reads the learning rate on the host.
        self._step_count.add_(1 if found_inf is None else 1 - found_inf)
        torch.ops.aten._fused_adamw_(
            [self._weights[index] for index in gradients],
            list(gradients.values()),
            [self._exp_avgs[index] for index in gradients],
            [self._exp_avg_sqs[index] for index in gradients],
            [],
            [self._step_count] * len(gradients),
            lr=lr,
            beta1=self._momentum,
            beta2=0.999,
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )
