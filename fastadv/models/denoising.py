"""Non-local means between a network's stages (Xie et al., 2019)."""

from torch import Tensor, nn

from fastadv.errors import require
from fastadv.instrumentation.module_state import get_weight_dtype
from fastadv.instrumentation.split_points import ActivationHook, find_split_points

_MAX_POSITIONS = 1024
"""The cost of attention is quadratic in the number of spatial positions."""


class NonLocalMeans(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        embedding_size = max(channels // 2, 1)
        self.query = nn.Linear(channels, embedding_size)
        self.key = nn.Linear(channels, embedding_size)
        self.mix = nn.Linear(channels, channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        for layer in (self.query, self.key):
            nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features: Tensor) -> Tensor:
        positions = features.flatten(2).mT
        queries = self.query(positions)
        attention = (queries @ self.key(positions).mT * queries.shape[2] ** -0.5).softmax(2)
        denoised = self.mix(attention @ positions).mT.unflatten(2, features.shape[2:])
        return features + self.norm(denoised)


class Denoised(nn.Module):
    """`network` with a denoising block after the last split point at each of its four smallest resolutions."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        super().__init__()
        example = example.to(get_weight_dtype(network))
        split_points = [call for call in find_split_points(network, example) if len(call.shape) == 4]
        last_by_resolution = {
            call.shape[2:]: call for call in split_points if 1 < call.shape[2:].numel() <= _MAX_POSITIONS
        }
        require(
            last_by_resolution,
            f"denoise needs a convolutional model with feature maps of 2 to {_MAX_POSITIONS:,} positions.",
        )
        stage_ends = list(last_by_resolution.values())[-4:]
        self.network = network
        self._stage_ends = [call.id for call in stage_ends]
        self.blocks = nn.ModuleList(NonLocalMeans(call.shape[1]) for call in stage_ends).to(example)

    def forward(self, images: Tensor) -> Tensor:
        with ActivationHook(dict(zip(self._stage_ends, self.blocks, strict=True))):
            return self.network(images)
