"""Reads and writes result files. Each records the machine that produced it."""

import json
import platform
from pathlib import Path
from typing import Any

import torch

from fastadv.atomic_io import write_json
from fastadv.device import describe_device

RESULTS_DIRECTORY = Path(__file__).with_name("results")
Record = dict[str, Any]
"""A JSON object."""


def _round_floats(record: Record) -> Record:
    return json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))


def describe_machine(device: str | None) -> str:
    """Return the device, the torch version and the thread count. Cloud CPUs share a name, so add the ISA level."""
    description = describe_device(device)
    if device == "cpu" or not torch.cuda.is_available():
        description += f", {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    thread_count = torch.get_num_threads()
    unit = "core" if thread_count == 1 else "cores"
    return f"{description}, {thread_count} {unit}"


def save_result(path: Path, record: Record, device: str | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"machine": describe_machine(device), **_round_floats(record)})


def add_result_row(name: str, label: str, row: Record, **fields: Any) -> None:
    """Read `name`.json again before the update, since another process may have added rows."""
    rows = load_result(name).get("rows", {}) | {label: row}
    save_result(RESULTS_DIRECTORY / f"{name}.json", fields | {"rows": rows})


def load_result(name: str, directory: Path = RESULTS_DIRECTORY) -> Record:
    """Return the record in `name`.json, or an empty one if it has not been measured."""
    path = directory / f"{name}.json"
    if not path.exists():
        return {}
    return json.loads(path.read_text())
