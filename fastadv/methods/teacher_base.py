from dataclasses import dataclass
from typing import Any

from fastadv.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class TeacherMethod(Method):
    """The methods that need a robust model to begin with."""

    teacher: str | None = None
    """A robust run on the same classes. Unset: one is trained first, with pgd and the same settings."""

    def frozen_runs(self, grey: bool) -> dict[str, str | dict[str, Any]]:
        return {"teacher": self.teacher or {"method": "pgd"}}
