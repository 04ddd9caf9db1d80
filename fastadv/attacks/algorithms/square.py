"""Square (Andriushchenko et al., 2020): a random search that reads only the model's outputs.

For L2 and L1 this is a simplified variant of the published attacks: the Linf patches, projected onto the ball.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastadv.attacks.base import Attack, AttackState, select_per_sample
from fastadv.attacks.losses import is_misclassified, margin_loss
from fastadv.attacks.pixel_mask import PixelMask
from fastadv.attacks.threat_model import ThreatModel
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.rng import FIRST_ROW, draw_uniform, offset_key

_DEFAULT_STEPS = 5000
_AREA_MILESTONES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The query counts after which the patch area halves, as in AutoAttack."""
_INITIAL_AREA_FRACTION = 0.8


@functools.cache
def _compute_patch_sizes(steps: int, height: int, width: int, pixel_count: int, device: torch.device) -> Tensor:
    # With fewer steps than the default, the schedule is compressed.
    query_counts = torch.arange(steps) * max(1, _DEFAULT_STEPS / steps)
    halving_counts = (query_counts[:, None] > torch.tensor(_AREA_MILESTONES)).sum(1)
    areas = _INITIAL_AREA_FRACTION * pixel_count / 2**halving_counts
    return areas.sqrt().round().clamp(1, min(height, width)).to(device)


@functools.cache
def _get_position_limits(height: int, width: int, device: torch.device) -> Tensor:
    """Subtracting the patch size from the result gives the number of valid (y, x) positions."""
    return torch.tensor([height + 1.0, width + 1.0], device=device)


def _advance_lcg(rng_state: Tensor) -> Tensor:
    """A linear congruential generator. On a small model, the counter RNG would cost a fifth of each query."""
    return (rng_state * 1664525 + 1013904223) & 0xFFFFFFFF


def _select_top_left(rng_state: Tensor, patch_size: Tensor, clean: Tensor, mask: PixelMask | None) -> Tensor:
    """Return the (y, x) position of a random patch: inside the image, or else centered on a pixel of `mask`."""
    if mask:
        return mask.positions[rng_state[:, 0] * mask.pixel_count >> 32] - patch_size // 2
    position_counts = _get_position_limits(*clean.shape[2:], clean.device) - patch_size
    return ((rng_state[:, :2] >> 12) * 2.0**-20 * position_counts).floor()


def _flip_redundant_signs(is_positive: Tensor, best_adversarial: Tensor, clean: Tensor, center: Tensor) -> Tensor:
    """Invert a proposal whose signs equal the perturbation's at the patch `center`, since it would waste a query."""
    _, channels, _, width = clean.shape
    y, x = center.long().split(1, dim=1)
    center_index = (y * width + x)[:, None].expand(-1, channels, 1)
    adversarial_pixel = best_adversarial.flatten(2).gather(2, center_index)[..., 0]
    clean_pixel = clean.flatten(2).gather(2, center_index)[..., 0]
    was_positive = (adversarial_pixel > clean_pixel) | (adversarial_pixel >= 1)
    return is_positive ^ (is_positive == was_positive).all(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    steps: int = _DEFAULT_STEPS
    proposal_count: int = 1
    """Queries per step, of which the best is kept. Several fill a batch when there are few samples."""
    uses_gradients = False
    passes_per_step = 1
    max_compaction_interval = 50

    @property
    def name(self) -> str:
        query_count = self.steps * self.proposal_count
        if query_count == _DEFAULT_STEPS:
            return "square"
        return f"square-{query_count}"

    @property
    def rows_per_sample(self) -> int:
        return self.proposal_count

    def init_state(self, state: AttackState, threat: ThreatModel) -> AttackState:
        clean = state["clean"]
        sample_count, channels, _, width = clean.shape
        key, stream = threat.rng.next_stream()
        seed_count = self.proposal_count * (2 + channels)
        uniform = draw_uniform(key, stream, sample_count, seed_count + channels * width)
        seeds = uniform[:, :seed_count].unflatten(1, (self.proposal_count, -1))
        # As in AutoAttack, all samples use the same patch position.
        shared_seeds = draw_uniform(offset_key(key, FIRST_ROW, -key[FIRST_ROW]), stream, 1, 2 * self.proposal_count)
        seeds[..., :2] = shared_seeds.view(-1, 2)
        stripes = (uniform[:, seed_count:] - 0.5).view(sample_count, channels, 1, width)
        return {
            "adversarial": threat.step(clean, stripes.expand_as(clean).sign()),
            "best_margin": torch.full_like(state["eps"], -torch.inf),
            "rng_state": (seeds * 2**32).long(),
            "iteration": torch.zeros_like(state["sample_index"]),
        }

    def step(self, model: Classifier, state: AttackState, threat: ThreatModel) -> AttackState:
        def repeat_rows(name: str) -> Tensor:
            return state[name].expand(self.proposal_count, *state[name].shape).flatten(0, 1)

        rng_state = _advance_lcg(state["rng_state"])
        proposals = self._propose_images(
            repeat_rows("adversarial"),
            repeat_rows("clean"),
            repeat_rows("iteration"),
            rng_state.transpose(0, 1).flatten(0, 1),
            replace(threat, eps=repeat_rows("eps")),
        )
        labels = repeat_rows("labels")
        logits = model.predict(proposals)
        margins = margin_loss(logits, labels).masked_fill(logits.isnan().any(1), torch.inf)
        margin, proposal_index = margins.view(self.proposal_count, -1).max(0)
        rows = proposal_index * len(margin) + torch.arange(len(margin), device=margin.device)
        # Accepting ties lets the search cross the loss plateaus of a model that quantizes.
        accepted = margin >= state["best_margin"]
        adversarial = select_per_sample(accepted, proposals.index_select(0, rows), state["adversarial"])
        return {
            "adversarial": adversarial,
            "best_adversarial": adversarial,
            "rng_state": rng_state,
            "best_margin": torch.where(accepted, margin, state["best_margin"]),
            "success": state["success"] | (is_misclassified(logits, labels)[rows] & accepted),
            "iteration": state["iteration"] + 1,
        }

    def _propose_images(
        self, current: Tensor, clean: Tensor, iteration: Tensor, rng_state: Tensor, threat: ThreatModel
    ) -> Tensor:
        """Change one random patch in each row of `current`."""
        height, width = clean.shape[2:]
        pixel_count = threat.mask.pixel_count if threat.mask else height * width
        patch_size = _compute_patch_sizes(self.steps, height, width, pixel_count, clean.device)[iteration[:, None]]
        if threat.norm == "l1":
            # A sparse perturbation is stronger, so a patch has no more pixels than eps can saturate.
            patch_size = patch_size.minimum((threat.eps[:, None] / clean.shape[1] / 2).sqrt().ceil().clamp(min=1))
        top_left = _select_top_left(rng_state, patch_size, clean, threat.mask)
        offsets = torch.arange(max(height, width), device=clean.device) - top_left[..., None]
        axis_masks = ((offsets >= 0) & (offsets < patch_size[..., None])).float()
        row_mask = axis_masks[:, 0, :height]
        column_mask = axis_masks[:, 1, :width]
        is_positive = rng_state[:, 2:] < 2**31
        if threat.norm == "linf":
            is_positive = _flip_redundant_signs(is_positive, current, clean, top_left + patch_size // 2)
            step_size = 2 * threat.eps
        elif threat.norm == "l1":
            step_size = 2 * threat.eps * (1 - iteration / self.steps) ** 2
        else:
            remaining_fraction = 1 - iteration / self.steps
            step_size = threat.eps * (2 * patch_size[:, 0] / pixel_count**0.5) * remaining_fraction**2
        # The first step has size zero, so that the initial stripes are evaluated.
        step_size = step_size * (iteration > 0)
        signs = 2.0 * is_positive - 1
        direction = (signs[:, :, None] * row_mask[:, None])[..., None] * column_mask[:, None, None]
        return threat.step(current, direction, step_size, around=clean)


def build_square(eps: float, *, steps: int = _DEFAULT_STEPS) -> Square:
    return Square(steps=steps)
