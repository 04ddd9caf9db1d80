"""Runs benchmark processes that set up in parallel and then measure one at a time.

A stage that measures time calls `wait_for_exclusive_access` after its set-up. While it measures, every other stage
is blocked in that call or suspended. A stage that never calls it, such as a test run, only runs in parallel.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_READY_FILE_VARIABLE = "FASTADV_BENCH_READY_FILE"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: Sequence[str]
    """For `python`."""
    timeout: float = 60.0
    """Seconds of exclusive access, after which the stage is killed."""


def wait_for_exclusive_access() -> None:
    """Block until the scheduler has suspended every other stage. Without a scheduler, return at once."""
    if ready_file := os.environ.pop(_READY_FILE_VARIABLE, None):
        Path(ready_file).touch()
        sys.stdin.readline()


class _StageProcess:
    def __init__(self, stage: Stage, output_directory: Path, environment: Mapping[str, str]) -> None:
        self.stage = stage
        self.timed_out = False
        self.exclusive_seconds = 0.0
        self._ready_file = output_directory / f"{stage.name}.ready"
        with (output_directory / f"{stage.name}.log").open("w") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, *stage.arguments],
                env={**environment, _READY_FILE_VARIABLE: str(self._ready_file)},
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def is_waiting(self) -> bool:
        return self.is_running() and self._ready_file.exists()

    def is_setting_up(self) -> bool:
        return self.is_running() and not self._ready_file.exists()

    def send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def terminate(self) -> None:
        self.timed_out |= self.is_running()
        self.send_signal(signal.SIGKILL)
        self._process.wait()
        self._ready_file.unlink(missing_ok=True)

    def run_exclusively(self, deadline: float) -> None:
        start_time = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", min(self.stage.timeout, deadline - start_time))
        self.terminate()
        self.exclusive_seconds = time.monotonic() - start_time

    def get_status(self) -> str:
        if self.timed_out:
            return "timed out"
        if self.is_running():
            return "running"
        return "ok" if self._process.returncode == 0 else "failed"


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _save_archive(processes: Sequence[_StageProcess], output_directory: Path) -> None:
    summary = {
        process.stage.name: {"result": process.get_status(), "exclusive_seconds": round(process.exclusive_seconds, 1)}
        for process in processes
    }
    (output_directory / "summary.json").write_text(json.dumps(summary, indent=2))
    shutil.make_archive(str(output_directory), "gztar", output_directory)


def run_stages(
    stages: Sequence[Stage], output_directory: Path, timeout: float, environment: Mapping[str, str]
) -> dict[str, str]:
    """Return each stage's status. Stages measure in the order given, and all end within `timeout` seconds.

    After each one, the logs and results in `output_directory` are also saved as `output_directory`.tar.gz.
    """
    deadline = time.monotonic() + timeout
    processes = [_StageProcess(stage, output_directory, environment) for stage in stages]
    try:
        while time.monotonic() < deadline and any(process.is_running() for process in processes):
            # A slow set-up may delay the stages that are ready by half of the remaining time at most.
            set_up_deadline = (time.monotonic() + deadline) / 2
            _wait_until(lambda: not any(process.is_setting_up() for process in processes), set_up_deadline)
            waiting = [process for process in processes if process.is_waiting()]
            suspended = [process for process in processes if process not in waiting]
            for process in suspended:
                process.send_signal(signal.SIGSTOP)
            for process in waiting:
                process.run_exclusively(deadline)
                print(f"{process.stage.name}: {process.get_status()}", flush=True)
                _save_archive(processes, output_directory)
            for process in suspended:
                process.send_signal(signal.SIGCONT)
    finally:
        for process in processes:
            process.terminate()
        _save_archive(processes, output_directory)
    return {process.stage.name: process.get_status() for process in processes}
