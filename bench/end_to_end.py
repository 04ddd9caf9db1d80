"""Wall-clock time of whole commands, with empty and with warm kernel caches: `python -m bench.end_to_end`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.results import RESULTS_DIRECTORY, save_result
from bench.timing import DEVICE

_SINGLE_STEP = "train pgd --amp --model resnet18 --steps 2 --batch-size 8 --limit 16 --total-steps 1 --out RUN"
_START_UP_COMMANDS = (f"{_SINGLE_STEP} --no-compile", f"{_SINGLE_STEP} --compile")
_COMMANDS = ("train sads --amp --out RUN", *_START_UP_COMMANDS)
# Inductor keeps its precompiled headers under TMPDIR, whatever its cache directory is.
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR")


def _measure_command_seconds(arguments: Sequence[str], environment: Mapping[str, str]) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "fastadv", *arguments]
    process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start_time
    print(process.stderr, file=sys.stderr)
    # A run that is too short to learn ends as failed, and its time is still valid.
    if "FAILED: " not in process.stderr:
        process.check_returncode()
    return seconds


def time_commands(
    commands: Sequence[str], device: str, path: Path, warm_round_count: int = 1
) -> dict[str, dict[str, float]]:
    """Time each command cold, then warm in interleaved rounds, and save the medians to `path`.

    RUN is the directory of the latest `train`.
    """
    samples: dict[str, dict[str, list[float]]] = {command: {} for command in commands}
    seconds: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for round_index, cache_state in enumerate(["cold", *["warm"] * warm_round_count]):
            run_directory = ""
            for index, command in enumerate(commands):
                if command.startswith("train"):
                    run_directory = f"{temporary_directory}/run-{index}-{round_index}"
                caches = {name: f"{temporary_directory}/{name}-{index}" for name in _CACHE_VARIABLES}
                Path(caches["TMPDIR"]).mkdir(exist_ok=True)
                arguments = [run_directory if word == "RUN" else word for word in command.split()]
                state_samples = samples[command].setdefault(cache_state, [])
                state_samples.append(_measure_command_seconds([*arguments, "--device", device], os.environ | caches))
                seconds.setdefault(command, {})[cache_state] = statistics.median(state_samples)
                save_result(path, {"seconds": seconds, "samples": samples}, device)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-up", action="store_true", help="time only the single-step run, compiled and not")
    if parser.parse_args().start_up:
        path = RESULTS_DIRECTORY / f"{DEVICE}-start-up.json"
        seconds = time_commands(_START_UP_COMMANDS, DEVICE, path, warm_round_count=3)
    else:
        seconds = time_commands(_COMMANDS, DEVICE, RESULTS_DIRECTORY / f"{DEVICE}-commands.json")
    uncompiled, compiled = (seconds[command] for command in _START_UP_COMMANDS)
    baseline = uncompiled["warm"]
    print(f"Uncompiled: {baseline:.1f} s")
    for cache_state, elapsed in compiled.items():
        print(f"Compiled, {cache_state} cache: {elapsed:.1f} s ({elapsed / baseline:.2f}x)")


if __name__ == "__main__":
    main()
