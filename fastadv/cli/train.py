import argparse
from dataclasses import dataclass
from pathlib import Path

from fastadv import methods
from fastadv.atomic_io import to_json
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.distributed import init_distributed
from fastadv.errors import require
from fastadv.run_directory import Run, read_config
from fastadv.training.api import train
from fastadv.training.config import TrainingConfig
from fastadv.training.method_selection import TRAIN_REMEDY, get_recorded_method


@dataclass(frozen=True)
class TrainPaths:
    out: str | None = None
    """The run directory, which must be new or empty. Unset: a new one under ./runs."""
    config: str | None = None
    """A run's config.toml, to repeat it. Flags override it."""


def _read_config_method(tokens: list[str]) -> str | None:
    config_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    config_parser.add_argument("--config", nargs="?")
    config = config_parser.parse_known_args(tokens)[0].config
    if not config:
        return None
    path = Path(config).expanduser()
    return get_recorded_method(read_config(path), path, TRAIN_REMEDY)


def report_run_status(run: Run, as_json: bool) -> int:
    with init_distributed() as distributed_context:
        if not distributed_context.is_primary:
            return 0
    if as_json:
        print(to_json({"path": str(run.path), **run.summary}, indent=2))
    return int(run.summary["status"] == "failed")


def run(tokens: list[str]) -> int:
    """The method comes first, because its options are among the flags."""
    name = tokens.pop(0) if tokens and not tokens[0].startswith("-") else _read_config_method(tokens)
    names = ", ".join([*methods.METHODS, "FILE.py:CLASS"])
    require(name or {"-h", "--help"} & set(tokens), f"Name a method first, as in `fastadv train sads`: {names}.")
    method_class = methods.load_method(name)[1] if name else methods.Method
    summary = f"{method_class.__doc__}" if name else f"Train with one of: {names}. Name one to see its own options too."
    summary += " A preset replaces some of these defaults: see `fastadv list --json`."
    flags = parse_flags(
        f"train {name or 'METHOD'}", summary, tokens, TrainingConfig, method_class, TrainPaths, OutputOptions
    )
    as_json = flags.pop("json", False)
    return report_run_status(train(name, **flags), as_json)
