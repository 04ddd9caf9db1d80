"""Checks and times one candidate of a region on its device."""

import functools
import itertools
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from fastadv.compiler.cuda_graph import pause_garbage_collector
from fastadv.compiler.fusion.region import Region
from fastadv.compiler.fusion.tensor_specs import TensorSpec, get_spec, run_node
from fastadv_kernels.quantize import FP8

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
"""Relative to a value's magnitude plus its tensor's RMS. The reference rounds after each operator, a kernel once."""
_FP8_TOLERANCE = 0.125
"""One unit in the last place."""
_CALLS_PER_GRAPH = 10
_REPLAY_COUNT = 4


def _sample_tensor(spec: TensorSpec, generator: torch.Generator, scale: float) -> Tensor:
    """Normal for matrices and feature maps. Other floats are positive, because they can be variances or radii."""
    size = 1 + sum((length - 1) * stride for length, stride in zip(spec.shape, spec.strides, strict=True))
    values = torch.empty(size, dtype=spec.dtype, device=spec.device)
    if not spec.dtype.is_floating_point:
        values.random_(0, 2, generator=generator)
    elif len(spec.shape) in (2, 4):
        values.normal_(0, scale, generator=generator)
    else:
        values.uniform_(0.5, 1.5, generator=generator)
    return values.as_strided(spec.shape, spec.strides)


def sample_inputs(region: Region, device: torch.device) -> dict[Node, Tensor]:
    """Random inputs. The step's own can be all zeros when it is traced, and would then pass any kernel."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = {}
    for node in region.inputs:
        spec = get_spec(node)
        scale = spec.shape[1:].numel() ** -0.5 if node in region.weights else 1.0
        inputs[node] = _sample_tensor(spec, generator, scale)
    return inputs | {node: run_node(node, inputs) for node in region.views}


def compute_outputs(
    region: Region, name: str, inputs: Mapping[Node, Tensor], *, as_reference: bool = False
) -> list[Tensor]:
    """Runs candidate `name` and leaves `inputs` unchanged."""
    with torch.no_grad():
        copies = {node: inputs[node].clone() for node in region.updated_inputs}
        return region.run_candidate(name, {**inputs, **copies}, as_reference=as_reference)


def allows_tf32(device: torch.device) -> bool:
    backends = torch.backends
    operations = (backends.cudnn.conv, backends.cuda.matmul)  # type: ignore[attr-defined, unused-ignore]
    return device.type == "cuda" and any(operation.fp32_precision == "tf32" for operation in operations)


def are_outputs_close(region: Region, actual: list[Tensor], expected: list[Tensor]) -> bool:
    dtypes = {get_spec(node).dtype for node in (*region.inputs, *region.outputs)}
    if allows_tf32(expected[0].device):
        dtypes.add(torch.float16)  # The reference then has fp16's mantissa.
    if any(tensor.dtype == FP8 for tensor in expected):
        dtypes.add(torch.bfloat16)  # Hopper accumulates FP8 products with about 14 bits.
    tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)
    has_indices = any(not tensor.is_floating_point() for tensor in expected)
    for value, reference in zip(actual, expected, strict=True):
        if value.shape != reference.shape or value.dtype != reference.dtype:
            return False
        if reference.is_floating_point():
            magnitude = reference.float().abs()
            relative_bound = _FP8_TOLERANCE if reference.dtype == FP8 else tolerance
            bound = relative_bound * (magnitude + magnitude.square().mean().sqrt())
            is_close = (value.float() - reference.float()).abs() <= bound
            allowed_fraction = 0.0 if has_indices else region.mismatch_fraction
        else:
            is_close = value == reference
            allowed_fraction = region.mismatch_fraction
        if (~is_close).sum() > allowed_fraction * is_close.numel():
            return False
    return True


def measure_device_seconds(function: Callable[[], object], device: torch.device) -> float:
    """The time of one call after warm-up. On a GPU it is replayed from a CUDA graph, as a step is."""
    if device.type != "cuda":
        started = time.perf_counter()
        function()
        return time.perf_counter() - started
    graph = torch.cuda.CUDAGraph()
    stream = _get_side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream), pause_garbage_collector():
        function()
        # `torch.cuda.graph` would also empty the allocator's cache, for each of hundreds of candidates.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(_CALLS_PER_GRAPH):
                function()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAY_COUNT + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
    stream.synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3 / _CALLS_PER_GRAPH


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all timings, because each new stream gets library workspaces of its own."""
    return torch.cuda.Stream(device)
