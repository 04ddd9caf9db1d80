from pathlib import Path

import pytest

from bench.results import Record, save_result
from bench.timing import DEVICE

COMPARISONS = pytest.StashKey[list[tuple[str, Record]]]()


@pytest.fixture
def publish(request, benchmark):
    """Show a record's `ms` in the terminal summary. With --results, also save the record."""

    def publish_record(name, record):
        benchmark.extra_info.update(record)
        request.config.stash.setdefault(COMPARISONS, []).append((name, record["ms"]))
        if results_directory := request.config.getoption("--results"):
            save_result(Path(results_directory, f"{DEVICE}-{name}.json"), record)

    return publish_record


def pytest_terminal_summary(terminalreporter, config):
    for name, timings in config.stash.get(COMPARISONS, []):
        terminalreporter.section(f"{name}: side by side")
        reference_ms = next(iter(timings.values()))
        for contender, milliseconds in timings.items():
            terminalreporter.line(f"{contender:40}{milliseconds:12,.2f} ms{milliseconds / reference_ms:8.2f}x")
