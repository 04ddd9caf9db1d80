"""APGD for L1 (Croce and Hein, 2021): sparse sign steps, with an adaptive sparsity, in a ball that shrinks to eps."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from fastadv.attacks.base import AttackState, record_success, select_per_sample
from fastadv.attacks.l1_ball import allocate_greedily, compute_headroom, compute_steepest_ascent
from fastadv.attacks.threat_model import ThreatModel
from fastadv.runtime.classifier import GradientResult
from fastadv_kernels.layout import broadcast_per_sample

_PHASE_FRACTION = 0.3
"""Of the steps, at a radius of 3 eps and again at 2 eps. The remaining steps have radius eps."""
_CHECKPOINT_FRACTION = 0.04
"""Of a phase's steps, between two updates of the sparsity and the step size."""
_INITIAL_DENSITY = 0.2
_DECAY_FACTOR = 1.5
_MIN_RELATIVE_STEP_SIZE = 0.1


@functools.cache
def _compute_schedule(steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the radius of each iterate in units of eps, and whether each iteration is a checkpoint."""
    phase_length = int(_PHASE_FRACTION * steps)
    radii = []
    is_checkpoint = []
    for radius, length in ((3.0, phase_length), (2.0, phase_length), (1.0, steps + 1 - 2 * phase_length)):
        interval = max(int(_CHECKPOINT_FRACTION * length), 1)
        radii += [radius] * length
        is_checkpoint += [index > 0 and index % interval == 0 for index in range(length)]
    return torch.tensor(radii).to(device), torch.tensor(is_checkpoint).to(device)


def _count_changed_values(images: Tensor, clean: Tensor) -> Tensor:
    return (images != clean).sum((1, 2, 3)).float()


def init_l1_state(state: AttackState, threat: ThreatModel, steps: int) -> AttackState:
    clean = state["clean"]
    eps = state["eps"]
    radii, _ = _compute_schedule(steps, clean.device)
    initial_iterate = threat.random_start(clean, scale=radii[0].item())
    pixel_count = threat.mask.pixel_count if threat.mask else clean.shape[2:].numel()
    value_count = torch.full_like(eps, clean.shape[1] * pixel_count)
    return {
        **dict.fromkeys(("adversarial", "best_iterate"), initial_iterate),
        "best_gradient": torch.zeros_like(initial_iterate),
        "best_loss": torch.full_like(eps, -torch.inf),
        "step_size": eps * radii[0],
        "update_count": _INITIAL_DENSITY * value_count,
        "support_size": value_count,
        "iteration": torch.zeros_like(state["sample_index"]),
    }


def _compute_sparse_direction(current: Tensor, gradient: Tensor, clean: Tensor, update_count: Tensor) -> Tensor:
    """Return the signs of the `update_count` largest entries of `gradient`, scaled to an L1 norm of one."""
    # A value that is clean and at its bound cannot follow the gradient, and would waste its part of the step.
    is_blocked = (current == clean) & (compute_headroom(clean, gradient) == 0)
    weights = allocate_greedily(gradient.abs() * ~is_blocked, torch.ones_like(gradient), update_count.ceil())
    return weights * gradient.sign() / weights.sum((1, 2, 3), keepdim=True).clamp(min=1)


def run_l1_iteration(state: AttackState, result: GradientResult, threat: ThreatModel, steps: int) -> AttackState:
    """`result` is the loss and its gradient at the state's `adversarial`."""
    clean = state["clean"]
    iteration = state["iteration"]
    radii, checkpoints = _compute_schedule(steps, clean.device)
    updates = record_success(state, result.logits, result.gradient)
    is_feasible = radii[iteration] == 1
    updates["best_adversarial"] = select_per_sample(is_feasible, updates["best_adversarial"], state["best_adversarial"])
    updates["success"] = updates["success"] & is_feasible

    gradient = threat.mask_gradient(result.gradient.float().nan_to_num(0, 0, 0))
    improved = result.objective > state["best_loss"]
    best_iterate = select_per_sample(improved, state["adversarial"], state["best_iterate"])
    best_gradient = select_per_sample(improved, gradient, state["best_gradient"])
    best_loss = torch.where(improved, result.objective, state["best_loss"])

    radius = state["eps"] * radii[iteration + 1]
    is_checkpoint = checkpoints[iteration]
    best_support_size = _count_changed_values(best_iterate, clean)
    should_restart = is_checkpoint & (best_support_size < 0.95 * state["support_size"])
    decayed_step_size = (state["step_size"] / _DECAY_FACTOR).maximum(_MIN_RELATIVE_STEP_SIZE * radius)
    step_size = torch.where(is_checkpoint, decayed_step_size, state["step_size"])
    step_size = torch.where(should_restart, radius, step_size)
    support_size = torch.where(is_checkpoint, best_support_size, state["support_size"])
    update_count = torch.where(is_checkpoint, best_support_size / _DECAY_FACTOR, state["update_count"]).clamp(min=1)
    current = select_per_sample(should_restart, best_iterate, state["adversarial"])
    gradient = select_per_sample(should_restart, best_gradient, gradient)
    direction = _compute_sparse_direction(current, gradient, clean, update_count)
    proposal = current + broadcast_per_sample(step_size) * direction
    # The step size has a minimum, so the iterates never reach the vertex at which a linear loss is largest.
    vertex = clean + compute_steepest_ascent(clean, best_gradient, radius)
    proposal = select_per_sample(iteration == steps - 2, vertex, proposal)

    # The best iterate is the result, and also the start of the next phase once projected onto its smaller ball.
    is_phase_end = radii[iteration + 1] != radii[iteration]
    proposal = select_per_sample(is_phase_end | (iteration == steps - 1), best_iterate, proposal)
    adversarial = replace(threat, eps=radius).project(proposal, clean)
    next_support_size = _count_changed_values(adversarial, clean)
    return updates | {
        "adversarial": adversarial,
        "best_iterate": select_per_sample(is_phase_end, adversarial, best_iterate),
        "best_gradient": best_gradient,
        "best_loss": best_loss.masked_fill(is_phase_end, -torch.inf),
        "step_size": torch.where(is_phase_end, radius, step_size),
        "update_count": torch.where(is_phase_end, next_support_size / _DECAY_FACTOR, update_count),
        "support_size": torch.where(is_phase_end, next_support_size, support_size),
        "iteration": iteration + 1,
    }
