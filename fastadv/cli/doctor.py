import os
from dataclasses import asdict, dataclass

import torch
from rich.table import Table

from fastadv.atomic_io import to_json
from fastadv.cli.flags import OutputOptions, parse_flags
from fastadv.common_options import DeviceOptions
from fastadv.console import stdout_console


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(DeviceOptions):
    compile: bool = True
    """Include the torch.compile paths, which take most of the time."""


def run(tokens: list[str]) -> int:
    flags = parse_flags(
        "doctor", "Check every kernel and fast path against the reference.", tokens, DoctorOptions, OutputOptions
    )
    if flags.get("device") == "cpu" or not torch.cuda.is_available():
        # Triton reads this when a kernel is defined, so it must come before the import below.
        os.environ["TRITON_INTERPRET"] = "1"
    from fastadv.device import describe_device
    from fastadv.diagnostics.doctor import run_checks

    findings = run_checks(flags.get("device"), flags.get("compile", True))
    all_passed = all(finding.result != "FAILED" for finding in findings)
    machine = describe_device(flags.get("device"))
    if flags.get("json"):
        checks = [asdict(finding) for finding in findings]
        print(to_json({"ok": all_passed, "device": machine, "checks": checks}, indent=2))
    else:
        table = Table("Check", "Result", "Detail", title=machine)
        for finding in findings:
            style = "red" if finding.result == "FAILED" else None
            table.add_row(finding.check, finding.result, finding.detail, style=style)
        stdout_console.print(table)
    return int(not all_passed)
