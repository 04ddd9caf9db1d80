"""The artifact cache and the check of compiled code. Most tests replace Inductor with a compiler that is instant."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.functional import dropout, dropout2d

import fastadv
from fastadv import device as device_module
from fastadv.compiler import artifact_cache, compiled_segment
from fastadv.compiler.artifact import Artifact
from fastadv.compiler.compiled_segment import MiscompilationError, measure_error
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.loops import run_loop
from fastadv.device import disable_tf32
from fastadv.rng import CounterRng
from fastadv.runtime.program import build_program, raise_compile_error
from fastadv_kernels.rng import make_key
from tests.compiler.fake_compiler import substitute_operator
from tests.helpers import CPU, SMALL_CNN

COMPILED = ExecutionConfig(trace=True, compile=True)
aten = torch.ops.aten


def build_strict_program(function, state=()):
    return build_program(function, COMPILED, state, CPU, on_compile_error=raise_compile_error)


def apply_layers(values):
    for _ in range(4):
        values = (values * 1.5).sin()
    return values


def build_graph(factor=2):
    graph = torch.fx.Graph()
    left = graph.placeholder("left")
    right = graph.placeholder("right")
    graph.output([graph.call_function(aten.add.Tensor, (left, right), {"alpha": factor})])
    return graph


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs that missed the cache. The artifact is the graph's own Python code."""
    graphs = []

    def compile_graph(graph, inputs, device):
        graphs.append(graph)
        code = GraphModule(nn.Module(), graph).code
        return Artifact(f"import torch\n{code}\ndef call(inputs): return forward(None, *inputs)", [], {})

    monkeypatch.setitem(
        sys.modules, "fastadv.compiler.inductor", type("Inductor", (), {"compile_graph": compile_graph})
    )
    return graphs


def assert_graph_adds():
    inputs = [torch.ones(3), torch.ones(3)]
    (result,) = artifact_cache.load_or_compile(build_graph(), inputs, CPU)(inputs)
    assert result.tolist() == [3, 3, 3]


def test_a_graph_is_compiled_once_and_stored_privately(compiled_graphs, tmp_path):
    assert_graph_adds()
    assert_graph_adds()
    (entry,) = (tmp_path / "cache/fastadv/compiled").iterdir()
    assert len(compiled_graphs) == 1
    assert entry.stat().st_mode & 0o777 == 0o600
    assert entry.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:-9], lambda content: content.replace(b"alpha = 2", b"alpha = 3")],
    ids=["empty", "truncated", "edited"],
)
def test_a_damaged_entry_is_rebuilt(compiled_graphs, tmp_path, damage):
    assert_graph_adds()
    (entry,) = (tmp_path / "cache/fastadv/compiled").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert_graph_adds()
    assert_graph_adds()
    assert len(compiled_graphs) == 2


def test_a_directory_that_others_can_write_is_not_read(compiled_graphs, tmp_path):
    assert_graph_adds()
    (tmp_path / "cache/fastadv/compiled").chmod(0o777)
    assert_graph_adds()
    assert len(compiled_graphs) == 2


def test_compiling_works_without_a_cache_directory(compiled_graphs, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert_graph_adds()


def test_the_key_covers_the_graph_and_the_layouts_but_not_the_values():
    matrix = torch.ones(4, 4)

    def compute_key(right, factor=2):
        return artifact_cache.compute_cache_key(build_graph(factor), [matrix, right], CPU)

    other = torch.zeros(4, 4)
    variants = [other, matrix, other.t(), other.double(), other[:1], torch.zeros(17)[1:].view(4, 4)]
    keys = [*map(compute_key, variants), compute_key(other, 3), compute_key(other, 2.0)]
    assert len(set(keys)) == len(keys)
    assert compute_key(torch.rand(4, 4)) == keys[0]


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("torch.__version__", "0.1"),
        ("torch.get_num_threads", lambda: 999),
        ("torch.cpu.get_capabilities", dict),
        ("torch.are_deterministic_algorithms_enabled", lambda: True),
        ("torch.backends.cudnn.deterministic", True),
        ("os.environ", {"TORCHINDUCTOR_MAX_AUTOTUNE": "1"}),
    ],
)
def test_the_key_covers_the_environment(monkeypatch, target, value):
    inputs = [torch.ones(3), torch.ones(3)]
    key = artifact_cache.compute_cache_key(build_graph(), inputs, CPU)
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        changed_key = artifact_cache.compute_cache_key(build_graph(), inputs, CPU)
    assert changed_key != key


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 9.0], [3.0, 4.0], 1.0),
        ([3e-30, 9e-30], [3e-30, 4e-30], 1.0),
        ([1.0, 3.0], [torch.inf, 2.0], 0.5),
        ([torch.nan, 2.0], [1.0, 2.0], torch.inf),
        ([1.0], [1.0, 1.0], torch.inf),
        ([10**9, 1], [10**9, 0], 0.5),
    ],
)
def test_error_matches_its_closed_form(actual, expected, error):
    assert measure_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)


def plant_miscompilation(monkeypatch, operator, replacement):
    monkeypatch.setattr(compiled_segment, "load_or_compile", substitute_operator(operator, replacement))


def test_a_small_wrong_update_of_a_large_weight_is_detected(monkeypatch):
    plant_miscompilation(monkeypatch, aten.add_.Tensor, aten.sub_.Tensor)
    weight = torch.rand(64) + 1
    original = weight.clone()
    with pytest.raises(MiscompilationError, match="update of input"):
        build_strict_program(lambda: [weight.add_(1e-3 * apply_layers(weight))], [weight])
    assert torch.equal(weight, original)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_small_wrong_attack_step_is_detected(monkeypatch, in_loop):
    plant_miscompilation(monkeypatch, aten.sin.default, aten.cos.default)
    images = torch.randn(64)

    def run_attack():
        if in_loop:
            rng = CounterRng(key)
            return run_loop(2, lambda values: [values + 1e-3 * apply_layers(values)], [images], rng)
        return [images + 1e-3 * apply_layers(images).sign()]

    key = make_key(0, CPU)
    with pytest.raises(MiscompilationError):
        build_strict_program(run_attack)


def test_a_result_that_consists_of_rounding_error_is_accepted(monkeypatch):
    plant_miscompilation(monkeypatch, aten.mean.dim, lambda values, *options: values.double().mean(*options).float())
    values = torch.rand(256, 50)

    def compute_zero():
        activations = apply_layers(values)
        return [(activations - activations.mean(1, keepdim=True)).sum(1)]

    assert measure_error(*build_strict_program(compute_zero)(), *compute_zero()) > 0.5


def test_a_mutated_tensor_and_its_view_reach_the_compiler_as_one_input(monkeypatch):
    weight = torch.rand(4, 4)
    expected = weight.clone()
    key = make_key(0, CPU)
    input_lists = []

    def record_inputs(graph, inputs, device):
        input_lists.append(inputs)
        return substitute_operator(None, None)(graph, inputs, device)

    def run_step(tensor):
        transposed = tensor.mul_(2).t()
        (values,) = run_loop(2, lambda values: [values @ transposed], [tensor], CounterRng(key))
        return [tensor.add_(apply_layers(values @ transposed))]

    monkeypatch.setattr(compiled_segment, "load_or_compile", record_inputs)
    build_strict_program(lambda: run_step(weight), [weight])()
    torch.testing.assert_close([weight], run_step(expected))
    assert [tensor.data_ptr() for tensor in input_lists[-1]].count(weight.data_ptr()) == 1


def test_a_miscompiled_program_runs_uncompiled_by_default(monkeypatch, capsys):
    plant_miscompilation(monkeypatch, aten.sin.default, aten.cos.default)
    values = torch.randn(64)
    (result,) = build_program(lambda: [apply_layers(values)], COMPILED, [], CPU)()
    assert torch.equal(result, apply_layers(values))
    assert "Running without compiling" in capsys.readouterr().err


def train_briefly(data, output_directory, **options):
    options |= {"model": SMALL_CNN, "steps": 2, "total_steps": 2, "limit": 64, "batch_size": 16, "device": "cpu"}
    return fastadv.train("pgd", data=data, out=output_directory, **options)


def test_training_falls_back_from_a_miscompiled_step(monkeypatch, small_npz, tmp_path):
    plant_miscompilation(monkeypatch, aten.threshold_backward.default, lambda gradient, *_: -gradient)
    run = train_briefly(small_npz, tmp_path / "compiled", compile=True)
    reference = train_briefly(small_npz, tmp_path / "uncompiled", compile=False)
    assert run.summary["fast_path"] == "fp32, rewritten, traced"
    assert run.summary["best_probe"] == reference.summary["best_probe"]


def test_a_short_run_compiles_only_its_step(monkeypatch, small_npz, tmp_path):
    graphs = []
    monkeypatch.setattr(compiled_segment, "load_or_compile", substitute_operator(None, None))

    def record_graph(graph, constants, options=None):
        if options:
            graphs.append(graph)
        return executor_class(graph, constants, options)

    executor_class = fastadv.runtime.program.GraphExecutor
    monkeypatch.setattr("fastadv.runtime.program.GraphExecutor", record_graph)
    run = train_briefly(small_npz, tmp_path / "run", compile=True)
    assert run.summary["fast_path"] == "fp32, rewritten, traced, compiled"
    (graph,) = graphs
    assert any("_fused_sgd_" in str(node.target) for node in graph.nodes)


def test_a_gpu_compiles_models_with_layer_norm_sooner(monkeypatch):
    monkeypatch.setattr(device_module, "can_compile", lambda _: True)
    gpu = torch.device("cuda")
    assert device_module.should_compile(gpu, 5e15, nn.Sequential(nn.LayerNorm(4)))
    assert not device_module.should_compile(gpu, 5e15, nn.Sequential(nn.BatchNorm2d(4)))


@disable_tf32()
def check_compiled_program():
    """Covers views of an input, mutation, a constant, a model's own dropout, and an exception in a kernel."""
    torch.manual_seed(0)
    images = torch.rand(4, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    kernel = torch.rand(8, 8, 1, 1)
    total = torch.zeros(2, 4)
    indices = torch.arange(4)

    def run_step():
        features = dropout2d(dropout(torch.conv2d(images, kernel).relu()))
        total[1].add_(apply_layers(features).mean((1, 2, 3))[indices] * torch.tensor([1.0, 2.0, 3.0, 4.0]))
        return [total[1], features]

    program = build_strict_program(run_step, [total])
    assert not total.any()
    results = []
    for function in (program, build_program(run_step, replace(COMPILED, compile=False), [total], CPU)):
        torch.manual_seed(1)
        total.zero_()
        row, features = function()
        assert row.data_ptr() == total[1].data_ptr()
        results.append([total.clone(), features])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    indices.fill_(99)
    with pytest.raises(RuntimeError, match="out of bounds"):
        program()


@pytest.mark.compiles
def test_a_second_process_runs_the_compiled_code_without_inductor(request, tmp_path):
    thread_count = torch.get_num_threads()
    key = artifact_cache.compute_cache_key(build_graph(), [], CPU)
    check_compiled_program()
    assert artifact_cache.compute_cache_key(build_graph(), [], CPU) == key
    script = (
        f"import sys, torch; torch.set_num_threads({thread_count}); from {__name__} import check_compiled_program;"
        "check_compiled_program(); assert 'torch._inductor.compile_fx' not in sys.modules"
    )
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=request.config.rootpath, check=True)
