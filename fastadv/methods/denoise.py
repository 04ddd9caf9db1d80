from dataclasses import dataclass

from torch import Tensor, nn

from fastadv.methods.pgd import PgdTraining
from fastadv.models.denoising import Denoised


@dataclass(frozen=True, kw_only=True)
class Denoise(PgdTraining):
    """Feature denoising (Xie et al., 2019): PGD training, with non-local means after each stage of the network."""

    @staticmethod
    def adapt(network: nn.Module, example: Tensor) -> nn.Module:
        return network if isinstance(network, Denoised) else Denoised(network, example)
