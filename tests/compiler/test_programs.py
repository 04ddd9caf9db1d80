"""Tracing freezes Python numbers just as a CUDA graph does, so these tests stand in for capture on a CPU."""

import random

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fastadv.compiler.capture_checks import NotCapturableError
from fastadv.compiler.loops import run_loop
from fastadv.compiler.tracing import trace_function
from fastadv.rng import CounterRng
from fastadv.runtime.program import build_program
from fastadv_kernels.rng import make_key
from tests.helpers import CPU, TRACED

UNCAPTURABLE_FUNCTIONS = {
    "item": lambda x: x * x.sum().item(),
    "item of a constant": lambda x: x * x[0].item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * float(x.numpy()[0]),
    "boolean index": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "python random": lambda x: x * random.random(),
    "numpy random": lambda x: x * np.random.rand(),
}


@pytest.mark.parametrize("function", UNCAPTURABLE_FUNCTIONS.values(), ids=UNCAPTURABLE_FUNCTIONS)
def test_uncapturable_function_is_refused(function):
    values = torch.rand(3)
    with pytest.raises(NotCapturableError):
        trace_function(lambda: [function(values)])


def run_counted_loop(count, body, *carry):
    return run_loop(count, body, carry, CounterRng(make_key(0, "cpu")))


def mutate_inside_loop(state):
    before = state * 2

    def body(total):
        doubled = state * 2
        state.add_(1)
        return (total + doubled,)

    return [before, *run_counted_loop(3, body, before), state * 2]


def mutate_through_view(state):
    before = state.exp()
    state[1:].mul_(0.5)
    return [before, state.exp()]


def mutate_temporaries(state):
    first = state + 1
    second = state + 1
    first.mul_(3)

    def body(total):
        temporary = state + 1
        return (total + temporary.add_(total),)

    return [first, second, *run_counted_loop(3, body, state)]


def swap_carry(state):
    return run_counted_loop(3, lambda a, b: (b, a + b), state, state)


def nest_loops(state):
    return run_counted_loop(2, lambda outer: run_counted_loop(3, lambda inner: (inner * 1.5,), outer), state)


@pytest.mark.parametrize(
    "function", [mutate_inside_loop, mutate_through_view, mutate_temporaries, swap_carry, nest_loops]
)
def test_cse_and_hoisting_respect_mutations(function):
    eager = torch.arange(3.0)
    replayed = torch.arange(3.0)
    program = build_program(lambda: function(replayed), TRACED, [replayed], CPU)
    for _ in range(3):
        torch.testing.assert_close(program(), function(eager))
        torch.testing.assert_close(replayed, eager)


def test_weight_transform_is_hoisted_and_deduplicated():
    weight = torch.rand(3)
    graph, _ = trace_function(lambda: [run_counted_loop(40, lambda x: (x * weight.exp(),), weight)[0] + weight.exp()])
    names = [str(node.target) for node in graph.nodes]
    assert names.count("aten.exp.default") == 1
    assert names.index("aten.exp.default") < names.index("fastadv.loop_marker.default")


def test_constant_in_the_loop_does_not_block_hoisting():
    weight = torch.rand(3)
    graph, _ = trace_function(lambda: run_counted_loop(40, lambda x: (x @ (torch.eye(3) * weight).exp(),), weight))
    names = [str(node.target) for node in graph.nodes]
    assert names.index("aten.exp.default") < names.index("fastadv.loop_marker.default")


def test_torch_random_operators_are_neither_deduplicated_nor_frozen():
    values = torch.zeros(4)
    program = build_program(lambda: [torch.rand_like(values), torch.rand_like(values)], TRACED, [], CPU)
    assert len({tuple(draw.tolist()) for _ in range(2) for draw in program()}) == 4


def test_tracing_builds_no_fake_tensors_and_restores_torch():
    values = torch.rand(3)
    graph, _ = trace_function(lambda: [values.exp()])
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    assert "val" not in node.meta
    stock_graph = make_fx(lambda: values.exp())().graph
    (stock_node,) = stock_graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    assert "val" in stock_node.meta
