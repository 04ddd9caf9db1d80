"""The attack registry. A new attack is one file in `algorithms/` and one line in `ATTACKS`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastadv.attacks.algorithms.apgd import build_apgd_ce, build_apgd_t
from fastadv.attacks.algorithms.carlini_wagner import build_carlini_wagner
from fastadv.attacks.algorithms.deepfool import build_deepfool
from fastadv.attacks.algorithms.pgd import build_fgsm, build_ifgsm, build_mi_fgsm, build_pgd
from fastadv.attacks.algorithms.square import build_square
from fastadv.attacks.base import Attack
from fastadv.attacks.runner import IterateSelection


@dataclass(frozen=True)
class AttackSpec:
    build: Callable[..., Attack]
    """Takes `eps`, then the attack's options as keyword-only parameters with their defaults."""
    keep: IterateSelection = "first"
    """The iterate that the public function returns. An evaluation stops at the first success unless this is "last"."""
    is_randomized: bool = False
    """Whether it takes `restarts` and a seed."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The options of `build`, with their default values."""
        parameters = inspect.signature(self.build).parameters
        return {name: item.default for name, item in parameters.items() if item.kind is item.KEYWORD_ONLY}

    def accepts_option(self, name: str) -> bool:
        return name in self.defaults or (name == "restarts" and self.is_randomized)


ATTACKS = {
    "fgsm": AttackSpec(build_fgsm, keep="last"),
    "ifgsm": AttackSpec(build_ifgsm, keep="last"),
    "mi-fgsm": AttackSpec(build_mi_fgsm, keep="last"),
    "pgd": AttackSpec(build_pgd, keep="latest", is_randomized=True),
    "apgd-ce": AttackSpec(build_apgd_ce, keep="latest", is_randomized=True),
    "apgd-t": AttackSpec(build_apgd_t, keep="latest", is_randomized=True),
    "square": AttackSpec(build_square, is_randomized=True),
    "deepfool": AttackSpec(build_deepfool),
    "cw": AttackSpec(build_carlini_wagner),
}
