"""Each sample's worst case over the attacks of an evaluation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastadv.evaluation.progress_cache import StageRecord

NO_ATTACK = -1


def find_broken(record: StageRecord) -> Tensor:
    """A sample with a non-finite gradient never counts as robust."""
    return record["success"] | record["has_nonfinite_gradient"]


@dataclass
class PerSampleResults:
    """CPU tensors with one entry per sample."""

    correct: Tensor
    prediction: Tensor
    adversarial_prediction: Tensor
    attack_index: Tensor
    """The index in `robust_by_attack` of the attack that broke the sample, or `NO_ATTACK`."""
    has_nonfinite_gradient: Tensor
    untargeted_success: Tensor
    """Whether the first attack of the screen broke the sample."""
    distance: Tensor
    """The L2 norm of the successful perturbation."""
    robust_by_attack: dict[str, Tensor]
    adversarial: Tensor | None = None

    @classmethod
    def from_clean(cls, correct: Tensor, prediction: Tensor) -> "PerSampleResults":
        return cls(
            correct=correct,
            prediction=prediction,
            adversarial_prediction=prediction.clone(),
            attack_index=torch.full_like(prediction, NO_ATTACK),
            has_nonfinite_gradient=torch.zeros_like(correct),
            untargeted_success=torch.zeros_like(correct),
            distance=torch.zeros(len(correct)),
            robust_by_attack={},
        )

    @property
    def robust(self) -> Tensor:
        return self.correct & (self.attack_index == NO_ATTACK)

    @property
    def robust_indices(self) -> Tensor:
        return self.robust.nonzero()[:, 0]

    def add_record(self, attack_index: int, indices: Tensor, record: StageRecord) -> None:
        """Update the samples that were still robust. `indices` has each row's sample, and may repeat one."""
        broken = find_broken(record)
        # One row per sample: a success if there is one, or else a non-finite gradient.
        row_order = (broken.int() + record["success"]).argsort(stable=True)
        row_by_index = dict(zip(indices[row_order].tolist(), row_order.tolist(), strict=True))
        rows = torch.tensor(list(row_by_index.values()), dtype=torch.int64)
        rows = rows[self.robust[indices[rows]]]
        if self.adversarial is not None:
            self.adversarial[indices[rows]] = record["images"][rows]
        self.has_nonfinite_gradient[indices[record["has_nonfinite_gradient"]]] = True
        if "untargeted_success" in record:
            self.untargeted_success[indices] = record["untargeted_success"]
        self.attack_index[indices[rows[broken[rows]]]] = attack_index
        success_rows = rows[record["success"][rows]]
        self.distance[indices[success_rows]] = record["distance"][success_rows]
        self.adversarial_prediction[indices[success_rows]] = record["prediction"][success_rows]

    def set_cascade_results(self, attack_names: list[str]) -> None:
        """Set `robust_by_attack` to the samples that are left after each attack and all earlier ones."""
        self.robust_by_attack = {
            name: self.robust | (self.attack_index > index) for index, name in enumerate(attack_names)
        }
