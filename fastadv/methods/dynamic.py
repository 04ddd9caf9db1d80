from dataclasses import dataclass

from torch import Tensor

from fastadv.attacks.inner_maximization import PgdIterate
from fastadv.config_parsing import bounded_field
from fastadv.methods.base import Context
from fastadv.methods.pgd import Pgd10Training


@dataclass(frozen=True, kw_only=True)
class Dynamic(Pgd10Training):
    """Dynamic adversarial training (Wang et al., 2019): PGD that stops once it has converged well enough."""

    tolerance: float = bounded_field(0.5, 0)
    """The first-order gap at which an attack stops, at the start. It falls to zero at 5/6 of the run."""

    def step(self, context: Context) -> None:
        model = context.model
        batch = context.batch
        threat = context.threat
        tolerance = (self.tolerance * (1 - context.progress * 6 / 5)).clamp(min=0)

        def stop_at_convergence(iterate: PgdIterate) -> tuple[Tensor, Tensor]:
            dual_norm = iterate.gradient.flatten(1).norm(1 if threat.norm == "linf" else 2, dim=1)
            gap = threat.eps * dual_norm - ((iterate.images - batch.images) * iterate.gradient).sum((1, 2, 3))
            return (iterate.counter == 0) | (gap > tolerance), iterate.counter + 1

        images = self.generate_adversarial(model, batch, threat, stopping_rule=stop_at_convergence).images
        context.update(self.cross_entropy(model(images), batch.labels))
