import json
import os
import subprocess
import sys

import pytest

from bench.gpu_check import ROOT
from bench.results import load_result


@pytest.mark.compiles
def test_every_stage_runs_on_a_cpu(tmp_path):
    pytest.importorskip("torchattacks")
    command = [sys.executable, "-m", "bench.gpu_check", "--device", "cpu", "--out", tmp_path]
    # The baseline's compilation is torch's own code, and would take longer than all other stages.
    process = subprocess.run(command, cwd=ROOT, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    results_directory = tmp_path / "results"
    summary = json.loads((results_directory / "summary.json").read_text())
    unsuccessful = [name for name, entry in summary.items() if entry["result"] != "ok"]
    assert not unsuccessful, (results_directory / f"{unsuccessful[0]}.log").read_text()
    assert process.returncode == 0
    assert set(load_result("cpu-pgd-slim", results_directory)["ms"]) == {"fastadv", "cuda graph", "torchattacks"}
    assert load_result("cpu-autoattack-sads-default", results_directory)["n"] == 2
    assert "build_attack" in load_result("cpu-own-loop-compact", results_directory)["rows"][0]["ms"]
    assert load_result("cpu-auto-mnist-1s", results_directory)["seeds"][0]["n"] == 16
    assert load_result("cpu-table-4", results_directory)["results"][0]["method"] == "fgsm"
