"""The resumable state of a running attack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor


def ignore_update() -> None:
    """The default `CheckpointStore.on_update`."""


@dataclass
class CheckpointStore:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Keyed by a scope's prefix and a name. It is replaced in one assignment, so an interrupt cannot corrupt it."""
    on_update: Callable[[], None] = ignore_update


@dataclass(frozen=True)
class AttackCheckpoint:
    """One scope of a `CheckpointStore`. Without a store, it saves nothing."""

    store: CheckpointStore | None = None
    prefix: str = ""

    def open_scope(self, name: str) -> "AttackCheckpoint":
        return replace(self, prefix=f"{self.prefix}{name}/")

    def load(self) -> dict[str, Tensor]:
        """Return this scope's tensors, without those of its nested scopes."""
        tensors = self.store.tensors if self.store else {}
        in_scope = {key.removeprefix(self.prefix): tensors[key] for key in tensors if key.startswith(self.prefix)}
        return {name: tensor for name, tensor in in_scope.items() if "/" not in name}

    def save(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace this scope's tensors, and discard its nested scopes. The tensors are not copied."""
        if self.store is None:
            return
        others = {key: tensor for key, tensor in self.store.tensors.items() if not key.startswith(self.prefix)}
        self.store.tensors = others | {self.prefix + name: tensor for name, tensor in tensors.items()}
        self.store.on_update()


NO_CHECKPOINT = AttackCheckpoint()
