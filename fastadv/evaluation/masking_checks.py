"""Checks for gradient masking: Athalye et al.'s four tests, and five more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from fastadv.attacks.bpda import BpdaMode
from fastadv.attacks.losses import is_misclassified
from fastadv.attacks.surrogate import GradientDiagnostics, apply_surrogate
from fastadv.compiler.execution_config import EAGER_FP32
from fastadv.data.dataset import Batch
from fastadv.evaluation.result import Check, Verdict
from fastadv.evaluation.statistics import exceeds_tolerance
from fastadv.evaluation.suites import StageCategory
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv_kernels.rng import make_key

MIN_ATTACKED_COUNT = 10
"""With fewer attacked samples, a check could pass although a third of them show masking."""


@dataclass(frozen=True)
class GradientCounts:
    """Only correctly classified samples count as zero or non-finite."""

    sample_count: int
    zero_count: int
    nonfinite_count: int


def count_degenerate_gradients(model: nn.Module, diagnostics: GradientDiagnostics, batch: Batch) -> GradientCounts:
    """Count on the cross-entropy of the model's own outputs. BPDA applies, since it has a check of its own."""
    module = apply_surrogate(model, GradientDiagnostics(bpda_mode=diagnostics.bpda_mode))
    classifier = Classifier(module, EAGER_FP32, CounterRng(make_key(0, batch.images.device)))
    correct = ~is_misclassified(classifier.predict(batch.images), batch.labels)
    norms = classifier.input_gradient(*batch).flatten(1).abs().amax(1)[correct]
    return GradientCounts(len(correct), int((norms == 0).sum()), int((~norms.isfinite()).sum()))


def _check_count(name: str, count: int, sample_count: int, description: str) -> Check:
    return Check(
        name, not exceeds_tolerance(count, sample_count), f"{count:,} of {sample_count:,} images {description}."
    )


def check_outputs(
    diagnostics: GradientDiagnostics, counts: GradientCounts, nonfinite_count: int, sample_count: int
) -> list[Check]:
    """`nonfinite_count` of `sample_count` samples had a non-finite gradient during the attacks."""
    if counts.nonfinite_count / counts.sample_count >= nonfinite_count / sample_count:
        nonfinite_count = counts.nonfinite_count
        sample_count = counts.sample_count
    comparison = "different" if diagnostics.is_stochastic else "the same"
    determinism_finding = f"The same images gave {comparison} outputs on each of three passes."
    logits_finding = "The outputs do not sum to one."
    if diagnostics.outputs_probabilities:
        logits_finding = "The model returns probabilities, which saturate, and not logits."
    has_own_gradient = diagnostics.bpda_mode is BpdaMode.OFF
    gradient_finding = "The model's own gradient predicts the change of its outputs."
    if not has_own_gradient:
        gradient_finding = "A non-differentiable step blocks the model's gradient, in whole or in part."
    return [
        Check("Outputs are not random", not diagnostics.is_stochastic, determinism_finding),
        Check("Outputs are logits", not diagnostics.outputs_probabilities, logits_finding),
        Check("Gradients match finite differences", has_own_gradient, gradient_finding),
        _check_count(
            "Gradients are not zero", counts.zero_count, counts.sample_count, "have a gradient of exactly zero"
        ),
        _check_count("Gradients are finite", nonfinite_count, sample_count, "gave a gradient that is not finite"),
    ]


def check_attack_ranking(success_counts: Mapping[StageCategory, int], sample_count: int) -> list[Check]:
    """`success_counts` holds each category's successes on samples that were robust to both APGD attacks."""

    def check_category(category: StageCategory, name: str, description: str) -> Check:
        return _check_count(name, success_counts[category], sample_count, description)

    checks = [check_category("single-step", "Iterative attacks beat one step", "withstood APGD and fell to FGSM")]
    gradient_free_name = "White-box attacks beat black-box, gradient-free ones"
    if "transfer" in success_counts:
        description = "withstood APGD and fell to images made on the source model"
        checks.append(check_category("transfer", "White-box attacks beat black-box ones", description))
        gradient_free_name = "Gradient attacks beat a gradient-free one"
    description = "withstood APGD and fell to Square, which uses no gradients"
    checks.append(check_category("gradient-free", gradient_free_name, description))
    return checks


def check_larger_eps(
    find_robust: Callable[[float, Tensor], Tensor],
    correct: Tensor,
    success: Tensor,
    eps: float,
    max_eps: float,
    *,
    has_mask: bool = False,
    has_target: bool = False,
) -> list[Check]:
    """`find_robust(eps, active_mask)` runs APGD-CE. The first attack broke the samples in `success` at `eps`."""
    checks = []
    # Inside a mask, even an unbounded change may be too small to alter the prediction.
    # Likewise, a model need not predict a target class for any input.
    if not (has_mask or has_target):
        robust_count = int(find_robust(max_eps, correct).sum())
        description = "withstood APGD with no limit on the change"
        checks.append(_check_count("An unbounded attack always succeeds", robust_count, len(correct), description))
    # Beyond half of `max_eps`, the range [0, 1] limits a mask's pixels, so twice eps may allow no more than eps.
    if not has_mask or 2 * eps <= max_eps / 2:
        robust_count = int(find_robust(min(2 * eps, max_eps), success).sum())
        description = "fell at eps and withstood APGD at twice eps"
        checks.append(_check_count("A larger budget does not help the model", robust_count, len(correct), description))
    return checks


def determine_verdict(checks: list[Check], attacked_count: int) -> tuple[Verdict, str]:
    """Return the verdict and its reason."""
    for check in checks:
        if not check.passed:
            finding = check.finding[0].lower() + check.finding[1:]
            return "masked", f"Gradient attacks cannot be trusted on this model: {finding}"
    if attacked_count < MIN_ATTACKED_COUNT:
        return "unchecked", (
            f"Only {attacked_count} correctly classified image(s) were attacked, "
            f"and the checks for masked gradients need {MIN_ATTACKED_COUNT}."
        )
    return "sound", f"All {len(checks)} checks for masked gradients passed, so the attacks' gradients can be trusted."
