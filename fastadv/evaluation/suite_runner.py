"""Runs a suite's stages at one eps, and keeps each sample's worst case."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.evaluation.progress_cache import StageRecord
from fastadv.evaluation.sample_results import PerSampleResults, find_broken
from fastadv.evaluation.stage_runner import StageRunner
from fastadv.evaluation.suites import Stage, Suite


@dataclass(frozen=True)
class SuiteRunner:
    stage_runner: StageRunner
    suite: Suite
    eps: float
    results: PerSampleResults
    """Updated in place. A sample that was broken at a smaller eps stays broken."""

    def run_stage(self, stage: Stage, indices: Tensor, targets: Tensor | None = None) -> StageRecord:
        record = self.stage_runner.run(self.suite, stage, self.eps, indices, targets)
        self.results.add_record(self.suite.stages.index(stage), indices, record)
        return record

    def run_cascade(self) -> None:
        """Run each stage on the images that are still robust."""
        for stage in self.suite.stages:
            indices = self.results.robust_indices
            if len(indices):
                self.run_stage(stage, indices)

    def run_independently(self) -> None:
        """Run every stage on every image, and set each stage's own entry of `robust_by_attack`."""
        indices = torch.arange(len(self.results.correct))
        for stage in self.suite.stages:
            self.results.robust_by_attack[stage.name] = ~find_broken(self.run_stage(stage, indices))
