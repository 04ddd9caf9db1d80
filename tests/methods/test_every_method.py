"""What must hold for every registered method."""

import functools
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import fastadv
from fastadv.cli import main
from fastadv.compiler.capture_checks import require_capturable
from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig
from fastadv.config_parsing import format_flag
from fastadv.errors import Interrupted
from fastadv.methods import METHODS
from tests.helpers import (
    COMPILED,
    CPU,
    TRACED,
    build_tiny_cnn,
    call_after_step,
    flatten_weights,
    get_short_run_options,
    launch_torchrun,
    make_engine,
)

every_method = pytest.mark.parametrize("name", METHODS)
GPU = torch.device("cuda", 0)


def parametrize_methods(*quick):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in METHODS]
    )


def compute_weight_change(name, path, device):
    """Eight steps pass through every phase."""
    engine = make_engine(METHODS[name](), path=path, device=device, lr=0.005)
    before = flatten_weights(engine.module)
    for _ in range(engine.total_steps):
        engine.step()
    return flatten_weights(engine.module) - before


@functools.cache
def compute_eager_weight_change(name, device):
    return compute_weight_change(name, EAGER_FP32, device)


def compute_relative_errors(name, paths, device=CPU):
    eager = compute_eager_weight_change(name, device)
    return [(compute_weight_change(name, path, device) - eager).norm() / eager.norm() for path in paths]


def assert_trains_as_eager(name, path, tolerance, device=CPU):
    assert compute_relative_errors(name, [path], device)[0] < tolerance


def get_half_precision_tolerance(name):
    # TRADES starts closer to the image than half precision resolves, so rounding sets its attack's first direction.
    return 0.45 if name == "trades" else 0.3


@every_method
def test_a_replay_trains_as_eager_does(name):
    assert_trains_as_eager(name, TRACED, 0.02)


@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_traced_half_precision_trains_as_eager_does(name, dtype):
    autocast_error, traced_error = compute_relative_errors(name, [ExecutionConfig(dtype), replace(TRACED, dtype=dtype)])
    assert max(autocast_error, traced_error) < get_half_precision_tolerance(name)
    assert traced_error < autocast_error + 0.15


@pytest.mark.compiles
@parametrize_methods("sads")
def test_a_compiled_step_trains_as_eager_does(name):
    assert_trains_as_eager(name, COMPILED, 0.02)


@pytest.mark.gpu
@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_a_captured_step_trains_as_eager_does(name, dtype):
    assert_trains_as_eager(name, replace(TRACED, dtype=dtype, cuda_graph=True), get_half_precision_tolerance(name), GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_steps_never_synchronize_with_the_gpu(optimizer):
    engine = make_engine(
        METHODS["sads"](), path=replace(TRACED, cuda_graph=True), device=GPU, epochs=10, optimizer=optimizer
    )
    engine.step()
    weights = flatten_weights(engine.module)
    # In this mode, any synchronization raises.
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.state_dict()["step"] == 2
    assert not torch.equal(flatten_weights(engine.module), weights)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_replays_never_read_from_the_device(optimizer):
    engine = make_engine(METHODS["pgd"](), path=TRACED, epochs=10, optimizer=optimizer, averaging=0.1)
    engine.step()
    weights = flatten_weights(engine.module)
    # This raises on any read of a tensor's value.
    with require_capturable():
        engine.step()
    assert engine.state_dict()["step"] == 2
    assert not torch.equal(flatten_weights(engine.module), weights)


def assert_same_weights(*runs):
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in runs), rtol=0, atol=0)


@pytest.mark.thorough
@parametrize_methods("free")
def test_command_line_and_library_agree_and_resume_exactly(name, small_npz, teacher, monkeypatch):
    options = get_short_run_options(name, small_npz, teacher) | {"model": "tests.helpers:build_batch_norm_cnn"}
    assert (
        main(
            [
                "train",
                name,
                "--amp",
                "--out",
                "whole",
                *(f"{format_flag(key)}={value}" for key, value in options.items()),
            ]
        )
        == 0
    )
    with monkeypatch.context() as patch:
        call_after_step(patch, 37, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            fastadv.train(name, amp=True, out="stopped", **options)
    run = fastadv.resume("stopped", model=options["model"])
    assert_same_weights("whole", "stopped")
    assert (run.summary["resumed_from_step"], run.summary["steps"]) == (37, 40) and "traced" in run.summary["fast_path"]
    reopened = fastadv.evaluate(run, model=options["model"], eps=0, suite="quick")
    assert reopened.clean_accuracy == run.summary["clean_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(("names", "compiled"), [(list(METHODS), ""), (["sads"], "1")], ids=["all", "compiled"])
def test_two_ranks_hold_one_model_and_resume_exactly(names, compiled, small_npz, teacher, monkeypatch):
    monkeypatch.setenv("COMPILE", compiled)
    assert launch_torchrun("tests.training.distributed_worker", small_npz, teacher, *names).wait() == 0
    for name in names:
        torch.testing.assert_close(*(torch.load(f"{name}-rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
        assert_same_weights(f"{name}-whole", f"{name}-stopped")
        summary = fastadv.Run.open(f"{name}-stopped").summary
        assert (summary["resumed_from_step"], summary["ranks"]) == (11, 2) and "traced" in summary["fast_path"]
        assert ("compiled" in summary["fast_path"]) == bool(compiled)


@pytest.mark.thorough
def test_missing_teacher_is_trained_first_and_resumes(small_npz, monkeypatch):
    options = get_short_run_options("sads", small_npz, None)
    fastadv.train("igam", model=build_tiny_cnn(1, 14, 10), out="whole", **options)
    with monkeypatch.context() as patch:
        call_after_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted, match="'stopped'"):
            fastadv.train("igam", model=build_tiny_cnn(1, 14, 10), out="stopped", **options)
    run = fastadv.resume("stopped", model=build_tiny_cnn(1, 14, 10))
    teacher = fastadv.Run.open("stopped/teacher")
    assert_same_weights("whole", "stopped")
    assert (teacher.summary["method"], teacher.summary["resumed_from_step"]) == ("pgd", 3)
    assert run.summary["teacher_seconds"] == teacher.summary["train_seconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("igam --teacher absent", "not a run directory"),
        ("igam --teacher TEACHER --model tests.helpers:build_batch_norm_cnn", "takes images of shape"),
        ("lat --teacher TEACHER", "imports user code"),
        ("denoise --model mnist-d", "convolutional"),
        ("free --replays 0", "--replays is 0, but must be 1 or more"),
        ("ates --gap 2", "from 0 to 1"),
    ],
)
def test_invalid_method_input_writes_no_file(arguments, message, teacher, capsys, tmp_path):
    arguments = arguments.replace("TEACHER", str(teacher)).replace(
        "tests.helpers:build_batch_norm_cnn", "tests.helpers:build_batch_norm_cnn --image-size 15"
    )
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
