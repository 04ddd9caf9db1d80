"""Runs the fusion passes, and holds the process's kernel choices."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fastadv.atomic_io import get_cache_directory
from fastadv.compiler.fusion import convolution_patterns, layer_patterns, multi_tensor_patterns
from fastadv.compiler.fusion.canonicalize import canonicalize_graph
from fastadv.compiler.fusion.fp8 import Fp8Usage, get_fp8_usage, optimize_fp8_layers, select_fp8
from fastadv.compiler.fusion.graph_index import GraphIndex
from fastadv.compiler.fusion.region import Region
from fastadv.compiler.fusion.selection import KernelSelector
from fastadv.compiler.fusion.tensor_specs import record_specs
from fastadv.compiler.passes import eliminate_dead_code
from fastadv.errors import InputError
from fastadv_kernels.dispatch import REFERENCE_TARGETS, can_use_triton

Pattern = Callable[[GraphIndex], Iterator[Region]]
Selector = Callable[[Sequence[Region]], list[str]]
"""Returns the name of one candidate for each region."""

TIME_LIMIT_VARIABLE = "FASTADV_TUNING_SECONDS"
_DEFAULT_TIME_LIMIT = 60.0
_MIN_TUNING_FLOPS = 4e15
"""An estimate: about a minute on an H100, where a cold start of even LeNet+ takes 14 s longer than a warm one."""

_CONVOLUTION_PATTERNS = (convolution_patterns.match_input_gradients, convolution_patterns.match_convolutions)
# A later pass sees the calls that an earlier one made. Within a pass, the first pattern to match a node claims it.
_PASSES = (
    (layer_patterns.match_max_pools, layer_patterns.match_classifier_heads, convolution_patterns.match_stem_gradients),
    (*_CONVOLUTION_PATTERNS, layer_patterns.match_batch_norm_backwards),
    (layer_patterns.match_batch_norms,),
    (multi_tensor_patterns.match_vector_operators, multi_tensor_patterns.match_casts),
)

_selector_override: ContextVar[Selector | None] = ContextVar("kernel_selector", default=None)


@contextmanager
def use_selector(selector: Selector) -> Iterator[None]:
    """Fuses with `selector` on any device. Running the result on a CPU needs Triton's interpreter."""
    token = _selector_override.set(selector)
    try:
        yield
    finally:
        _selector_override.reset(token)


def select_most_fused(regions: Sequence[Region]) -> list[str]:
    """A selector that checks and times nothing, for counting and for tests."""
    return [next(iter(region.candidates)) for region in regions]


@functools.cache
def get_device_selector(device: torch.device) -> KernelSelector:
    """The one selector of this process for `device`, so that its time limit covers all programs."""
    text = os.environ.get(TIME_LIMIT_VARIABLE, _DEFAULT_TIME_LIMIT)
    try:
        time_limit = float(text)
    except ValueError:
        raise InputError(f"{TIME_LIMIT_VARIABLE} is {text!r}, but must be a number of seconds.") from None
    return KernelSelector(device, get_cache_directory("kernels"), time_limit)


@contextmanager
def limit_tuning(device: torch.device, estimate_flops: Callable[[], float]) -> Iterator[None]:
    """Uses only cached choices for work too short to amortize measuring, unless `TIME_LIMIT_VARIABLE` is set."""
    if not can_use_triton(device) or TIME_LIMIT_VARIABLE in os.environ:
        yield
        return
    selector = get_device_selector(device)
    previous = selector.allows_measuring
    selector.allows_measuring = estimate_flops() >= _MIN_TUNING_FLOPS
    try:
        yield
    finally:
        selector.allows_measuring = previous


def get_kernel_choices(device: torch.device) -> dict[str, str]:
    """The candidate in use for each region so far, as JSON-serialisable strings. Empty where nothing is fused."""
    return dict(get_device_selector(device).choices) if can_use_triton(device) else {}


def restore_kernel_choices(device: torch.device, choices: Mapping[str, str]) -> None:
    """Repeats recorded choices in programs built from now on. Those of another card or version have no effect."""
    if can_use_triton(device):
        get_device_selector(device).restore_choices(choices)


def _run_pass(graph: Graph, patterns: Sequence[Pattern], selector: Selector) -> None:
    index = GraphIndex(graph)
    regions = []
    for match_regions in patterns:
        for region in match_regions(index):
            if index.claimed.isdisjoint(region.nodes):
                index.claimed.update(region.nodes)
                regions.append(region)
    for region, name in zip(regions, selector(regions), strict=True):
        region.apply_candidate(name)
    eliminate_dead_code(graph)


def _simulate_fp8(graph: Graph, constants: Mapping[Node, Tensor], usage: Fp8Usage) -> None:
    """Builds the graph of a GPU on which every FP8 candidate wins, from the kernels' references."""
    record_specs(graph, constants)
    canonicalize_graph(graph)
    _run_pass(graph, _CONVOLUTION_PATTERNS, select_fp8)
    optimize_fp8_layers(graph, usage)
    usage.is_simulated = True
    for node in graph.nodes:
        node.target = REFERENCE_TARGETS.get(node.target, node.target)


def fuse_graph(graph: Graph, constants: Mapping[Node, Tensor], device: torch.device) -> None:
    """Edits `graph` if Triton can run on `device`. It runs the graph once, so the caller must restore its state."""
    selector = _selector_override.get()
    fp8_usage = get_fp8_usage()
    if selector is None:
        if fp8_usage and device.type == "cpu":
            _simulate_fp8(graph, constants, fp8_usage)
        if not can_use_triton(device):
            return
        selector = get_device_selector(device)
    record_specs(graph, constants)
    canonicalize_graph(graph)
    multi_tensor_patterns.hoist_parameter_operators(graph)
    for patterns in _PASSES:
        _run_pass(graph, patterns, selector)
    if fp8_usage:
        optimize_fp8_layers(graph, fp8_usage)
    graph.lint()
