"""Groups evaluations of runs that differ only in their training seed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastadv.evaluation.result import Evaluation
from fastadv.evaluation.saved_results import get_cache_key
from fastadv.models.factory import IN_MEMORY
from fastadv.run_directory import Run

_IGNORED_CONFIG_KEYS = {"seed", "data_fingerprint", "data_dir", "device", "compile", "cuda_graph", "tensorboard"}
"""The seed, the validation split that follows from it, and the settings that do not change what is computed."""
_MIN_SHARED_TRAINING_FRACTION = 0.8
"""The seed selects the validation set, which is about a tenth of the data at most."""


@dataclass(frozen=True)
class NamedEvaluation:
    name: str
    run: Run | None
    result: Evaluation

    @property
    def config(self) -> dict[str, Any]:
        return self.run.config if self.run else {}


def _get_training_settings(run: Run) -> dict[str, Any]:
    settings = {key: value for key, value in run.config.items() if key not in _IGNORED_CONFIG_KEYS}
    if "budget" in settings:
        # The step count was derived from a timing.
        settings.pop("total_steps", None)
    return settings


def _share_training_data(run: Run, other: Run) -> bool:
    """The configs are equal, but `data` can be a Python object, or a path whose content changed between the runs."""
    hashes = run.training_image_hashes
    other_hashes = other.training_image_hashes
    is_named = run.config.get("data", IN_MEMORY) != IN_MEMORY
    if hashes is None or other_hashes is None:
        return is_named
    # With --limit, the seed also selects the training subset.
    if is_named and "limit" in run.config:
        return True
    shared_fraction = min(np.isin(hashes, other_hashes).mean(), np.isin(other_hashes, hashes).mean())
    return bool(shared_fraction >= _MIN_SHARED_TRAINING_FRACTION)


def _are_comparable(result: Evaluation, other: Evaluation) -> bool:
    """Return whether both used the same images, threat model, attacks and source model."""
    key = get_cache_key(result)
    other_key = get_cache_key(other)
    if key is None or other_key is None:
        return False
    return (
        key.data == other_key.data
        and key.settings == other_key.settings
        and result.provenance["source"] == other.provenance["source"]
    )


@dataclass(frozen=True)
class SeedGroup:
    members: list[NamedEvaluation]
    """Two or more, with distinct seeds."""

    @property
    def verdict(self) -> str:
        """The least favorable verdict of the members."""
        return min((member.result.verdict for member in self.members), key=("masked", "unchecked", "sound").index)

    def to_dict(self) -> dict[str, Any]:
        results = [member.result for member in self.members]
        return {
            "runs": [member.name for member in self.members],
            "seeds": [member.config["seed"] for member in self.members],
            "clean_accuracy": compute_statistics([result.clean_accuracy for result in results]),
            "robust_accuracy": compute_statistics([result.robust_accuracy for result in results]),
            "verdict": self.verdict,
        }


def compute_statistics(values: Sequence[float]) -> dict[str, float]:
    """Return the mean and the sample standard deviation."""
    return {"mean": statistics.mean(values), "std": statistics.stdev(values)}


def group_by_seed(evaluations: Sequence[NamedEvaluation]) -> tuple[list[SeedGroup], list[str]]:
    """Return the groups, and a note on each run with a group's training settings that was left out of it."""
    candidates: list[list[NamedEvaluation]] = []
    notes = []
    for evaluation in evaluations:
        run = evaluation.run
        if run is None or "seed" not in run.config:
            continue
        if not run.summary_path.exists() and run.checkpoint_path.exists():
            notes.append(f"{evaluation.name} is not averaged with other runs: its training has not finished.")
            continue
        mismatch = None
        for members in candidates:
            first = members[0]
            assert first.run is not None
            if _get_training_settings(run) != _get_training_settings(first.run):
                continue
            mismatch = _describe_mismatch(evaluation, members)
            if mismatch is None:
                members.append(evaluation)
                break
        else:
            candidates.append([evaluation])
        if mismatch:
            notes.append(mismatch)
    return [SeedGroup(members) for members in candidates if len(members) > 1], notes


def _describe_mismatch(evaluation: NamedEvaluation, members: list[NamedEvaluation]) -> str | None:
    """Return None if `evaluation` can be averaged with `members`, which have its training settings."""
    first = members[0]
    assert evaluation.run is not None and first.run is not None
    for member in members:
        if member.config["seed"] == evaluation.config["seed"]:
            return f"{evaluation.name} is not averaged with {member.name}: they have the same seed."
    if not _share_training_data(evaluation.run, first.run):
        return f"{evaluation.name} is not averaged with {first.name}: their training images differ."
    if not _are_comparable(evaluation.result, first.result):
        return f"{evaluation.name} is not averaged with {first.name}: their test images or attacks differ."
    return None
