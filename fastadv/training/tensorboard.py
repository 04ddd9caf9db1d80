"""Copies the metrics to TensorBoard."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastadv.errors import require


def require_tensorboard() -> None:
    require(find_spec("tensorboard"), "--tensorboard needs TensorBoard: pip install 'fastadv[tensorboard]'.")


class TensorBoardLogger:
    def __init__(self, log_directory: Path, completed_steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps that a killed run logged after its last checkpoint are about to be logged again.
        self._writer = SummaryWriter(str(log_directory), purge_step=completed_steps + 1)

    def log_record(self, record: Mapping[str, Any]) -> None:
        scalars = {f"train/{name}": record[name] for name in ("loss", "lr", "dropout_p")}
        scalars |= {f"held_out/{name}": value for name, value in record.get("probe", {}).items()}
        for name, value in scalars.items():
            if isinstance(value, float):
                self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._writer.close()
