"""The evaluation config. Each field is a flag of `fastadv eval` and a keyword of `fastadv.evaluate`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from fastadv.attacks.base import MAX_RESTARTS, MAX_STEPS
from fastadv.attacks.registry import ATTACKS
from fastadv.attacks.threat_model import AttackNorm, require_valid_eps
from fastadv.attacks.user_attack import UserAttack, load_user_attack
from fastadv.common_options import ExecutionOptions
from fastadv.config_parsing import bounded_field, format_flag
from fastadv.errors import make_unknown_choice_error, require
from fastadv.evaluation.threat_config import ThreatConfig

_MAX_EPS_COUNT = 100
_ATTACK_OPTION_NAMES = ("steps", "step_size", "restarts", "loss", "start_radius")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(ThreatConfig, ExecutionOptions):
    suite: Literal["quick", "standard", "full", "paper", "autoattack"] | None = None
    """Unset: standard, a screen and then APGD and Square in order of margin. full runs those on every image."""
    attack: str | None = field(default=None, metadata={"accepts_objects": True})
    """Instead of a suite: fgsm, ifgsm, mi-fgsm, pgd, apgd-ce, apgd-t, square, deepfool, cw, or your file.py:Attack."""
    eps: tuple[float, ...] | None = None
    """The perturbation bound, for pixels in [0, 1]: 8/255, or 2/255,4/255 for a curve. Unset: the run's or data's."""
    norm: AttackNorm | None = None
    """The norm that eps bounds. Unset: the run's, or linf."""
    steps: int | None = bounded_field(None, 1, MAX_STEPS)
    """With --attack: iterations, or queries for square."""
    step_size: float | None = None
    """With --attack: in pixel units, like eps. For cw, Adam's learning rate."""
    restarts: int | None = bounded_field(None, 1, MAX_RESTARTS)
    """With --attack: the number of random restarts."""
    loss: Literal["ce", "margin"] | None = None
    """With --attack pgd: cross-entropy, or Carlini and Wagner's margin."""
    start_radius: float | None = None
    """With --attack pgd: the radius of the random start. Unset: eps. The SADS paper uses the step size."""
    limit: int | None = bounded_field(None, 1)
    """Evaluate N images: the first N if they represent the classes, and otherwise a stratified subset."""
    batch_size: int | None = bounded_field(None, 1)
    """Affects speed only. Unset: chosen from the device, the model and the image size."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the attacks."""
    draws: int = bounded_field(15, 1, 10_000)
    """A model with random outputs is scored by the majority vote of this many passes."""
    save_adversarial: str | None = None
    """Write each image's worst case to this new .npz file."""

    def __post_init__(self) -> None:
        require(not (self.suite and self.attack), "Give --suite or --attack, not both.")
        if isinstance(self.attack, str) and ":" not in self.attack and self.attack not in ATTACKS:
            raise make_unknown_choice_error("--attack", self.attack, [*ATTACKS, "file.py:Attack"])
        if self.suite == "autoattack":
            self.require_unrestricted("--suite autoattack")
            require(self.target is None, "--suite autoattack does not support --target. Use --suite standard.")
        if self.eps is not None:
            require(1 <= len(self.eps) <= _MAX_EPS_COUNT, f"--eps takes 1 to {_MAX_EPS_COUNT} values.")
            for eps in self.eps:
                require_valid_eps(eps, self.norm or "l2", has_mask=self.mask is not None)
        super().__post_init__()
        for option_name in self.attack_options:
            attack_names = [name for name, spec in ATTACKS.items() if spec.accepts_option(option_name)]
            require(
                self.attack in attack_names or (self.has_user_attack and option_name == "restarts"),
                f"{format_flag(option_name)} requires --attack {' or '.join(attack_names)}. "
                "A suite's settings are fixed.",
            )

    @property
    def has_user_attack(self) -> bool:
        if isinstance(self.attack, str):
            return self.attack not in ATTACKS
        return self.attack is not None

    @cached_property
    def user_attack(self) -> UserAttack:
        return load_user_attack(self.attack)

    @property
    def max_eps(self) -> float | None:
        return max(self.eps) if self.eps else None

    @property
    def attack_options(self) -> dict[str, Any]:
        """The options of `attack` that are set."""
        return {name: value for name in _ATTACK_OPTION_NAMES if (value := getattr(self, name)) is not None}
