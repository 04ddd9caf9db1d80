"""The public attack functions. Each returns fp32 images in [0, 1], within `eps` of the inputs if it takes an `eps`.

Without a `seed`, the seed is drawn from torch's generator. `amp` searches in half precision where the device has it,
and then in fp32. A gradient that is blocked is restored with BPDA, or the model is refused.

The checks and the traces of a model are cached until it changes or is freed.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor

from fastadv.attacks.input_validation import require_image_batch, set_attack_modes
from fastadv.attacks.invocation import AttackInvoker, AttackPlan, draw_seed
from fastadv.attacks.live_model import LiveModelConfig
from fastadv.attacks.registry import ATTACKS
from fastadv.attacks.threat_model import AttackNorm
from fastadv.compiler.execution_config import Rewrite
from fastadv.device import get_amp_dtype
from fastadv.models.function_module import Model

# A single call does not amortize a trace. A CUDA graph holds its memory for the lifetime of the model, and only small
# batches gain from one. The fused kernels need a trace, so they would make the second call's result differ.
_CONFIG = LiveModelConfig(
    rewrites=Rewrite.ALL & ~Rewrite.FUSE_KERNELS, max_graph_bytes=2**28, eager_call_count=1, emulates_trace=True
)
_invokers: weakref.WeakKeyDictionary[Model, AttackInvoker] = weakref.WeakKeyDictionary()


@contextmanager
def _acquire_invoker(model: Model) -> Iterator[AttackInvoker]:
    """Remove the invoker from the cache while it is in use, so that no two threads share its input buffers."""
    invoker = AttackInvoker(_CONFIG, traces_runner=False)
    # An unhashable model, or one that takes no weak reference, is not cached.
    with suppress(TypeError):
        invoker = _invokers.pop(model, invoker)
    yield invoker
    with suppress(TypeError):
        _invokers[model] = invoker


def run_attack(
    name: str,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float = math.inf,
    norm: AttackNorm = "l2",
    restarts: int = 1,
    seed: int | None = None,
    amp: bool = False,
    **options: Any,
) -> Tensor:
    """Run the registered attack `name` with its `options`. The default threat model suits minimum-norm attacks."""
    spec = ATTACKS[name]
    plan = AttackPlan(attack=spec.build(eps, **options), eps=eps, norm=norm, restarts=restarts, keep=spec.keep)
    if seed is None:
        seed = draw_seed() if spec.is_randomized else 0
    require_image_batch(images)
    dtype = get_amp_dtype(images.device) if amp else torch.float32
    with set_attack_modes(images.device), _acquire_invoker(model) as invoker:
        return invoker.run_attack(plan, model, images, labels, dtype=dtype, seed=seed)


def _get_default(attack_name: str, option_name: str) -> Any:
    return ATTACKS[attack_name].defaults[option_name]


def fgsm(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: AttackNorm = "linf", amp: bool = False
) -> Tensor:
    """One step of length `eps` (Goodfellow et al., 2015)."""
    return run_attack("fgsm", model, images, labels, eps=eps, norm=norm, amp=amp)


def ifgsm(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("ifgsm", "steps"),
    step_size: float | None = None,
    norm: AttackNorm = "linf",
    amp: bool = False,
) -> Tensor:
    """Steps of `eps / steps`, with no random start (Kurakin et al., 2016)."""
    return run_attack("ifgsm", model, images, labels, eps=eps, norm=norm, amp=amp, steps=steps, step_size=step_size)


def mi_fgsm(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("mi-fgsm", "steps"),
    step_size: float | None = None,
    momentum: float = _get_default("mi-fgsm", "momentum"),
    norm: AttackNorm = "linf",
    amp: bool = False,
) -> Tensor:
    """IFGSM along a running sum of normalised gradients (Dong et al., 2018)."""
    return run_attack(
        "mi-fgsm",
        model,
        images,
        labels,
        eps=eps,
        norm=norm,
        amp=amp,
        steps=steps,
        step_size=step_size,
        momentum=momentum,
    )


def pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("pgd", "steps"),
    step_size: float | None = None,
    norm: AttackNorm = "linf",
    restarts: int = 1,
    loss: Literal["ce", "margin"] = _get_default("pgd", "loss"),
    start_radius: float | None = None,
    seed: int | None = None,
    amp: bool = False,
) -> Tensor:
    """Projected gradient ascent (Madry et al., 2018). Returns the latest misclassified iterate, or the last.

    The random start has radius `eps`; the SADS paper uses `start_radius=step_size`, and 0 disables it.
    """
    return run_attack(
        "pgd",
        model,
        images,
        labels,
        eps=eps,
        norm=norm,
        amp=amp,
        steps=steps,
        restarts=restarts,
        seed=seed,
        step_size=step_size,
        loss=loss,
        start_radius=start_radius,
    )


def apgd_ce(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("apgd-ce", "steps"),
    norm: AttackNorm = "linf",
    restarts: int = 1,
    seed: int | None = None,
    amp: bool = False,
) -> Tensor:
    """Auto-PGD on the cross-entropy (Croce and Hein, 2020). Returns the latest misclassified iterate."""
    return run_attack(
        "apgd-ce", model, images, labels, eps=eps, norm=norm, amp=amp, steps=steps, restarts=restarts, seed=seed
    )


def apgd_t(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("apgd-t", "steps"),
    norm: AttackNorm = "linf",
    restarts: int = 1,
    seed: int | None = None,
    amp: bool = False,
) -> Tensor:
    """Auto-PGD with the targeted DLR loss, once for each of the nine highest-scoring incorrect classes."""
    return run_attack(
        "apgd-t", model, images, labels, eps=eps, norm=norm, amp=amp, steps=steps, restarts=restarts, seed=seed
    )


def square(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = _get_default("square", "steps"),
    norm: AttackNorm = "linf",
    restarts: int = 1,
    seed: int | None = None,
    amp: bool = False,
) -> Tensor:
    """A random search with `steps` queries and no gradients (Andriushchenko et al., 2020). It stops at a success."""
    return run_attack(
        "square", model, images, labels, eps=eps, norm=norm, amp=amp, steps=steps, restarts=restarts, seed=seed
    )


def deepfool(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    steps: int = _get_default("deepfool", "steps"),
    overshoot: float = _get_default("deepfool", "overshoot"),
) -> Tensor:
    """A minimum-norm L2 attack, with no `eps` bound (Moosavi-Dezfooli et al., 2016)."""
    return run_attack("deepfool", model, images, labels, steps=steps, overshoot=overshoot)


def cw(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    steps: int = _get_default("cw", "steps"),
    rounds: int = _get_default("cw", "rounds"),
    step_size: float = _get_default("cw", "step_size"),
) -> Tensor:
    """The minimum L2 perturbation over `rounds` searches of up to `steps` Adam steps (Carlini and Wagner, 2017)."""
    return run_attack("cw", model, images, labels, steps=steps, rounds=rounds, step_size=step_size)
