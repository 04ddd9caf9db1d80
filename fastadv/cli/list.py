from collections.abc import Sequence

from rich.table import Table

from fastadv.atomic_io import to_json
from fastadv.attacks.threat_model import describe_threat
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.console import stdout_console
from fastadv.data.named_datasets import NAMED_DATASETS
from fastadv.methods import METHODS
from fastadv.models.factory import BUILT_IN_MODELS
from fastadv.training.presets import PRESETS


def run(tokens: Sequence[str]) -> int:
    flags = parse_flags("list", "Show the methods, models, data sets and presets.", tokens, OutputOptions)
    methods = {name: (method_class.__doc__ or "").splitlines()[0] for name, method_class in METHODS.items()}
    if flags.get("json"):
        presets = {name: preset.settings | preset.methods for name, preset in PRESETS.items()}
        document = {"methods": methods, "models": [*BUILT_IN_MODELS], "data": [*NAMED_DATASETS], "presets": presets}
        print(to_json(document, indent=2))
        return 0
    method_table = Table("Method", "", box=None)
    preset_table = Table("Preset", "Model", "Threat", "Epochs", box=None)
    for row in methods.items():
        method_table.add_row(*row)
    for name, preset in PRESETS.items():
        settings = preset.settings
        preset_table.add_row(name, settings["model"], describe_threat(settings["eps"], "linf"), str(settings["epochs"]))
    stdout_console.print(method_table, "", preset_table, "")
    stdout_console.print(f"Models: {', '.join(BUILT_IN_MODELS)}\nData: {', '.join(NAMED_DATASETS)}")
    return 0
