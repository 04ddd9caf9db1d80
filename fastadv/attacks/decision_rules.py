"""Model wrappers that change what counts as a misclassification, so that every attack applies unchanged."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

NOT_TARGET_LABEL = 0
"""The label of every image for `TargetClassModel`."""


class TargetClassModel(nn.Module):
    """Returns two logits: the largest of the other classes, and that of the class `target_index`."""

    def __init__(self, module: nn.Module, target_index: int) -> None:
        super().__init__()
        self.module = module
        self.target_index = target_index
        self.training = module.training

    def forward(self, images: Tensor) -> Tensor:
        logits = self.module(images).float()
        is_target = torch.arange(logits.shape[1], device=logits.device) == self.target_index
        return torch.stack([logits.masked_fill(is_target, -torch.inf).amax(1), logits[:, self.target_index]], dim=1)


class MajorityVoteModel(nn.Module):
    """Returns how many of `draw_count` passes predict each class. The mean outputs break ties."""

    def __init__(self, module: nn.Module, draw_count: int) -> None:
        super().__init__()
        self.module = module
        self.draw_count = draw_count
        self.training = module.training

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([self.module(images).float() for _ in range(self.draw_count)])
        vote_counts = one_hot(logits.argmax(2), logits.shape[2]).sum(0)
        return vote_counts + 0.5 * logits.mean(0).softmax(1)
