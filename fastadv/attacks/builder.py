"""`build_attack`: an attack for a caller's own loop, which checks, traces and captures the model once."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fastadv.attacks.algorithms.pgd import Pgd
from fastadv.attacks.fixed_length import LossFunction
from fastadv.attacks.input_validation import override_caller_modes, require_image_batch
from fastadv.attacks.invocation import AttackInvoker, AttackPlan, draw_seed
from fastadv.attacks.live_model import ChannelValues, LiveModelConfig, get_first_row
from fastadv.attacks.registry import ATTACKS
from fastadv.attacks.runner import IterateSelection
from fastadv.attacks.threat_model import AttackNorm
from fastadv.device import get_amp_dtype
from fastadv.errors import InputError, make_unknown_choice_error, require
from fastadv.models.function_module import Model, to_module

_SEED_STRIDE = 0x9E3779B1
"""Odd and large, so that nearby seeds give disjoint sequences of per-call seeds."""


def require_valid_seed(seed: int | None) -> None:
    is_valid = seed is None or (isinstance(seed, int) and 0 <= seed < 2**32)
    require(is_valid, f"seed is {seed!r}, but must be an integer from 0 to {2**32 - 1}.")


class BuiltAttack:
    """Maps images and labels to adversarial images, against the current weights of its model."""

    def __init__(
        self, model: Model, plan: AttackPlan, config: LiveModelConfig, *, amp: bool | None, seed: int | None
    ) -> None:
        self._model = to_module(model)
        self._plan = plan
        self._invoker = AttackInvoker(config, traces_runner=True)
        self._amp = amp
        self._seed = seed
        self._call_count = 0

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return fp32 images in [0, 1], which do not require a gradient."""
        require_image_batch(images)
        device = images.device
        amp = torch.is_autocast_enabled(device.type) if self._amp is None else self._amp
        dtype = get_amp_dtype(device) if amp else torch.float32
        seed = draw_seed() if self._seed is None else (self._seed + self._call_count * _SEED_STRIDE) % 2**32
        with override_caller_modes(device):
            adversarial = self._invoker.run_attack(
                self._plan, self._model, images, labels, dtype=dtype, seed=seed, first_row=get_first_row(len(images))
            )
        self._call_count += 1
        return adversarial

    def state_dict(self) -> dict[str, int]:
        """Return the position in the noise sequence of `seed`."""
        return {"call_count": self._call_count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._call_count = state["call_count"]


def _select_iterate(name: str, keep: IterateSelection | None, restarts: int) -> IterateSelection:
    if keep is None:
        return "last" if name == "pgd" and restarts == 1 else ATTACKS[name].keep
    require(name == "pgd", f"keep is an option of pgd, not of {name}.")
    if keep not in ("last", "latest"):
        raise make_unknown_choice_error("keep", str(keep), ("last", "latest"))
    return keep


def build_attack(
    model: Model,
    name: str = "pgd",
    *,
    eps: float | None = None,
    norm: AttackNorm | None = None,
    loss: str | LossFunction | None = None,
    restarts: int = 1,
    keep: Literal["last", "latest"] | None = None,
    mean: ChannelValues = None,
    std: ChannelValues = None,
    seed: int | None = None,
    amp: bool | None = None,
    trace: bool = True,
    compile: bool = False,
    **options: Any,
) -> BuiltAttack:
    """Return `attack(images, labels)`. It runs `model` in eval mode, and restores its modes and buffers.

    Args:
        model: A module or a function. It may be wrapped in DistributedDataParallel or `torch.compile`.
        name: A function of `fastadv.attacks`, such as "pgd" or "apgd-ce".
        eps: The radius, for pixels in [0, 1]. Every attack but "deepfool" and "cw" requires it.
        norm: "linf" (the default), "l2" or "l1".
        loss: "ce", "margin", or a function of `(logits, labels)` to maximize.
        restarts: The number of runs of a randomized attack.
        keep: For "pgd": the "last" iterate (the default without restarts), or the "latest" misclassified one.
        mean: Subtracted from the pixels before `model`: one value, or one for each channel.
        std: Divides the pixels after `mean`.
        seed: Determines the noise of every call. By default, each call draws from torch's generator.
        amp: Whether to search in half precision where the device has it. By default, only under autocast.
        trace: Whether to trace the model and, on a GPU, capture a CUDA graph.
        compile: Whether to compile the trace with Inductor.
        options: The attack's own, such as `steps` and `step_size`.
    """
    name = str(name).lower().replace("_", "-")
    if name not in ATTACKS:
        raise make_unknown_choice_error("attack", name, ATTACKS)
    spec = ATTACKS[name]
    loss_function = loss if callable(loss) else None
    if isinstance(loss, str) and (loss != "ce" or name not in ("fgsm", "ifgsm", "mi-fgsm")):
        options["loss"] = loss
    for option in (*options, *(["restarts"] if restarts != 1 else [])):
        if not spec.accepts_option(option):
            raise InputError(f"{name} has no option {option!r}. Its options are: {', '.join(spec.defaults) or 'none'}.")
    require_valid_seed(seed)
    radius = math.inf if eps is None else eps
    attack = spec.build(radius, **options)
    if attack.is_minimum_norm:
        require(eps is None and norm in (None, "l2"), f"{name} minimizes the L2 distance, and takes no eps or norm.")
        norm = "l2"
    else:
        require(eps is not None, f"{name} requires eps, the radius for pixels in [0, 1], as in eps=8 / 255.")
    iterate = _select_iterate(name, keep, restarts)
    is_training_attack = isinstance(attack, Pgd) and restarts == 1 and iterate == "last"
    require(
        loss_function is None or is_training_attack,
        'A callable loss requires fgsm, ifgsm, mi-fgsm or pgd, with restarts=1 and keep="last".',
    )
    plan = AttackPlan(
        attack=attack,
        eps=radius,
        norm=norm or "linf",
        restarts=restarts,
        keep=iterate,
        loss_function=loss_function,
        is_training_attack=is_training_attack,
    )
    config = LiveModelConfig(mean=mean, std=std, trace=trace, compile=compile)
    return BuiltAttack(model, plan, config, amp=amp, seed=seed)
