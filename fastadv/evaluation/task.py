"""An evaluation with every setting resolved: the models, the images, the attacks and the cache key."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from fastadv.attacks.constraints import Constraints
from fastadv.attacks.threat_model import AttackNorm
from fastadv.data.dataset import Batch, ImageDataset
from fastadv.evaluation.cache_key import FINGERPRINT_SAMPLE_COUNT, CacheKey, ModelFingerprint, hash_text
from fastadv.evaluation.config import EvaluationConfig
from fastadv.evaluation.result import MaskSummary, Restrictions
from fastadv.evaluation.suites import QUICK_SAMPLE_COUNT, Suite, select_suite
from fastadv.evaluation.target import EvaluationTarget
from fastadv.instrumentation.model_analysis import count_forward_flops

_TYPICAL_PASS_COUNT = 400


@dataclass(frozen=True)
class EvaluationTask:
    """The models are on `device`, in eval mode."""

    target: EvaluationTarget
    source: nn.Module | None
    config: EvaluationConfig
    device: torch.device

    def estimate_flops(self) -> float:
        """Return the order of magnitude of a `standard` evaluation's work."""
        forward_flops = count_forward_flops(self.target.model, self.load_example(2).images)
        return forward_flops * _TYPICAL_PASS_COUNT * len(self.data)

    @property
    def eps(self) -> float:
        return self.target.eps

    @property
    def norm(self) -> AttackNorm:
        return self.target.norm

    @cached_property
    def constraints(self) -> Constraints:
        return self.config.load_constraints(self.norm, self.target.data.shape, self.device)

    @property
    def restrictions(self) -> Restrictions | None:
        """What limits the threat model besides its norm and eps. None if nothing does."""
        restrictions = Restrictions()
        if mask := self.constraints.mask:
            restrictions["mask"] = MaskSummary(pixel_count=mask.pixel_count, digest=mask.compute_digest())
        if self.constraints.quantize:
            restrictions["quantize"] = True
        if self.target.target_index is not None:
            restrictions["target"] = self.target.classes[self.target.target_index]
        return restrictions or None

    @cached_property
    def suite(self) -> Suite:
        return select_suite(self.config, self.eps, self.norm, self.target.data.shape[0], self.source is not None)

    def split_by_eps(self) -> list["EvaluationTask"]:
        """Return one task for each value of eps, in ascending order. The last has this task's `eps`."""
        eps_values = sorted(set(self.config.eps or [self.eps]))
        return [replace(self, target=replace(self.target, eps=eps)) for eps in eps_values]

    @cached_property
    def _rows(self) -> Tensor | slice:
        data = self.target.data
        if self.config.limit:
            return data.select_representative_indices(min(self.config.limit, len(data)))
        if self.suite.name == "quick":
            return data.compute_stratified_order(0)[:QUICK_SAMPLE_COUNT]
        return slice(None)

    @cached_property
    def data(self) -> ImageDataset:
        """The images to attack."""
        return self.target.data[self._rows]

    @property
    def indices(self) -> Tensor:
        """The index of each image of `data` in the user's test set."""
        return self.target.indices[self._rows]

    def load_example(self, sample_count: int) -> Batch:
        """Return a stratified subset of `data`."""
        return self.data[self.data.compute_stratified_order(0)[:sample_count]].to_batch(self.device)

    def compute_cache_key(self) -> CacheKey:
        example = self.load_example(FINGERPRINT_SAMPLE_COUNT)
        models = [model for model in (self.target.model, self.source) if model is not None]
        eps_values = [task.eps for task in self.split_by_eps()]
        settings = (
            self.suite,
            eps_values,
            self.norm,
            self.restrictions,
            self.config.seed,
            self.config.draws,
            self.config.amp,
            self.target.classes,
        )
        return CacheKey(
            models=[ModelFingerprint.compute(model, example) for model in models],
            data=self.data.compute_fingerprint(),
            settings=hash_text(repr(settings)),
        )
