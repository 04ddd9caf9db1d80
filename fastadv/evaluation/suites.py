"""The attacks of each evaluation suite."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from fastadv.attacks.algorithms.apgd import Apgd
from fastadv.attacks.algorithms.margin_pgd import MarginPgd, SmoothedMarginPgd
from fastadv.attacks.algorithms.pgd import Pgd, make_fgsm, make_ifgsm, to_eps_units
from fastadv.attacks.algorithms.square import Square
from fastadv.attacks.base import Attack
from fastadv.attacks.losses import MAX_TARGET_CLASSES
from fastadv.attacks.registry import ATTACKS
from fastadv.attacks.runner import IterateSelection
from fastadv.attacks.screen import SCREEN_NAME, SCREEN_STEPS
from fastadv.errors import require
from fastadv.evaluation.config import EvaluationConfig

QUICK_SAMPLE_COUNT = 500
VERDICT_SUITES = ("standard", "full")
_RESTART_STEPS = 20
"""At equal cost, several short runs reach a larger margin than one long run."""
_SQUARE_PROPOSAL_COUNT = 8
StageCategory = Literal[
    "screen", "restarts", "iterative", "single-step", "transfer", "gradient-free", "reference", "fp32"
]
_NAME_BY_CATEGORY = {"screen": SCREEN_NAME, "restarts": "margin-restarts", "fp32": "apgd-fp32"}


@dataclass(frozen=True)
class Stage:
    attack: Attack | None
    """None selects the reference AutoAttack."""
    category: StageCategory = "iterative"
    restarts: int = 1
    keep: IterateSelection = "first"
    runs_targets_together: bool = False

    @property
    def name(self) -> str:
        if self.attack is None:
            return "autoattack"
        if self.category in _NAME_BY_CATEGORY:
            return _NAME_BY_CATEGORY[self.category]
        name = self.attack.name
        if self.category == "transfer":
            name = f"transfer-{name}"
        if self.restarts > 1:
            name += f"-x{self.restarts}"
        return name

    @property
    def passes(self) -> int:
        """The approximate number of model passes for a sample that stays robust."""
        if self.attack is None:
            return 0
        runs_per_restart = MAX_TARGET_CLASSES if self.attack.needs_targets else 1
        passes_per_run = self.attack.steps * self.attack.passes_per_step * self.attack.rows_per_sample
        return passes_per_run * self.restarts * runs_per_restart


@dataclass(frozen=True)
class Suite:
    name: str
    stages: list[Stage]
    cascade: bool = True
    """Whether each attack runs only on the samples that are robust to all earlier attacks."""

    @property
    def is_minimum_norm(self) -> bool:
        return any(stage.attack is not None and stage.attack.is_minimum_norm for stage in self.stages)

    @property
    def has_fp32_stage(self) -> bool:
        return any(stage.category == "fp32" for stage in self.stages)

    @property
    def uses_gradients(self) -> bool:
        """Whether any attack uses the evaluated model's own gradient."""
        attacks = [stage.attack for stage in self.stages if stage.category != "transfer"]
        return any(attack is None or attack.uses_gradients for attack in attacks)


def add_fp32_stage(suite: Suite) -> Suite:
    """Repeat APGD in fp32 after the iterative stages, since half precision can weaken it on a non-smooth loss."""
    index = [stage.category for stage in suite.stages].index("single-step")
    return replace(suite, stages=[*suite.stages[:index], Stage(Apgd(), "fp32"), *suite.stages[index:]])


def _build_transfer_stage(attack: Attack) -> Stage:
    return Stage(attack, "transfer", keep="last")


def _build_single_stage(attack_name: str, config: EvaluationConfig, eps: float, has_source: bool) -> Stage:
    spec = ATTACKS[attack_name]
    options = config.attack_options
    restarts = options.pop("restarts", 1)
    attack = spec.build(eps, **options)
    if has_source:
        require(
            attack.supports_transfer and restarts == 1,
            "--source requires a suite, or --attack fgsm, ifgsm, mi-fgsm or pgd without restarts.",
        )
        return _build_transfer_stage(attack)
    return Stage(attack, restarts=restarts, keep="last" if spec.keep == "last" else "first")


def _build_paper_stages(eps: float, channels: int, has_source: bool) -> list[Stage]:
    """The SADS paper's Tables 1 to 3 and 5, with MNIST's parameters for grayscale images and CIFAR-10's for RGB."""
    steps = 40 if channels == 1 else 7
    step_size = 0.01 if channels == 1 else 2 / 255
    relative_step_size = min(1.0, to_eps_units(step_size, eps) or 1.0)
    white_box = [
        make_fgsm(),
        make_ifgsm(steps),
        Pgd(steps=steps, relative_step_size=relative_step_size, relative_start_radius=relative_step_size),
    ]
    black_box = [make_fgsm(), make_ifgsm(steps, momentum=1.0)] if has_source else []
    return [Stage(attack, keep="last") for attack in white_box] + [
        _build_transfer_stage(attack) for attack in black_box
    ]


def _adapt_to_few_images(stage: Stage) -> Stage:
    """Return a stage with as many passes, which fills a batch from few images."""
    attack = stage.attack
    if attack is not None and stage.category == "gradient-free":
        steps = math.ceil(attack.steps / _SQUARE_PROPOSAL_COUNT)
        return replace(stage, attack=Square(steps=steps, proposal_count=_SQUARE_PROPOSAL_COUNT))
    return replace(stage, runs_targets_together=attack is not None and attack.needs_targets)


def select_suite(config: EvaluationConfig, eps: float, norm: str, channels: int, has_source: bool) -> Suite:
    if config.has_user_attack:
        require(not has_source, "--source requires a suite or a built-in attack. Load the source model in your attack.")
        return Suite("single attack", [Stage(config.user_attack, restarts=config.restarts or 1)])
    if config.attack:
        return Suite("single attack", [_build_single_stage(config.attack, config, eps, has_source)])
    transfer_stages = [_build_transfer_stage(make_ifgsm(40, 0.1, momentum=1.0))] if has_source else []
    match config.suite:
        case "quick":
            return Suite("quick", [Stage(make_fgsm(), "single-step"), Stage(Pgd(steps=20)), *transfer_stages])
        case "paper":
            require(norm == "linf", "The paper suite is Linf. For its L2 table, use --attack deepfool or --attack cw.")
            return Suite("paper", _build_paper_stages(eps, channels, has_source), cascade=False)
        case "autoattack":
            require(not has_source, "AutoAttack has no transfer attack. Leave out --source.")
            return Suite("autoattack", [Stage(None, "reference")])
    # The weaker attacks run after APGD, so that their successes are evidence of gradient masking.
    full_stages = [
        Stage(Apgd()),
        Stage(Apgd(targeted=True)),
        Stage(make_fgsm(), "single-step"),
        *transfer_stages,
        Stage(Square(), "gradient-free"),
    ]
    if config.suite == "full":
        return Suite("full", full_stages)
    margin_stages = [
        Stage(MarginPgd(steps=SCREEN_STEPS), "screen"),
        Stage(SmoothedMarginPgd(steps=_RESTART_STEPS), "restarts"),
    ]
    return Suite("standard", [*margin_stages, *map(_adapt_to_few_images, full_stages)])
