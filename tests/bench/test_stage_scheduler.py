import json
import os
import tarfile
from pathlib import Path

from bench.stage_scheduler import Stage, run_stages

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
BARRIER = "from bench.stage_scheduler import wait_for_exclusive_access; wait_for_exclusive_access()"


def make_stage(name, *statements, timeout=60):
    return Stage(name, ["-c", "\n".join(statements)], timeout)


def test_stages_continue_after_a_crash_and_a_hang(tmp_path):
    output_directory = tmp_path / "results"
    output_directory.mkdir()
    stages = [
        make_stage("crash", "raise SystemExit(3)"),
        make_stage("hang", BARRIER, "import time; time.sleep(600)", timeout=0.5),
        make_stage("valid", BARRIER, "print('measured')"),
    ]
    statuses = run_stages(stages, output_directory, 120, ENVIRONMENT)
    assert statuses == {"crash": "failed", "hang": "timed out", "valid": "ok"}
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        assert archive.extractfile("./valid.log").read() == b"measured\n"
        summary = json.load(archive.extractfile("./summary.json"))
    assert {name: entry["result"] for name, entry in summary.items()} == statuses


def test_stages_measure_in_order_after_every_set_up(tmp_path):
    def append_event(event):
        return f"print({event!r}, file=open('events', 'a'), flush=True)"

    output_directory = tmp_path / "results"
    output_directory.mkdir()
    delay = "import time; time.sleep(0.3)"
    stages = [
        make_stage("first", delay, append_event("set-up"), BARRIER, delay, append_event("first")),
        make_stage("second", append_event("set-up"), BARRIER, append_event("second")),
    ]
    run_stages(stages, output_directory, 120, ENVIRONMENT)
    assert Path("events").read_text().split() == ["set-up", "set-up", "first", "second"]
