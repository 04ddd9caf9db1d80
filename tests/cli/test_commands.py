import json
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv import device
from fastadv.cli import main


@pytest.fixture
def short_run_flags(small_npz):
    return ["--data", str(small_npz), "--model", "mnist-c", "--eps", "12/255", "--epochs", "1", "--device", "cpu"]


def test_help_does_not_import_torch():
    code = "import sys; from fastadv.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    assert (
        "train METHOD"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.compiles
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the profiler's errors are kept")
def test_profiler_writes_no_log_lines(monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    code = (
        "import torch, fastadv.benchmarking.workload as w; print(w.measure_peak_bytes(lambda: torch.ones(256), 'cpu'))"
    )
    process = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("1024\n", "")


def test_a_methods_options_are_flags_with_their_docstrings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "pgd", "--help"])
    assert "Attack steps for each update" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "Name a method"),
        ("train sad", "Did you mean 'sads'?"),
        ("train sads --eps 8", "Did you mean 8/255?"),
        ("train sads --eps 8/0", "not a number"),
        ("train sads --eps nan", "not a number"),
        ("train sads --eps=-0.1", "zero or more"),
        ("train sads --norm l2", "needs --eps"),
        ("train sads --epochs 0", "--epochs is 0"),
        ("train sads --epochs many", "--epochs"),
        ("train sads --dropout-p 1", "--dropout-p"),
        ("train sads --steps 3", "--steps"),
        ("train sads --data minst", "Did you mean 'mnist'?"),
        ("train sads --data absent.npz", "does not exist"),
        ("train sads --model resnet", "Unknown model"),
        ("train sads --model torchvision:resnet18", "fails on a batch of float32 1x28x28"),
        ("train sads --preset imagenet", "Unknown preset"),
        ("train sads --mean 0.5,0.5", "one a channel"),
        ("train sads --weights absent.pt", "does not exist"),
        ("train sads --device tpu", "Unknown device"),
        ("train sads --device cuda:99", "--device cpu"),
        ("train sads --device cpu --cuda-graph", "needs a CUDA device"),
        ("train --config absent.toml", "Cannot read the config"),
        ("resume", "Name the run directory"),
        ("resume absent", "not a run directory"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(arguments, message, capsys, tmp_path):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_non_empty_directory_is_never_overwritten(short_run_flags, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert [main(["train", "sads", *short_run_flags, "--out", out]) for out in (".", "notes.txt")] == [2, 2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_json_is_all_of_standard_output(short_run_flags, capsys, monkeypatch):
    monkeypatch.setattr(device, "get_amp_dtype", lambda _: torch.float32)
    assert main(["train", "nt", *short_run_flags, "--amp", "--json"]) == 0
    captured = capsys.readouterr()
    run = fastadv.Run.open(json.loads(captured.out)["path"])
    assert (run.config["method"], run.config["eps"], run.summary["status"]) == ("normal", 12 / 255, "ok")
    for phrase in ("stays in fp32", "Linf eps 12/255", "img/s", "Quick estimate on 200 test images"):
        assert phrase in captured.err


def test_divergence_exits_1(short_run_flags, capsys):
    assert main(["train", "sads", *short_run_flags, "--lr", "1e9", "--json"]) == 1
    assert "finite" in json.loads(capsys.readouterr().out)["reason"]


def test_first_log_line_names_the_sample_dataset(capsys):
    assert (
        main(["train", "normal", "--limit", "640", "--epochs", "2", "--model", "compact", "--optimizer", "adamw"]) == 0
    )
    first_line = capsys.readouterr().err.splitlines()[0]
    assert "bundled sample" in first_line and "--data" in first_line


def test_fgsm_training_reports_its_collapse(half_size_npz, capsys):
    arguments = f"train fgsm --data {half_size_npz} --model tests.helpers:build_small_cnn --eps 0.3 --epochs 4 --json"
    assert main(arguments.split()) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["status"] == "collapsed" and "COLLAPSED" in captured.err


def test_list_includes_methods_models_and_presets(capsys):
    assert main(["list", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert "sads" in listing["methods"] and "wrn-34-10" in listing["models"]
    assert listing["presets"]["cifar10"]["sads"] == {"dropout_p": 0.6, "dropout_ratio": 0.6}


def test_doctor_passes_and_fails_on_a_wrong_kernel(capsys, monkeypatch):
    from fastadv_kernels import linf_step

    monkeypatch.setattr(linf_step, "reference", lambda current, *_: current)
    assert main(["doctor", "--no-compile", "--json"]) == 1
    results = {check["check"]: check["result"] for check in json.loads(capsys.readouterr().out)["checks"]}
    assert [name for name, result in results.items() if result == "FAILED"] == ["kernel linf_step"]
    assert results["schedules and noise: fp32, rewritten, traced"] == "ok"


@pytest.mark.compiles
def test_resume_after_sigkill_equals_an_uninterrupted_run(short_run_flags, tmp_path):
    arguments = ["train", "sads", *short_run_flags[:-4], "--epochs", "6", "--device", "cpu", "--out"]
    assert main([*arguments, "uninterrupted"]) == 0
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen([sys.executable, "-m", "fastadv", *arguments, "killed"], env=environment)
    metrics = tmp_path / "killed/metrics.jsonl"
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 30):
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert main(["resume", "killed"]) == 0
    assert fastadv.Run.open("killed").summary["resumed_from_step"] > 0
    torch.testing.assert_close(
        *(load_file(f"{run}/last.safetensors") for run in ("uninterrupted", "killed")), rtol=0, atol=0
    )


def test_running_out_of_gpu_memory_names_the_remedy(monkeypatch, capsys):
    def raise_out_of_memory(_tokens):
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")

    monkeypatch.setattr("fastadv.cli.eval.run", raise_out_of_memory)
    assert main(["eval"]) == 2
    assert "smaller --batch-size" in " ".join(capsys.readouterr().err.split())
