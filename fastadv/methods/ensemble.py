import random
from dataclasses import dataclass
from typing import Any, Literal

from fastadv.attacks.losses import cross_entropy
from fastadv.data.dataset import Batch
from fastadv.errors import require
from fastadv.methods.base import Context
from fastadv.methods.fgsm import Fgsm

GRAYSCALE_ENSEMBLES = {
    letters[0]: [f"mnist-{letter}" for letter in letters] for letters in ("abc", "bcd", "cda", "dab")
}
COLOR_ENSEMBLES = {"a": ["resnet34", "resnet18"], "b": ["resnet34", "vgg16"], "c": ["resnet18", "vgg16"]}


@dataclass(frozen=True, kw_only=True)
class Ensemble(Fgsm):
    """Ensemble adversarial training (Tramer et al., 2018): FGSM from the model itself or from a frozen one."""

    source: tuple[str, ...] | None = None
    """Runs to attack, with commas between. Unset: those of --ensemble are trained first."""
    ensemble: Literal["a", "b", "c", "d"] = "a"
    """Which sources of the SADS paper's Table 7 to train. d is for grey images only."""

    def frozen_runs(self, grey: bool) -> dict[str, str | dict[str, Any]]:
        table = GRAYSCALE_ENSEMBLES if grey else COLOR_ENSEMBLES
        require(self.source or self.ensemble in table, "Colour images have the ensembles a, b and c only.")
        runs: Any = self.source or [{"method": "normal", "model": model} for model in table[self.ensemble]]
        return {f"source-{index}": run for index, run in enumerate(runs, 1)}

    def setup(self, example: Batch) -> dict[str, Any]:
        return {"frozen_count": len(self.frozen_runs(grey=example.images.shape[1] == 1))}

    def phase(self, progress: float, state: dict[str, Any]) -> int:
        """A draw that every rank and every resume repeats."""
        return random.Random(progress).randrange(1 + state["frozen_count"])

    def step(self, context: Context) -> None:
        model = context.model
        (images, labels) = context.batch
        rows = self.select_adversarial_rows(context.batch)
        source = [model, *context.frozen][int(context.phase)]  # type: ignore[call-overload]
        # The source's prediction replaces the label, which would otherwise leak into the perturbation.
        gradient = source.compute_input_gradient(
            images[rows], lambda logits: cross_entropy(logits, logits.argmax(1))
        ).gradient
        mixed = images.index_copy(0, rows, context.threat.step(images[rows], gradient))
        context.update(self.cross_entropy(model(mixed), labels))
