"""Attack objectives. Each maps logits and labels to one value per sample."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_TARGET_CLASSES = 9


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def shifted_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Equals `cross_entropy`, and keeps the label's gradient where its fp32 probability rounds to 1.

    The maximum is not detached, so its logit gets minus the sum of the other gradients, in place of `1.0 - 1.0`.
    """
    return cross_entropy(logits - logits.max(1, keepdim=True).values, labels)


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(other_logits)), computed in log space so that large logits do not overflow."""
    log_probabilities = logits.log_softmax(1)
    return (log_probabilities.exp() * (log_probabilities - other_logits.log_softmax(1))).sum(1)


def gather_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def mask_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Set the logit of each row's entry in `classes` to negative infinity."""
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) == classes[:, None], -torch.inf)


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Carlini and Wagner's loss: the largest incorrect logit minus the label's logit."""
    return mask_class_logits(logits, labels).amax(1) - gather_class_logits(logits, labels)


def targeted_dlr_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The scale-invariant targeted difference of logits ratio (DLR). With fewer than four classes, the margin."""
    margin = gather_class_logits(logits, targets) - gather_class_logits(logits, labels)
    if logits.shape[1] < 4:
        return margin
    top_logits = logits.topk(4).values
    return margin / (top_logits[:, 0] - (top_logits[:, 2] + top_logits[:, 3]) / 2 + 1e-12)


def select_target_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """Return up to `MAX_TARGET_CLASSES` incorrect classes, in descending order of logit."""
    finite_logits = logits.nan_to_num()
    return mask_class_logits(finite_logits, labels).topk(min(MAX_TARGET_CLASSES, logits.shape[1] - 1)).indices


def is_misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Logits that contain NaN count as misclassified, regardless of `argmax`."""
    return (logits.argmax(1) != labels) | logits.isnan().any(1)


LOSSES = {"ce": shifted_cross_entropy, "margin": margin_loss}
